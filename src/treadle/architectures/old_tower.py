"""Qwen3.5's vision tower: a transformer over one image's patches, merged into tokens."""

from collections.abc import Mapping

from treadle.config import Rope
from treadle.config.vision import VisionConfig
from treadle.graph import Graph, Projection, Trace, Value
from treadle.weights import Tensor, Weights

_ROPE_THETA = 10_000.0
_ROW, _COLUMN = 1, 2  # the axes of a position


def trace_tower(config: VisionConfig, tensors: Mapping[str, Tensor]) -> tuple[Trace, Tensor]:
    """The trace, and the table of positions that the caller resamples for its second input."""
    graph, weights = Graph(), Weights(tensors)
    table = weights.take("positions", config.table_side**2, config.hidden_size)
    result = features(graph, weights, config)
    weights.check_all_taken()
    return graph.finish(result), table


def features(g: Graph, w: Weights, c: VisionConfig) -> Value:
    patches, positions = g.input(c.patching.patch_width), g.input(c.hidden_size)
    x = _linear(g, patches, w, "patches", c.hidden_size) + positions
    for index in range(c.num_layers):
        x = _layer(g, x, w.scope(f"layers.{index}"), c)
    x = g.merge_rows(_norm(g, x, w, "merger_norm", c), c.patching.merge_size**2)
    x = g.activation(_linear(g, x, w, "merger_up", x.width), "gelu")
    return _linear(g, x, w, "merger_down", c.output_size)


def _layer(g: Graph, x: Value, w: Weights, c: VisionConfig) -> Value:
    x = x + _attention(g, _norm(g, x, w, "attention_norm", c), w, c)
    up = _linear(g, _norm(g, x, w, "mlp_norm", c), w, "up", c.intermediate_size)
    return x + _linear(g, g.activation(up, "gelu_tanh"), w, "down", x.width)


def _attention(g: Graph, x: Value, w: Weights, c: VisionConfig) -> Value:
    n, quarter = x.width, c.head_dim // 4
    matrix, bias = w.take("qkv", 3 * n, n), w.take("qkv.bias", 3 * n)
    query, key, value = (
        g.linear(x, Projection(matrix.rows(at, at + n), bias.rows(at, at + n)))
        for at in (0, n, 2 * n)
    )
    rope = Rope(_ROPE_THETA, c.head_dim, axes=(_ROW,) * quarter + (_COLUMN,) * quarter, repeats=2)
    query, key = g.rope(query, rope, c.head_dim), g.rope(key, rope, c.head_dim)
    mixed = g.attention(query, key, value, c.head_dim, causal=False)
    return _linear(g, mixed, w, "attention_output", n)


def _linear(g: Graph, x: Value, w: Weights, name: str, width: int) -> Value:
    """Unlike the language models' blocks, this one requires its bias."""
    return g.linear(x, Projection(w.take(name, width, x.width), w.take(f"{name}.bias", width)))


def _norm(g: Graph, x: Value, w: Weights, name: str, c: VisionConfig) -> Value:
    return g.layer_norm(x, w.take(name, x.width), w.take(f"{name}.bias", x.width), c.norm_eps)
