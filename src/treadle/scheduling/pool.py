"""A pool of numbered things, pages or state slots, with reference counts and LRU eviction."""

import math
from collections import OrderedDict
from collections.abc import Callable


class Pool:
    """An item is in use, empty, or idle: unused, but remembered by the prefix cache.

    Returned items go out before new ones, so that no more memory is touched than is needed.
    """

    def __init__(self, size: int, max_idle: int | None = None) -> None:
        self.size, self.peak = size, 0
        self.references: dict[int, int] = {}
        self._max_idle = math.inf if max_idle is None else max_idle
        self._untouched = 0  # the first item that has never been handed out
        self._returned: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._on_forget: dict[int, Callable[[], None]] = {}

    @property
    def free(self) -> int:
        return self.size - len(self.references)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def resize(self, size: int) -> None:
        """Items that have ever been handed out stay."""
        self.size = max(size, self._untouched)

    def take(self) -> int:
        if not self._returned and self._untouched == self.size:
            self.forget(next(iter(self._idle)))
        if self._returned:
            item = self._returned.pop()
        else:
            item, self._untouched = self._untouched, self._untouched + 1
        self.share(item)
        return item

    def share(self, item: int) -> None:
        self._idle.pop(item, None)
        self.references[item] = self.references.get(item, 0) + 1
        self.peak = max(self.peak, len(self.references))

    def release(self, item: int) -> None:
        if remaining := self.references.pop(item) - 1:
            self.references[item] = remaining
        elif item not in self._on_forget:
            self._returned.append(item)
        else:
            self._idle[item] = None
            if len(self._idle) > self._max_idle:
                self.forget(next(iter(self._idle)))

    def touch(self, item: int) -> None:
        if item in self._idle:
            self._idle.move_to_end(item)

    def remember(self, item: int, on_forget: Callable[[], None]) -> None:
        """Keeps an item's contents after its release, until the room is needed."""
        self._on_forget[item] = on_forget

    def forget(self, item: int) -> None:
        if on_forget := self._on_forget.pop(item, None):
            on_forget()
        if item in self._idle:
            del self._idle[item]
            self._returned.append(item)

    def forget_all(self) -> None:
        for item in list(self._on_forget):
            self.forget(item)
