"""The time and memory that one rendering of a chat template may use."""

import time
from collections.abc import ItemsView, Iterable, Iterator, KeysView, ValuesView
from contextvars import ContextVar
from types import MethodType
from typing import Any

from jinja2 import Template
from jinja2.exceptions import SecurityError

SECONDS = 2.0  # of the thread's own CPU time, so load does not count; and 2 more per MiB of input
LARGEST = 2**20  # characters in one value; and 8 more for each of the input
LONGEST_INTEGER = 256  # bits
_VALUES = 128  # all the values made may add up to this many of the largest
_PER_ITEM = 8  # what an item of a list or dict counts for
_CONTAINERS = (list, tuple, set, KeysView, ValuesView, ItemsView)


class Meter:
    def __init__(self, input_size: int) -> None:
        self._largest = LARGEST + 8 * input_size
        self._left = _VALUES * self._largest
        self._seconds = SECONDS * (1 + input_size / 2**20)
        self._deadline = time.thread_time() + self._seconds
        self._next_look = 0.0

    def tick(self) -> None:
        if (now := time.monotonic()) > self._next_look:  # the thread's own clock is slow to read
            if time.thread_time() > self._deadline:
                raise SecurityError(f"it ran for more than {self._seconds:.1f} s")
            self._next_look = now + 0.001

    def allow(self, size: int) -> None:
        """To be asked before making a value that may be large."""
        if size > self._largest:
            raise SecurityError(f"it makes a value of more than {self._largest:,} characters")

    def size(self, value: Any) -> int:
        return size_of(value, self._largest)

    def counted(self, value: Any) -> Any:
        """Charges for a value that has been made."""
        self.tick()
        if isinstance(value, Iterator):
            return self.each(value, are_new=True)
        if isinstance(value, int) and value.bit_length() > LONGEST_INTEGER:
            raise SecurityError(f"it makes a number of more than {LONGEST_INTEGER} bits")
        size = len(value) if isinstance(value, str) else self.size(value)
        self.allow(size)
        self._left -= size
        if self._left < 0:
            raise SecurityError("it uses too much memory")
        return value

    def each(self, items: Iterable[Any], are_new: bool = False) -> Iterator[Any]:
        # Freeing a long chain of bare generators overflows the C stack. Lists are freed in turns.
        return self._each([items], are_new)

    def _each(self, held: list[Iterable[Any]], are_new: bool) -> Iterator[Any]:
        total = 0
        for item in held[0]:
            self.tick()
            if are_new:  # whoever takes them may keep them all
                total += _PER_ITEM + self.size(item)
                self.allow(total)
            yield item


_meter: ContextVar[Meter] = ContextVar("meter")
meter = _meter.get  # outside `render` it raises, which also keeps Jinja from folding constants


def render(template: Template, variables: dict[str, Any]) -> str:
    token = _meter.set(Meter(size_of(variables, 2**40)))
    try:
        return template.render(variables)
    finally:
        _meter.reset(token)


def size_of(value: Any, enough: int) -> int:
    """About its length when printed: a part that it holds twice counts twice."""
    total, pending = 0, [value]
    while pending and total <= enough:
        item = pending.pop()
        if isinstance(item, str):
            total += len(item)
        elif isinstance(item, dict):
            total += 2 * _PER_ITEM * len(item)
            pending += [*item, *item.values()]
        elif isinstance(item, _CONTAINERS):
            total += _PER_ITEM * len(item)
            pending += item
        elif isinstance(item, range):
            total += _PER_ITEM * len(item)
        elif isinstance(item, MethodType):  # which prints its object
            pending.append(item.__self__)
    return total
