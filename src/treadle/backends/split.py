"""Runs a model's first layers on one back end, and the rest on the native kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Backend, Draw, Function, Inputs, RowInput, Storage, TokenLogprob
from treadle.graph import KvCache, Trace, Value, ops
from treadle.graph.sites import Site
from treadle.lora import WeightUpdate
from treadle.scheduling import Batch

if TYPE_CHECKING:
    from treadle.backends.torch.backend import TorchBackend
    from treadle.backends.torch.memory import TorchStorage

_ON_BOTH_SIDES = ops.Angles, ops.PositionScale, ops.Input  # cheaper to make again than to hand over


def count_layers(trace: Trace) -> int:
    """The number of layers, which is the most that `gpu_layers` can place."""
    return len(_mixers(trace.ops))


def _mixers(every: Sequence[ops.Op]) -> set[ops.Op]:
    """The one op of each layer that mixes tokens. A convolution that feeds a scan is not it."""
    found = [op for op in every if isinstance(op, ops.Attention | ops.Recurrent)]
    return {
        op
        for op, after in zip_longest(found, found[1:])
        if not (isinstance(op, ops.Convolve) and isinstance(after, ops.DeltaRule | ops.Scan))
    }


def split_trace(trace: Trace, layers: int) -> tuple[Trace, Trace]:
    """Cuts a trace after so many layers. The first part's outputs are inputs of the second.

    That is the hidden state and, in some models, a few more values.
    """
    every = _with_caches_apart(trace.ops, layers)
    last_read = {value: i for i, op in enumerate(every) for value in op.inputs}
    last_read |= dict.fromkeys(trace.outputs.values(), len(every))
    live: list[Value] = []
    cuts, seen, mixers = [], 0, _mixers(every)
    for i, op in enumerate(every):
        seen += op in mixers
        if not isinstance(op, _ON_BOTH_SIDES):
            live = [value for value in (*live, *op.outputs) if last_read.get(value, i) > i]
            if seen == layers:
                cuts.append((i + 1, live))
    cut, live = min(reversed(cuts), key=lambda each: len(each[1]))  # the last of the narrowest
    handed = {f"handed over {number}": value for number, value in enumerate(live)}
    inputs = [ops.Input((), (value,), name) for name, value in handed.items()]
    again = [
        op
        for op in every[:cut]
        if isinstance(op, ops.Input)  # both parts are given all of a request's inputs
        or (isinstance(op, _ON_BOTH_SIDES) and last_read.get(op.outputs[0], 0) >= cut)
    ]
    return Trace(tuple(every[:cut]), handed), replace(trace, ops=(*inputs, *again, *every[cut:]))


def _with_caches_apart(every: Sequence[ops.Op], layers: int) -> list[ops.Op]:
    """Where layers on both sides of the cut share a cache, gives the later ones a copy of it."""
    stored: dict[KvCache, tuple[Value, ...]] = {}  # the keys and values of the first side
    copies: dict[KvCache, KvCache] = {}
    result, seen, mixers = [], 0, _mixers(every)
    for op in every:
        seen += op in mixers
        if isinstance(op, ops.Attention):
            if seen <= layers:
                stored.setdefault(op.cache, op.inputs[1:])
            elif op.cache in stored:
                inputs = op.inputs if op.cache in copies else op.inputs + stored[op.cache]
                op = replace(
                    op, inputs=inputs, cache=copies.setdefault(op.cache, replace(op.cache))
                )
        result.append(op)
    return result


@dataclass(frozen=True)
class SplitStorage(Storage):
    """The caches of both parts as one. Its bytes are the first part's, and then the second's."""

    first: "TorchStorage"
    second: Storage

    def read_tokens(
        self, pages: Sequence[int], start: int, end: int, group: int = 0
    ) -> NDArray[np.uint8]:
        parts = self.first, self.second
        return np.concatenate([part.read_tokens(pages, start, end, group) for part in parts])

    def write_tokens(
        self, pages: Sequence[int], start: int, end: int, data: NDArray[np.uint8], group: int = 0
    ) -> None:
        size = (end - start) * self.first.token_bytes[group]
        self.first.write_tokens(pages, start, end, data[:size], group)
        self.second.write_tokens(pages, start, end, data[size:], group)

    def copy_page(self, source: int, target: int, tokens: int, group: int = 0) -> None:
        self.first.copy_page(source, target, tokens, group)
        self.second.copy_page(source, target, tokens, group)

    def trim(self, group: int, pages: int) -> None:
        self.first.trim(group, pages)
        self.second.trim(group, pages)

    def read_state(self, slot: int) -> NDArray[np.uint8] | None:
        states = [
            s for part in (self.first, self.second) if (s := part.read_state(slot)) is not None
        ]
        return np.concatenate(states) if states else None

    def write_state(self, slot: int, data: NDArray[np.uint8]) -> None:
        self.first.write_state(slot, data[: self.first.state_bytes])
        self.second.write_state(slot, data[self.first.state_bytes :])

    def copy_state(self, source: int, target: int) -> None:
        self.first.copy_state(source, target)
        self.second.copy_state(source, target)


class SplitBackend(Backend):
    """Runs the two parts of `split_trace`. They use the same page and slot numbers."""

    def __init__(self, first: "TorchBackend", second: Backend) -> None:
        self.first, self.second = first, second

    @property
    def caches(self) -> SplitStorage:
        return SplitStorage(self.first.caches, self.second.caches)

    def forward(self, batch: Batch, inputs: Inputs, abandon: Callable[[], bool]) -> bool:
        if not self.first.forward(batch, inputs, abandon):
            return False
        offsets = batch.row_offsets()
        handed = {name: self.first.output(name, range(offsets[-1])) for name in self.first.outputs}
        more = {
            row.request_id: {
                **inputs.get(row.request_id, {}),
                **{name: RowInput({row.start: rows[first:end]}) for name, rows in handed.items()},
            }
            for row, first, end in zip(batch.rows, offsets, offsets[1:], strict=False)
        }
        return self.second.forward(batch, more, abandon)

    def output(self, name: str, rows: range) -> NDArray[np.float32]:
        return self.second.output(name, rows)

    def set_logits(self, row: int, values: NDArray[np.float32]) -> None:
        self.second.set_logits(row, values)

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        return self.second.sample(draws)

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        return self.second.logprobs(rows, tokens, top)

    def function(self, trace: Trace, max_rows: int) -> Function:
        """Prepares the trace on the host, as the device is short of room."""
        return self.second.function(trace, max_rows)

    def load_adapter(self, updates: Mapping[Site, WeightUpdate]) -> Mapping[Site, object]:
        return {**self.first.load_adapter(updates), **self.second.load_adapter(updates)}

    def warmup(self) -> None:
        self.first.warmup()
