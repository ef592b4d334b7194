"""A model's memory on a device: how much it needs, and its KV pages and recurrent states."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends import Footprint, Storage, group_by_window, slots_of
from treadle.backends.cpu.memory import reserve
from treadle.backends.torch import sampling
from treadle.backends.torch.devices import DTYPES, upload, working_on
from treadle.backends.torch.kernels import KvPages, new_states
from treadle.backends.torch.kernels.matrices import matrix_bytes
from treadle.backends.torch.settings import TorchSettings
from treadle.graph import KvCache, Trace, assign_buffers, ops
from treadle.graph.prediction import predictor_caches, programs
from treadle.options.loading import KvTypes
from treadle.scheduling import Limits

_KERNEL_SCRATCH = 256 << 20
_ALIGNMENT = 16  # bytes, which Triton needs to load whole vectors
_COPYING = "a copy of cached tokens", "lower swap_mib or kv_cache_share"


def footprint(trace: Trace, settings: TorchSettings) -> Footprint:
    """What a trace needs on the device, apart from `scratch_bytes`."""
    dtype = DTYPES[settings.dtype]
    outputs = {value for each in programs(trace) for value in each.outputs.values()}
    values = {value for each in programs(trace) for value in assign_buffers(each).values()}
    routed = [
        op.inputs[1].width * (op.inputs[0].width + op.hidden_width)
        for op in trace.ops
        if isinstance(op, ops.Mixture)
    ]
    widths = sum(value.width for value in values - outputs) + max(routed, default=0)
    floats = sum(value.width for value in (*outputs, *trace.inputs.values()))
    return Footprint(
        weights=sum(matrix_bytes(matrix, dtype) for matrix in set(trace.matrices())),
        # Twice the activations, since graphs have a pool of their own.
        per_batch_token=2 * dtype.itemsize * widths + 4 * floats,
        cache_groups=group_by_window(
            (cache.window, token_bytes(cache, settings.kv_types)) for cache in trace.caches
        ),
        per_state=4 * sum(math.prod(op.state_shape) for op in trace.states),
        predictor_token_bytes=sum(
            token_bytes(cache, settings.kv_types) for cache in predictor_caches(trace)
        ),
    )


def scratch_bytes(trace: Trace, settings: TorchSettings, max_active: int) -> int:
    """What does not grow with a step's tokens: for the kernels, the sampler and graphs' logits."""
    sampler = min(max_active, sampling.ROWS_AT_ONCE) * sampling.SCRATCH_BYTES
    graphs = 8 * max_active if settings.decode_graphs or settings.prefill_graphs else 0
    return _KERNEL_SCRATCH + (sampler + graphs) * trace.result.width


def token_bytes(cache: KvCache, kv_types: KvTypes) -> int:
    """The keys and values of one token in one cache."""
    return sum(each.nbytes for each in _one_slot(cache, kv_types).tensors)


class TorchStorage(Storage):
    """Caches and states are in the order of the trace, so they suit any trace of the same shape.

    Two cache groups share one block of memory, which the first fills from the bottom and the second
    from the top. The scheduler keeps each group's pages dense, so the two never meet.
    """

    def __init__(self, trace: Trace, limits: Limits, settings: TorchSettings) -> None:
        self._device, self._page_size = torch.device(settings.device), limits.page_size
        self.groups = [limits.group_of(cache.window) for cache in trace.caches]
        self._top: int | None = None  # where the second group has its page 0, if it counts down
        slots = [_one_slot(cache, settings.kv_types) for cache in trace.caches]
        with working_on(self._device, "the KV pool", "lower kv_cache_mib or kv_cache_share"):
            is_shared = len(limits.groups) == len(set(self.groups)) == 2
            caches = self._share(slots, limits) if is_shared else self._allocate(slots, limits)
            self.kv = [each._replace(page_size=limits.page_size) for each in caches]
            self.states = [
                new_states(op, max(limits.state_slots, 1), self._device) for op in trace.states
            ]
            # All of it again, as [slots, bytes].
            self._token_rows: list[list[torch.Tensor]] = [[] for _ in limits.groups]
            for pages, group in zip(self.kv, self.groups, strict=True):
                self._token_rows[group] += map(_bytes, pages.tensors)
            self._state_rows = [_bytes(each) for each in self.states]
        self.token_bytes = [sum(rows.shape[1] for rows in each) for each in self._token_rows]
        self.state_bytes = sum(rows.shape[1] for rows in self._state_rows)

    def locate(self, pages: NDArray[Any], group: int) -> NDArray[Any]:
        """Where the pages that the scheduler has numbered lie in a group's tensors."""
        return self._top - pages if group and self._top is not None else pages

    def read_tokens(
        self, pages: Sequence[int], start: int, end: int, group: int = 0
    ) -> NDArray[np.uint8]:
        return self._read(self._token_rows[group], self._slots(pages, start, end, group))

    def write_tokens(
        self, pages: Sequence[int], start: int, end: int, data: NDArray[np.uint8], group: int = 0
    ) -> None:
        self._write(self._token_rows[group], self._slots(pages, start, end, group), data)

    def copy_page(self, source: int, target: int, tokens: int, group: int = 0) -> None:
        first, to = self.locate(np.array([source, target]), group) * self._page_size
        with working_on(self._device, *_COPYING):
            for rows in self._token_rows[group]:
                rows[to : to + tokens] = rows[first : first + tokens]

    def read_state(self, slot: int) -> NDArray[np.uint8] | None:
        return self._read(self._state_rows, np.array([slot])) if self.states else None

    def write_state(self, slot: int, data: NDArray[np.uint8]) -> None:
        self._write(self._state_rows, np.array([slot]), data)

    def copy_state(self, source: int, target: int) -> None:
        with working_on(self._device, *_COPYING):
            for states in self.states:
                states[target] = states[source]

    def _allocate(self, slots: list[KvPages], limits: Limits) -> list[KvPages]:
        """Gives each cache memory of its own, for its group's pages and a spare one."""

        def grown(slot: KvPages, count: int) -> KvPages:
            return slot.map(lambda x: _typed(self._zeros(count * x.nbytes).view(count, -1), x))

        return [
            grown(slot, (limits.group_pages(group) + 1) * self._page_size)
            for slot, group in zip(slots, self.groups, strict=True)
        ]

    def _share(self, slots: list[KvPages], limits: Limits) -> list[KvPages]:
        """Views one block for each group as [slots, bytes], and gives each cache some columns."""
        widths = [0, 0]  # bytes of a slot
        for slot, group in zip(slots, self.groups, strict=True):
            widths[group] += sum(_aligned(each.nbytes) for each in slot.tensors)
        # The groups take most when one has the whole budget. A page more covers the rounding.
        page_bytes = [width * self._page_size for width in widths]
        used = max((limits.group_pages(g) + 1) * size for g, size in enumerate(page_bytes))
        self._top = -(-used // page_bytes[1]) - 1
        block = self._zeros((self._top + 1) * page_bytes[1] + 2 * max(widths))  # and spare slots
        free = [block[: len(block) // width * width].view(-1, width) for width in widths]

        def take(one: torch.Tensor, group: int) -> torch.Tensor:
            rows, free[group] = free[group], free[group][:, _aligned(one.nbytes) :]
            return _typed(rows[:, : one.nbytes], one)

        return [
            slot.map(partial(take, group=group))
            for slot, group in zip(slots, self.groups, strict=True)
        ]

    def _zeros(self, size: int) -> torch.Tensor:
        """Bytes that, on the host, take memory only where they are touched."""
        if self._device.type == "cpu":
            return torch.from_numpy(reserve((size,), np.uint8, dense=False))
        return torch.zeros(size, dtype=torch.uint8, device=self._device)

    def _slots(self, pages: Sequence[int], start: int, end: int, group: int) -> NDArray[np.int64]:
        located = self.locate(np.array(pages), group).tolist()
        return slots_of(located, start, end, self._page_size).astype(np.int64)

    def _read(self, tables: list[torch.Tensor], slots: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Copies into pinned memory, a layer at a time so that the device needs little room."""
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


def _typed(rows: torch.Tensor, slot: torch.Tensor) -> torch.Tensor:
    """Rows of bytes, as rows with the type and shape of a slot."""
    return torch.unflatten(rows.view(slot.dtype), 1, slot.shape[1:])


def _one_slot(cache: KvCache, kv_types: KvTypes) -> KvPages:
    """The shapes and types of one token's keys and values, with no memory."""
    return KvPages.new(cache, kv_types, 0, 1, torch.device("meta"))


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
