"""The memory that a model needs on the CPU: how much, and where it comes from."""

import contextlib
import math
import mmap
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.errors import ModelError, ResourceError
from treadle.graph import Trace, assign_buffers, ops
from treadle.weights import Tensor

KV_TYPES: dict[str, type[np.floating]] = {"f16": np.float16, "f32": np.float32}
TILE_SLOTS = 16  # the cache positions that are stored together, whatever the page size

_Scalar = TypeVar("_Scalar", bound=np.generic)


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    per_batch_token: int  # activations and logits
    per_cached_token: int  # keys and values


def footprint(trace: Trace, kv_type: str) -> Footprint:
    widths = [value.width for value in set(assign_buffers(trace).values())]
    encoded = max(op.inputs[0].width for op in trace.ops if isinstance(op, ops.Linear))
    cached = sum(
        math.prod(cache_shape(op, TILE_SLOTS)) for op in trace.ops if isinstance(op, ops.Attention)
    )
    return Footprint(
        weights=sum(packed_bytes(matrix) for matrix in set(trace.matrices())),
        per_batch_token=4 * (sum(widths) + encoded),
        per_cached_token=cached * np.dtype(KV_TYPES[kv_type]).itemsize // TILE_SLOTS,
    )


def cache_shape(op: ops.Attention, slots: int) -> tuple[int, int, int]:
    if op.head_dim > _native.MAX_HEAD_DIM:
        raise ModelError(f"heads of size {op.head_dim} exceed the limit of {_native.MAX_HEAD_DIM}")
    return op.kv_heads, -(-slots // TILE_SLOTS), _native.tile_elements(op.head_dim)


def packed_bytes(matrix: Tensor) -> int:
    if max(matrix.shape) > _native.MAX_SIDE:
        raise ModelError(
            f"tensor {matrix.name} has shape {list(matrix.shape)}; "
            f"the limit for a side is {_native.MAX_SIDE}"
        )
    return _native.packed_bytes(matrix.type.name, *matrix.shape)


def reserve(shape: tuple[int, ...], dtype: type[_Scalar], *, dense: bool) -> NDArray[_Scalar]:
    """A page-aligned array of zeros that takes memory only where it is touched.

    A dense array will be used whole, so it asks for huge pages. Any other must not get them.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise ResourceError(f"cannot reserve {size / 2**20:,.0f} MiB of memory: {error}") from None
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
        memory.madvise(mmap.MADV_HUGEPAGE if dense else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
