"""The recorder that an architecture runs on, once, with symbolic values."""

import itertools
from collections.abc import Mapping, Sequence
from typing import get_args

from treadle.config import DeltaHeads, Rope, Routing
from treadle.errors import ModelError
from treadle.graph import ops
from treadle.graph.ops import (
    LOGITS,
    ActivationName,
    Alibi,
    Expert,
    KvCache,
    Op,
    Projection,
    Rows,
    Trace,
    Value,
)
from treadle.weights import Tensor


class Graph:
    """Records ops. Values are [rows, width], and heads lie side by side in a row."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._inputs: list[ops.Input] = []
        self._angles: dict[Rope, Value] = {}
        self._stored: dict[KvCache, tuple[Value, ...]] = {}  # emptied by the op that stores them

    def input(self, width: int, name: str | None = None) -> Value:
        """Rows that the caller provides.

        With a name, each request may supply its own, and has zeros where it does not. Inputs
        without one are the arguments of a trace that does not start from tokens.
        """
        _require(name not in (ops.EMBEDDINGS, ops.POSITION_OFFSETS), f"the name {name!r} is taken")
        for op in self._inputs if name else ():
            if op.name == name:
                [known] = op.outputs
                _require(
                    known.width == width, f"input {name!r} has widths {known.width} and {width}"
                )
                return known
        self._inputs.append(op := ops.Input((), self._output(width), name))
        return op.outputs[0]

    def embed(self, table: Tensor) -> Value:
        """The table's row for each token. An image's rows replace those of the first such table."""
        is_first = not any(isinstance(op, ops.Embed) and op.suppliable for op in self._ops)
        return self._record(ops.Embed((), self._output(table.shape[1]), table, suppliable=is_first))

    def embed_positions(self, table: Tensor) -> Value:
        """The table's row for each token's position."""
        return self._record(ops.Embed((), self._output(table.shape[1]), table, by_position=True))

    def rms_norm(self, x: Value, weight: Tensor, eps: float) -> Value:
        """An RMS norm of the row or, if the weight is narrower than `x`, of each head."""
        return self._norm(x, ops.Normalization(weight, eps))

    def layer_norm(self, x: Value, weight: Tensor, bias: Tensor | None, eps: float) -> Value:
        """A layer norm of the row or, if the weight is narrower than `x`, of each head."""
        return self._norm(x, ops.Normalization(weight, eps, bias, centered=True))

    def linear(self, x: Value, projection: Projection) -> Value:
        """The product with a matrix, plus its bias."""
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
        """The named function of each element."""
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
        """Lays the parts of each head side by side, which undoes `split`."""
        widths = [part.width // heads for part in parts]
        runs = [(i, head * width, width) for head in range(heads) for i, width in enumerate(widths)]
        return self._columns(tuple(parts), runs)

    def merge_rows(self, x: Value, count: int) -> Value:
        """Lays every `count` consecutive rows side by side, as one."""
        merged = Value(Rows.LOGITS, x.width * count, self._ops.append)
        return self._record(ops.Select((x,), (merged,)))

    def rope(self, x: Value, rope: Rope, head_dim: int) -> Value:
        """Rotates the first `rope.dims` features of each head."""
        fits = rope.dims <= head_dim and x.width % head_dim == 0
        _require(
            fits, f"RoPE of {rope.dims} features does not fit heads of {head_dim} in {x.width}"
        )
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
        """Attention over a cache of its own: `store`, and then `attend`."""
        fits = key.width % head_dim == query.width % key.width == 0 and key.width == value.width
        widths = f"{query.width}, {key.width} and {value.width}"
        _require(fits, f"queries, keys and values of widths {widths} are no heads of {head_dim}")
        _require(causal or not (window or alibi), "a window or ALiBi needs causal attention")
        cache = KvCache(key.width // head_dim, head_dim, window or None)
        self.store(cache, key, value)
        return self._attend(query, cache, scale, alibi, causal)

    def latent_attention(self, query: Value, latent: Value, value_dim: int, scale: float) -> Value:
        """Every head attends to one cached vector a token, whose start is also the value."""
        cache = KvCache(1, latent.width, latent_dim=value_dim)
        self.store(cache, latent)
        return self.attend(query, cache, scale=scale)

    def store(self, cache: KvCache, key: Value, value: Value | None = None) -> None:
        """Adds each token's keys and values to a cache. A latent cache takes no values."""
        _require(not self.has_stored(cache), "only one layer can store into a cache")
        rows = (key,) if value is None else (key, value)
        given = [each.width for each in rows]
        wanted = [cache.kv_heads * cache.head_dim] * (1 if cache.latent_dim else 2)
        _require(given == wanted, f"{cache} takes widths {wanted}, not {given}")
        self._stored[cache] = rows

    def has_stored(self, cache: KvCache) -> bool:
        """Whether an earlier layer has stored into this cache."""
        return cache in self._stored

    def attend(
        self,
        query: Value,
        cache: KvCache,
        *,
        scale: float | None = None,
        alibi: Alibi | None = None,
    ) -> Value:
        """Causal attention over a cache, which this layer or an earlier one has stored into.

        Neighbouring query heads share a KV head. The scale defaults to head_dim ** -0.5.
        """
        return self._attend(query, cache, scale, alibi, causal=True)

    def route(self, logits: Value, routing: Routing, bias: Tensor | None = None) -> Value:
        """For `experts`: each row's chosen experts, best first, and then their weights."""
        r, size = routing, logits.width // max(routing.groups, 1)
        fits = size * r.groups == logits.width and 0 < r.top_groups <= r.groups
        fits = fits and 0 < r.top_k <= size * r.top_groups and 0 < r.ranked_by <= size
        _require(fits, f"{logits.width} experts cannot be routed by {routing}")
        return self._record(ops.Route((logits,), self._output(2 * r.top_k, logits), routing, bias))

    def experts(self, x: Value, routes: Value, experts: Sequence[Expert]) -> Value:
        """The weighted sum of each row's experts. Each runs once a step, over all its rows."""
        output = self._output(experts[0].down.shape[0], x)
        return self._record(ops.Mixture((x, routes), output, tuple(experts)))

    def causal_convolution(self, x: Value, weight: Tensor) -> Value:
        """SiLU of a depthwise convolution over past tokens. The weight is [channels, taps]."""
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
        """The gated delta rule, a linear attention with a state for each sequence.

        It normalises queries and keys, and scales the queries by key_dim ** -0.5.
        The state decays by exp(decay_rate * softplus(a + decay_bias)) and learns at sigmoid(b).
        """
        output = self._output(heads.value_heads * heads.value_dim)
        return self._record(ops.DeltaRule((qkv, a, b), output, heads, decay_rate, decay_bias))

    def finish(self, result: Value | Mapping[str, Value]) -> Trace:
        """The trace that gives these outputs, by name. A lone value is named "logits"."""
        outputs = {LOGITS: result} if isinstance(result, Value) else dict(result)
        recorded = [*self._inputs, *self._ops]
        places = {value: place for place, op in enumerate(recorded) for value in op.outputs}
        _require(bool(outputs), "a trace needs an output")
        for name, value in outputs.items():
            is_ours = isinstance(value, Value) and value in places
            _require(is_ours, f"output {name!r} is {value!r}, and not a value of this graph")
        return Trace(tuple(recorded[: max(map(places.__getitem__, outputs.values())) + 1]), outputs)

    def _attend(
        self, query: Value, cache: KvCache, scale: float | None, alibi: Alibi | None, causal: bool
    ) -> Value:
        _require(self.has_stored(cache), "a layer attends to a cache that none has stored into")
        fits = query.width % (cache.kv_heads * cache.head_dim) == 0
        _require(fits, f"queries of width {query.width} do not fit {cache}")
        inputs, self._stored[cache] = (query, *self._stored[cache]), ()
        output = self._output(query.width // cache.head_dim * cache.value_dim)
        scale = cache.head_dim**-0.5 if scale is None else scale
        return self._record(ops.Attention(inputs, output, cache, scale, alibi, causal))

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
