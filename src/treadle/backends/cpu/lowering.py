"""Turns a trace's ops into the structs that the native loop runs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle import _native
from treadle.backends.cpu.caches import Caches
from treadle.backends.cpu.memory import reserve
from treadle.graph import Trace, Value, assign_buffers, ops
from treadle.scheduling import Limits
from treadle.weights import Tensor

Arrays = dict[Value, NDArray[np.float32]]


class Smoothing(NamedTuple):
    """A key is cached as (key - offset) * scale, and queries are divided by the scale."""

    offset: NDArray[np.float32]  # [KV heads * head size]
    scale: NDArray[np.float32] | None


def lower(
    cpu: _native.Cpu,
    trace: Trace,
    matrices: Mapping[Tensor, _native.Matrix],
    caches: Caches,
    limits: Limits,
    smoothing: Mapping[ops.Op, Smoothing],
) -> tuple[_native.Program, Arrays]:
    """The program, and the array in which each value lives."""
    lowering = _Lowering(trace, matrices, caches, limits.max_batch_tokens, smoothing)
    program = _native.Program(cpu, limits.max_batch_tokens, limits.page_size, limits.pages)
    for op in trace.ops:
        if not isinstance(op, ops.Input):
            program.add(lowering.lower(op))
    return program, lowering.arrays


class _Lowering:
    def __init__(
        self,
        trace: Trace,
        matrices: Mapping[Tensor, _native.Matrix],
        caches: Caches,
        rows: int,
        smoothing: Mapping[ops.Op, Smoothing],
    ) -> None:
        self._matrices, self._caches, self._rows = matrices, caches, rows
        self._smoothing = smoothing
        owners = assign_buffers(trace)
        memory = {
            v: reserve((rows, v.width), np.float32, dense=False) for v in set(owners.values())
        }
        self.arrays = {value: memory[owner] for value, owner in owners.items()}
        self._routed: dict[tuple[str, int, int], _native.Buffer] = {}

    def lower(self, op: ops.Op) -> object:
        inputs = [self._buffer(value) for value in op.inputs]
        outputs = [self._buffer(value) for value in op.outputs]
        output = outputs[0]
        if isinstance(op, ops.Embed):
            return _native.EmbedOp(self._matrices[op.table], op.by_position, output)
        if isinstance(op, ops.Angles):
            axes = op.rope.axes or [0] * (op.rope.dims // 2)
            return _native.AnglesOp(_floats(op.rope.frequencies()), axes, op.rope.magnitude, output)

        x, second = inputs[0], inputs[1] if len(inputs) > 1 else None
        match op:
            case ops.Norm():
                return _native.NormOp(x, _norm(op.norm), output)
            case ops.Linear():
                norm = _norm(op.norm) if op.norm else None
                projections = [
                    _native.Projection(self._matrices[p.matrix], _vector(p.bias))
                    for p in op.projections
                ]
                return _native.LinearOp(x, norm, projections, op.gated, second, outputs)
            case ops.HeadLinear():
                return _native.HeadLinearOp(x, [self._matrices[each] for each in op.heads], output)
            case ops.Activate():
                return _native.ActivateOp(x, _native.Activation[op.function], second, output)
            case ops.Add():
                return _native.AddOp(x, inputs[1], output)
            case ops.Columns():
                return _native.ColumnsOp(inputs, op.runs, output)
            case ops.Select():
                return _native.SelectOp(x, output)
            case ops.Rotate():
                return _native.RopeOp(x, inputs[1], op.head_dim, op.interleaved, output)
            case ops.Attention():
                qkv = x, inputs[1], inputs[2] if len(inputs) > 2 else None
                mask = op.window or 0, op.causal
                slopes = _floats(op.alibi.slopes if op.alibi else None)
                alibi = slopes, op.alibi.factor if op.alibi else 0
                offset, factors = map(_floats, self._smoothing.get(op, (None, None)))
                return _native.AttentionOp(
                    *qkv, self._caches.kv[op], op.scale, *mask, *alibi, offset, factors, output
                )
            case ops.Route(routing=r):
                choice = r.sigmoid, r.groups, r.top_groups, r.ranked_by
                return _native.RouteOp(x, _vector(op.bias), *choice, r.normalize, r.scale, output)
            case ops.Mixture():
                experts = [
                    _native.Expert(*(self._matrices[m] for m in each)) for each in op.experts
                ]
                hidden = self._routed_rows(op, "hidden", op.experts[0].gate.shape[0])
                results = self._routed_rows(op, "results", op.outputs[0].width)
                return _native.MixtureOp(x, inputs[1], experts, hidden, results, output)
            case ops.Convolve():
                return _native.ConvolveOp(
                    x, _floats(op.weight.floats().T), self._states(op), output
                )
            case ops.DeltaRule(heads=h):
                keys, decay = (
                    (h.key_heads, h.key_dim, h.tiled),
                    (_vector(op.decay_rate), _vector(op.decay_bias)),
                )
                return _native.DeltaRuleOp(
                    x, inputs[1], inputs[2], *keys, *decay, self._states(op), output
                )
        raise NotImplementedError(f"the CPU back end has no {type(op).__name__} op")

    def _buffer(self, value: Value) -> _native.Buffer:
        return _native.Buffer(self.arrays[value], _native.Rows[value.rows.name])

    def _states(self, op: ops.Convolve | ops.DeltaRule) -> _native.Buffer:
        return _native.Buffer(self._caches.states[op], _native.Rows.TOKENS)

    def _routed_rows(self, op: ops.Mixture, use: str, width: int) -> _native.Buffer:
        """Scratch with a row for each row's each expert. All the layers share it."""
        rows = self._rows * op.inputs[1].width // 2
        if (use, rows, width) not in self._routed:
            array = reserve((rows, width), np.float32, dense=False)
            self._routed[use, rows, width] = _native.Buffer(array, _native.Rows.TOKENS)
        return self._routed[use, rows, width]


def _floats(values: ArrayLike | None) -> _native.Floats:
    if values is None:
        return _native.Floats()
    return _native.Floats(np.ascontiguousarray(values, np.float32).ravel())


def _vector(tensor: Tensor | None) -> _native.Floats:
    return _floats(tensor.floats() if tensor else None)


def _norm(norm: ops.Normalization) -> _native.Norm:
    return _native.Norm(_vector(norm.weight), _vector(norm.bias), norm.eps, norm.centered)
