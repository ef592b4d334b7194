"""The one memory budget that the models of a process share.

A pool takes memory only as it is used, so the system still counts the rest as available. What has
been reserved is therefore kept here. A pool of default size can give back what it has not used.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from treadle.backends import Footprint
from treadle.engine.engine import EngineThread
from treadle.engine.loading.budget import DEFAULT_SHARE, MIB, pool_page_bytes
from treadle.errors import ResourceError, TreadleError
from treadle.scheduling import Limits
from treadle.system import machine


class Reservation:
    """The host memory that a model may yet take. It ends with `release`, or with the model.

    An elastic one has a pool of default size, which may shrink to hold one whole context.
    """

    def __init__(
        self, need: Footprint, limits: Limits, *, swap_bytes: int, is_elastic: bool
    ) -> None:
        self._limits = limits
        self._thread: EngineThread | None = None
        self._weights, self._state_bytes = need.weights, need.per_state
        self._page_bytes = pool_page_bytes(need, limits)
        self._fixed = need.per_batch_token * limits.max_batch_tokens + swap_bytes
        longest = limits.pool_pages_for(limits.max_length) + 1
        self._least_pages = min(longest, limits.pages) if is_elastic else limits.pages
        _reservations.add(self)

    def add_draft(self, need: Footprint, limits: Limits) -> None:
        """Adds a draft model's weights, working memory and pools."""
        self._weights += need.weights
        self._fixed += need.per_batch_token * limits.max_batch_tokens
        self._fixed += (
            need.per_cached_token * limits.pool_tokens + need.per_state * limits.state_slots
        )

    def add_fixed(self, size: int) -> None:
        """Keeps this many more bytes, or gives some back."""
        self._fixed += size

    def loaded(self, thread: EngineThread) -> None:
        """Records that the model has loaded, so that the system now counts its weights."""
        self._weights, self._thread = 0, thread
        rebalance()

    def release(self) -> None:
        """Lets the other models have this memory."""
        with _lock:
            _reservations.discard(self)
        rebalance()

    def unused(self) -> int:
        """The bytes that the model may still take, which the system counts as available."""
        pages, used_pages, used_slots = self._usage()
        states = (self._limits.state_slots - used_slots) * self._state_bytes
        return self._weights + self._fixed + (pages - used_pages) * self._page_bytes + states

    def spare(self, pages: int | None = None) -> int:
        """The bytes that the pool could give back, from its present size or from this one."""
        now, used, _ = self._usage()
        most = (pages or now) - max(used, self._least_pages)
        return max(most, 0) * self._page_bytes if self._thread else 0

    def most_spare(self) -> int:
        """The spare bytes that the pool would have at its planned size."""
        return self.spare(self._limits.pages)

    def keep_spare(self, size: int) -> None:
        """Resizes the pool to have this many bytes beyond what it cannot give back."""
        now, used, _ = self._usage()
        pages = max(used, self._least_pages) + size // self._page_bytes
        if self._thread and pages != now:
            # It refuses if it has just been closed, or if this is one of its callbacks.
            with suppress(TreadleError), self._thread.exclusive() as engine:
                engine.scheduler.resize(min(pages, self._limits.pages))

    def _usage(self) -> tuple[int, int, int]:
        """The pool's pages, and the pages and state slots that are sure to be in memory."""
        if self._thread is None:
            return self._limits.pages, 0, 0
        scheduler = self._thread.engine.scheduler
        stats, limits = scheduler.stats(), scheduler.limits
        used = limits.pages - stats["free_pages"] + stats["cached_pages"]
        return limits.pages, used, limits.state_slots - stats["free_state_slots"]


_reservations: weakref.WeakSet[Reservation] = weakref.WeakSet()
_lock = threading.RLock()


def available_memory(*, with_spare: bool = False) -> int:
    """The bytes that are neither used nor reserved, and perhaps those that pools can give back."""
    return min(machine.available_memory(), _unreserved(with_spare))


def spare_memory() -> int:
    """The bytes that all the pools of the process could give back."""
    with _lock:
        return sum(reservation.spare() for reservation in _reservations)


@contextmanager
def planning() -> Iterator[None]:
    """Holds other loads off while one sees what is available and takes its part of it."""
    with _lock:
        try:
            yield
        except ResourceError as error:
            if others := sum(r.unused() - r.spare() for r in _reservations) // MIB:
                raise ResourceError(
                    f"{error}; {others:,} MiB more are kept for the other models of this process"
                ) from None
            raise
    rebalance()


def rebalance() -> None:
    """Pools share half of the memory that nobody needs, equally as far as each can use it."""
    with _lock:
        wishes = sorted(((r.most_spare(), r) for r in _reservations), key=lambda wish: wish[0])
        if not any(wish for wish, _ in wishes):
            return
        left = wishes[0][0] if len(wishes) == 1 else max(int(_unreserved(True) * DEFAULT_SHARE), 0)
    for place, (wish, reservation) in enumerate(wishes):
        if wish:
            share = min(wish, left // (len(wishes) - place))
            reservation.keep_spare(share)  # without the lock, as it waits for a step
            left -= share


def _unreserved(with_spare: bool) -> int:
    """The bytes that are available, less those that models may still take."""
    # A ulimit counts a pool in full as soon as it is mapped, so it must not be charged again.
    has_ulimit = machine.ulimit_room() is not None
    room = machine.physical_memory() if has_ulimit else machine.available_memory()
    with _lock:
        return room - sum(r.unused() - (r.spare() if with_spare else 0) for r in _reservations)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
