"""Turns a trace's ops into the structs that the native loop runs."""

from collections.abc import Mapping

import numpy as np

from treadle import _native
from treadle.backends.cpu.memory import KV_TYPES, cache_shape, reserve
from treadle.graph import Trace, Value, assign_buffers, ops
from treadle.scheduling import Limits
from treadle.weights import Tensor


class Lowering:
    def __init__(
        self, trace: Trace, matrices: Mapping[Tensor, _native.Matrix], limits: Limits, kv_type: str
    ) -> None:
        self._matrices, self._limits, self._kv_type = matrices, limits, kv_type
        owners = assign_buffers(trace)
        memory = {
            owner: reserve((limits.max_batch_tokens, owner.width), np.float32, dense=False)
            for owner in set(owners.values())
        }
        self.arrays = {value: memory[owner] for value, owner in owners.items()}

    def lower(self, op: ops.Op) -> object:
        inputs = [self._buffer(value) for value in op.inputs]
        outputs = [self._buffer(value) for value in op.outputs]
        match op:
            case ops.Embed():
                return _native.EmbedOp(self._matrices[op.table], outputs[0])
            case ops.Norm():
                return _native.NormOp(inputs[0], _norm(op.norm), outputs[0])
            case ops.Linear():
                norm = _norm(op.norm) if op.norm else None
                projections = [self._projection(each) for each in op.projections]
                residual = inputs[1] if len(inputs) > 1 else None
                return _native.LinearOp(inputs[0], norm, projections, op.gated, residual, outputs)
            case ops.Gate():
                return _native.GateOp(*inputs, *outputs)
            case ops.Add():
                return _native.AddOp(*inputs, *outputs)
            case ops.Select():
                return _native.SelectOp(*inputs, *outputs)
            case ops.Angles():
                frequencies = _native.Floats(op.rope.frequencies())
                return _native.AnglesOp(frequencies, op.rope.magnitude, outputs[0])
            case ops.Rotate():
                x, angles = inputs
                return _native.RopeOp(x, angles, op.head_dim, op.interleaved, outputs[0])
            case ops.Attention():
                query, key, value = inputs
                return _native.AttentionOp(query, key, value, self._cache(op), op.scale, outputs[0])
        raise NotImplementedError(f"the CPU back end has no {type(op).__name__} op")

    def _buffer(self, value: Value) -> _native.Buffer:
        return _native.Buffer(self.arrays[value], _native.Rows[value.rows.name])

    def _projection(self, projection: ops.Projection) -> _native.Projection:
        bias = _native.Floats(projection.bias.floats()) if projection.bias else _native.Floats()
        return _native.Projection(self._matrices[projection.matrix], bias)

    def _cache(self, op: ops.Attention) -> _native.KvCache:
        shape = cache_shape(op, self._limits.pool_tokens)
        return _native.KvCache(reserve(shape, KV_TYPES[self._kv_type], dense=False), op.head_dim)


def _norm(norm: ops.RmsNorm) -> _native.Norm:
    return _native.Norm(_native.Floats(norm.weight.floats()), norm.eps)
