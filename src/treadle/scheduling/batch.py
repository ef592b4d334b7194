"""What a scheduler hands to an executor: rows to compute, and copies to make before them."""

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
    block_tables: tuple[tuple[int, ...], ...]  # each cache group's pages; 0 behind its window
    logit_count: int  # how many of the last tokens need logits
    state_slot: int = 0
    drafts: int = 0  # how many of the last tokens are guesses, which must not reach the state
    ends_at_checkpoint: bool = False  # where the prefix cache keeps a snapshot of the state

    @property
    def block_table(self) -> tuple[int, ...]:
        """The pages of the first cache group, which for most models is the only one."""
        return self.block_tables[0]

    @property
    def context_length(self) -> int:
        return self.start + len(self.tokens)


class CopyPage(NamedTuple):
    """Copy the first tokens of a page: to write after a shared prefix, or to compact a group."""

    source: int
    target: int
    tokens: int
    group: int = 0


class TrimPool(NamedTuple):
    """A cache group's pages from this number on hold nothing, and their memory goes to another."""

    group: int
    pages: int


class CopyState(NamedTuple):
    """Copy a recurrent state between slots: to take a snapshot, or to resume from one."""

    source: int
    target: int


class _Swap(NamedTuple):
    request_id: Hashable
    block_table: tuple[int, ...]
    start: int
    end: int
    state_slot: int
    group: int = 0  # a swap is one move for each cache group, in order. The first has the state


class SwapOut(_Swap):
    """Keep the tokens [start, end) and the state, until they are swapped in or the request ends."""


class SwapIn(_Swap):
    """Put back what was kept for this request, into these pages and this slot."""


Move = CopyPage | TrimPool | CopyState | SwapOut | SwapIn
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

    def block_tables(self, padding: int = -1, group: int = 0) -> "list[array[int]]":
        """One cache group's tables, as [rows, the most pages that any of them has]."""
        tables = [row.block_tables[group] for row in self.rows]
        width = max(map(len, tables), default=0)
        return [array("i", (*table, *[padding] * (width - len(table)))) for table in tables]


class Finished(NamedTuple):
    """A request that has ended."""

    request_id: Hashable
    finish_reason: Reason
    token_ids: list[int]  # the reply
    cached_tokens: int
