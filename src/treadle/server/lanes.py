"""Threads for the work that a request needs outside the engine, in lanes by its size.

So a request waits only for others as large as itself. The large lanes are narrow, because each
thread that runs Python makes the event loop and the engine wait longer for the GIL.
"""

import asyncio
import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from queue import PriorityQueue
from typing import Any, TypeVar

_T = TypeVar("_T")
SMALL_BYTES = 2**14  # a few milliseconds of parsing, whatever they hold
_LARGE_BYTES = 2**19
_arrival: ContextVar[float] = ContextVar("arrival")


class _Lane:
    """The oldest request's work goes first.

    A request has several steps. In plain order, every body that waits would be parsed before any
    was done with, at twenty times its bytes, and the collector would pause for them all.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._threads, self._numbers = ThreadPoolExecutor(threads, name), itertools.count()
        self._waiting: PriorityQueue[tuple[float, int, Future[Any], Callable[[], Any]]]
        self._waiting = PriorityQueue()

    def submit(self, work: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        self._waiting.put((_arrival.get(time.monotonic()), next(self._numbers), future, work))
        self._threads.submit(self._run_oldest)
        return future

    def _run_oldest(self) -> None:
        _, _, future, work = self._waiting.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
                del future  # the traceback holds this frame, which would make a cycle


_MIDDLE, _LARGE = _Lane(2, "treadle-middle"), _Lane(1, "treadle-large")


def note_arrival() -> None:
    """Of the request that this task, and those that it starts, will answer."""
    _arrival.set(time.monotonic())


async def on_thread(size: int, work: Callable[..., _T], *arguments: Any) -> _T:
    """`size` is about the bytes of JSON that it works on. A cancel drops work that still waits."""
    if size <= SMALL_BYTES:
        return await asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    lane = _MIDDLE if size <= _LARGE_BYTES else _LARGE
    return await asyncio.wrap_future(lane.submit(partial(work, *arguments)))


async def unless_small(size: int, work: Callable[..., _T], *arguments: Any) -> _T:
    """For work that grows only with `size`. A little of it costs less than the trip to a thread."""
    return work(*arguments) if size <= SMALL_BYTES else await on_thread(size, work, *arguments)
