"""Finds how to shift and scale a layer's keys so that rounding them into the cache loses little.

Biases can give all keys a common part tens of times larger than their differences. Subtracting it
lowers all of a query's scores alike, which leaves the softmax as it was. And the features of a q8_0
block share one step, which is too coarse for those that queries weigh most. Multiplying a key's
feature by what divides the query's changes no score. The offset is valid only while scores go
straight into the softmax: a soft cap or a sink would see it, so their keys are only scaled.

Both come from the weights alone, through the native kernels, so every load finds the same bits.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.backends.cpu.function import CpuFunction
from treadle.backends.cpu.program import Smoothing
from treadle.config import Rope
from treadle.graph import KvCache, Trace, Value, ops
from treadle.options.loading import KvTypes
from treadle.weights import Tensor

Floats = NDArray[np.float32]

_PROBES = 8  # made-up hidden states, each with its opposite
_MEAN_POSITION = 512
_FAR_POSITION = 16384  # the mean for variances, so that scales leave room for long contexts
_MAX_EXPONENT = 8  # of a scale


class _Source(NamedTuple):
    """Where queries or keys come from."""

    path: list[ops.Op]  # the norms and products that lead to them from the hidden state
    rope: Rope | None


def smooth_keys(
    trace: Trace,
    kv_types: KvTypes,
    cpu: _native.Cpu | int = 1,
    matrices: Mapping[Tensor, _native.Matrix] | None = None,
) -> dict[KvCache, Smoothing]:
    """The smoothing of each cache that gains by it, which every layer that attends to it uses.

    `matrices` are the trace's, if they are prepared.
    """

    def probe(source: _Source, cache: KvCache) -> Floats:
        """Queries or keys before rotation: [probes, KV heads, heads that share one, features]."""
        [hidden] = source.path[0].inputs
        part = Trace(
            (ops.Input((), (hidden,)), *source.path), {"heads": source.path[-1].outputs[0]}
        )
        function = CpuFunction(part, 2 * _PROBES, cpu=cpu, mmap=True, matrices=matrices)
        return function(_probes(hidden.width)).reshape(
            2 * _PROBES, cache.kv_heads, -1, cache.head_dim
        )

    makers = {value: op for op in trace.ops for value in op.outputs}
    attentions = [op for op in trace.ops if isinstance(op, ops.Attention)]
    unshiftable = {op.cache for op in attentions if op.soft_cap or op.sinks}
    found: dict[KvCache, Smoothing] = {}
    for op in attentions:
        # Only an op that stores has keys. A latent is also the value, so it must stay as it is.
        if not (op.causal and len(op.inputs) == 3):
            continue
        query, key = (_source(value, op, makers) for value in op.inputs[:2])
        is_scaled = kv_types.keys == "q8_0" and query.path and key.path
        if not (is_scaled or (op.cache not in unshiftable and any(map(_has_bias, key.path)))):
            continue
        offset, spread = _key_moments(probe(key, op.cache), key.rope)
        if op.cache in unshiftable:
            offset, spread = np.zeros_like(offset), spread + offset * offset
        scale = None
        if is_scaled:
            scale = _balance(_mean(probe(query, op.cache) ** 2), spread, key.rope).ravel()
        found[op.cache] = Smoothing(offset.ravel(), scale)
    return found


def _source(value: Value, attention: ops.Attention, makers: Mapping[Value, ops.Op]) -> _Source:
    op = makers[value]
    if isinstance(op, ops.Rotate) and op.head_dim == attention.cache.head_dim:
        angles = makers[op.inputs[1]]
        if isinstance(angles, ops.Angles):
            return _Source(_path_to(op.inputs[0], makers), angles.rope)
    return _Source(_path_to(value, makers), None)


def _path_to(value: Value, makers: Mapping[Value, ops.Op]) -> list[ops.Op]:
    op = makers[value]
    if (
        not isinstance(op, ops.Linear | ops.Norm | ops.Columns | ops.Arithmetic)
        or len(op.inputs) > 1
    ):
        return []
    if isinstance(op, ops.Linear) and not op.gate:
        op = replace(op, outputs=(value,), projections=(op.projections[op.outputs.index(value)],))
    return [*_path_to(op.inputs[0], makers), op]


def _has_bias(op: ops.Op) -> bool:
    if isinstance(op, ops.Linear):
        return any(part and part.bias for part in (op.norm, *op.projections))
    if isinstance(op, ops.Arithmetic):
        return op.operator in ("add", "subtract")
    return isinstance(op, ops.Norm) and op.norm.bias is not None


def _probes(width: int) -> Floats:
    """Rows of fixed random signs. Between opposite rows, all but the biases' part cancels."""
    noise = np.frombuffer(hashlib.shake_128().digest(_PROBES * width), np.int8)
    signs = np.where(noise < 0, -1, 1).astype(np.float32).reshape(_PROBES, 1, width)
    return np.concatenate([signs, -signs], 1).reshape(-1, width)


def _mean(rows: Floats) -> Floats:
    """The mean of probed heads, [KV heads, features]. It is summed in order on any processor."""
    terms = rows.swapaxes(1, 2).reshape(-1, rows.shape[1], rows.shape[3])
    mean: Floats = np.cumsum(terms, 0)[-1] / np.float32(len(terms))
    return mean


def _pairs(heads: Floats, rope: Rope) -> list[Floats]:
    """Views of the first and of the second feature of each pair that turns."""
    turning = heads[:, : rope.dims]
    return [turning[:, ::2], turning[:, 1::2]] if rope.interleaved else np.split(turning, 2, 1)


def _key_moments(keys: Floats, rope: Rope | None) -> tuple[Floats, Floats]:
    """The mean of the rotated keys, and their variance: [KV heads, features] each.

    Over exponentially distributed positions p, the mean of exp(iwp) is 1 / (1 - iw * mean p). So a
    pair that turns slowly keeps its mean, and one that turns fast has it as variance instead.
    """
    mean = _mean(keys)
    variance = _mean((keys - mean[:, None]) ** 2)
    if rope:
        angle = rope.frequencies() * np.float32(_MEAN_POSITION)
        kept = 1 / (1 + angle * angle)
        cos, sin = kept * np.float32(rope.magnitude), kept * angle * np.float32(rope.magnitude)
        lost = 1 - 1 / (1 + (rope.frequencies() * np.float32(_FAR_POSITION)) ** 2)
        x, y = _pairs(mean, rope)
        for each in _pairs(variance, rope):
            each += (x * x + y * y) * lost / 2
        x[:], y[:] = x * cos - y * sin, x * sin + y * cos
    return mean, variance


def _balance(queries: Floats, keys: Floats, rope: Rope | None) -> Floats:
    """From mean squares, scales that make each feature as large in the keys as in the queries.

    They are powers of two, which round nothing, and a pair that turns shares one.
    """
    if rope:
        for x, y in (_pairs(queries, rope), _pairs(keys, rope)):
            x[:] = y[:] = (x + y) / 2
    exponent = (np.frexp(queries)[1] - np.frexp(keys)[1] + 2) // 4
    scale: Floats = np.ldexp(np.float32(1), np.clip(exponent, -_MAX_EXPONENT, _MAX_EXPONENT))
    return scale
