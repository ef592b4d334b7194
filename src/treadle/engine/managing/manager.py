"""Requests by id on the background engine, for servers and training loops."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Self, Unpack

from treadle.engine.core import Core
from treadle.engine.managing.mailbox import Mailbox
from treadle.engine.requests.builder import Prompt
from treadle.engine.results import Delta, Generation
from treadle.engine.stepping.loop import Event
from treadle.engine.stepping.waiting import wait_for
from treadle.errors import InputError, QueueFullError, TreadleError
from treadle.options import checks
from treadle.options.generation import GenerationOptions

if TYPE_CHECKING:
    from treadle.engine.managing.relay import Relay


class Manager:
    """Made, and started, by `model.manager()`. Any thread may call it.

    Stopping it concerns its own requests only. A result is kept until it is collected, once.
    """

    def __init__(self, core: Core, max_queue_size: int | None) -> None:
        self._core, self._max_queue_size = core, max_queue_size
        self._lock = threading.RLock()  # entered directly, as the engine's is
        self._changed = threading.Condition(self._lock)
        self._open: dict[str, Mailbox] = {}  # not yet collected
        self._pending: set[Mailbox] = set()
        self._done: dict[str, None] = {}  # the ids of those that can be collected, oldest first
        self._numbers = itertools.count()
        self._relay: Relay | None = None  # to the event loop that last registered a handler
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
        """Queues all of them, or none. Setting `cancel` while they are prepared queues none."""
        if not isinstance(cancel, threading.Event | None):
            raise checks.refuse("cancel", "a threading.Event", cancel)
        rows, groups = checks.items("prompts", prompts), []
        read = self._core.options.share(options)
        self._check_room(len(rows))  # before the work, and again after it
        for prompt in rows:
            groups.append(self._core.build.replies(prompt, read(None), streaming=streaming))
            if cancel and cancel.is_set():
                return []
        with self._lock:
            self._check_room(len(rows))
            ids = self._new_ids(request_ids, len(groups))
            boxes = [Mailbox(*pair) for pair in zip(ids, groups, strict=True)]
            for box in boxes:
                for reply in box.replies:
                    reply.notify = partial(self._deliver, box)
            self._core.engine.submit([reply for group in groups for reply in group])
            self._open.update(zip(ids, boxes, strict=True))
            self._pending.update(boxes)
        return ids

    def cancel_request(self, request_id: str) -> bool:
        """Its result will say `cancelled`. False if it is unknown or has already ended."""
        with self._lock:
            box = self._open.get(request_id)
            if box is None or box.is_done:
                return False
            self._core.engine.cancel(box.replies)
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
                box = self._box(request_id)
                self._wait(lambda: box.is_done, timeout)
            return (
                self._collect(request_id).result()
                if request_id in self._done and request_id is not None
                else None
            )

    def request_id_iter(self, request_id: str) -> Iterator[Delta]:
        """Collects a reply token by token or, if it is not streaming, as one delta."""
        with self._lock:
            return self._deltas(self._box(request_id))

    def register_result_handler(self, request_id: str, handler: Callable[[Delta], object]) -> None:
        """Collects a reply by calling `handler` with each delta, on the running event loop."""
        import asyncio  # slow to import, and the caller has it already

        from treadle.engine.managing.relay import Relay

        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise InputError(
                "a result handler must be registered from a running event loop"
            ) from None
        if not callable(handler) or asyncio.iscoroutinefunction(handler):
            raise checks.refuse("a result handler", "a plain function", handler)
        with self._lock:
            box = self._box(request_id)
            if not (self._relay and self._relay.loop is loop):
                self._relay = Relay(loop)
            box.handler = partial(self._relay.call, handler)
            box.forward()
            if box.is_done:
                self._collect(request_id)

    def start(self) -> None:
        """Accepts requests again. The cache is as it was."""
        with self._lock:
            if self._is_destroyed:
                raise TreadleError("the manager has been destroyed")
            self._is_accepting = True

    def warmup(self) -> None:
        """The model's `warmup`."""
        self._core.warmup()

    def is_running(self) -> bool:
        """Whether it accepts requests, or is still finishing some."""
        return (self._is_accepting and self._core.engine.is_alive) or bool(self._pending)

    def join(self, timeout: float | None = None) -> bool:
        """Waits until every request has ended. False if the time ran out first."""
        with self._lock:
            return self._wait(lambda: not self._pending, timeout)

    def stop(
        self, block: bool = True, timeout: float | None = None, hard_stop: bool = False
    ) -> bool:
        """Takes no more. The rest finish or, with `hard_stop`, fail. True once they have."""
        with self._lock:
            self._is_accepting = False
            if not hard_stop:
                return self.join(timeout if block else 0)
            pending = [reply for box in self._pending for reply in box.replies]
            self._core.engine.cancel(pending, TreadleError("the manager was stopped"))
            # Cancels go through even in a pause, but not while a callback waits for them.
            block = block and not self._core.engine.is_current_thread
            return wait_for(self._changed, lambda: not self._pending, timeout if block else 0)

    def destroy(self) -> None:
        """Stops at once and for good. The model itself stays open."""
        self._is_destroyed = True
        self.stop(hard_stop=True)

    def pause(self) -> AbstractContextManager[None]:
        """No step of the model runs while any thread is inside this block, and nothing is lost."""
        return self._core.engine.pause()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        self.stop(hard_stop=error is not None)

    def _check_room(self, count: int) -> None:
        """To a lone request each call counts once, so that no one call can shut the others out."""
        with self._lock:
            if not self._is_accepting:
                raise TreadleError(
                    f"the manager has been {'destroyed' if self._is_destroyed else 'stopped'}"
                )
            most = self._max_queue_size
            if most is None or len(self._pending) + count <= most:
                return
            calls = [box.replies[0].group for box in self._pending if box.is_queued]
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

    def _box(self, request_id: str) -> Mailbox:
        if request_id not in self._open:
            raise InputError(
                f"there is no request {request_id!r}, or its result has been collected"
            )
        return self._open[request_id]

    def _wait(self, is_ready: Callable[[], object], timeout: float | None) -> bool:
        if timeout is not None:
            timeout = checks.number("timeout", timeout, 0, threading.TIMEOUT_MAX)
        elif not is_ready():
            self._core.engine.check_may_wait()
        return wait_for(self._changed, is_ready, timeout)

    def _deliver(self, box: Mailbox, event: Event) -> None:
        with self._lock:
            box.deliver(event)
            if box.is_done:
                self._pending.discard(box)
                self._done[box.request_id] = None
                if box.handler:
                    self._collect(box.request_id)
            self._changed.notify_all()

    def _collect(self, request_id: str) -> Mailbox:
        del self._done[request_id]
        return self._open.pop(request_id)

    def _deltas(self, box: Mailbox) -> Iterator[Delta]:
        while True:
            with self._lock:
                self._wait(lambda: box.deltas or box.is_done, None)
                delta = box.deltas.popleft() if box.deltas else None
                if box.is_done and not box.deltas and self._open.get(box.request_id) is box:
                    self._collect(box.request_id)
            if delta is None:
                return
            yield delta
