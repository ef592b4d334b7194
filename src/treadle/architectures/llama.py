"""Llama 1 to 3, and the models that share its shape, such as SmolLM2 and TinyLlama."""

from treadle.architectures.blocks import gated_mlp, linear, rms_norm, self_attention
from treadle.config import ModelConfig
from treadle.graph import Graph, Value
from treadle.weights import Weights


def layer(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    x = x + self_attention(g, rms_norm(g, x, w, "attention_norm", c), w, c)
    return x + gated_mlp(g, rms_norm(g, x, w, "mlp_norm", c), w, c)


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    x = g.embed(w.take("embedding", c.vocab_size, c.hidden_size))
    for index in range(c.num_layers):
        x = layer(g, x, w.scope(f"layers.{index}"), c)
    x = rms_norm(g, x, w, "final_norm", c)
    return linear(g, x, w, "embedding" if c.tied_head else "head", c.vocab_size)
