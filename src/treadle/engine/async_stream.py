"""The one way from the engine's thread to an asyncio event loop.

`agenerate`, `astream` and the server read an `AsyncStream`. It is fed through its loop's
`LoopDispatcher`, as a manager's result handlers are.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from treadle.engine.engine import EngineThread
from treadle.engine.request import Event, GenerateRequest, Request
from treadle.engine.results import Delta, Generation
from treadle.errors import TreadleError

# A step hands out its tokens within this time. A loop that ran any sooner would take the GIL from
# the engine after every one of them.
_GATHER_SECONDS = 0.001

_Call = tuple[Callable[[Any], object], object]


class LoopDispatcher:
    """Makes calls on an event loop for other threads, with one wake-up for all those of a step."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._calls: list[_Call] = []  # since the last wake-up
        self._due: deque[_Call] = deque()  # only the loop uses it

    def call(self, function: Callable[[Any], object], argument: object) -> None:
        """Queues a call, from any thread. Calls keep their order, and a closed loop drops them."""
        if self._loop.is_closed():
            return
        with self._lock:
            self._calls.append((function, argument))
            is_first = len(self._calls) == 1
        if is_first:
            with suppress(RuntimeError):  # the loop has just closed
                self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self._run)

    def _run(self) -> None:
        with self._lock:
            self._due += self._calls
            self._calls = []
        try:
            while self._due:
                function, argument = self._due.popleft()
                function(argument)
        finally:  # the loop deals with a failure or an interrupt, and others await the rest
            if self._due:
                self._loop.call_soon(self._run)


_dispatchers: WeakValueDictionary[asyncio.AbstractEventLoop, LoopDispatcher] = WeakValueDictionary()


def running_dispatcher() -> LoopDispatcher:
    """The dispatcher that all users of the running event loop share."""
    loop = asyncio.get_running_loop()
    return _dispatchers.setdefault(loop, LoopDispatcher(loop))


class AsyncStream:
    """The replies to one call, for an event loop. Made by `manager.open_stream`.

    Replies are numbered by prompt and then by sample, and the first to fail cancels the others.
    Deltas are kept until they are read, so a slow reader never holds up the engine.
    """

    def __init__(
        self,
        thread: EngineThread,
        requests: Sequence[Request],
        wake: Callable[[asyncio.Event], object] = asyncio.Event.set,
    ) -> None:
        """Listens to requests that are about to be submitted."""
        self._thread, self._wake = thread, wake
        self._running = set(requests)
        self._unread: list[tuple[int, Delta]] = []
        self._results: dict[int, Generation] = {}
        self._readable, self._ended = asyncio.Event(), asyncio.Event()
        self._has_text = self._has_backlog = False
        self.error: TreadleError | None = None  # the first failure
        dispatcher = running_dispatcher()
        for number, request in enumerate(requests):
            request.notify = partial(dispatcher.call, partial(self._receive, number))
        if not requests:
            self._ended.set()

    async def read(self, most: int = 256) -> list[tuple[int, Delta]]:
        """Waits for deltas, and gives each with its reply's number. Empty after the last."""
        if self._has_backlog:
            await asyncio.sleep(0)  # a backlog must not keep the loop to itself
        while self._running and not self._unread:
            self._readable.clear()
            await self._readable.wait()
        deltas, self._unread = self._unread[:most], self._unread[most:]
        self._has_backlog = bool(self._unread)
        return deltas

    async def results(self) -> list[Generation]:
        """Waits until all the replies have ended, whether or not they are read, and gives them."""
        await self._ended.wait()
        return [self._results[number] for number in sorted(self._results)]

    def cancel(self) -> None:
        """Ends the replies that still run, as `cancelled`."""
        if self._running:
            self._thread.cancel(self._running)

    def _receive(self, number: int, event: Event) -> None:
        if isinstance(event, Delta):
            self._unread.append((number, event))
            if self._has_text:
                self._wake(self._readable)
            else:  # the first words never wait
                self._readable.set()
                self._has_text = bool(event.text or event.reasoning)
            return
        self._running.remove(event)
        if isinstance(event, GenerateRequest):
            delta = event.last_delta()
            assert delta.result
            self._unread.append((number, delta))
            self._results[number] = delta.result
        if event.error and not self.error:
            self.error = event.error
            self.cancel()
        self._readable.set()
        if not self._running:
            self._ended.set()
