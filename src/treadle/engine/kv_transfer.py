"""Copies keys, values and states: within the pool, and between it and the host's memory."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Storage
from treadle.scheduling import Batch, CopyPage, CopyState, Limits, SwapIn, SwapOut, TrimPool


class Segment(NamedTuple):
    """The keys and values of the tokens [start, end) in one cache group."""

    start: int
    end: int
    data: NDArray[np.uint8]
    group: int = 0


@dataclass
class HostKV:
    """A sequence's computed tokens outside the pool: swapped out, or from a file.

    Every cache group has segments, in order, from at least the start of its window up to `end`.
    """

    end: int
    segments: list[Segment]
    state: NDArray[np.uint8] | None = None  # the recurrent state after `end` tokens
    numerics: str | None = None  # of the model that computed them, if they come from outside

    @staticmethod
    def copy_out(
        storage: Storage,
        limits: Limits,
        block_tables: Sequence[Sequence[int]],
        end: int,
        state: NDArray[np.uint8] | None,
    ) -> "HostKV":
        """Copies all that is needed to go on after a sequence's first `end` tokens."""
        places = zip(block_tables, window_starts(limits, end), strict=True)
        segments = [
            Segment(start, end, storage.read_tokens(table, start, end, group), group)
            for group, (table, start) in enumerate(places)
        ]
        return HostKV(end, segments, state)

    @property
    def spans(self) -> list[range]:
        """The tokens that each cache group has."""
        starts = {segment.group: segment.start for segment in reversed(self.segments)}
        return [range(starts[group], self.end) for group in range(len(starts))]


class HasHostKV(Protocol):
    """A request, as far as swapping goes."""

    stored: HostKV | None


def window_starts(limits: Limits, position: int) -> list[int]:
    """For each cache group, the first token of the first page that this position needs."""
    groups = range(len(limits.groups))
    return [limits.first_page_seen(position, group) * limits.page_size for group in groups]


def apply_moves(batch: Batch, storage: Storage, requests: Mapping[Hashable, HasHostKV]) -> None:
    """Carries out the copies and swaps that a batch begins with."""
    for move in batch.moves:
        match move:
            case CopyPage(source, target, tokens, group):
                storage.copy_page(source, target, tokens, group)
            case TrimPool(group, pages):
                storage.trim(group, pages)
            case CopyState(source, target):
                storage.copy_state(source, target)
            case SwapOut():
                _swap_out(move, storage, requests[move.request_id])
            case SwapIn():
                _swap_in(move, storage, requests[move.request_id])


def _swap_out(move: SwapOut, storage: Storage, request: HasHostKV) -> None:
    _, table, start, end, state_slot, group = move
    if group == 0:
        request.stored = HostKV(end, [], storage.read_state(state_slot))
    assert request.stored
    data = storage.read_tokens(table, start, end, group)
    request.stored.segments.append(Segment(start, end, data, group))


def _swap_in(move: SwapIn, storage: Storage, request: HasHostKV) -> None:
    stored = request.stored
    assert stored
    for start, end, data, group in stored.segments:
        if group == move.group:
            storage.write_tokens(move.block_table, start, end, data, group)
    if move.group == 0 and stored.state is not None:
        storage.write_state(move.state_slot, stored.state)
    stored.segments = [segment for segment in stored.segments if segment.group != move.group]
    if not stored.segments:
        request.stored = None
