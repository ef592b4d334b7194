"""The scheduler's record of one request."""

import operator
from collections import deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from treadle.errors import InputError
from treadle.scheduling.batch import Reason, Row
from treadle.scheduling.prefix import Node


@dataclass(eq=False, slots=True)
class RequestGroup:
    """Requests that count as one when the engine is shared out, such as a call's."""

    name: Hashable
    waiting: "deque[Sequence]" = field(default_factory=deque)
    active: int = 0


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    """A request's tokens, how many of them are computed, and the pages that hold those."""

    request_id: Hashable
    group: RequestGroup
    tokens: list[int]  # all that are known
    keys: list[int]  # what the prefix cache knows them by. The same list, unless there are images
    prompt_length: int
    max_length: int
    eos_token_ids: Collection[int]
    logits_from: int  # the first position whose logits are still wanted
    first_logits: int  # what that was at the start
    uses_cache: bool
    salt: Hashable
    checkpoints: set[int] = field(default_factory=set)  # lengths at which to snapshot the state
    spans: tuple[range, ...] = ()  # tokens that see each other, so that no step may end among them

    computed: int = 0
    planned: int = 0  # tokens for the batch that is being made
    decoding: bool = False
    in_flight: bool = False
    is_held: bool = False  # it keeps its place, but sits steps out
    ending: Reason | None = None  # decided while in flight
    cached_tokens: int | None = None  # None until it is first admitted
    ticket: int = 0  # its age: drawn when it first comes to the front of its group
    waiting_since: int = 0  # a step
    reached: int = 0  # the most tokens that it had computed when it was set aside
    turn_ends: int = 0  # until it has computed this many, no newcomer takes its place
    lost_steps: int = 0  # spent set aside for favours, and not yet made up to it
    repaid_at: int = 0  # the step until which those are made up: no newcomer takes its place
    guest_until: int = 0  # the step until which it keeps a place that it got out of turn
    is_charged: bool = False  # what it loses when it is next set aside is the cost of a favour

    block_tables: tuple[tuple[int, ...], ...]  # by cache group. Replaced, since rows share them
    first_pages: tuple[int, ...]  # by cache group. The pages before it have left the window
    state_slot: int = 0
    swapped: int = 0  # the cost of what it holds outside the pool, while it is swapped out
    nodes: list[Node] = field(default_factory=list)  # where its published pages end in each tree
    publish_at: int = 0  # how many computed tokens will next fill a page, or move a window off one
    published: int = 0  # whole pages that the prefix cache has been given

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    def held_pages(self, group: int) -> tuple[int, ...]:
        return self.block_tables[group][self.first_pages[group] :]

    def set_table(self, group: int, table: tuple[int, ...]) -> None:
        tables = list(self.block_tables)
        tables[group] = table
        self.block_tables = tuple(tables)

    def start_over(self) -> None:
        """Counts nothing as computed. It must hold no pages."""
        self.computed, self.first_pages = 0, (0,) * len(self.first_pages)

    def span_around(self, length: int) -> range | None:
        """The span that a step would cut in two if it ended at this length."""
        return next((span for span in self.spans if span.start < length < span.stop), None)

    def before_span(self, end: int) -> int:
        """A step that would end within a span stops before it."""
        span = self.span_around(end)
        return max(span.start, self.computed) if span else end

    def next_stop(self, end: int) -> int:
        """A step that would pass a checkpoint on its way to `end` stops there."""
        ahead = (at for at in self.checkpoints if at > self.computed and not self.span_around(at))
        return min([end, *ahead])

    def start_row(self, guesses: list[int] | None) -> Row:
        """Puts its planned tokens in flight, with these drafted ones after them."""
        start, drafts = self.computed, 0
        end = start + self.planned
        tokens = self.tokens[start:end]
        if guesses:
            tokens, drafts = tokens + guesses, len(guesses)
        logits = end - (self.logits_from if self.logits_from > start else start)
        self.planned, self.in_flight = 0, True
        return Row(
            self.request_id,
            tokens,
            start,
            self.block_tables,
            logits + drafts if logits > 0 else 0,
            self.state_slot,
            drafts,
            end in self.checkpoints,
        )

    def new_tokens(self, row: Row, given: int | list[int] | None) -> list[int]:
        """Checks what an executor gave for a row, and gives the tokens to add. Nothing changes."""
        known = len(row.tokens) - row.drafts
        if self.ending or not row.start + known == len(self.tokens) < self.max_length:
            return []
        if not isinstance(given, list):
            if given is not None:
                return [operator.index(given)]
        elif len(given) == 1 or (given and given[:-1] == row.tokens[known:][: len(given) - 1]):
            return given
        raise InputError(
            f"request {self.request_id!r} needs its right drafts and one token, not {given}"
        )

    def finish_row(self, row: Row, new: list[int], recurrent: bool) -> None:
        """Records that its row has been computed, and adds the new tokens."""
        self.in_flight = False
        self.computed += len(row.tokens) - row.drafts
        if not new:
            if self.computed == self.max_length:
                self.ending = self.ending or "length"
            elif self.logits_from < self.computed:
                self.logits_from = self.computed
            return
        for token in new:
            self.tokens.append(token)
            if self.keys is not self.tokens:
                self.keys.append(token)
            if token in self.eos_token_ids:
                self.ending = "stop"
                break
        self.logits_from, self.decoding = len(self.tokens) - 1, True
        if not recurrent:  # a state has not seen the drafts, so the next step feeds them again
            self.computed = self.logits_from
        if len(self.tokens) == self.max_length:
            self.ending = self.ending or "length"
