"""What a model remembers between steps: KV pages and recurrent states."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.backends import KvTypes
from treadle.backends.cpu.memory import LANES, cache_layout, reserve, state_width, token_bytes
from treadle.graph import Trace, ops
from treadle.scheduling import Limits


class Caches:
    def __init__(self, trace: Trace, limits: Limits, kv_types: KvTypes) -> None:
        self._page_size = limits.page_size
        self.kv: dict[ops.Op, _native.KvCache] = {}
        self._token_bytes: list[int] = []
        transient: dict[object, _native.KvCache] = {}
        for op in trace.ops:
            if not isinstance(op, ops.Attention):
                continue
            layout, size = cache_layout(op, kv_types), token_bytes(op, kv_types)
            # An op that is not causal keeps nothing, so all of its kind share one cache.
            kind = op if op.causal else (op.kv_heads, layout)
            if kind not in transient:
                shape = op.kv_heads, -(-limits.pool_tokens // LANES), size // op.kv_heads * LANES
                transient[kind] = _native.KvCache(reserve(shape, np.uint8, dense=False), *layout)
            self.kv[op] = transient[kind]
            self._token_bytes.append(size)

        self.states = {
            op: reserve((max(limits.state_slots, 1), state_width(op)), np.float32, dense=False)
            for op in trace.ops
            if isinstance(op, ops.Convolve | ops.DeltaRule)
        }

    def read_tokens(self, pages: Sequence[int], start: int, end: int) -> NDArray[np.uint8]:
        slots, count = self._slots(pages, start, end), end - start
        data = np.empty(count * sum(self._token_bytes), np.uint8)
        for cache, part in zip(self.kv.values(), self._layers(data, count), strict=True):
            cache.read(slots, part)
        return data

    def write_tokens(
        self, pages: Sequence[int], start: int, end: int, data: NDArray[np.uint8]
    ) -> None:
        slots, count = self._slots(pages, start, end), end - start
        for cache, part in zip(self.kv.values(), self._layers(data, count), strict=True):
            cache.write(slots, part)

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

    def _slots(self, pages: Sequence[int], start: int, end: int) -> NDArray[np.int32]:
        page, offset = np.divmod(np.arange(start, end), self._page_size)
        return np.array(np.array(pages)[page] * self._page_size + offset, np.int32)

    def _layers(self, data: NDArray[np.uint8], count: int) -> list[NDArray[np.uint8]]:
        ends = np.cumsum(self._token_bytes, dtype=int) * count
        return np.split(data, ends)[:-1]
