"""Qwen3.5's text model, dense or with experts. Most layers are recurrent, and a few attend."""

from treadle.architectures.blocks import decoder, linear, rms_norm
from treadle.architectures.mixture import mlp_or_experts
from treadle.config import Hybrid, ModelConfig
from treadle.graph import Graph, Value
from treadle.weights import Weights


def gated_delta_net(g: Graph, x: Value, w: Weights, c: ModelConfig, hybrid: Hybrid) -> Value:
    h = hybrid.heads
    qkv, gate = linear(g, x, w, "qkv", h.qkv_width), linear(g, x, w, "gate", h.value_width)
    a, b = linear(g, x, w, "a", h.value_heads), linear(g, x, w, "b", h.value_heads)
    qkv = g.causal_convolution(qkv, w.take("convolution", h.qkv_width, hybrid.taps))
    decay = w.take("decay_rate", h.value_heads), w.take("decay_bias", h.value_heads)
    mixed = rms_norm(g, g.delta_rule(qkv, a, b, h, *decay), w, "norm", c, h.value_dim)
    return linear(g, g.gate(gate, mixed), w, "output", x.width)


def gated_attention(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    query_and_gate = linear(g, x, w, "query", c.num_heads * 2 * c.head_dim)
    key = linear(g, x, w, "key", c.num_kv_heads * c.head_dim)
    value = linear(g, x, w, "value", c.num_kv_heads * c.head_dim)
    query, gate = g.split(query_and_gate, [c.head_dim, c.head_dim], c.num_heads)
    query = g.rope(rms_norm(g, query, w, "query_norm", c, c.head_dim), c.rope, c.head_dim)
    key = g.rope(rms_norm(g, key, w, "key_norm", c, c.head_dim), c.rope, c.head_dim)
    mixed = g.attention(query, key, value, c.head_dim)
    return linear(g, g.gate(gate, mixed, "sigmoid"), w, "attention_output", x.width)


def layer(g: Graph, x: Value, w: Weights, c: ModelConfig, index: int) -> Value:
    normed = rms_norm(g, x, w, "attention_norm", c)
    if c.hybrid and c.hybrid.recurrent[index]:
        x = x + gated_delta_net(g, normed, w.scope("delta"), c, c.hybrid)
    else:
        x = x + gated_attention(g, normed, w, c)
    return x + mlp_or_experts(g, rms_norm(g, x, w, "mlp_norm", c), w, c, index)


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    return decoder(g, w, c, layer)
