"""Qwen3."""

from treadle.architectures.blocks import embed, gated_mlp, head, rms_norm, self_attention
from treadle.config import ModelConfig
from treadle.graph import Graph, Value
from treadle.weights import Weights


def layer(g: Graph, x: Value, w: Weights, c: ModelConfig, window: int | None) -> Value:
    normed = rms_norm(g, x, w, "attention_norm", c)
    x = x + self_attention(g, normed, w, c, head_norm=rms_norm, window=window)
    return x + gated_mlp(g, rms_norm(g, x, w, "mlp_norm", c), w, c)


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    x = embed(g, w, c)
    for index in range(c.num_layers):
        x = layer(g, x, w.scope(f"layers.{index}"), c, c.window(index))
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)
