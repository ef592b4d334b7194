"""Mixtral: Mistral with a mixture of experts in the place of every MLP."""

from treadle.architectures.blocks import decoder, rms_norm, self_attention
from treadle.architectures.mixture import mixture_of_experts
from treadle.config import ModelConfig
from treadle.graph import Graph, Value
from treadle.weights import Weights


def layer(g: Graph, x: Value, w: Weights, c: ModelConfig, index: int) -> Value:
    x = x + self_attention(g, rms_norm(g, x, w, "attention_norm", c), w, c, window=c.window(index))
    return x + mixture_of_experts(g, rms_norm(g, x, w, "mlp_norm", c), w, c)


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    return decoder(g, w, c, layer)
