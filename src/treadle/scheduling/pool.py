"""Allocators of numbered pages and state slots, with reference counts and LRU eviction."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator

from treadle.scheduling.limits import Limits

# Told where a cached item's contents have moved, or None if they are gone.
OnMove = Callable[[int | None], None]
# Told a cache group, the pages that it has left, and the new number of each page that moved.
OnShrink = Callable[[int, int, dict[int, int]], None]

_TRANSFER_PAGES = 16  # of every layer: what one pool hands to another at a time, in a large budget
_STALER = 1.25  # how many times as long another group's pages must have been idle to go first


class Pool:
    """The items 0 to `size`. Each is in use, empty, or idle: unused, but in the prefix cache.

    Returned items go out before new ones, so that no more memory is touched than is needed.
    """

    def __init__(
        self, size: int, max_idle: float = math.inf, clock: Iterator[int] | None = None
    ) -> None:
        """`clock` numbers the releases. Pools that share one can compare their idle items."""
        self.size = size
        self.references: dict[int, int] = {}
        self.idle: dict[int, int] = {}  # by item, when it was last used
        self._lru: OrderedDict[int, int] = OrderedDict()  # items by that time, the oldest first
        self._max_idle, self._clock = max_idle, clock or itertools.count()
        self._untouched = 0  # the first item that has never been handed out
        self._returned: list[int] = []
        self._on_move: dict[int, OnMove] = {}

    @property
    def free(self) -> int:
        return self.size - len(self.references)

    @property
    def empty(self) -> int:
        return self.size - len(self.references) - len(self.idle)

    def idle_time(self, now: int) -> int:
        """How long the next item to be evicted has been idle, or 0 if there is none."""
        return now - next(iter(self._lru), now)

    def take(self) -> int:
        if not self._returned and self._untouched == self.size:
            self.evict()
        if self._returned:
            item = self._returned.pop()
        else:
            item, self._untouched = self._untouched, self._untouched + 1
        self.references[item] = 1
        return item

    def share(self, item: int) -> None:
        if item in self.idle:
            del self._lru[self.idle.pop(item)]
        self.references[item] = self.references.get(item, 0) + 1

    def release(self, item: int) -> None:
        if remaining := self.references.pop(item) - 1:
            self.references[item] = remaining
        elif item not in self._on_move:
            self._returned.append(item)
        else:
            now = self.idle[item] = next(self._clock)
            self._lru[now] = item
            if len(self.idle) > self._max_idle:
                self.evict()

    def touch(self, item: int) -> None:
        """Makes an idle item the last to be evicted."""
        self.share(item)
        self.release(item)

    def remember(self, item: int, on_move: OnMove) -> None:
        """Keeps an item's contents after its release, until the room is needed."""
        self._on_move[item] = on_move

    def forget(self, item: int) -> None:
        """Takes an item out of the prefix cache. Those that use it keep it."""
        if on_move := self._on_move.pop(item, None):
            on_move(None)
        if item in self.idle:
            del self._lru[self.idle.pop(item)]
            self._returned.append(item)

    def forget_all(self) -> None:
        for item in list(self._on_move):
            self.forget(item)

    def evict(self) -> None:
        self.forget(next(iter(self._lru.values())))

    def shrink(self, count: int) -> dict[int, int]:
        """Drops the last items, at most `empty` of them. Gives the new places of their contents."""
        self.size -= count
        self._returned = [item for item in self._returned if item < self.size]
        moved = {}
        for old in range(self.size, self._untouched):
            if old in self.references:
                new = moved[old] = self._returned.pop()
                self.references[new] = self.references.pop(old)
            elif old in self.idle:
                new = moved[old] = self._returned.pop()
                self.idle[new] = self.idle.pop(old)
                self._lru[self.idle[new]] = new
            if on_move := self._on_move.pop(old, None):
                self._on_move[moved[old]] = on_move
                on_move(moved[old])
        self._untouched = min(self._untouched, self.size)
        return moved


class PagePools:
    """A pool of pages for each cache group, under one budget. Amounts are costs: see `Limits`.

    Short sequences need the groups in one proportion and long ones in another, so a pool starts
    with no pages and grows as it is used. Once the budget is spent, it grows at another's expense.
    That one is compacted, so that an executor can give up the end of its memory. Thus any page can
    be had whose cost is `free`, and nothing is lost to fragments.
    """

    def __init__(self, limits: Limits, on_shrink: OnShrink) -> None:
        self.capacity = limits.pages * limits.page_cost
        self._clock = itertools.count()
        self.pools = [Pool(0, clock=self._clock) for _ in limits.groups]
        self.costs = [group.token_bytes for group in limits.groups]  # of a page in each pool
        self._priced = list(zip(self.pools, self.costs, strict=True))
        self.allotted = 0  # to the pools so far
        # A transfer between pools copies pages and rewrites tables, so it serves for several steps.
        self._transfer = min(_TRANSFER_PAGES * limits.page_cost, self.capacity // _TRANSFER_PAGES)
        self._on_shrink = on_shrink

    @property
    def free(self) -> int:
        free = self.capacity
        for pool, cost in self._priced:  # a generator would double the time, for every new page
            free -= len(pool.references) * cost
        return free

    @property
    def idle(self) -> int:
        return sum(len(pool.idle) * cost for pool, cost in self._priced)

    def take(self, group: int, count: int) -> list[int]:
        """New pages of a group, which `free` must cover. Other groups' pages may be renumbered."""
        pool, cost = self._priced[group]
        if (lack := count - pool.empty) > 0:
            if len(self.pools) > 1:
                self._reclaim(group, count)
            gained = min(lack, (self.capacity - self.allotted) // cost)
            pool.size += gained
            self.allotted += gained * cost
        return [pool.take() for _ in range(count)]

    def _reclaim(self, group: int, count: int) -> None:
        """Shrinks other pools for a group's new pages, as far as that beats evicting its own."""
        pool, cost = self._priced[group]
        for index, (other, other_cost) in enumerate(self._priced):
            unallotted = self.capacity - self.allotted
            wanted = (count - pool.empty) * cost - unallotted
            if other is pool or wanted <= 0:
                continue
            needed = (count - pool.free) * cost - unallotted  # even after evicting all of its own
            ample, now = max(wanted, self._transfer), next(self._clock)
            own_time = pool.idle_time(now)
            is_staler = other.idle_time(now) > _STALER * own_time
            has_surplus = other.empty * other_cost > 2 * self._transfer  # not what it just gained
            if not (needed > 0 or is_staler or has_surplus):
                continue
            while other.idle and other.empty * other_cost < ample:
                if other.empty * other_cost >= needed and other.idle_time(now) <= own_time:
                    break
                other.evict()
            if given := min(other.empty, -(-ample // other_cost)):
                moved = other.shrink(given)
                self.allotted -= given * other_cost
                self._on_shrink(index, other.size, moved)
