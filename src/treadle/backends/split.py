"""Runs a model's first layers on one back end, and the rest on the native kernels."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle.backends import (
    Backend,
    DeviceBackend,
    Draw,
    Footprint,
    Function,
    Media,
    Storage,
    TokenLogprob,
)
from treadle.errors import ModelError
from treadle.graph import Trace, Value, ops
from treadle.scheduling import Batch

_FROM_ZERO = np.zeros((3, 1), np.int32)  # positions that simply count up


def count_layers(trace: Trace) -> int:
    """A layer is known by its one op that mixes tokens."""
    return sum(isinstance(op, ops.Attention | ops.DeltaRule) for op in trace.ops)


def split_trace(trace: Trace, layers: int) -> tuple[Trace, Trace]:
    """The first ends with the hidden state after so many layers, and the second starts from it."""
    last_read = {value: i for i, op in enumerate(trace.ops) for value in op.inputs}
    live: set[Value] = set()
    cut, mixers = None, 0
    for i, op in enumerate(trace.ops):
        mixers += isinstance(op, ops.Attention | ops.DeltaRule)
        if mixers > layers:
            break
        if not isinstance(op, ops.Angles):  # each side computes its own
            live = {value for value in (*live, *op.outputs) if last_read.get(value, i) > i}
            if mixers == layers and live == {op.outputs[0]}:
                cut = i + 1
    if cut is None:
        raise ModelError(
            f"gpu_layers={layers} cannot split this model: more than one value leaves that layer"
        )
    first, rest = trace.ops[:cut], trace.ops[cut:]
    angles = [op for op in first if isinstance(op, ops.Angles) and last_read[op.outputs[0]] >= cut]
    return Trace(first), Trace((ops.Input((), first[-1].outputs[:1]), *angles, *rest))


@dataclass(frozen=True)
class SplitStorage:
    """The first part's bytes, and then the second's."""

    first: Storage
    second: Storage
    first_sizes: Footprint

    def read_tokens(self, pages: Sequence[int], start: int, end: int) -> NDArray[np.uint8]:
        parts = self.first, self.second
        return np.concatenate([part.read_tokens(pages, start, end) for part in parts])

    def write_tokens(
        self, pages: Sequence[int], start: int, end: int, data: NDArray[np.uint8]
    ) -> None:
        size = (end - start) * self.first_sizes.per_cached_token
        self.first.write_tokens(pages, start, end, data[:size])
        self.second.write_tokens(pages, start, end, data[size:])

    def read_state(self, slot: int) -> NDArray[np.uint8] | None:
        states = [
            s for part in (self.first, self.second) if (s := part.read_state(slot)) is not None
        ]
        return np.concatenate(states) if states else None

    def write_state(self, slot: int, data: NDArray[np.uint8]) -> None:
        size = self.first_sizes.per_state
        self.first.write_state(slot, data[:size])
        self.second.write_state(slot, data[size:])

    def copy_state(self, source: int, target: int) -> None:
        self.first.copy_state(source, target)
        self.second.copy_state(source, target)


class SplitBackend:
    """Both parts use the same page and slot numbers, so the scheduler sees one model."""

    def __init__(self, first: DeviceBackend, second: Backend, first_sizes: Footprint) -> None:
        self.first, self.second = first, second
        self.caches = SplitStorage(first.caches, second.caches, first_sizes)

    def function(self, trace: Trace, max_rows: int) -> Function:
        """On the host, as the device is short of room."""
        return self.second.function(trace, max_rows)

    def warmup(self) -> None:
        self.first.warmup()

    def forward(
        self, batch: Batch, media: Mapping[Hashable, Media], abandon: Callable[[], bool]
    ) -> bool:
        if not self.first.forward(batch, media, abandon):
            return False
        hidden = self.first.logits(range(sum(len(row.tokens) for row in batch.rows)))
        # The second part takes hidden states as a whole model takes an image's embeddings.
        handed = {}
        for row in batch.rows:
            own, count = media.get(row.request_id), len(row.tokens)
            positions = own.positions if own else _FROM_ZERO
            handed[row.request_id] = Media(positions, {row.start: hidden[:count]})
            hidden = hidden[count:]
        return self.second.forward(batch, handed, abandon)

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        return self.second.sample(draws)

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        return self.second.logprobs(rows, tokens, top)

    def logits(self, rows: range) -> NDArray[np.float32]:
        return self.second.logits(rows)
