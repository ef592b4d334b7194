"""Takes requests through steps: schedule, move, compute, draw, complete.

With overlap, a step's tokens stay on the device until the next step has been queued behind it.
Only one thread at a time uses this.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from treadle.backends import Backend, DeviceBackend
from treadle.engine.kv_transfer import apply_moves
from treadle.engine.request import Request
from treadle.engine.requests.reply import Reply
from treadle.engine.stepping.held import HeldReplies, has_slow_masks
from treadle.engine.stepping.image_queue import ImageQueue
from treadle.engine.stepping.pacing import Pacer
from treadle.engine.stepping.step import Step
from treadle.errors import TreadleError, caused_by
from treadle.scheduling import Batch, Limits, Scheduler

if TYPE_CHECKING:
    from treadle.engine.saving.disk_cache import DiskCache
    from treadle.engine.stepping.speculation import Speculation

CLOSED = "the model has been closed"
RECENT_STEPS = 128
_NAP_SECONDS = 0.01  # with nothing to do but wait for masks, before it looks for new requests


class Stepper:
    def __init__(
        self,
        backend: Backend,
        limits: Limits,
        pacer: Pacer,
        speculation: "Speculation | None",
        disk: "DiskCache | None",
        numerics: str,
        overlap: bool = False,
    ) -> None:
        self.backend, self.speculation, self.disk = backend, speculation, disk
        self.numerics = numerics  # names what the back end computes
        self.requests: dict[Hashable, Request] = {}
        self.recent: deque[Batch] = deque(maxlen=RECENT_STEPS)  # for those who watch the engine
        self._pacer, self._is_recurrent = pacer, limits.state_slots > 0
        # A drafter must see each token, and the disk must read pages before they are used again.
        self._overlap = overlap and isinstance(backend, DeviceBackend) and not (speculation or disk)
        self._begin(limits)

    def _begin(self, limits: Limits) -> None:
        restore: Any = weakref.WeakMethod(self._restore)  # so a dropped model is freed at once
        self.scheduler = Scheduler(**asdict(limits), restore=lambda *args: restore()(*args))
        self._images, self._held = ImageQueue(), HeldReplies()
        self.pending: Step | None = None  # whose tokens are still on the device

    def add(self, requests: list[Request]) -> None:
        self.requests.update((request.id, request) for request in requests)
        for request in requests:
            if request.stored and request.stored.numerics != self.numerics:
                request.stored = None  # the weights have changed since it was read
            (self._images.add if request.context.illustrated else self._submit)(request)

    def drop(self, request: Request, error: TreadleError | None) -> None:
        """Ends a request between steps, if it has not ended."""
        self.settle()
        if request.id not in self.requests:
            return
        request.error = error
        if not self.scheduler.cancel(request.id):
            self._images.discard(request)
            self._retire(request)
        self._retire_finished()

    def recover(self, error: TreadleError) -> None:
        """After a failure outside a batch nothing can be trusted, so everything starts anew."""
        self._begin(self.scheduler.limits)
        for request in list(self.requests.values()):
            request.error = error
            self._retire(request)

    def close(self) -> None:
        """Lets go of the weights and the pools at once, whoever still refers to this."""
        if self.disk:
            self.disk.flush()
        if self.speculation:
            self.speculation.close()
        if close := getattr(self.backend, "close", None):  # it has processes of its own
            close()
        del self.backend

    def replace_backend(self, backend: Backend, numerics: str) -> None:
        self.backend, self.numerics = backend, numerics
        self._start_over()
        if self.disk:
            self.disk.rekey(numerics)

    def step(self, closing: Callable[[], bool]) -> None:
        if self._images.groups and (ready := self._images.work()):
            (self._retire if ready.error else self._submit)(ready)
        self._catch_up(0)
        drafts = self.speculation.drafts() if self.speculation else None
        batch = self.scheduler.schedule(self._pacer.prefill_tokens, drafts)
        if batch is None:
            self.settle()
            self._catch_up(_NAP_SECONDS)
            return
        self.recent.append(batch)
        step = Step(batch, self.requests)
        is_sound = is_done = False
        try:
            if batch.moves:
                apply_moves(batch, self.backend.caches, self.requests)
            is_sound, started = True, time.perf_counter()
            has_logits = step.forward(self.backend, closing, recurrent=self._is_recurrent)
            if self.pending and (lost := self._collect()):
                is_sound = False
                step.fail(lost)
            elif has_logits:
                self._pacer.record(batch, seconds := time.perf_counter() - started)
                requests = [request for _, request in step.rows]
                self._release(requests)  # any that were scheduled before their masks were late
                step.draw(self.backend, self._overlap and not any(map(has_slow_masks, requests)))
                self._hold(step, seconds)
                is_done = True
        except BaseException as error:
            is_sound &= not self._collect()
            step.fail(_as_failure(error))
        if is_done:
            self._complete(step)
        else:
            self.scheduler.fail_batch(batch)
        if not is_sound:  # the pool may no longer hold what the scheduler believes
            self._start_over()
        self._retire_finished()

    def settle(self) -> None:
        """Ends the pending step, if there is one, and starts no other."""
        if self.pending:
            if self._collect():
                self._start_over()
            self._retire_finished()

    def _submit(self, request: Request) -> None:
        context = request.context
        self.scheduler.submit(
            request.id,
            context.token_ids,
            request.max_new_tokens,
            logits_from=request.logits_from,
            cache=context.cache,
            cache_salt=context.salt,
            cache_keys=context.keys if context.illustrated else None,
            checkpoints=context.checkpoints,
            group=request.group,
        )

    def _restore(self, request_id: Hashable, have: int) -> range | None:
        request = self.requests[request_id]
        if self.disk and not request.stored and request.context.cache is not False:
            request.stored = self.disk.restore(request, have)
        if request.stored and request.stored.end <= have:
            request.stored = None
        return request.stored.span if request.stored else None

    def _complete(self, step: Step) -> None:
        self._cancel_failed(step)
        if step.fetch:
            self.scheduler.complete_ahead(step.batch, [reply.id for reply in step.replies])
            self.pending = step
            return
        self.scheduler.complete_batch(step.batch, step.gained)
        if self.speculation:
            self.speculation.record(step)
        for reply in step.replies:
            if reply.reason:
                self.scheduler.cancel(reply.id)
        if self.disk:  # pages that were just released keep their contents until the next step
            with suppress(Exception):  # the disk's trouble costs a later hit, never a reply
                step.save(self.backend, self.disk, recurrent=self._is_recurrent)

    def _collect(self) -> TreadleError | None:
        """Hands out the pending step's tokens. Gives its failure, which spoils what it cached."""
        step, self.pending, failure = self.pending, None, None
        if step is None:
            return None
        try:
            tokens = step.collect()
        except BaseException as error:
            tokens = [None] * len(step.replies)
            step.rows = [(row, r) for row, r in step.rows if r.id in self.requests]
            step.fail(failure := _as_failure(error))
        self.scheduler.fill_in([token or 0 for token in tokens])
        self._hold(step, 0)
        self._cancel_failed(step)
        for reply in step.replies:
            if reply.reason:
                self.scheduler.cancel(reply.id)
        return failure

    def _hold(self, step: Step, seconds: float) -> None:
        """Replies sit steps out until their masks come."""
        self._held.add(step.replies, seconds)
        self._release()
        for reply in self._held.replies:
            self.scheduler.hold(reply.id, is_held=True)

    def _catch_up(self, seconds: float) -> None:
        if self._held.replies:
            self._held.wait(seconds)
            self._release()
            self._retire_finished()

    def _release(self, needed: Iterable[Request] = ()) -> None:
        for reply in self._held.release(needed) if self._held.replies else ():
            self.scheduler.hold(reply.id, is_held=False)
            if reply in self._held.ended:
                self._retire(reply)
            elif reply.reason or reply.error:
                self.scheduler.cancel(reply.id)

    def _cancel_failed(self, step: Step) -> None:
        for _, request in step.rows:
            if request.error:
                self.scheduler.cancel(request.id)

    def _start_over(self) -> None:
        self.scheduler.clear_cache()
        for request in self.requests.values():
            request.stored = None

    def _retire_finished(self) -> None:
        for finished in self.scheduler.pop_finished():
            request = self.requests[finished.request_id]
            request.cached_tokens = finished.cached_tokens
            if finished.finish_reason == "error" and not request.error:  # the step was abandoned
                request.error = request.cancel_error if request.cancelled else TreadleError(CLOSED)
            if finished.finish_reason == "length" and request in self._held.replies:
                self._held.ended.add(request)
            else:
                self._retire(request)

    def _retire(self, request: Request) -> None:
        del self.requests[request.id]
        self._held.discard(request)
        request.stored = request.media = None
        if self.disk:
            self.disk.forget(request)
        if self.speculation and isinstance(request, Reply):
            self.speculation.forget(request)
        request.notify(request)


def _as_failure(error: BaseException) -> TreadleError:
    """A back end's own error keeps its type, so that callers can tell a lack of memory."""
    return error if isinstance(error, TreadleError) else caused_by("a step", error)
