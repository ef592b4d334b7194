"""A model's memory on the CPU: how much it needs, and its KV pages and recurrent states."""

import contextlib
import math
import mmap
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.backends import Footprint, Storage, group_by_window, slots_of
from treadle.errors import ModelError, ResourceError
from treadle.graph import KvCache, Trace, assign_buffers, ops
from treadle.graph.passes import narrow_shared_attention
from treadle.graph.prediction import predictor_caches, programs
from treadle.options.loading import KvTypes
from treadle.scheduling import Limits
from treadle.weights import Tensor

LANES = 16  # cache positions are stored, and some features padded, in whole vectors

# Elsewhere than on Linux, MADV_DONTNEED keeps the contents, and so frees nothing.
_RELEASE = mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE
_Scalar = TypeVar("_Scalar", bound=np.generic)
_CacheLayout = tuple[int, int, _native.CacheType, _native.CacheType | None]


def footprint(trace: Trace, kv_types: KvTypes) -> Footprint:
    """What a trace needs on the native kernels. Sizes beyond their limits are an error."""
    trace = narrow_shared_attention(trace)
    for op in trace.ops:
        if isinstance(op, ops.Route):
            _check_limit("the number of experts", op.inputs[0].width, _native.MAX_EXPERTS)
    owners = {value for each in programs(trace) for value in assign_buffers(each).values()}
    buffers = sum(value.width for value in owners)
    scratch = sum(max(map(_scratch_width, each.ops)) for each in programs(trace))
    transient = set(_transient_caches(trace).values())
    widened = None if trace.is_causal else "Q8_0"  # a text encoder holds it as int16
    return Footprint(
        weights=sum(
            2 * math.prod(matrix.shape) if matrix.type.name == widened else packed_bytes(matrix)
            for matrix in set(trace.matrices())
        ),
        per_batch_token=4 * (buffers + scratch) + sum(_token_bytes(c, kv_types) for c in transient),
        cache_groups=group_by_window((c.window, _token_bytes(c, kv_types)) for c in trace.caches),
        per_state=4 * sum(map(_state_width, trace.states)),
        predictor_token_bytes=sum(_token_bytes(c, kv_types) for c in predictor_caches(trace)),
    )


class CpuStorage(Storage):
    """Each cache has room for its group's most pages, and takes memory only where it is touched.

    Attention that is not causal needs its keys and values for one op only. They have a block table
    of their own, after the scheduler's.
    """

    def __init__(self, trace: Trace, limits: Limits, kv_types: KvTypes) -> None:
        self._page_size, self._kv_types = limits.page_size, kv_types
        self.pages = [limits.group_pages(group) for group in range(len(limits.groups))]
        self.kv: dict[KvCache, tuple[_native.KvCache, int]] = {}  # each with its table's number
        self._memory: dict[KvCache, NDArray[np.uint8]] = {}  # [KV heads, tiles, bytes]
        self._groups: list[list[KvCache]] = [[] for _ in self.pages]
        for cache in trace.caches:
            self._groups[group := limits.group_of(cache.window)].append(cache)
            self._allocate(cache, group)
        if transient := _transient_caches(trace):
            sequences = min(limits.max_active, limits.max_batch_tokens)
            self.pages.append(limits.pages_for(limits.max_batch_tokens) + sequences - 1)
            for cache in set(transient.values()):
                self._allocate(cache, len(self._groups))
            self.kv |= {cache: self.kv[shared] for cache, shared in transient.items()}
        self.states = {
            op: reserve((max(limits.state_slots, 1), _state_width(op)), np.float32, dense=False)
            for op in trace.states
        }

    def read_tokens(
        self, pages: Sequence[int], start: int, end: int, group: int = 0
    ) -> NDArray[np.uint8]:
        slots = slots_of(pages, start, end, self._page_size)
        size = sum(_token_bytes(cache, self._kv_types) for cache in self._groups[group])
        data = np.empty(len(slots) * size, np.uint8)
        for cache, part in self._by_cache(data, len(slots), group):
            cache.read(slots, part)
        return data

    def write_tokens(
        self, pages: Sequence[int], start: int, end: int, data: NDArray[np.uint8], group: int = 0
    ) -> None:
        slots = slots_of(pages, start, end, self._page_size)
        for cache, part in self._by_cache(data, len(slots), group):
            cache.write(slots, part)

    def trim(self, group: int, pages: int) -> None:
        tiles = -(-pages * self._page_size // LANES)
        for cache in self._groups[group]:
            _release_tails(self._memory[cache], tiles)

    def read_state(self, slot: int) -> NDArray[np.uint8] | None:
        if not self.states:
            return None
        return np.concatenate([states[slot] for states in self.states.values()]).view(np.uint8)

    def write_state(self, slot: int, data: NDArray[np.uint8]) -> None:
        floats = data.view(np.float32)
        for states in self.states.values():
            states[slot], floats = floats[: states.shape[1]], floats[states.shape[1] :]

    def copy_state(self, source: int, target: int) -> None:
        for states in self.states.values():
            states[target] = states[source]

    def _allocate(self, cache: KvCache, table: int) -> None:
        layout = _cache_layout(cache, self._kv_types)
        tiles = -(-self.pages[table] * self._page_size // LANES)
        shape = cache.kv_heads, tiles, LANES * _native.slot_bytes(*layout)
        self._memory[cache] = reserve(shape, np.uint8, dense=False)
        self.kv[cache] = _native.KvCache(self._memory[cache], *layout), table

    def _by_cache(
        self, data: NDArray[np.uint8], tokens: int, group: int
    ) -> Iterator[tuple[_native.KvCache, NDArray[np.uint8]]]:
        """Each cache of a group, with its part of the bytes of so many tokens."""
        for cache in self._groups[group]:
            size = tokens * _token_bytes(cache, self._kv_types)
            yield self.kv[cache][0], data[:size]
            data = data[size:]


def _transient_caches(trace: Trace) -> dict[KvCache, KvCache]:
    """Maps the cache of each attention that is not causal to the first one of the same shape."""
    firsts: dict[tuple[int, int], KvCache] = {}
    return {
        op.cache: firsts.setdefault((op.cache.kv_heads, op.cache.head_dim), op.cache)
        for op in trace.ops
        if isinstance(op, ops.Attention) and not op.causal
    }


def _scratch_width(op: ops.Op) -> int:
    """Floats for each row: a product's encoded input and, for experts, what each of them gives."""
    if isinstance(op, ops.Mixture):
        x, routes = op.inputs
        return routes.width * (x.width + op.hidden_width)
    return op.inputs[0].width if isinstance(op, ops.Linear | ops.HeadLinear) else 0


def _cache_layout(cache: KvCache, kv_types: KvTypes) -> _CacheLayout:
    _check_limit("an attention head's size", cache.head_dim, _native.MAX_HEAD_DIM)
    keys, values = (_native.CacheType[name] for name in kv_types)
    return cache.head_dim, cache.value_dim, keys, None if cache.latent_dim else values


def _token_bytes(cache: KvCache, kv_types: KvTypes) -> int:
    return cache.kv_heads * _native.slot_bytes(*_cache_layout(cache, kv_types))


def _state_width(op: ops.Recurrent) -> int:
    """The floats that an op keeps for each sequence."""
    if isinstance(op, ops.Convolve):
        return math.prod(op.state_shape)
    heads, key_dim, value_dim = op.state_shape
    _check_limit("a recurrent head's size", max(key_dim, value_dim), _native.MAX_DELTA_DIM)
    return heads * key_dim * -(-value_dim // LANES) * LANES


def packed_bytes(matrix: Tensor) -> int:
    """The size of a matrix once it is repacked for the kernels."""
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
    return np.ndarray(shape, dtype, memory)


def _release_tails(array: NDArray[np.uint8], start: int) -> None:
    """Gives the system back the whole pages in `array[:, start:]`. The array is from `reserve`."""
    (outer, inner, _), page = array.strides, mmap.PAGESIZE
    for i in range(len(array)):
        first, end = -(-(i * outer + start * inner) // page) * page, (i + 1) * outer // page * page
        if first < end:
            cast(mmap.mmap, array.base).madvise(_RELEASE, first, end - first)
