"""The requests that wait, in the order in which they may start."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator

from treadle.scheduling.sequence import Group, Sequence

SHORT_PROMPT = 512  # tokens
_LATEST = 4


class Line:
    """The group with the fewest running goes first, and equals take turns.

    A group's own requests start in order of arrival, so a single group makes a plain queue.
    """

    def __init__(self) -> None:
        self.groups: dict[Hashable, Group] = {}  # those with a request that has not ended
        self.newcomers: dict[Sequence, None] = {}  # the first of a group, if short and unstarted
        self.latest: list[Sequence] = []  # the last few groups' first requests, while unstarted
        self.waits = 0  # requests that found no room
        self.running = 0
        self._order: list[Group] = []  # those with a request that waits
        self._unrefused: set[Sequence] = set()
        self._tickets = itertools.count(1)
        self._length = 0
        self._burst_step = self._burst = 0  # the latest arrival's step, and the groups new in it

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return (s for group in self._order for s in group.waiting)

    @property
    def first(self) -> Sequence:
        return self._order[0].waiting[0]

    def group(self, name: Hashable) -> Group:
        return self.groups.get(name) or self.groups.setdefault(name, Group(name))

    def add(self, s: Sequence) -> None:
        group = s.group
        if not (group.active or group.waiting):
            if s.waiting_since != self._burst_step:
                self._burst_step, self._burst = s.waiting_since, 0
            self._burst += 1
            self.latest.insert(0, s)  # but a burst is a load, and keeps its order
            self.latest = self.latest[:_LATEST] if self._burst <= _LATEST else []
            if len(s.tokens) <= SHORT_PROMPT:
                self.newcomers[s] = None
        self._take_out(group)
        group.waiting.append(s)
        self._unrefused.add(s)
        self._length += 1
        self._put_in(group)

    def start(self, s: Sequence) -> None:
        self._remove(s, starts=True)

    def drop(self, s: Sequence) -> None:
        self._remove(s, starts=False)

    def stop(self, s: Sequence, *, waits: bool) -> None:
        """It no longer runs: it has ended, or else it `waits` at the front of its group."""
        self._take_out(s.group)
        s.group.active -= 1
        self.running -= 1
        if waits:
            s.group.waiting.appendleft(s)
            self._length += 1
        self._put_in(s.group)

    def refuse(self) -> None:
        self.waits += len(self._unrefused)
        self._unrefused.clear()

    def _remove(self, s: Sequence, *, starts: bool) -> None:
        self._take_out(s.group)
        s.group.waiting.remove(s)
        s.group.active += starts
        self.running += starts
        self.newcomers.pop(s, None)
        if s in self.latest:
            self.latest.remove(s)
        self._unrefused.discard(s)
        self._length -= 1
        self._put_in(s.group)

    def _take_out(self, group: Group) -> None:
        if group.waiting:
            del self._order[bisect_left(self._order, _place(group), key=_place)]

    def _put_in(self, group: Group) -> None:
        if group.waiting:
            group.waiting[0].ticket = group.waiting[0].ticket or next(self._tickets)
            insort(self._order, group, key=_place)
        elif not group.active:
            del self.groups[group.name]


def _place(group: Group) -> tuple[int, int]:
    return group.active, group.waiting[0].ticket
