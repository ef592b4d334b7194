"""What a model remembers between steps, on the device: KV pages and recurrent states."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends.cpu.memory import reserve
from treadle.backends.torch.devices import working_on
from treadle.backends.torch.kernels import KvCache, new_states
from treadle.backends.torch.kernels.caches import Pool
from treadle.backends.torch.settings import Settings
from treadle.backends.torch.transfers import upload
from treadle.graph import Trace, ops
from treadle.scheduling import Limits

_COPYING = "a copy of cached tokens", "lower swap_mib or kv_cache_share"


class Caches:
    """In the order of the ops that use them, so that they suit any trace of the same shape."""

    def __init__(self, trace: Trace, limits: Limits, settings: Settings) -> None:
        self._device, self._page_size = torch.device(settings.device), limits.page_size
        with working_on(self._device, "the KV pool", "lower kv_cache_mib or kv_cache_share"):
            self.kv = [
                self._new_cache(op, limits, settings)
                for op in trace.ops
                if isinstance(op, ops.Attention) and op.causal
            ]
            self.states = [
                new_states(op, max(limits.state_slots, 1), self._device)
                for op in trace.ops
                if isinstance(op, ops.Convolve | ops.DeltaRule)
            ]
            # All of it again, as [slots, bytes].
            self._token_rows = [_bytes(each) for cache in self.kv for each in cache.tensors]
            self._state_rows = [_bytes(each) for each in self.states]

    def read_tokens(self, pages: Sequence[int], start: int, end: int) -> NDArray[np.uint8]:
        return self._read(self._token_rows, self._slots(pages, start, end))

    def write_tokens(
        self, pages: Sequence[int], start: int, end: int, data: NDArray[np.uint8]
    ) -> None:
        self._write(self._token_rows, self._slots(pages, start, end), data)

    def copy_page(self, source: int, target: int, tokens: int) -> None:
        first, to = source * self._page_size, target * self._page_size
        with working_on(self._device, *_COPYING):
            for rows in self._token_rows:
                rows[to : to + tokens] = rows[first : first + tokens]

    def read_state(self, slot: int) -> NDArray[np.uint8] | None:
        return self._read(self._state_rows, np.array([slot])) if self.states else None

    def write_state(self, slot: int, data: NDArray[np.uint8]) -> None:
        self._write(self._state_rows, np.array([slot]), data)

    def copy_state(self, source: int, target: int) -> None:
        with working_on(self._device, *_COPYING):
            for states in self.states:
                states[target] = states[source]

    def _new_cache(self, op: ops.Attention, limits: Limits, settings: Settings) -> KvCache:
        sizes = op, settings.kv_types, limits.pages, limits.page_size
        if self._device.type != "cpu":
            return KvCache.new(*sizes, self._device)
        cache = KvCache.new(*sizes, torch.device("meta"))
        values = _reserved(cache.values) if cache.values else None
        return cache._replace(keys=_reserved(cache.keys), values=values)

    def _slots(self, pages: Sequence[int], start: int, end: int) -> NDArray[np.int64]:
        page, offset = np.divmod(np.arange(start, end), self._page_size)
        return np.array(np.array(pages)[page] * self._page_size + offset, np.int64)

    def _read(self, tables: list[torch.Tensor], slots: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Into pinned memory, a layer at a time so that the device needs little room for it."""
        sizes, is_cuda = [len(slots) * t.shape[1] for t in tables], self._device.type == "cuda"
        with working_on(self._device, *_COPYING):
            data = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
            places = upload(slots, self._device)
            for table, part in zip(tables, data.split_with_sizes(sizes), strict=True):
                part.copy_(table.index_select(0, places).flatten(), non_blocking=is_cuda)
            if is_cuda:
                torch.cuda.current_stream().synchronize()
        return data.numpy()

    def _write(
        self, tables: list[torch.Tensor], slots: NDArray[np.int64], data: NDArray[np.uint8]
    ) -> None:
        sizes = [len(slots) * table.shape[1] for table in tables]
        parts = torch.from_numpy(np.require(data, requirements="W")).split_with_sizes(sizes)
        with working_on(self._device, *_COPYING):
            places = upload(slots, self._device)
            for table, part in zip(tables, parts, strict=True):
                # The copy must wait, since the caller may free its bytes at once.
                table[places] = part.to(self._device).view(len(slots), table.shape[1])


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(1).view(torch.uint8)


def _reserved(pool: Pool) -> Pool:
    """Zeros of the same shapes, which take the host's memory only where they are touched."""

    def like(tensor: torch.Tensor) -> torch.Tensor:
        memory = torch.from_numpy(reserve((tensor.nbytes,), np.uint8, dense=False))
        return memory.view(tensor.dtype).view(tensor.shape)

    return Pool(like(pool.data), None if pool.scales is None else like(pool.scales))
