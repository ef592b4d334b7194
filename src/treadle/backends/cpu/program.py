"""Turns a trace into a native program: prepares its matrices, and lowers its ops to structs."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle import _native
from treadle.backends.cpu.int16 import FLOAT32, Int16Plan
from treadle.backends.cpu.memory import LANES, CpuStorage, reserve
from treadle.backends.cpu.repacking import repack
from treadle.graph import KvCache, Trace, Value, assign_buffers, ops
from treadle.scheduling import Limits
from treadle.weights import Progress, Tensor


class Smoothing(NamedTuple):
    """A key is cached as (key - offset) * scale, and queries are divided by the scale."""

    offset: NDArray[np.float32]  # [KV heads * head size]
    scale: NDArray[np.float32] | None


def prepare_matrices(
    cpu: _native.Cpu,
    trace: Trace,
    mmap: bool,
    progress: Progress | None,
    in_file: Collection[Tensor] = (),
) -> dict[Tensor, _native.Matrix]:
    """A trace's matrices for the kernels. Unless `mmap` or `in_file`, they are repacked."""
    mapped = {tensor: _in_place(tensor) for tensor in (set(trace.matrices()) if mmap else in_file)}
    return mapped if mmap else mapped | repack(cpu, trace, mapped, progress)


def _in_place(tensor: Tensor) -> _native.Matrix:
    """The matrix as its file has it. The kernels then pack each span as they come to it."""
    return _native.Matrix(tensor.read(), tensor.type.name, *tensor.shape, packed=False)


class CpuProgram:
    """A trace's ops in the native loop, and the array in which each of its values lives."""

    def __init__(
        self,
        cpu: _native.Cpu,
        trace: Trace,
        matrices: Mapping[Tensor, _native.Matrix],
        storage: CpuStorage,
        limits: Limits,
        smoothing: Mapping[KvCache, Smoothing],
        int16: Int16Plan = FLOAT32,
    ) -> None:
        self._matrices, self._storage, self._smoothing = matrices, storage, smoothing
        self._int16 = int16
        self._rows = rows = limits.max_batch_tokens
        owners = assign_buffers(trace)
        dense = int16 != FLOAT32  # its kernels cross many rows, which huge pages make cheaper
        memory = {
            v: reserve((rows, v.width), np.float32, dense=dense) for v in set(owners.values())
        }
        self.arrays = {value: memory[owner] for value, owner in owners.items()}
        self._routed: dict[tuple[str, int, int], _native.Buffer] = {}
        self.native = _native.Program(cpu, rows, limits.page_size, storage.pages)
        for op in trace.ops:
            if not isinstance(op, ops.Input):
                self.native.add(self._lower(op))

    def _lower(self, op: ops.Op) -> object:
        inputs = [self._buffer(value) for value in op.inputs]
        outputs = [self._buffer(value) for value in op.outputs]
        output = outputs[0]
        if isinstance(op, ops.Embed):
            by = "position" if op.by_position else "unsupplied_token" if op.suppliable else "token"
            return _native.EmbedOp(
                self._matrices[op.table], _native.Lookup[by], output, op.supplied_as
            )
        if isinstance(op, ops.PositionScale):
            return _native.PositionScaleOp(op.beta, op.period, output)
        if isinstance(op, ops.Angles):
            axes = op.rope.axes or [0] * (op.rope.dims // 2)
            return _native.AnglesOp(_floats(op.rope.frequencies()), axes, op.rope.magnitude, output)

        x, second = inputs[0], inputs[1] if len(inputs) > 1 else None
        match op:
            case ops.Norm():
                return _native.NormOp(x, _norm(op.norm), output)
            case ops.Linear():
                norm = _norm(op.norm) if op.norm else None
                projections = [self._projection(each) for each in op.projections]
                gate = _native.Activation[op.gate] if op.gate else None
                return _native.LinearOp(x, norm, projections, gate, second, outputs)
            case ops.HeadLinear():
                return _native.HeadLinearOp(x, [self._matrices[each] for each in op.heads], output)
            case ops.Activate():
                return _native.ActivateOp(x, _native.Activation[op.function], second, output)
            case ops.Arithmetic():
                other = second or _vector(op.constant)
                left, right = (other, x) if op.reflected else (x, other)
                return _native.ArithmeticOp(left, _native.Operator[op.operator], right, output)
            case ops.Columns():
                return _native.ColumnsOp(inputs, op.runs, output)
            case ops.Select():
                return _native.SelectOp(x, output)
            case ops.Rotate():
                return _native.RopeOp(x, inputs[1], op.head_dim, op.interleaved, output)
            case ops.Attention() if op in self._int16.attentions:
                return _native.Int16AttentionOp(
                    x, inputs[1], inputs[2], op.cache.head_dim, op.scale, output
                )
            case ops.Attention():
                qkv = x, second, inputs[2] if len(inputs) > 2 else None
                cache, mask = self._storage.kv[op.cache], (op.cache.window or 0, op.causal)
                slopes = _floats(op.alibi.slopes if op.alibi else None)
                alibi = slopes, op.alibi.factor if op.alibi else 0
                offset, factors = map(_floats, self._smoothing.get(op.cache, (None, None)))
                cap, sinks, ahead = op.soft_cap or 0, _vector(op.sinks), op.lookahead
                return _native.AttentionOp(
                    *qkv,
                    *cache,
                    op.scale,
                    *mask,
                    *alibi,
                    offset,
                    factors,
                    output,
                    cap,
                    sinks,
                    ahead,
                    _distance_bias(op.bias),
                )
            case ops.Route(routing=r):
                choice = r.sigmoid, r.groups, r.top_groups, r.ranked_by, r.normalize, r.scale
                weighing = _vector(op.scales), op.epsilon
                return _native.RouteOp(x, _vector(op.bias), *choice, output, *weighing)
            case ops.Mixture():
                experts, f = [self._expert(each) for each in op.experts], op.activation
                function = (
                    _native.Activation[f]
                    if isinstance(f, str)
                    else _native.ClampedSwiglu(f.limit, f.alpha)
                )
                hidden = self._routed_rows(op, "hidden", op.hidden_width)
                results = self._routed_rows(op, "results", op.outputs[0].width)
                return _native.MixtureOp(x, inputs[1], experts, hidden, results, output, function)
            case ops.Convolve():
                taps, bias = _floats(op.weight.floats().T), _vector(op.bias)
                return _native.ConvolveOp(x, taps, self._states(op), output, bias, op.silu)
            case ops.Scan():
                sizes = op.heads.groups, op.heads.state_dim
                rule = _vector(op.decay_rate), _vector(op.step_bias), _vector(op.skip)
                return _native.ScanOp(
                    x, inputs[1], *sizes, *rule, *op.step_limits, self._states(op), output
                )
            case ops.DeltaRule(heads=h):
                keys = h.key_heads, h.key_dim, h.tiled
                decay = _vector(op.decay_rate), _vector(op.decay_bias)
                return _native.DeltaRuleOp(
                    x, inputs[1], inputs[2], *keys, *decay, self._states(op), output
                )
        raise NotImplementedError(f"the CPU back end has no {type(op).__name__} op")

    def _projection(self, projection: ops.Projection) -> _native.Projection:
        return _native.Projection(self._matrices[projection.matrix], _vector(projection.bias))

    def _expert(self, expert: ops.Expert) -> _native.Expert:
        gate, up, down = expert.projections
        first = self._projection(gate) if gate else None
        order = [] if up.matrix.input_order is None else up.matrix.input_order.tolist()
        return _native.Expert(first, self._projection(up), self._projection(down), order)

    def _buffer(self, value: Value) -> _native.Buffer:
        return _native.Buffer(self.arrays[value], _native.Rows[value.rows.name])

    def _states(self, op: ops.Recurrent) -> _native.Buffer:
        return _native.Buffer(self._storage.states[op], _native.Rows.TOKENS)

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


def _distance_bias(bias: Tensor | None) -> _native.Floats:
    """Each end is repeated for a vector's length, so that a load never needs a second clamp."""
    return _floats(np.pad(bias.floats(), [(0, 0), (LANES, LANES)], "edge") if bias else None)


def _norm(norm: ops.Normalization) -> _native.Norm:
    return _native.Norm(_vector(norm.weight), _vector(norm.bias), norm.eps, norm.centered)
