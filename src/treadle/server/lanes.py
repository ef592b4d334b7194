"""Threads for the work that a request needs outside the engine, in lanes by its size.

So a request waits only for others as large as itself. The large lanes are narrow, because each
thread that runs Python makes the event loop and the engine wait longer for the GIL.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")
SMALL_BYTES = 2**14  # a few milliseconds of parsing, whatever they hold
_LARGE_BYTES = 2**19
_MIDDLE = ThreadPoolExecutor(2, "treadle-middle")
_LARGE = ThreadPoolExecutor(1, "treadle-large")


async def on_thread(size: int, work: Callable[..., _T], *arguments: Any) -> _T:
    """`size` is about the bytes of JSON that it works on. A cancel drops work that still waits."""
    lane = None if size <= SMALL_BYTES else _MIDDLE if size <= _LARGE_BYTES else _LARGE
    return await asyncio.get_running_loop().run_in_executor(lane, work, *arguments)


async def unless_small(size: int, work: Callable[..., _T], *arguments: Any) -> _T:
    """For work that grows only with `size`. A little of it costs less than the trip to a thread."""
    return work(*arguments) if size <= SMALL_BYTES else await on_thread(size, work, *arguments)
