"""One call's texts on their way through the engine.

Only a few steps' worth are queued at a time, so a call takes the same working memory and the same
share of the engine whatever its length, and ends within a step when it is cancelled.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Backend
from treadle.engine.engine import EngineThread
from treadle.engine.pooling.inputs import PoolingInput
from treadle.engine.request import Event, LogitsRequest, TokenizedPrompt
from treadle.errors import TreadleError, caused_by
from treadle.scheduling import Row

Floats = NDArray[np.float32]
Reduce = Callable[[Backend, Floats], Floats]  # from a text's rows to its vector or its score

_STEPS_QUEUED = 2  # so that the scheduler always has enough to fill one
_SLEEP_SECONDS = 0.1  # at a time, so that Ctrl-C is noticed


class PoolingRequest(LogitsRequest):
    """Reduces a sequence's rows of one output, from `first` on, to its `values`."""

    def __init__(self, prompt: TokenizedPrompt, first: int, output: str, reduce: Reduce) -> None:
        super().__init__(prompt, first, 0)
        self._output, self._reduce = output, reduce

    def read(self, backend: Backend, row: Row, logit_rows: range) -> None:
        rows, wanted = backend.output(self._output, logit_rows), len(self.values)
        if len(rows) < wanted:  # a causal model may take a text in chunks
            if not self.values.size:
                self.values = np.empty((wanted, rows.shape[1]), np.float32)
            self.values[self._part(row)] = rows
            if row.context_length < len(self.tokens):
                return
            rows = self.values
        self.result = self._reduce(backend, rows)


class TruncatedArray(np.ndarray[tuple[int, ...], np.dtype[np.float32]]):
    """The result of a call that allowed truncation. What is computed from it is a plain array."""

    truncated: list[int]  # the rows whose texts were cut

    def __array_wrap__(self, array, context=None, return_scalar=False):  # type: ignore[no-untyped-def]
        plain = np.asarray(array)
        return plain[()] if return_scalar else plain


class PoolingJob:
    """Checked texts, ready to run once. The engine's thread queues more as earlier ones end."""

    def __init__(
        self,
        thread: EngineThread,
        inputs: Sequence[PoolingInput],
        make_request: Callable[[PoolingInput], PoolingRequest],
        shape: tuple[int, ...],
        step_tokens: int,
        may_truncate: bool,
    ) -> None:
        self.prompt_tokens = sum(len(each.token_ids) for each in inputs)
        self.truncated = [row for row, each in enumerate(inputs) if each.is_truncated]
        self._thread, self._inputs, self._make_request = thread, inputs, make_request
        self._may_truncate = may_truncate
        self._values = np.empty((len(inputs), *shape), np.float32)
        self._lock = threading.Lock()  # guards what follows
        self._room = _STEPS_QUEUED * step_tokens
        self._running: dict[PoolingRequest, int] = {}  # each with its row
        self._submitted = self._done = 0
        self._group: int | None = None
        self._on_end: Callable[[TreadleError | None], object] | None = None  # while it runs

    def __len__(self) -> int:
        return len(self._inputs)

    def run(self, progress: Callable[[int], object] | None = None) -> Floats:
        """Waits for the result. `progress` is told now and then how many rows are done."""
        ended: queue.SimpleQueue[TreadleError | None] = queue.SimpleQueue()
        try:
            self._thread.check_may_wait()
            self._start(ended.put)
            while True:
                with suppress(queue.Empty):
                    error = ended.get(timeout=_SLEEP_SECONDS)
                    break
                if progress:
                    progress(self._done)
        finally:
            self._cancel()
        if progress:
            progress(self._done)
        return self._result(error)

    async def arun(self) -> Floats:
        """`run` for asyncio. Cancelling the task cancels the job."""
        import asyncio  # slow to import, and the caller has it already

        from treadle.engine.async_stream import running_dispatcher

        ended: asyncio.Queue[TreadleError | None] = asyncio.Queue()
        dispatcher = running_dispatcher()
        try:
            self._start(lambda error: dispatcher.call(ended.put_nowait, error))
            return self._result(await ended.get())
        finally:
            self._cancel()

    def _start(self, on_end: Callable[[TreadleError | None], object]) -> None:
        self._thread.check_open()
        with self._lock:
            self._on_end = on_end
            self._advance()

    def _advance(self) -> None:
        """Queues as many requests as there is room for, or ends the job if all are done."""
        requests = []
        while self._room > 0 and self._submitted < len(self._inputs):
            request = self._make_request(self._inputs[self._submitted])
            self._group = request.id if self._group is None else self._group
            request.group, request.notify = self._group, self._receive
            self._running[request] = self._submitted
            self._submitted += 1
            self._room -= len(request.tokens)
            requests.append(request)
        if requests:
            self._thread.submit(requests)
        elif not self._running:
            self._end(None)

    def _receive(self, request: Event) -> None:
        """Runs on the engine's thread, and so must not raise."""
        with self._lock:
            if not (self._on_end and isinstance(request, PoolingRequest)):
                return
            row = self._running.pop(request)
            try:
                if request.error:
                    raise request.error
                if not np.isfinite(request.result).all():
                    raise TreadleError(f"the result for row {row} is not finite")
                self._values[row : row + 1] = request.result
                self._done += 1
                self._room += len(request.tokens)
                self._advance()
            except Exception as error:
                self._end(error if isinstance(error, TreadleError) else caused_by("a job", error))

    def _end(self, error: TreadleError | None) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end(error)

    def _cancel(self) -> None:
        with self._lock:
            running, self._running, self._on_end = self._running, {}, None
        self._thread.cancel(running)

    def _result(self, error: TreadleError | None) -> Floats:
        if error:
            raise error
        if not self._may_truncate:
            return self._values
        values = self._values.view(TruncatedArray)
        values.truncated = self.truncated
        return values
