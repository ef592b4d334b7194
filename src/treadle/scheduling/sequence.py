"""The scheduler's record of one request."""

import operator
from collections import deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from treadle.errors import InputError
from treadle.scheduling.batch import Reason, Row
from treadle.scheduling.prefix import Node


@dataclass(eq=False, slots=True)
class Group:
    """Requests that count as one when the engine is shared out, such as a call's."""

    name: Hashable
    waiting: "deque[Sequence]" = field(default_factory=deque)
    active: int = 0


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    request_id: Hashable
    group: Group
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
    guest_until: int = 0  # the step until which it keeps a place that it got out of turn
    is_charged: bool = False  # what it loses when it is next set aside is the cost of a favour

    pages: tuple[int, ...] = ()
    first_page: int = 0  # those before it have left the window
    state_slot: int = 0
    swapped_pages: int = 0  # its room outside the pool, while it is swapped out
    node: Node | None = None  # where its first `published` pages end in the prefix tree
    published: int = 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    def next_stop(self, end: int) -> int:
        """A step that would pass a checkpoint on its way to `end` stops there."""
        return min([end, *(at for at in self.checkpoints if at > self.computed)])

    def take_off(self, guesses: list[int]) -> Row:
        """Its planned tokens, and these after them, are now in flight."""
        start, drafts = self.computed, len(guesses)
        end = start + self.planned
        logits = end - (self.logits_from if self.logits_from > start else start)
        self.planned, self.in_flight = 0, True
        return Row(
            self.request_id,
            self.tokens[start:end] + guesses,
            start,
            (self.pages,),
            logits + drafts if logits > 0 else 0,
            self.state_slot,
            drafts,
            end in self.checkpoints,
        )

    def gain(self, row: Row, given: int | list[int] | None) -> list[int]:
        """The tokens that it would gain from a row, checked. Nothing changes."""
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

    def land(self, row: Row, new: list[int], recurrent: bool) -> None:
        """Its row has been computed, and it has gained these tokens."""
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
