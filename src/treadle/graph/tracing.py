"""The recorder that an architecture runs on, once, with symbolic values."""

import itertools
from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from treadle.config import DeltaHeads, Rope, Routing
from treadle.errors import ModelError
from treadle.graph import ops
from treadle.graph.ops import (
    LOGITS,
    ActivationName,
    Alibi,
    ClampedSwiglu,
    Expert,
    KvCache,
    Op,
    Projection,
    Rows,
    ScanHeads,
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
        self._position_scales: dict[tuple[float, int], Value] = {}
        self._gathered: dict[tuple[Value, bytes], Value] = {}
        self._stored: dict[KvCache, tuple[Value, ...]] = {}  # emptied by the op that stores them

    def input(self, width: int, name: str | None = None) -> Value:
        """Rows that the caller provides.

        With a name, each request may supply its own, and has zeros where it does not. Inputs
        without one are the arguments of a trace that does not start from tokens.
        """
        taken = ops.EMBEDDINGS, ops.POSITION_OFFSETS, ops.LOOKAHEAD
        _require(name not in taken, f"the name {name!r} is taken")
        for op in self._inputs if name else ():
            if op.name == name:
                [known] = op.outputs
                _require(
                    known.width == width, f"input {name!r} has widths {known.width} and {width}"
                )
                return known
        self._inputs.append(op := ops.Input((), self._output(width), name))
        return op.outputs[0]

    def embed(self, table: Tensor, *, supplied_as: int | None = None) -> Value:
        """The table's row for each token. An image's rows replace those of the first such table.

        A later table looks an image's tokens up by their ids, or all as `supplied_as`.
        """
        _require(0 <= (supplied_as or 0) < table.shape[0], f"{table.name} has no row {supplied_as}")
        _require(table.input_order is None, f"embedding {table.name} is in activation order")
        is_first = not any(isinstance(op, ops.Embed) and op.suppliable for op in self._ops)
        output = self._output(table.shape[1])
        return self._record(ops.Embed((), output, table, False, is_first, supplied_as))

    def embed_positions(self, table: Tensor) -> Value:
        """The table's row for each token's position."""
        return self._record(ops.Embed((), self._output(table.shape[1]), table, by_position=True))

    def rms_norm(self, x: Value, weight: Tensor, eps: float, *, groups: int = 1) -> Value:
        """An RMS norm of the row or, if the weight is narrower than `x`, of each head.

        With `groups`, so many parts of the row are normalised apart, and share no weights.
        """
        if groups == 1:
            return self._norm(x, ops.Normalization(weight, eps))
        fits = groups > 0 and x.width % groups == 0 and weight.shape == (x.width,)
        _require(fits, f"{weight.name} does not fit {groups} groups in {x.width} features")
        return self.rms_norm(x, Tensor.of(np.ones(x.width // groups)), eps) * weight

    def layer_norm(self, x: Value, weight: Tensor, bias: Tensor | None, eps: float) -> Value:
        """A layer norm of the row or, if the weight is narrower than `x`, of each head."""
        return self._norm(x, ops.Normalization(weight, eps, bias, centered=True))

    def linear(self, x: Value, projection: Projection) -> Value:
        """The product with a matrix, plus its bias."""
        rows, columns = projection.matrix.shape
        _require(
            columns == x.width, f"{projection.matrix.name} takes {columns} features, not {x.width}"
        )
        x = self._in_input_order(x, [projection.matrix])
        return self._record(ops.Linear((x,), self._output(rows, x), (projection,)))

    def head_linear(self, x: Value, matrices: Sequence[Tensor]) -> Value:
        """Multiplies each head by its own matrix. They have one shape."""
        output = self._output(sum(matrix.shape[0] for matrix in matrices), x)
        x = self._in_input_order(x, matrices)
        return self._record(ops.HeadLinear((x,), output, tuple(matrices)))

    def activation(self, x: Value, function: ActivationName) -> Value:
        """The named function of each element."""
        _require_activation(function)
        return self._record(ops.Activate((x,), self._output(x.width, x), function))

    def gate(self, gate: Value, x: Value, function: ActivationName = "silu") -> Value:
        """function(gate) * x. A gate of width 1 scales the whole row."""
        _require_activation(function)
        _require(
            gate.width in (1, x.width), f"a gate of width {gate.width} meets {x.width} features"
        )
        return self._record(ops.Activate((gate, x), self._output(x.width, x), function))

    def clamp(self, x: Value, low: float, high: float) -> Value:
        """Each element, brought within these bounds. Either may be infinite."""
        _require(low <= high, f"nothing lies between {low} and {high}")
        above = x if low == -np.inf else x.combine("maximum", low)
        return above if high == np.inf else above.combine("minimum", high)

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

    def position_scale(self, beta: float, period: int) -> Value:
        """1 + beta * log(1 + position // period), of width 1: a factor for queries."""
        _require(0 < period < 2**31, f"positions cannot be counted in periods of {period}")
        if (beta, period) not in self._position_scales:  # computed once a step, for all the layers
            op = ops.PositionScale((), self._output(1), beta, period)
            self._position_scales[beta, period] = self._record(op)
        return self._position_scales[beta, period]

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
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
        lookahead: bool = False,
        bias: Tensor | None = None,
    ) -> Value:
        """Attention over a cache of its own: `store`, and then `attend`.

        If it is not `causal`, a window reaches as far ahead as back, and `bias` may add to each
        head's scores by distance: [heads, 2 * n + 1], for keys from n before the query to n after
        it. Those that are further take the ends.
        """
        fits = key.width % head_dim == query.width % key.width == 0 and key.width == value.width
        widths = f"{query.width}, {key.width} and {value.width}"
        _require(fits, f"queries, keys and values of widths {widths} are no heads of {head_dim}")
        _require(causal or not alibi, "ALiBi needs causal attention")
        if bias:
            fits = len(bias.shape) == 2 and bias.shape[0] == query.width // head_dim
            _require(fits and bias.shape[1] % 2 == 1, f"{bias.name} is not [heads, 2 * n + 1]")
            _require(not causal, "a bias by distance needs attention that is not causal")
        is_plain = not (soft_cap or sinks or lookahead)
        _require(causal or is_plain, "a soft cap, sinks or lookahead need causal attention")
        cache = KvCache(key.width // head_dim, head_dim, window or None)
        self.store(cache, key, value)
        return self._attend(query, cache, scale, alibi, causal, soft_cap, sinks, lookahead, bias)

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
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
        lookahead: bool = False,
    ) -> Value:
        """Causal attention over a cache, which this layer or an earlier one has stored into.

        Neighbouring query heads share a KV head. The scale defaults to head_dim ** -0.5.
        Scaled scores become soft_cap * tanh(score / soft_cap). `sinks` are one more score for each
        query head, which has no value. With `lookahead`, a token also sees as many later ones as
        its request says, as within an image. A window still counts back from the token itself.
        """
        return self._attend(query, cache, scale, alibi, True, soft_cap, sinks, lookahead)

    def route(
        self,
        logits: Value,
        routing: Routing,
        bias: Tensor | None = None,
        *,
        scales: Tensor | None = None,
        epsilon: float = 1e-20,
    ) -> Value:
        """For `experts`: each row's chosen experts, best first, and then their weights.

        `bias` shifts each expert's score for the choice alone, and `scales` multiply its final
        weight. `epsilon` is added to the sum that normalises the weights.
        """
        _require_vectors(logits.width, bias, scales)
        r, size = routing, logits.width // max(routing.groups, 1)
        fits = size * r.groups == logits.width and 0 < r.top_groups <= r.groups
        fits = fits and 0 < r.top_k <= size * r.top_groups and 0 < r.ranked_by <= size
        _require(fits, f"{logits.width} experts cannot be routed by {routing}")
        output = self._output(2 * r.top_k, logits)
        return self._record(ops.Route((logits,), output, routing, bias, scales, epsilon))

    def experts(
        self,
        x: Value,
        routes: Value,
        experts: Sequence[Expert],
        activation: ActivationName | ClampedSwiglu = "silu",
    ) -> Value:
        """The weighted sum of each row's experts. Each runs once a step, over all its rows."""
        gated = {expert.gate is not None for expert in experts}
        _require(len(gated) == 1, "either all experts have a gate, or none has")
        if isinstance(activation, ClampedSwiglu):
            _require(all(gated) and activation.limit > 0, f"{activation} needs gates and a limit")
        else:
            _require_activation(activation)
        for each in (p for expert in experts for p in expert.projections if p):
            _require_vectors(each.matrix.shape[0], each.bias)
        for gate, up, down, *_ in experts:  # the kernels gather an expert's inputs once
            fits = gate is None or np.array_equal(input_order(gate), input_order(up))
            _require(fits, f"{up.name} and its gate are in different activation orders")
            _require(down.input_order is None, f"{down.name} cannot be in activation order")
        output = self._output(experts[0].down.shape[0], x)
        return self._record(ops.Mixture((x, routes), output, tuple(experts), activation))

    def causal_convolution(
        self, x: Value, weight: Tensor, bias: Tensor | None = None, *, silu: bool = True
    ) -> Value:
        """A depthwise convolution over past tokens, then SiLU. The weight is [channels, taps]."""
        _require_vectors(x.width, bias)
        return self._record(ops.Convolve((x,), self._output(x.width), weight, bias, silu))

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

    def selective_scan(
        self,
        xbc: Value,
        steps: Value,
        heads: ScanHeads,
        decay_rate: Tensor,
        step_bias: Tensor,
        skip: Tensor,
        step_limits: tuple[float, float] = (0.0, np.inf),
    ) -> Value:
        """Mamba-2's scan, with a state S for each sequence and head. `xbc` is x, B and C.

        A token's time step t is softplus(steps + step_bias), within the limits. S becomes
        exp(decay_rate * t) * S + t * outer(B, x), and the result is C @ S + skip * x.
        """
        fits = min(vars(heads).values()) > 0 and heads.heads % heads.groups == 0
        fits = fits and (xbc.width, steps.width) == (heads.xbc_width, heads.heads)
        _require(fits, f"inputs of widths {xbc.width} and {steps.width} do not fit {heads}")
        _require_vectors(heads.heads, decay_rate, step_bias, skip)
        rule = heads, decay_rate, step_bias, skip, step_limits
        return self._record(ops.Scan((xbc, steps), self._output(heads.width), *rule))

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
        self,
        query: Value,
        cache: KvCache,
        scale: float | None,
        alibi: Alibi | None,
        causal: bool,
        soft_cap: float | None,
        sinks: Tensor | None,
        lookahead: bool,
        bias: Tensor | None = None,
    ) -> Value:
        _require(self.has_stored(cache), "a layer attends to a cache that none has stored into")
        fits = query.width % (cache.kv_heads * cache.head_dim) == 0
        _require(fits, f"queries of width {query.width} do not fit {cache}")
        _require((soft_cap or 0) >= 0, f"a soft cap must be positive, not {soft_cap}")
        _require_vectors(query.width // cache.head_dim, sinks)
        inputs, self._stored[cache] = (query, *self._stored[cache]), ()
        output = self._output(query.width // cache.head_dim * cache.value_dim)
        scale = cache.head_dim**-0.5 if scale is None else scale
        options = alibi, causal, soft_cap or None, sinks, lookahead, bias
        return self._record(ops.Attention(inputs, output, cache, scale, *options))

    def _norm(self, x: Value, norm: ops.Normalization) -> Value:
        _require(
            x.width % norm.weight.shape[0] == 0,
            f"{norm.weight.name} does not fit {x.width} features",
        )
        return self._record(ops.Norm((x,), self._output(x.width, x), norm))

    def _in_input_order(self, x: Value, matrices: Sequence[Tensor]) -> Value:
        """Each head's features as its matrix takes them. Matrices of one order share the result."""
        if all(matrix.input_order is None for matrix in matrices):
            return x
        order = np.concatenate([i * m.shape[1] + input_order(m) for i, m in enumerate(matrices)])
        if (key := (x, order.tobytes())) not in self._gathered:
            self._gathered[key] = self._columns((x,), [(0, at, 1) for at in order.tolist()])
        return self._gathered[key]

    def _columns(self, inputs: tuple[Value, ...], runs: list[tuple[int, int, int]]) -> Value:
        output = self._output(sum(count for *_, count in runs), inputs[0])
        return self._record(ops.Columns(inputs, output, tuple(runs)))

    def _output(self, width: int, rows_of: Value | None = None) -> tuple[Value]:
        return (Value(rows_of.rows if rows_of else Rows.TOKENS, width, self._ops.append),)

    def _record(self, op: Op) -> Value:
        self._ops.append(op)
        return op.outputs[0]


def input_order(matrix: Tensor) -> NDArray[np.intp]:
    """The input that each column of a matrix multiplies."""
    return np.arange(matrix.shape[1]) if matrix.input_order is None else matrix.input_order


def _require_activation(function: str) -> None:
    _require(function in get_args(ActivationName), f"there is no activation {function!r}")


def _require_vectors(size: int, *tensors: Tensor | None) -> None:
    for each in filter(None, tensors):
        _require(each.shape == (size,), f"{each.name} has shape {list(each.shape)}, not [{size}]")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ModelError(otherwise)
