"""A scheduler's configuration: its pools, the model's cache groups, and its policies."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, NamedTuple

from treadle.errors import InputError
from treadle.options import Option, checks, declared
from treadle.options.scheduling import SchedulingOptions


class CacheGroup(NamedTuple):
    """The layers that look back equally far, and so share a block table."""

    window: int | None = None  # the tokens that a query sees, its own included; None is all
    token_bytes: int = 1  # keys and values of one token, over the group's layers


@dataclass(frozen=True, kw_only=True)
class Limits(SchedulingOptions):
    """The options of `Scheduler`, checked, and the arithmetic of pages that follows from them.

    All cache groups draw on one budget. `pages`, `swap_pages` and `admission_margin` count pages
    of every layer. Inside the scheduler room is a *cost*: a page of one group costs that group's
    `token_bytes`, and a page of every layer costs their sum, `page_cost`.
    """

    pages: Annotated[int, Option("The size of the KV pool.", low=1)]
    max_sequence_length: Annotated[int | None, Option("Of a prompt and its reply.", low=1)] = None
    policy: str = "fifo"  # only the caller knows which requests belong together
    prefix_cache: bool = False
    window: Annotated[int | None, Option("The one that all layers have.", low=1)] = None
    cache_groups: tuple[CacheGroup, ...] = ()  # in place of `window`, the widest first
    window_margin: Annotated[int, Option("Tokens to keep behind each window.", low=0)] = 0
    state_slots: Annotated[int, Option("For a model with recurrent layers.", low=0)] = 0
    swap_pages: Annotated[int, Option("Room for preempted requests.", low=0)] = 0
    state_pages: Annotated[int, Option("What a state takes of that room.", low=0)] = 0

    def __post_init__(self) -> None:
        for name, option in declared(Limits).items():
            if not ((value := vars(self)[name]) is None and option.optional):
                replace(option, high=math.inf).check(value)  # only a back end's buffers are bounded
        self._check_groups()

    def _check_groups(self) -> None:
        groups = self.cache_groups
        if not isinstance(groups, tuple | list) or any(type(g) is not CacheGroup for g in groups):
            raise InputError(f"cache_groups must be a tuple of CacheGroup, not {groups!r}")
        if groups and self.window:
            raise InputError("give window or cache_groups, not both")
        for window, token_bytes in groups:
            checks.integer("a cache group's token_bytes", token_bytes, 1)
            if window is not None:
                checks.integer("a cache group's window", window, 1)
        reaches = [group.window or math.inf for group in groups]
        if reaches != sorted(set(reaches), reverse=True):
            raise InputError("cache_groups must have different windows, the widest first")

    @cached_property
    def groups(self) -> tuple[CacheGroup, ...]:
        """The cache groups, of which there is always at least one."""
        return tuple(self.cache_groups) or (CacheGroup(self.window),)

    @cached_property
    def page_cost(self) -> int:
        return sum(group.token_bytes for group in self.groups)

    @property
    def pool_tokens(self) -> int:
        """The tokens that the pool holds if every layer keeps them all."""
        return self.pages * self.page_size

    @cached_property
    def pool_context(self) -> int:
        """The most tokens that one sequence can compute with the pool to itself."""
        left, cost, pages = self.pages * self.page_cost, self.page_cost, self.pages
        longest = self.group_pages(0) * self.page_size
        # Groups stop growing at their windows, the narrowest first, and leave more for the rest.
        for index in reversed(range(1, len(self.groups))):
            left -= self.most_pages(longest, index, 1) * self.groups[index].token_bytes
            cost -= self.groups[index].token_bytes
            pages = max(pages, left // cost)
        return pages * self.page_size

    @property
    def max_length(self) -> int:
        """The longest context that both the pool and `max_sequence_length` allow."""
        return min(self.max_sequence_length or self.pool_context, self.pool_context)

    def group_of(self, window: int | None) -> int:
        """The narrowest group that keeps all that a layer with this window sees."""
        covers = [not g.window or (window or g.window + 1) <= g.window for g in self.groups]
        return max(sum(covers) - 1, 0)

    def group_pages(self, group: int) -> int:
        """The pages that a group has when it takes the whole budget. Its numbers stay below."""
        return self.pages * self.page_cost // self.groups[group].token_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_page_seen(self, position: int, group: int = 0) -> int:
        """The earliest page that a group must keep for the token at this position."""
        if window := self.groups[group].window:
            return max(0, position - window - self.window_margin + 1) // self.page_size
        return 0

    def most_pages(self, length: int, group: int, chunk: int) -> int:
        """The most that a sequence holds in a group on its way to `length`, `chunk` tokens a step.

        The first group counts in full even if it has a window, so the pool bounds every context.
        """
        window = self.groups[group].window
        if not (group and window):
            return self.pages_for(length)
        span = window + self.window_margin + chunk - 1  # which may begin anywhere in a page
        return min(self.pages_for(length), self.pages_for(span - 1) + 1)

    def peak_cost(self, length: int, chunk: int) -> int:
        """The cost of `most_pages` in all the groups."""
        return sum(
            self.most_pages(length, index, chunk) * group.token_bytes
            for index, group in enumerate(self.groups)
        )

    def check_span(self, span: range) -> None:
        """Refuses tokens that must be computed in one step, if no step could hold them."""
        subject = f"the {len(span)} tokens of an image see each other, and need one step"
        if len(span) > self.max_batch_tokens:
            raise InputError(f"{subject}, but max_batch_tokens is {self.max_batch_tokens}")
        if self.pool_pages_for(span.stop, len(span)) > self.pages:
            raise InputError(f"{subject}, but the KV pool has no room for that (kv_cache_mib)")

    def pool_pages_for(self, length: int, chunk: int = 1) -> int:
        """The smallest `pages` that lets one sequence reach this length."""
        return -(-self.peak_cost(length, chunk) // self.page_cost)
