"""DeepSeek-V2 and V3: latent attention, and experts after the first few layers."""

from treadle.architectures.blocks import decoder, rms_norm
from treadle.architectures.latent import latent_attention
from treadle.architectures.mixture import mlp_or_experts
from treadle.config import ModelConfig
from treadle.graph import Graph, Value
from treadle.weights import Weights


def layer(g: Graph, x: Value, w: Weights, c: ModelConfig, index: int) -> Value:
    x = x + latent_attention(g, rms_norm(g, x, w, "attention_norm", c), w, c)
    return x + mlp_or_experts(g, rms_norm(g, x, w, "mlp_norm", c), w, c, index)


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    return decoder(g, w, c, layer)
