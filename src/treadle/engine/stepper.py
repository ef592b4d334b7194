"""One step: schedule, move, compute, draw, complete. Only one thread at a time uses this."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from treadle.backends import Backend, DeviceBackend, Media
from treadle.engine.disk_cache import DiskCache
from treadle.engine.drawing import Turn, advance
from treadle.engine.moves import apply_moves
from treadle.engine.pacing import Pacer
from treadle.engine.pictures import PictureQueue
from treadle.engine.replies import Reply
from treadle.engine.requests import Reading, Request
from treadle.engine.speculation import Speculation
from treadle.errors import TreadleError, caused_by
from treadle.scheduling import Batch, Limits, Scheduler

CLOSED = "the model has been closed"
RECENT_STEPS = 128


class Stepper:
    def __init__(
        self,
        backend: Backend,
        limits: Limits,
        pacer: Pacer,
        speculation: Speculation | None,
        disk: DiskCache | None,
        numerics: str,
        overlap: bool = False,
    ) -> None:
        self.backend, self.speculation, self.disk = backend, speculation, disk
        self.numerics = numerics  # names what the back end computes
        self.requests: dict[Hashable, Request] = {}
        self.recent: deque[Batch] = deque(maxlen=RECENT_STEPS)  # for those who watch the engine
        self._pacer = pacer
        self._begin(limits)

    def _begin(self, limits: Limits) -> None:
        restore: Any = weakref.WeakMethod(self._restore)  # so a dropped model is freed at once
        self.scheduler = Scheduler(**asdict(limits), restore=lambda *args: restore()(*args))
        self._pictures = PictureQueue()
        self._decoding: list[Reply] = []

    def add(self, requests: list[Request]) -> None:
        self.requests.update((request.id, request) for request in requests)
        for request in requests:
            if request.stored and request.stored.numerics != self.numerics:
                request.stored = None  # the weights have changed since it was read
            (self._pictures.add if request.context.illustrated else self._submit)(request)

    def drop(self, request: Request, error: TreadleError | None) -> None:
        """Ends a request between steps, if it has not ended."""
        if request.id not in self.requests:
            return
        request.error = error
        if not self.scheduler.cancel(request.id):
            self._pictures.discard(request)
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
        del self.backend

    def replace_backend(self, backend: Backend, numerics: str) -> None:
        self.backend, self.numerics = backend, numerics
        self._start_over()
        if self.disk:
            self.disk.rekey(numerics)

    def warm_up(self) -> None:
        if isinstance(self.backend, DeviceBackend):
            self.backend.warm_up()

    def step(self, closing: Callable[[], bool]) -> None:
        if ready := self._pictures.work():
            (self._retire if ready.error else self._submit)(ready)
        replies = [reply for reply in self._decoding if reply.id in self.requests]
        drafts = self.speculation.drafts(replies) if self.speculation else None
        batch = self.scheduler.schedule(self._pacer.prefill_tokens, drafts)
        if batch is None:
            return
        self.recent.append(batch)
        requests = [self.requests[row.request_id] for row in batch.rows]
        moved = False
        try:
            apply_moves(batch, self.backend.caches, self.requests)
            moved = True
            gained = self._compute(batch, requests, closing)
        except BaseException as error:
            gained = None
            for request in requests:
                request.error = caused_by("a step", error)
        if gained is None:
            self.scheduler.fail_batch(batch)
            if not moved:  # the pool may no longer hold what the scheduler believes
                self._start_over()
        else:
            self._complete(batch, requests, gained)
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
        )

    def _restore(self, request_id: Hashable, have: int) -> range | None:
        request = self.requests[request_id]
        if self.disk and not request.stored and request.context.cache is not False:
            request.stored = self.disk.restore(request, have)
        if request.stored and request.stored.end <= have:
            request.stored = None
        return request.stored.span if request.stored else None

    def _compute(
        self, batch: Batch, requests: list[Request], closing: Callable[[], bool]
    ) -> dict[int, list[int]] | None:
        """Gives each reply's new tokens, or None if nobody wanted the step any more."""
        # Half a step would ruin a recurrent state, which a retry could otherwise resume from.
        may_abandon = not self.scheduler.limits.state_slots

        def unwanted() -> bool:
            return closing() or (may_abandon and all(request.cancelled for request in requests))

        for row, request in zip(batch.rows, requests, strict=True):
            request.before_step(self.backend.caches, row)
        media: dict[Hashable, Media] = {
            request.id: request.media for request in requests if request.media
        }
        started = time.perf_counter()
        if not self.backend.forward(batch, media, unwanted):
            return None
        self._pacer.record(batch, time.perf_counter() - started)

        turns, first = [], 0
        for row, request in zip(batch.rows, requests, strict=True):
            if row.logit_count and isinstance(request, Reply):
                turns.append(Turn(request, first, row.tokens[len(row.tokens) - row.drafts :]))
            elif row.logit_count and isinstance(request, Reading):
                request.read(self.backend, row, range(first, first + row.logit_count))
            first += row.logit_count
        gained = advance(self.backend, turns)
        self._decoding = [turn.reply for turn in turns]
        for reply, _, drafts in turns:
            if drafts and self.speculation and reply.id in gained:
                self.speculation.record(reply, len(drafts), len(gained[reply.id]) - 1)
        return gained

    def _complete(
        self, batch: Batch, requests: list[Request], gained: dict[int, list[int]]
    ) -> None:
        for request in requests:
            if request.error:
                self.scheduler.cancel(request.id)
        self.scheduler.complete_batch(batch, gained)
        for reply in self._decoding:
            if reply.reason:
                self.scheduler.cancel(reply.id)
        if self.disk:  # pages that were just released keep their contents until the next step
            with suppress(Exception):  # the disk's trouble costs a later hit, never a reply
                self._save(self.disk, batch, requests, gained)

    def _save(
        self, disk: DiskCache, batch: Batch, requests: list[Request], gained: dict[int, list[int]]
    ) -> None:
        recurrent = self.scheduler.limits.state_slots > 0
        for row, request in zip(batch.rows, requests, strict=True):
            if request.error or request.context.cache is False:
                continue
            end = row.context_length - row.drafts
            if request.id in gained and not recurrent:
                end = len(request.tokens) - 1  # with the drafts that stood
            is_last = request.reason if isinstance(request, Reply) else end == len(request.tokens)
            at_fork = recurrent and bool(is_last or row.ends_at_checkpoint)
            disk.save(self.backend.caches, request, row, end, with_state=at_fork)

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
            self._retire(request)

    def _retire(self, request: Request) -> None:
        del self.requests[request.id]
        request.stored = request.media = None
        if self.disk:
            self.disk.forget(request)
        if self.speculation and isinstance(request, Reply):
            self.speculation.forget(request)
        request.notify(request)
