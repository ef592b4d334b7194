"""The engine's thread, which exists only while there is work, and how other threads reach it.

Callers only queue requests and wait for events, so an interrupt never lands inside a step.
"""

import atexit
import queue
import threading
import weakref
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from treadle.engine.requests import Request
from treadle.engine.results import Delta
from treadle.engine.stepper import CLOSED, Stepper
from treadle.errors import TreadleError, caused_by

Event = Request | Delta  # a streamed token, or a request that has ended


class Engine:
    def __init__(self, stepper: Stepper) -> None:
        self.scheduler, self.speculation = stepper.scheduler, stepper.speculation
        self._stepper: Stepper | None = stepper
        self._stepping = threading.Lock()  # held by whoever uses the stepper
        self._changed = threading.Condition()  # guards what follows. Never held while notifying
        self._arrivals: list[Request] = []
        self._cancels: list[Request] = []
        self._pauses: Counter[int] = Counter()  # by thread
        self._thread: threading.Thread | None = None
        _engines.add(self)

    @property
    def stepper(self) -> Stepper:
        if self._stepper is None:
            raise TreadleError(CLOSED)
        return self._stepper

    @property
    def is_closed(self) -> bool:
        return self._stepper is None

    def submit(
        self, requests: Sequence[Request], notify: Callable[[Event], None] | None = None
    ) -> None:
        """A request's `notify` is called on the engine's thread, and must not block or raise."""
        for request in requests:
            request.notify = notify or request.notify
        with self._changed:
            stepper = self.stepper
            self._arrivals += requests
            self._changed.notify_all()
            if not (self._thread and self._thread.is_alive()):
                thread = threading.Thread(
                    target=self._serve, args=[stepper], name="treadle-engine", daemon=True
                )
                thread.start()
                self._thread = thread

    def cancel(self, requests: Iterable[Request], error: TreadleError | None = None) -> None:
        with self._changed:
            for request in requests:
                request.cancel_error, request.cancelled = error, True
                if self._thread:
                    self._cancels.append(request)
            self._changed.notify_all()

    def run(self, requests: Sequence[Request]) -> Generator[Event]:
        """Yields the requests' events. Leaving early cancels those that have not ended."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        pending = set(requests)
        try:
            self.check_may_wait()
            self.submit(requests, events.put)
            while pending:
                event = events.get()
                if isinstance(event, Request):
                    pending.remove(event)
                yield event
        finally:
            self.cancel(pending)

    async def run_async(self, requests: Sequence[Request]) -> AsyncGenerator[Event]:
        import asyncio  # slow to import, and the caller has it already

        events: asyncio.Queue[Event] = asyncio.Queue()
        loop, pending = asyncio.get_running_loop(), set(requests)

        def notify(event: Event) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        try:
            self.submit(requests, notify)
            while pending:
                event = await events.get()
                if isinstance(event, Request):
                    pending.remove(event)
                yield event
        finally:
            self.cancel(pending)

    def check_may_wait(self) -> None:
        """Refuses a wait that could never end."""
        self._check_outside()
        if threading.get_ident() in self._pauses:
            raise TreadleError("this thread has paused the engine, so it cannot wait for it")

    @contextmanager
    def pause(self) -> Iterator[None]:
        """No step runs inside this block. Requests can still be added and cancelled."""
        self._check_outside()
        holder = Counter([threading.get_ident()])
        with self._changed:
            self._pauses += holder
        try:
            with self._stepping:  # waits for the step in hand
                pass
            yield
        finally:
            with self._changed:
                self._pauses -= holder
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[Stepper]:
        with self.pause(), self._stepping:
            yield self.stepper

    def close(self) -> None:
        """Fails what is pending, and lets go of the model's memory."""
        self._check_outside()
        with self._changed:
            stepper, self._stepper, thread = self._stepper, None, self._thread
            self._changed.notify_all()
        if thread:
            thread.join()
        if stepper:
            stepper.close()

    def _check_outside(self) -> None:
        if threading.current_thread() is self._thread:
            raise TreadleError("a callback runs inside a step, so it cannot wait for the engine")

    def _serve(self, stepper: Stepper) -> None:
        while True:
            with self._changed:
                while (
                    self._pauses
                    and stepper.requests
                    and self._stepper
                    and not (self._arrivals or self._cancels)
                ):
                    self._changed.wait()
                arrivals, cancels = self._arrivals, self._cancels
                self._arrivals, self._cancels = [], []
                if not (arrivals or stepper.requests):
                    self._thread = None
                    return
            with self._stepping:
                self._turn(stepper, arrivals, cancels)

    def _turn(self, stepper: Stepper, arrivals: list[Request], cancels: list[Request]) -> None:
        for request in arrivals:
            stepper.add(request)
        for request in cancels:
            stepper.drop(request, request.cancel_error)
        try:
            if self._stepper is None:
                stepper.drop_all(TreadleError(CLOSED))
            elif not self._pauses:
                stepper.step(lambda: self._stepper is None)
        except Exception as error:  # whatever went wrong, nobody may be left waiting
            stepper.drop_all(caused_by("the engine", error))


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_engines() -> None:
    """No thread may be inside the kernels when the interpreter frees their memory."""
    for engine in list(_engines):
        engine.close()
