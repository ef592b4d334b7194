"""A scheduler's configuration: its pools, the model's cache groups, and its policies."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from treadle.errors import InputError

_LEAST = {
    "pages": 1,
    "page_size": 1,
    "max_active": 1,
    "max_batch_tokens": 1,
    "max_sequence_length": 1,
    "max_in_flight": 1,
    "admission_margin": 0,
    "window": 1,
    "window_margin": 0,
    "state_slots": 0,
    "swap_pages": 0,
    "state_pages": 0,
}
_OPTIONAL = ("max_sequence_length", "admission_margin", "window")
_CHOICES = {
    "batching": ("continuous", "static"),
    "admission": ("preempt", "reserve"),
    "policy": ("fair", "fifo", "prefill_first"),
    "prefix_cache": (True, False),
}


class CacheGroup(NamedTuple):
    """The layers that look back equally far, and so share a block table."""

    window: int | None = None  # the tokens that a query sees, its own included; None is all
    token_bytes: int = 1  # keys and values of one token, over the group's layers


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The options of `Scheduler`, checked, and the arithmetic of pages that follows from them.

    All cache groups draw on one budget. `pages`, `swap_pages` and `admission_margin` count pages
    of every layer. Inside the scheduler room is a *cost*: a page of one group costs that group's
    `token_bytes`, and a page of every layer costs their sum, `page_cost`.
    """

    pages: int
    page_size: int = 16  # tokens
    max_active: int = 256  # requests that may hold pages at once
    max_batch_tokens: int = 512
    max_sequence_length: int | None = None  # a prompt and its reply together
    max_in_flight: int = 1  # batches that are scheduled but not complete
    batching: str = "continuous"
    admission: str = "preempt"
    admission_margin: int | None = None  # pages to leave free; None is one for each active request
    policy: str = "fifo"
    prefix_cache: bool = False
    window: int | None = None  # of a model whose layers all look back equally far
    cache_groups: tuple[CacheGroup, ...] = ()  # of one whose layers differ: the widest first
    window_margin: int = 0  # tokens to keep behind each window
    state_slots: int = 0  # for a model with recurrent layers
    swap_pages: int = 0  # room for preempted requests outside the pool
    state_pages: int = 0  # what a state takes of that room

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if not (value is None and name in _OPTIONAL):
                check_integer(name, value, least)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        self._check_groups()

    def _check_groups(self) -> None:
        groups = self.cache_groups
        if not isinstance(groups, tuple | list) or any(type(g) is not CacheGroup for g in groups):
            raise InputError(f"cache_groups must be a tuple of CacheGroup, not {groups!r}")
        if groups and self.window:
            raise InputError("give window or cache_groups, not both")
        for window, token_bytes in groups:
            check_integer("a cache group's token_bytes", token_bytes, 1)
            if window is not None:
                check_integer("a cache group's window", window, 1)
        reaches = [group.window or float("inf") for group in groups]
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
        lengths = range(0, self.group_pages(0) * self.page_size + 1, self.page_size)
        return lengths[bisect_right(lengths, self.pages, key=self.pool_pages_for) - 1]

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

    def pool_pages_for(self, length: int, chunk: int = 1) -> int:
        """The smallest `pages` that lets one sequence reach this length."""
        return -(-self.peak_cost(length, chunk) // self.page_cost)


def check_integer(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")
