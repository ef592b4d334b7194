"""The recorder that an architecture runs on, once, with symbolic values."""

import itertools
from collections.abc import Sequence
from typing import get_args

from treadle.config import DeltaHeads, Rope, Routing
from treadle.errors import ModelError
from treadle.graph import ops
from treadle.graph.ops import ActivationName, Alibi, Expert, Op, Projection, Rows, Trace, Value
from treadle.weights import Tensor


class Graph:
    """Values are [rows, width]. Heads lie side by side in a row."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._angles: dict[Rope, Value] = {}

    def input(self, width: int) -> Value:
        """Rows that the caller provides, for a trace that does not start from tokens."""
        output = self._output(width)
        self._ops.insert(sum(isinstance(op, ops.Input) for op in self._ops), ops.Input((), output))
        return output[0]

    def embed(self, table: Tensor) -> Value:
        output = self._output(table.shape[1])
        self._ops.insert(0, ops.Embed((), output, table))  # first, so that rows can be supplied
        return output[0]

    def embed_positions(self, table: Tensor) -> Value:
        return self._record(ops.Embed((), self._output(table.shape[1]), table, by_position=True))

    def rms_norm(self, x: Value, weight: Tensor, eps: float) -> Value:
        """A weight that is narrower than `x` normalises each head by itself."""
        return self._norm(x, ops.Normalization(weight, eps))

    def layer_norm(self, x: Value, weight: Tensor, bias: Tensor | None, eps: float) -> Value:
        return self._norm(x, ops.Normalization(weight, eps, bias, centered=True))

    def linear(self, x: Value, projection: Projection) -> Value:
        rows, columns = projection.matrix.shape
        _require(
            columns == x.width, f"{projection.matrix.name} takes {columns} features, not {x.width}"
        )
        return self._record(ops.Linear((x,), self._output(rows, x), (projection,)))

    def head_linear(self, x: Value, matrices: Sequence[Tensor]) -> Value:
        """Multiplies each head by its own matrix. They have one shape."""
        output = self._output(sum(matrix.shape[0] for matrix in matrices), x)
        return self._record(ops.HeadLinear((x,), output, tuple(matrices)))

    def activation(self, x: Value, function: ActivationName) -> Value:
        _require(function in get_args(ActivationName), f"there is no activation {function!r}")
        return self._record(ops.Activate((x,), self._output(x.width, x), function))

    def gate(self, gate: Value, x: Value, function: ActivationName = "silu") -> Value:
        """function(gate) * x. A gate of width 1 scales the whole row."""
        _require(function in get_args(ActivationName), f"there is no activation {function!r}")
        _require(
            gate.width in (1, x.width), f"a gate of width {gate.width} meets {x.width} features"
        )
        return self._record(ops.Activate((gate, x), self._output(x.width, x), function))

    def split(self, x: Value, widths: Sequence[int], heads: int = 1) -> list[Value]:
        """Cuts every head into parts of these widths. Each result has one part of all the heads."""
        size = sum(widths)
        _require(heads * size == x.width, f"{x.width} features are not {heads} of {list(widths)}")
        return [
            self._columns((x,), [(0, head * size + start, width) for head in range(heads)])
            for start, width in zip(itertools.accumulate([0, *widths]), widths, strict=False)
        ]

    def join(self, parts: Sequence[Value], heads: int = 1) -> Value:
        """The opposite of `split`."""
        widths = [part.width // heads for part in parts]
        runs = [(i, head * width, width) for head in range(heads) for i, width in enumerate(widths)]
        return self._columns(tuple(parts), runs)

    def merge_rows(self, x: Value, count: int) -> Value:
        """Lays every `count` consecutive rows side by side, as one."""
        merged = Value(Rows.LOGITS, x.width * count, self._ops.append)
        return self._record(ops.Select((x,), (merged,)))

    def rope(self, x: Value, rope: Rope, head_dim: int) -> Value:
        """Rotates the first `rope.dims` features of each head."""
        if rope not in self._angles:  # computed once a step, for all the layers
            self._angles[rope] = self._record(ops.Angles((), self._output(rope.dims), rope))
        inputs = (x, self._angles[rope])
        return self._record(ops.Rotate(inputs, self._output(x.width), head_dim, rope.interleaved))

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        head_dim: int,
        *,
        scale: float | None = None,
        window: int | None = None,
        alibi: Alibi | None = None,
        causal: bool = True,
    ) -> Value:
        """Neighbouring query heads share a KV head. The scale defaults to head_dim ** -0.5."""
        fits = key.width % head_dim == query.width % key.width == 0 and key.width == value.width
        widths = f"{query.width}, {key.width} and {value.width}"
        _require(fits, f"queries, keys and values of widths {widths} are no heads of {head_dim}")
        _require(causal or not (window or alibi), "a window or ALiBi needs causal attention")
        sizes = key.width // head_dim, head_dim, head_dim
        scale = head_dim**-0.5 if scale is None else scale
        inputs, output = (query, key, value), self._output(query.width)
        return self._record(ops.Attention(inputs, output, *sizes, scale, window, alibi, causal))

    def latent_attention(self, query: Value, latent: Value, value_dim: int, scale: float) -> Value:
        """Every head attends to one cached vector a token, whose start is also the value."""
        output = self._output(query.width // latent.width * value_dim)
        return self._record(
            ops.Attention((query, latent), output, 1, latent.width, value_dim, scale)
        )

    def route(self, logits: Value, routing: Routing, bias: Tensor | None = None) -> Value:
        """For `experts`: each row's chosen experts, best first, and then their weights."""
        r, size = routing, logits.width // max(routing.groups, 1)
        fits = size * r.groups == logits.width and 0 < r.top_groups <= r.groups
        fits = fits and 0 < r.top_k <= size * r.top_groups and 0 < r.ranked_by <= size
        _require(fits, f"{logits.width} experts cannot be routed by {routing}")
        return self._record(ops.Route((logits,), self._output(2 * r.top_k, logits), routing, bias))

    def experts(self, x: Value, routes: Value, experts: Sequence[Expert]) -> Value:
        """Each expert runs once a step, over the rows that are routed to it."""
        output = self._output(experts[0].down.shape[0], x)
        return self._record(ops.Mixture((x, routes), output, tuple(experts)))

    def causal_convolution(self, x: Value, weight: Tensor) -> Value:
        """Depthwise, with a weight of [channels, taps], and then SiLU."""
        return self._record(ops.Convolve((x,), self._output(x.width), weight))

    def delta_rule(
        self,
        qkv: Value,
        a: Value,
        b: Value,
        heads: DeltaHeads,
        decay_rate: Tensor,
        decay_bias: Tensor,
    ) -> Value:
        """Normalises queries and keys, and scales the queries by key_dim ** -0.5.

        The state decays by exp(decay_rate * softplus(a + decay_bias)) and learns at sigmoid(b).
        """
        output = self._output(heads.value_heads * heads.value_dim)
        return self._record(ops.DeltaRule((qkv, a, b), output, heads, decay_rate, decay_bias))

    def finish(self, result: Value) -> Trace:
        """The ops up to the one that gives `result`."""
        last = next(i for i, op in enumerate(self._ops) if result in op.outputs)
        return Trace(tuple(self._ops[: last + 1]))

    def _norm(self, x: Value, norm: ops.Normalization) -> Value:
        _require(
            x.width % norm.weight.shape[0] == 0,
            f"{norm.weight.name} does not fit {x.width} features",
        )
        return self._record(ops.Norm((x,), self._output(x.width, x), norm))

    def _columns(self, inputs: tuple[Value, ...], runs: list[tuple[int, int, int]]) -> Value:
        output = self._output(sum(count for *_, count in runs), inputs[0])
        return self._record(ops.Columns(inputs, output, tuple(runs)))

    def _output(self, width: int, rows_of: Value | None = None) -> tuple[Value]:
        return (Value(rows_of.rows if rows_of else Rows.TOKENS, width, self._ops.append),)

    def _record(self, op: Op) -> Value:
        self._ops.append(op)
        return op.outputs[0]


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ModelError(otherwise)
