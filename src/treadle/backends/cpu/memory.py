"""The memory that a model needs on the CPU: how much, and where it comes from."""

import contextlib
import math
import mmap
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.backends import Footprint, KvTypes
from treadle.errors import ModelError, ResourceError
from treadle.graph import Trace, assign_buffers, ops
from treadle.weights import Tensor

LANES = 16  # cache positions are stored, and some features padded, in whole vectors

_Scalar = TypeVar("_Scalar", bound=np.generic)
CacheLayout = tuple[int, int, _native.CacheType, _native.CacheType | None]


def footprint(trace: Trace, kv_types: KvTypes) -> Footprint:
    buffers = sum(value.width for value in set(assign_buffers(trace).values()))
    scratch = max(_scratch_width(op) for op in trace.ops)
    attentions = [op for op in trace.ops if isinstance(op, ops.Attention)]
    return Footprint(
        weights=sum(packed_bytes(matrix) for matrix in set(trace.matrices())),
        per_batch_token=4 * (buffers + scratch),
        per_cached_token=sum(token_bytes(op, kv_types) for op in attentions),
        per_state=4 * sum(state_width(op) for op in trace.ops),
    )


def _scratch_width(op: ops.Op) -> int:
    """Floats for each row: a product's encoded input and, for experts, what each of them gives."""
    if isinstance(op, ops.Mixture):
        x, routes = op.inputs
        return routes.width * (x.width + op.experts[0].gate.shape[0])
    return op.inputs[0].width if isinstance(op, ops.Linear | ops.HeadLinear) else 0


def cache_layout(op: ops.Attention, kv_types: KvTypes) -> CacheLayout:
    _check_limit("an attention head's size", op.head_dim, _native.MAX_HEAD_DIM)
    keys, values = (_native.CacheType[name] for name in kv_types)
    return op.head_dim, op.value_dim, keys, values if len(op.inputs) == 3 else None


def token_bytes(op: ops.Attention, kv_types: KvTypes) -> int:
    return op.kv_heads * _native.slot_bytes(*cache_layout(op, kv_types))


def state_width(op: ops.Op) -> int:
    """The floats that an op keeps for each sequence."""
    if isinstance(op, ops.Convolve):
        channels, taps = op.weight.shape
        return channels * (taps - 1)
    if isinstance(op, ops.DeltaRule):
        h = op.heads
        _check_limit("a recurrent head's size", max(h.key_dim, h.value_dim), _native.MAX_DELTA_DIM)
        return h.value_heads * h.key_dim * -(-h.value_dim // LANES) * LANES
    if isinstance(op, ops.Route):
        _check_limit("the number of experts", op.inputs[0].width, _native.MAX_EXPERTS)
    return 0


def packed_bytes(matrix: Tensor) -> int:
    _check_limit(f"a side of tensor {matrix.name}", max(matrix.shape), _native.MAX_SIDE)
    return _native.packed_bytes(matrix.type.name, *matrix.shape)


def _check_limit(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ModelError(f"{what} is {size:,}; the limit is {limit:,}")


def reserve(shape: tuple[int, ...], dtype: type[_Scalar], *, dense: bool) -> NDArray[_Scalar]:
    """A page-aligned array of zeros that takes memory only where it is touched.

    A dense array will be used whole, so it asks for huge pages. Any other must not get them.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise ResourceError(f"cannot reserve {size / 2**20:,.0f} MiB of memory: {error}") from None
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
        memory.madvise(mmap.MADV_HUGEPAGE if dense else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape)
