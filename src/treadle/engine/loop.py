"""The step loop. It runs on a thread of its own, which exists only while there is work.

Callers only queue requests and wait for events, so an interrupt never lands inside a step.
"""

import atexit
import queue
import threading
import weakref
from collections.abc import Generator, Sequence

from treadle.backends import Backend
from treadle.engine.requests import Reading, Reply, Request
from treadle.engine.results import Delta
from treadle.errors import TreadleError
from treadle.scheduling import Batch, Limits, Scheduler

_CLOSED = "the model has been closed"


class Engine:
    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.scheduler = Scheduler(limits)
        self._backend: Backend | None = backend
        self._requests: dict[int, Request] = {}
        self._lock = threading.Lock()  # guards the two below, and closing
        self._arrivals: list[Request] = []
        self._thread: threading.Thread | None = None
        _engines.add(self)

    def run(self, requests: Sequence[Request]) -> Generator[Request | Delta]:
        """Yields streamed deltas, and each request as it ends. Leaving early cancels the rest."""
        events: queue.SimpleQueue[Request | Delta] = queue.SimpleQueue()
        for request in requests:
            request.notify = events.put
        try:
            self._submit(requests)
            pending = len(requests)
            while pending:
                event = events.get()
                pending -= isinstance(event, Request)
                yield event
        finally:
            for request in requests:
                request.cancelled = True

    def close(self) -> None:
        """Fails what is pending, and lets go of the model's memory."""
        with self._lock:
            self._backend, thread = None, self._thread
        if thread:
            thread.join()

    def _submit(self, requests: Sequence[Request]) -> None:
        with self._lock:
            if self._backend is None:
                raise TreadleError(_CLOSED)
            self._arrivals += requests
            if not (self._thread and self._thread.is_alive()):
                thread = threading.Thread(target=self._serve, name="treadle-engine", daemon=True)
                thread.start()
                self._thread = thread

    def _serve(self) -> None:
        while backend := self._next_turn():
            batch = self.scheduler.schedule()
            requests = [self._requests[row.request_id] for row in batch.rows]
            try:
                self._step(backend, batch, requests)
            except Exception as cause:  # whatever went wrong, nobody may be left waiting
                error = TreadleError(f"a step failed: {type(cause).__name__}: {cause}")
                error.__cause__ = cause
                for request in requests:
                    self._finish(request, error)

    def _next_turn(self) -> Backend | None:
        """Takes in arrivals and drops cancelled requests. Gives None when the thread must end."""
        with self._lock:
            for request in self._arrivals:
                self._requests[request.id] = request
                self.scheduler.submit(request.id, request.tokens, request.logits_from)
            self._arrivals.clear()
            closed = self._backend is None
            for request in [r for r in self._requests.values() if r.cancelled or closed]:
                self._finish(request, TreadleError(_CLOSED if closed else "cancelled"))
            if not self._requests:
                self._thread = None
                return None
            return self._backend

    def _step(self, backend: Backend, batch: Batch, requests: list[Request]) -> None:
        def unwanted() -> bool:
            return self._backend is None or all(request.cancelled for request in requests)

        if not backend.forward(batch, {}, unwanted):
            return
        replies: dict[int, Reply] = {}  # by logit row
        rows = range(0)
        for row, request in zip(batch.rows, requests, strict=True):
            rows = range(rows.stop, rows.stop + row.logit_count)
            if rows and isinstance(request, Reply):
                replies[rows.start] = request
            elif rows and isinstance(request, Reading) and request.read(backend, rows):
                self._finish(request)
        self.scheduler.complete_batch(batch, self._advance(backend, replies))

    def _advance(self, backend: Backend, replies: dict[int, Reply]) -> dict[int, int]:
        """Draws the next token of each reply. Gives the tokens by request id."""
        drawn = backend.sample([reply.draw(row) for row, reply in replies.items()])
        tokens = {
            row: token for row, token in zip(replies, drawn, strict=True) if token is not None
        }
        top = {row: n for row in tokens if (n := replies[row].options.logprobs) is not None}
        scores = backend.logprobs([*top], [tokens[row] for row in top], [*top.values()])
        logprobs = dict(zip(top, scores, strict=True))

        for row, reply in replies.items():
            if row not in tokens:
                cause = "the model's logits are not finite, or logit_bias bans every token"
                self._finish(reply, TreadleError(f"no token can be drawn: {cause}"))
                continue
            delta = reply.accept(tokens[row], logprobs.get(row))
            if delta:
                reply.notify(delta)
            if reply.result:
                self._finish(reply)
        return {replies[row].id: token for row, token in tokens.items()}

    def _finish(self, request: Request, error: TreadleError | None = None) -> None:
        if self._requests.pop(request.id, None):
            self.scheduler.remove(request.id)
            request.error = error
            request.notify(request)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_engines() -> None:
    """No thread may be inside the kernels when the interpreter frees their memory."""
    for engine in list(_engines):
        engine.close()
