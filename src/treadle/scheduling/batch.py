"""What a scheduler hands to an executor: self-contained integers."""

import itertools
from array import array
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Row(NamedTuple):
    """One request's share of a step."""

    request_id: Hashable
    tokens: list[int]
    start: int  # the tokens before these, which are already in the cache
    block_table: tuple[int, ...]  # the pages that hold them all. Those behind a window are 0
    logit_count: int  # how many of the last tokens need logits
    state_slot: int = 0
    drafts: int = 0  # how many of the last tokens are guesses, which must not reach the state
    ends_at_checkpoint: bool = False  # where the prefix cache keeps a snapshot of the state

    @property
    def context_length(self) -> int:
        return self.start + len(self.tokens)


class CopyPage(NamedTuple):
    """Copy-on-write: the first tokens of a shared page go to a page of the request's own."""

    source: int
    target: int
    tokens: int


class CopyState(NamedTuple):
    source: int
    target: int


class _Swap(NamedTuple):
    request_id: Hashable
    block_table: tuple[int, ...]
    start: int
    end: int
    state_slot: int


class SwapOut(_Swap):
    """Keep the tokens [start, end) and the state, until they are swapped in or the request ends."""


class SwapIn(_Swap):
    """Put back what was kept for this request, into these pages and this slot."""


Move = CopyPage | CopyState | SwapOut | SwapIn
Kind = Literal["prefill", "decode", "mixed"]
Reason = Literal["stop", "length", "cancelled", "error"]


@dataclass(slots=True)  # a frozen one costs each step five more calls
class Batch:
    """An executor applies the moves in order, even if the rest then fails, and computes the rows.

    The array helpers give `array("i")`, which NumPy and torch take without a copy.
    """

    rows: tuple[Row, ...]
    moves: tuple[Move, ...] = ()
    id: int = 0
    kind: Kind = "prefill"
    prompt_tokens: int = 0  # how many of its tokens are prefill

    def token_ids(self) -> "array[int]":
        return array("i", (token for row in self.rows for token in row.tokens))

    def positions(self) -> "array[int]":
        return array("i", (i for row in self.rows for i in range(row.start, row.context_length)))

    def row_offsets(self) -> "array[int]":
        """Where each row begins among the tokens, and then their number."""
        return array("i", itertools.accumulate((len(row.tokens) for row in self.rows), initial=0))

    def start_positions(self) -> "array[int]":
        return array("i", (row.start for row in self.rows))

    def context_lengths(self) -> "array[int]":
        return array("i", (row.context_length for row in self.rows))

    def block_tables(self, padding: int = -1) -> "list[array[int]]":
        """[rows, the most pages that any of them has]."""
        width = max((len(row.block_table) for row in self.rows), default=0)
        return [
            array("i", (*row.block_table, *[padding] * (width - len(row.block_table))))
            for row in self.rows
        ]


class Finished(NamedTuple):
    request_id: Hashable
    finish_reason: Reason
    token_ids: list[int]  # the reply
    cached_tokens: int
