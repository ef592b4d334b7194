"""The parts that model families share."""

from treadle.config import ModelConfig
from treadle.graph import Graph, Projection, Value
from treadle.weights import Weights


def linear(g: Graph, x: Value, w: Weights, name: str, width: int) -> Value:
    """A product with the named matrix, plus its bias if the checkpoint has one."""
    bias = w.take(f"{name}.bias", width) if f"{name}.bias" in w else None
    return g.linear(x, Projection(w.take(name, width, x.width), bias))


def rms_norm(g: Graph, x: Value, w: Weights, name: str, c: ModelConfig) -> Value:
    return g.rms_norm(x, w.take(name, x.width), c.norm_eps)


def self_attention(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    """Grouped-query attention with rotary positions."""
    query = linear(g, x, w, "query", c.num_heads * c.head_dim)
    key = linear(g, x, w, "key", c.num_kv_heads * c.head_dim)
    value = linear(g, x, w, "value", c.num_kv_heads * c.head_dim)
    query, key = g.rope(query, c.rope, c.head_dim), g.rope(key, c.rope, c.head_dim)
    return linear(g, g.attention(query, key, value, c.head_dim), w, "attention_output", x.width)


def gated_mlp(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    gate = linear(g, x, w, "gate", c.intermediate_size)
    up = linear(g, x, w, "up", c.intermediate_size)
    return linear(g, g.gate(gate, up), w, "down", x.width)
