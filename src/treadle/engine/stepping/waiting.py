"""Waits that Ctrl-C always ends.

Python acts on a signal only when the main thread runs. One that comes just as that thread goes to
sleep, or that the system hands to another thread, does not wake it. So no sleep here is long.
"""

import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

_Item = TypeVar("_Item")
_NAP_SECONDS = 0.1


def take(items: queue.SimpleQueue[_Item]) -> _Item:
    while True:
        with suppress(queue.Empty):
            return items.get(timeout=_NAP_SECONDS)


def wait_for(
    changed: threading.Condition, is_ready: Callable[[], object], timeout: float | None
) -> bool:
    """`Condition.wait_for`, whose lock the caller holds."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while not is_ready():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        changed.wait(min(left, _NAP_SECONDS))
    return True
