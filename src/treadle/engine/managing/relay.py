"""Carries calls from the engine's thread to an event loop, with one wake-up for a whole step."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

# A step hands out its tokens within this time. A loop that ran any sooner would take the GIL from
# the engine after every one of them.
_GATHER_SECONDS = 0.001


class Relay:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._lock = threading.Lock()
        self._calls: list[tuple[Callable[[Any], object], object]] = []

    def call(self, function: Callable[[Any], object], argument: object) -> None:
        """From any thread. Calls keep their order. A closed loop raises RuntimeError."""
        if self.loop.is_closed():
            raise RuntimeError("the event loop is closed")
        with self._lock:
            self._calls.append((function, argument))
            is_first = len(self._calls) == 1
        if is_first:
            self.loop.call_soon_threadsafe(self.loop.call_later, _GATHER_SECONDS, self._deliver)

    def _deliver(self) -> None:
        with self._lock:
            calls, self._calls = self._calls, []
        for function, argument in calls:
            try:
                function(argument)
            except Exception as error:  # as the loop would, had it made the call
                self.loop.call_exception_handler(
                    {"message": "a result handler failed", "exception": error}
                )
