"""Qwen3-MoE: Qwen3's attention, with experts in some or all of the layers."""

from treadle.architectures.blocks import decoder, rms_norm, self_attention
from treadle.architectures.mixture import mlp_or_experts
from treadle.config import ModelConfig
from treadle.graph import Graph, Value
from treadle.weights import Weights


def layer(g: Graph, x: Value, w: Weights, c: ModelConfig, index: int) -> Value:
    normed = rms_norm(g, x, w, "attention_norm", c)
    x = x + self_attention(g, normed, w, c, head_norm=rms_norm, window=c.window(index))
    return x + mlp_or_experts(g, rms_norm(g, x, w, "mlp_norm", c), w, c, index)


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    return decoder(g, w, c, layer)
