"""Qwen3."""

from treadle.architectures.blocks import decoder, gated_mlp, rms_norm, self_attention
from treadle.config import ModelConfig
from treadle.graph import Graph, Value
from treadle.weights import Weights


def layer(g: Graph, x: Value, w: Weights, c: ModelConfig, index: int) -> Value:
    normed = rms_norm(g, x, w, "attention_norm", c)
    x = x + self_attention(g, normed, w, c, head_norm=rms_norm, window=c.window(index))
    return x + gated_mlp(g, rms_norm(g, x, w, "mlp_norm", c), w, c)


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    return decoder(g, w, c, layer)
