"""Threads that parse, tokenise and encode requests, in three pools by the request's size.

A request waits only for others as large as itself. The large pools have few threads, because each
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


class _OldestFirstPool:
    """A thread pool that takes the oldest request's work first.

    A request has several steps. In order of submission, every waiting body would be parsed before
    any was answered, at twenty times its bytes, and the collector would pause for them all.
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


_MEDIUM_POOL = _OldestFirstPool(2, "treadle-medium")
_LARGE_POOL = _OldestFirstPool(1, "treadle-large")


def mark_arrival() -> None:
    """Dates the request of this task, and of the tasks that it starts, for the pools' order."""
    _arrival.set(time.monotonic())


async def offload(size: int, work: Callable[..., _T], *arguments: Any) -> _T:
    """Runs work on about `size` bytes of JSON in a thread. A cancel drops it, if it still waits."""
    if size <= SMALL_BYTES:
        return await asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    pool = _MEDIUM_POOL if size <= _LARGE_BYTES else _LARGE_POOL
    return await asyncio.wrap_future(pool.submit(partial(work, *arguments)))


async def offload_if_large(size: int, work: Callable[..., _T], *arguments: Any) -> _T:
    """Offloads work that grows only with `size`, unless the trip to a thread would cost more."""
    return work(*arguments) if size <= SMALL_BYTES else await offload(size, work, *arguments)
