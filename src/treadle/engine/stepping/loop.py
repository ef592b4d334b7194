"""The engine's thread, which exists only while there is work, and how other threads reach it.

Callers only queue requests and wait for events, so an interrupt never lands inside a step.
"""

import atexit
import os
import queue
import threading
import weakref
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from treadle.engine.request import Request
from treadle.engine.results import Delta
from treadle.engine.stepping.stepper import CLOSED, Stepper
from treadle.engine.stepping.waiting import take
from treadle.errors import TreadleError, caused_by

Event = Request | Delta  # a streamed token, or a request that has ended


class Engine:
    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self._closed: str | None = None  # or else why
        self._reset()
        _engines.add(self)

    def _reset(self) -> None:
        self._stepping = threading.Lock()  # held by whoever uses the stepper
        # Guards what follows, and is never held while notifying. It is entered directly, since an
        # interrupt can land in a Condition's own `__exit__` and leave it locked.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._arrivals: list[Request] = []
        self._cancels: list[Request] = []
        self._pauses: Counter[int] = Counter()  # by thread
        self._thread: threading.Thread | None = None

    @property
    def is_closed(self) -> bool:
        return self._closed is not None

    @property
    def is_alive(self) -> bool:
        """Not closed, and its back end has lost none of its processes."""
        backend = getattr(self.stepper, "backend", None)  # which a close takes away
        return not (self.is_closed or getattr(backend, "has_ended", False))

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def check_open(self) -> None:
        if self._closed:
            raise TreadleError(self._closed)

    def submit(
        self, requests: Sequence[Request], notify: Callable[[Event], None] | None = None
    ) -> None:
        """A request's `notify` is called on the engine's thread, and must not block or raise."""
        for request in requests:
            request.notify, request.group = notify or request.notify, requests[0].id
        with self._lock:
            self.check_open()
            self._arrivals += requests
            self._changed.notify_all()
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(
                    target=self._serve, name="treadle-engine", daemon=True
                )
                self._thread.start()

    def cancel(self, requests: Iterable[Request], error: TreadleError | None = None) -> None:
        with self._lock:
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
                if events.empty():
                    self.check_may_wait()
                event = take(events)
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
        with self._lock:
            self._pauses += holder
        try:
            with self._stepping:  # waits for the step in hand
                pass
            yield
        finally:
            with self._lock:
                self._pauses -= holder
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[Stepper]:
        with self.pause(), self._stepping:
            self.check_open()
            yield self.stepper

    def close(self) -> None:
        """Fails what is pending, and lets go of the model's memory."""
        self._check_outside()
        with self._lock:
            was_closed, self._closed, thread = self._closed, self._closed or CLOSED, self._thread
            self._changed.notify_all()
        if thread and thread.is_alive():
            thread.join()
        if not was_closed:
            with self._stepping:
                self.stepper.close()

    def before_fork(self) -> None:
        """The last caller gets its answer a moment before the thread ends: that counts as idle."""
        while (thread := self._thread) and thread.is_alive() and not self.is_current_thread:
            if self._arrivals or self._pauses or self.stepper.requests:
                return
            thread.join(0.01)

    def after_fork(self) -> None:
        """The child has no engine thread, and what that thread was doing is left half done."""
        if self._thread or self._stepping.locked():
            self._closed = "the process was forked while the model was working: load it again"
        self._reset()

    def _check_outside(self) -> None:
        if self.is_current_thread:
            raise TreadleError("a callback runs inside a step, so it cannot wait for the engine")

    def _serve(self) -> None:
        stepper, me = self.stepper, threading.current_thread()
        while True:
            with self._lock:
                if self._thread is not me:  # its start was interrupted, and another took over
                    return
                while (
                    self._pauses
                    and stepper.requests
                    and not self._closed
                    and not (self._arrivals or self._cancels)
                ):
                    self._changed.wait()
                arrivals, cancels = self._take_news()
                if not (arrivals or stepper.requests):
                    self._thread = None
                    return
            with self._stepping:
                self._turn(stepper, arrivals, cancels)
                while stepper.pending:  # nobody else may have the stepper with a step half done
                    with self._lock:
                        arrivals, cancels = self._take_news()
                    self._turn(stepper, arrivals, cancels)

    def _take_news(self) -> tuple[list[Request], list[Request]]:
        news, self._arrivals, self._cancels = (self._arrivals, self._cancels), [], []
        return news

    def _turn(self, stepper: Stepper, arrivals: list[Request], cancels: list[Request]) -> None:
        try:
            if arrivals:
                stepper.add(arrivals)
            for request in cancels:
                stepper.drop(request, request.cancel_error)
            if self._closed:
                for request in list(stepper.requests.values()):
                    stepper.drop(request, TreadleError(self._closed))
            elif self._pauses:
                stepper.settle()
            else:
                stepper.step(lambda: self.is_closed)
        except BaseException as error:  # whatever went wrong, nobody may be left waiting
            stepper.recover(caused_by("the engine", error))


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _before_fork() -> None:
    for engine in list(_engines):
        engine.before_fork()


def _after_fork() -> None:
    for engine in _engines:
        engine.after_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


@atexit.register
def _close_engines() -> None:
    """No thread may be inside the kernels when the interpreter frees their memory."""
    for engine in list(_engines):
        engine.close()
