"""Requests by id on the background engine, for servers and training loops."""

import itertools
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from treadle.engine.engine import EngineThread, wait_for
from treadle.engine.input_processor import InputProcessor, Prompt
from treadle.engine.request import Event, GenerateRequest, merge_samples
from treadle.engine.results import Delta, Generation
from treadle.errors import InputError, QueueFullError, TreadleError
from treadle.options import checks
from treadle.options.generation import GenerationOptions

if TYPE_CHECKING:
    import asyncio

    from treadle.engine.async_stream import AsyncStream


@dataclass(eq=False)
class _ManagedRequest:
    """One prompt, with an engine request for each of its samples."""

    samples: list[GenerateRequest]
    request_id: str = ""  # a prompt of a stream has none
    deltas: deque[Delta] = field(default_factory=deque)  # not yet collected
    handler: Callable[[Delta], object] | None = None
    ended: int = 0  # samples

    @property
    def is_done(self) -> bool:
        return self.ended == len(self.samples)

    @property
    def is_queued(self) -> bool:
        return not (self.is_done or self.samples[0].started)


class Manager:
    """Made, and started, by `model.manager()`. Any thread may call it.

    Stopping it concerns its own requests only. A result is kept until it is collected, once.
    """

    def __init__(
        self,
        inputs: InputProcessor,
        thread: EngineThread,
        warmup: Callable[[], None],
        max_queue_size: int | None,
    ) -> None:
        self._inputs, self._thread, self._warmup = inputs, thread, warmup
        self._max_queue_size = max_queue_size
        self._lock = threading.RLock()  # entered directly, as `EngineThread` explains
        self._changed = threading.Condition(self._lock)
        self._open: dict[str, _ManagedRequest] = {}  # not yet collected
        self._pending: set[_ManagedRequest] = set()
        self._done: dict[str, None] = {}  # the ids of those that can be collected, oldest first
        self._numbers = itertools.count()
        self._is_accepting, self._is_destroyed = True, False

    def add_request(
        self,
        prompt: Prompt,
        request_id: str | None = None,
        *,
        streaming: bool = False,
        **options: Unpack[GenerationOptions],
    ) -> str:
        """Queues text, token ids or messages, and gives the request's id."""
        return self.add_requests(
            [prompt], None if request_id is None else [request_id], streaming=streaming, **options
        )[0]

    def add_requests(
        self,
        prompts: Sequence[Prompt],
        request_ids: Sequence[str] | None = None,
        *,
        streaming: bool = False,
        cancel: threading.Event | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[str]:
        """Queues all the prompts, or none. Setting `cancel` while they are prepared queues none."""
        if not isinstance(cancel, threading.Event | None):
            raise checks.refuse("cancel", "a threading.Event", cancel)
        prepared = self._prepare(prompts, options, streaming, cancel or threading.Event())
        if prepared is None:
            return []
        with self._lock:
            self._check_room(len(prepared))
            ids = self._new_ids(request_ids, len(prepared))
            for managed, request_id in zip(prepared, ids, strict=True):
                managed.request_id = request_id
                for request in managed.samples:
                    request.notify = partial(self._deliver, managed)
            self._submit(prepared)
            self._open.update(zip(ids, prepared, strict=True))
        return ids

    async def open_stream(
        self,
        prompts: Sequence[Prompt],
        *,
        streaming: bool = False,
        in_thread: Callable[[Callable[[], Any]], Awaitable[Any]] | None = None,
        wake: "Callable[[asyncio.Event], object] | None" = None,
        **options: Unpack[GenerationOptions],
    ) -> "AsyncStream":
        """Queues all the prompts, or none, and gives one stream of their replies.

        `in_thread` runs their preparation off the event loop, and cancelling the task stops it.
        `wake` sets the event that a reader waits on, and may delay that to gather more text.
        """
        import asyncio  # slow to import, and the caller has it already

        from treadle.engine.async_stream import AsyncStream

        has_left = threading.Event()
        prepare = partial(self._prepare, prompts, options, streaming, has_left)
        try:
            prepared: list[_ManagedRequest] = await (in_thread or asyncio.to_thread)(prepare)
        finally:
            has_left.set()
        requests = [request for managed in prepared for request in managed.samples]
        stream = AsyncStream(self._thread, requests, wake or asyncio.Event.set)
        for managed in prepared:
            for request in managed.samples:
                request.notify = partial(self._forward, managed, request.notify)
        with self._lock:
            self._check_room(len(prepared))
            self._submit(prepared)
        return stream

    def cancel_request(self, request_id: str) -> bool:
        """Ends a request, whose result will say `cancelled`. False if unknown or already ended."""
        with self._lock:
            managed = self._open.get(request_id)
            if managed is None or managed.is_done:
                return False
            self._thread.cancel(managed.samples)
            return True

    def get_result(
        self, request_id: str | None = None, timeout: float | None = None
    ) -> Generation | None:
        """Collects a whole reply: this request's, or without an id the first to end.

        Gives None after `timeout` seconds or, without an id, when no request is left.
        """
        with self._lock:
            if request_id is None:
                self._wait(lambda: self._done or not self._pending, timeout)
                request_id = next(iter(self._done), None)
            else:
                managed = self._find(request_id)
                self._wait(lambda: managed.is_done, timeout)
            if request_id is None or request_id not in self._done:
                return None
            return merge_samples(self._collect(request_id).samples, request_id)

    def request_id_iter(self, request_id: str) -> Iterator[Delta]:
        """Collects a reply token by token or, if it is not streaming, as one delta."""
        with self._lock:
            return self._deltas(self._find(request_id))

    def register_result_handler(self, request_id: str, handler: Callable[[Delta], object]) -> None:
        """Collects a reply by calling `handler` with each delta, on the running event loop."""
        import asyncio  # slow to import, and the caller has it already

        from treadle.engine.async_stream import running_dispatcher

        try:
            dispatcher = running_dispatcher()
        except RuntimeError:
            raise InputError(
                "a result handler must be registered from a running event loop"
            ) from None
        if not callable(handler) or asyncio.iscoroutinefunction(handler):
            raise checks.refuse("a result handler", "a plain function", handler)
        with self._lock:
            managed = self._find(request_id)
            managed.handler = partial(dispatcher.call, handler)
            while managed.deltas:
                managed.handler(managed.deltas.popleft())
            if managed.is_done:
                self._collect(request_id)

    def start(self) -> None:
        """Accepts requests again. The cache is as it was."""
        with self._lock:
            if self._is_destroyed:
                raise TreadleError("the manager has been destroyed")
            self._is_accepting = True

    def warmup(self) -> None:
        """Prepares any GPU and runs a full step now, so that the first request need not."""
        self._warmup()

    def is_running(self) -> bool:
        """Whether it accepts requests, or is still finishing some."""
        return (self._is_accepting and self._thread.is_alive) or bool(self._pending)

    def join(self, timeout: float | None = None) -> bool:
        """Waits until every request has ended. False if the time ran out first."""
        with self._lock:
            return self._wait(lambda: not self._pending, timeout)

    def stop(
        self, block: bool = True, timeout: float | None = None, hard_stop: bool = False
    ) -> bool:
        """Takes no more requests. The rest finish or, with `hard_stop`, fail. True once they do."""
        with self._lock:
            self._is_accepting = False
            if not hard_stop:
                return self.join(timeout if block else 0)
            pending = [request for managed in self._pending for request in managed.samples]
            self._thread.cancel(pending, TreadleError("the manager was stopped"))
            # Cancels go through even in a pause, but not while a callback waits for them.
            block = block and not self._thread.is_current_thread
            return wait_for(self._changed, lambda: not self._pending, timeout if block else 0)

    def destroy(self) -> None:
        """Stops at once and for good. The model itself stays open."""
        self._is_destroyed = True
        self.stop(hard_stop=True)

    def pause(self) -> AbstractContextManager[None]:
        """No step of the model runs while any thread is inside this block, and nothing is lost."""
        return self._thread.pause()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        self.stop(hard_stop=error is not None)

    def _prepare(
        self, prompts: object, options: Mapping[str, Any], streaming: bool, cancel: threading.Event
    ) -> list[_ManagedRequest] | None:
        """Makes each prompt's requests. None if `cancel` is set meanwhile."""
        rows, prepared = checks.items("prompts", prompts), []
        read = self._inputs.options.share(options)
        self._check_room(len(rows))  # so that a refusal comes before the work
        for prompt in rows:
            samples = self._inputs.requests(prompt, read(None), streaming=streaming)
            prepared.append(_ManagedRequest(samples))
            if cancel.is_set():
                return None
        return prepared

    def _submit(self, prepared: list[_ManagedRequest]) -> None:
        self._thread.submit([request for managed in prepared for request in managed.samples])
        self._pending.update(prepared)

    def _check_room(self, count: int) -> None:
        """Refuses `count` more prompts if the manager is stopped or its queue is full.

        To a lone prompt each earlier call counts as one, so that no large call can shut it out.
        """
        with self._lock:
            if not self._is_accepting:
                raise TreadleError(
                    f"the manager has been {'destroyed' if self._is_destroyed else 'stopped'}"
                )
            most = self._max_queue_size
            if most is None or len(self._pending) + count <= most:
                return
            calls = [managed.samples[0].group for managed in self._pending if managed.is_queued]
        if len(set(calls) if count == 1 else calls) + count > most:
            raise QueueFullError(
                f"{len(calls)} requests are waiting, and {count} more would exceed "
                f"max_queue_size={most}"
            )

    def _new_ids(self, given: Sequence[str] | None, count: int) -> list[str]:
        if given is None:
            fresh = (f"request-{number}" for number in self._numbers)
            return list(itertools.islice((i for i in fresh if i not in self._open), count))
        ids = [checks.text("a request id", each) for each in checks.items("request_ids", given)]
        if len(set(ids)) != count or len(ids) != count:
            raise InputError(f"{count} prompts need as many different request ids, not {ids}")
        if taken := [each for each in ids if each in self._open]:
            raise InputError(f"there is already a request {taken[0]!r}")
        return ids

    def _find(self, request_id: str) -> _ManagedRequest:
        if request_id not in self._open:
            raise InputError(
                f"there is no request {request_id!r}, or its result has been collected"
            )
        return self._open[request_id]

    def _wait(self, is_ready: Callable[[], object], timeout: float | None) -> bool:
        if timeout is not None:
            timeout = checks.number("timeout", timeout, 0, threading.TIMEOUT_MAX)
        elif not is_ready():
            self._thread.check_may_wait()
        return wait_for(self._changed, is_ready, timeout)

    def _deliver(self, managed: _ManagedRequest, event: Event) -> None:
        """Keeps an event of a request with an id, or hands it to the request's handler."""
        delta = (
            event.last_delta(managed.request_id) if isinstance(event, GenerateRequest) else event
        )
        assert isinstance(delta, Delta)
        with self._lock:
            (managed.handler or managed.deltas.append)(delta)
            if delta.result:
                self._count_end(managed)
            if managed.is_done:
                self._done[managed.request_id] = None
                if managed.handler:
                    self._collect(managed.request_id)
            self._changed.notify_all()

    def _forward(
        self, managed: _ManagedRequest, to_stream: Callable[[Event], None], event: Event
    ) -> None:
        """Passes an event on to its stream, and counts it if it is an end."""
        if not isinstance(event, Delta):
            with self._lock:
                self._count_end(managed)
                self._changed.notify_all()
        to_stream(event)

    def _count_end(self, managed: _ManagedRequest) -> None:
        managed.ended += 1
        if managed.is_done:
            self._pending.discard(managed)

    def _collect(self, request_id: str) -> _ManagedRequest:
        del self._done[request_id]
        return self._open.pop(request_id)

    def _deltas(self, managed: _ManagedRequest) -> Iterator[Delta]:
        while True:
            with self._lock:
                self._wait(lambda: managed.deltas or managed.is_done, None)
                delta = managed.deltas.popleft() if managed.deltas else None
                if (
                    managed.is_done
                    and not managed.deltas
                    and self._open.get(managed.request_id) is managed
                ):
                    self._collect(managed.request_id)
            if delta is None:
                return
            yield delta
