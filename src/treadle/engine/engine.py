"""The engine's loop. `Engine.step` is one turn of it, and `EngineThread` runs it for callers."""

import atexit
import math
import os
import queue
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from treadle.backends import Backend
from treadle.engine.grammar_waitlist import GrammarWaitlist, has_slow_masks
from treadle.engine.image_queue import ImageQueue
from treadle.engine.request import Event, GenerateRequest, Request, ignore
from treadle.engine.results import Delta
from treadle.engine.runner import ModelRunner, PendingTokens, SampledTokens
from treadle.errors import TreadleError, caused_by
from treadle.scheduling import Batch, Limits, Scheduler

if TYPE_CHECKING:
    from treadle.engine.saving.disk_cache import DiskCache
    from treadle.engine.speculation.speculator import Speculator

RECENT_STEPS = 128
_CLOSED = "the model has been closed"
_MASK_WAIT_SECONDS = 0.01  # with nothing to do but wait for masks, before it looks for new requests
# Python acts on a signal only when the main thread runs, and a signal that comes just as it goes to
# sleep, or that the system hands to another thread, does not wake it. So Ctrl-C needs short sleeps.
_SLEEP_SECONDS = 0.1

NewTokens = dict[GenerateRequest, list[int]]


class Engine:
    """Takes requests through steps. Only one thread at a time uses it."""

    def __init__(
        self,
        runner: ModelRunner,
        limits: Limits,
        *,
        prefill_seconds: float,
        speculator: "Speculator | None" = None,
        disk: "DiskCache | None" = None,
        overlap: bool = False,
    ) -> None:
        self.runner, self.speculator, self.disk = runner, speculator, disk
        self.requests: dict[Hashable, Request] = {}  # by id, until they end
        self.recent: deque[Batch] = deque(maxlen=RECENT_STEPS)  # for those who watch the engine
        self._prefill = PrefillBudget(prefill_seconds)
        # These read a step's pages or outputs, before the next step writes on them.
        has_readers = disk or (speculator and speculator.observers)
        self._overlap = overlap and runner.backend.can_overlap and not has_readers
        self._reset(limits)

    def _reset(self, limits: Limits) -> None:
        restore: Any = weakref.WeakMethod(self._restore)  # so a dropped model is freed at once
        self.scheduler = Scheduler(**asdict(limits), restore=lambda *args: restore()(*args))
        self._images, self._waitlist = ImageQueue(), GrammarWaitlist(self.scheduler)
        self.pending: PendingTokens | None = None  # with overlap, the last step's

    def step(self) -> None:
        """Schedules a batch, runs it, and hands out its tokens."""
        if self.pending and self.speculator and self.speculator.is_promising():
            self.finish_pending()  # a draft must follow known tokens
        was_ahead, batch = self.pending is not None, self._schedule()
        if batch is None:
            self.finish_pending()
            self._take_masks(_MASK_WAIT_SECONDS)
            return
        run = self._run_overlapped if self._overlap else self.runner.run
        try:
            tokens = run(batch, self.requests)
        except BaseException as error:
            self._fail(batch, error)
        else:
            self._update(batch, tokens, was_ahead=was_ahead)
        self._end_finished()

    def _schedule(self) -> Batch | None:
        if self._images.groups and (encoded := self._images.work()):
            (self._end if encoded.error else self._submit)(encoded)
        if self._waitlist.requests:
            self._take_masks(0)
        drafts = self.speculator.drafts(may_draft=not self.pending) if self.speculator else None
        if batch := self.scheduler.schedule(self._prefill.tokens, drafts):
            self.recent.append(batch)
            if self._waitlist.requests:  # one that comes back from preemption is scheduled anyway
                self._release_held(self._requests_in(batch))
        return batch

    def _update(
        self, batch: Batch, tokens: SampledTokens | PendingTokens | None, *, was_ahead: bool
    ) -> None:
        """Adds a step's tokens to their requests' outputs, and tells the scheduler."""
        if tokens is None:  # the step was abandoned
            self._drop(batch)
            return
        self._prefill.record(batch, self.runner.forward_seconds)
        if isinstance(tokens, PendingTokens):
            self.scheduler.complete_ahead(batch, [request.id for request in tokens.requests])
            self.pending = tokens
            if self.speculator:  # the first step to run ahead has waited for no device
                self.speculator.record(batch, dict.fromkeys(tokens.requests, 1), is_timed=was_ahead)
            return
        # The outputs go first, since only the text shows where a stop string ends a run of drafts.
        new = self._add_to_outputs(tokens, self.runner.forward_seconds)
        self.scheduler.complete_batch(batch, {request.id: ids for request, ids in new.items()})
        self._stop_ended(new)
        if self.speculator:
            self.speculator.observe(batch, self.requests, self.runner.backend)
            drawn = {request: len(ids) for request, ids in new.items()}
            self.speculator.record(batch, drawn, is_timed=not was_ahead)
        if self.disk:  # pages that were just released keep their contents until the next step
            with suppress(Exception):  # the disk's trouble costs a later hit, never a reply
                self._save(self.disk, batch, new)

    def _add_to_outputs(self, tokens: SampledTokens, step_seconds: float) -> NewTokens:
        """Gives the tokens that each request took. One that fails is taken off the scheduler."""
        new: NewTokens = {}
        held = []
        for request, token, logprob in tokens:
            if request.finish_reason or request.error:
                pass  # it has ended, at the token before or in its logits processor
            elif token is None:
                cause = "the logits are not finite, or every token is banned"
                request.error = TreadleError(f"no token can be drawn: {cause}")
            else:
                request.add_token(token, logprob)
                new.setdefault(request, []).append(token)
                if request.held:
                    held.append(request)
            if request.error:
                self.scheduler.cancel(request.id)
        if held:
            self._waitlist.add(held, step_seconds)
            self._release_held()
        return new

    def _stop_ended(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.finish_reason or request.error:
                self.scheduler.cancel(request.id)

    def _requests_in(self, batch: Batch) -> list[Request]:
        """The requests of a batch that have not ended since."""
        return [request for row in batch.rows if (request := self.requests.get(row.request_id))]

    # Requests come and go between steps.

    def add(self, requests: list[Request]) -> None:
        """Queues requests. Those with images reach the scheduler once these are encoded."""
        self.requests.update((request.id, request) for request in requests)
        for request in requests:
            if request.stored and request.stored.numerics != self.runner.numerics:
                request.stored = None  # the weights have changed since it was read
            (self._images.add if request.prompt.multimodal else self._submit)(request)

    def abort(self, request: Request, error: TreadleError | None) -> None:
        """Ends a request, if it has not ended. Without an `error` it counts as cancelled."""
        self.finish_pending()
        if request.id not in self.requests:
            return
        request.error = error
        if not self.scheduler.cancel(request.id):
            self._images.discard(request)
            self._end(request)
        self._end_finished()

    def _submit(self, request: Request) -> None:
        prompt = request.prompt
        spans = prompt.multimodal.spans if prompt.multimodal else ()
        self.scheduler.submit(
            request.id,
            prompt.token_ids,
            request.max_new_tokens,
            logits_from=request.logits_from,
            cache=prompt.cache,
            cache_salt=prompt.salt,
            cache_keys=prompt.keys if prompt.multimodal else None,
            checkpoints=prompt.checkpoints,
            spans=[range(len(prompt.token_ids))] if request.is_whole else spans,
            group=request.group,
        )

    def _end_finished(self) -> None:
        for finished in self.scheduler.pop_finished():
            request = self.requests[finished.request_id]
            request.cached_tokens = finished.cached_tokens
            if finished.finish_reason == "error" and not request.error:  # the step was abandoned
                request.error = request.cancel_error if request.cancelled else TreadleError(_CLOSED)
            if finished.finish_reason == "length" and request.id in self._waitlist.requests:
                self._waitlist.finishing.add(request.id)
            else:
                self._end(request)

    def _end(self, request: Request) -> None:
        del self.requests[request.id]
        request.stored, request.inputs = None, {}
        if request.matcher:
            self._waitlist.discard(request)
        if self.disk:
            self.disk.forget(request)
        if self.speculator and isinstance(request, GenerateRequest):
            self.speculator.forget(request)
        notify, request.notify = request.notify, ignore  # a listener may refer back to it
        notify(request)

    # With overlap, a step's tokens stay on the device until the next step is queued behind it.

    def _run_overlapped(
        self, batch: Batch, requests: dict[Hashable, Request]
    ) -> SampledTokens | PendingTokens | None:
        is_done, started = self.runner.forward(batch, requests), time.perf_counter()
        if failure := self._collect_pending():
            raise failure
        if not is_done:
            return None
        self.runner.forward_seconds += time.perf_counter() - started  # the wait for the device
        scheduled = self._requests_in(batch)
        self._release_held(scheduled)  # any that were scheduled before their masks were late
        may_defer = not any(map(has_slow_masks, scheduled))
        return self.runner.sample(batch, requests, may_defer=may_defer)

    def finish_pending(self) -> None:
        """Ends the step that is still on the device, if there is one, and starts no other."""
        if self.pending:
            if self._collect_pending():
                self._clear_cache()
            self._end_finished()

    def _collect_pending(self) -> TreadleError | None:
        """Hands out any pending tokens. Gives their step's failure, which spoils what it cached."""
        pending, self.pending = self.pending, None
        if pending is None:
            return None
        try:
            tokens = pending.fetch()
        except BaseException as error:
            self.runner.is_cache_damaged = True
            failure = self._give_error(pending.batch, error)
            self.scheduler.fill_in([0] * len(pending.requests))
            self._stop_ended(self._requests_in(pending.batch))
            return failure
        self.scheduler.fill_in([token or 0 for token in tokens])
        sampled = zip(pending.requests, tokens, [None] * len(tokens), strict=True)
        self._stop_ended(self._add_to_outputs(list(sampled), 0))
        return None

    # Under a grammar, a request sits steps out until the mask for its next token has come.

    def _take_masks(self, seconds: float) -> None:
        if self._waitlist.requests:
            self._waitlist.wait(seconds)
            self._release_held()
            self._end_finished()

    def _release_held(self, needed: Iterable[Request] = ()) -> None:
        for request in self._waitlist.release(needed) if self._waitlist.requests else ():
            self._end(request)

    # The disk cache extends the prefix cache.

    def _restore(self, request_id: Hashable, have: int) -> list[range] | None:
        """Tells the scheduler which tokens of a request can be swapped in, beyond those it has."""
        request = self.requests[request_id]
        if self.disk and not request.stored and request.prompt.cache is not False:
            request.stored = self.disk.restore(request, have)
        if request.stored and request.stored.end <= have:
            request.stored = None
        return request.stored.spans if request.stored else None

    def _save(self, disk: "DiskCache", batch: Batch, new: NewTokens) -> None:
        is_recurrent = self.scheduler.limits.state_slots > 0
        for row in batch.rows:
            request = self.requests[row.request_id]
            if request.error or request.prompt.cache is False:
                continue
            end = row.context_length - row.drafts
            if request in new and not is_recurrent:
                end = len(request.tokens) - 1  # with the drafts that stood
            generates = isinstance(request, GenerateRequest)
            is_last = request.finish_reason if generates else end == len(request.tokens)
            at_fork = is_recurrent and bool(is_last or row.ends_at_checkpoint)
            disk.save(self.runner.backend.caches, request, row, end, with_state=at_fork)

    # Failures, new weights and the end.

    def _fail(self, batch: Batch, error: BaseException) -> None:
        """Fails the requests of one batch. The others go on."""
        self._collect_pending()
        self._give_error(batch, error)
        self._drop(batch)
        if self.runner.is_cache_damaged:
            self._clear_cache()

    def _drop(self, batch: Batch) -> None:
        self.scheduler.fail_batch(batch)
        if self.speculator:
            self.speculator.drop_step()

    def _give_error(self, batch: Batch, error: BaseException) -> TreadleError:
        # A back end's own error keeps its type, so that callers can tell a lack of memory.
        failure = error if isinstance(error, TreadleError) else caused_by("a step", error)
        for request in self._requests_in(batch):
            if not request.finish_reason:  # else the step before has ended it
                request.error = request.error or failure
        return failure

    def recover(self, error: TreadleError) -> None:
        """Fails every request and starts anew, after a failure that leaves nothing to trust."""
        self._reset(self.scheduler.limits)
        self._clear_cache()  # which trims what the old scheduler's cache groups took
        for request in list(self.requests.values()):
            request.error = error
            self._end(request)

    def replace_backend(self, backend: Backend, numerics: str) -> None:
        """Goes on with other weights. Running requests keep their tokens and are computed again."""
        self.runner.backend, self.runner.numerics = backend, numerics
        self._clear_cache()
        if self.disk:
            self.disk.rekey(numerics)

    def _clear_cache(self) -> None:
        self.scheduler.clear_cache()
        self.runner.is_cache_damaged = False
        if self.speculator:
            self.speculator.clear()
        for request in self.requests.values():
            request.stored = None

    def close(self) -> None:
        """Finishes writing the disk cache, and frees the weights and the pools."""
        if self.disk:
            self.disk.flush()
        if self.speculator:
            self.speculator.close()
        self.runner.close()


class PrefillBudget:
    """Sizes prefill chunks by the time that they take, so that a long prompt stalls no stream."""

    def __init__(self, seconds: float) -> None:
        self._allowed = seconds  # that prompts may add to a step
        self._decode_seconds = 0.0
        self.tokens = 0  # for the next step. The scheduler raises this to its minimum

    def record(self, batch: Batch, seconds: float) -> None:
        """Learns from the time that a step took."""
        if batch.kind == "decode":
            self._decode_seconds = seconds
        elif batch.prompt_tokens:
            # Some of a mixed step would have been spent anyway, but never count on most of it.
            anyway = min(self._decode_seconds, seconds / 2) if batch.kind == "mixed" else 0
            self.tokens = int(batch.prompt_tokens * self._allowed / max(seconds - anyway, 1e-6))


class EngineThread:
    """Steps an engine on a thread that exists only while there is work. Any thread may call it.

    Callers only queue requests and wait for events, so an interrupt never lands inside a step.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._closed: str | None = None  # why, once it is
        self._reset()
        _threads.add(self)

    def _reset(self) -> None:
        self._stepping = threading.Lock()  # held by whoever uses the engine
        # Guards what follows, and is never held while notifying. It is entered directly, since an
        # interrupt can land in a Condition's own `__exit__` and leave it locked.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._arrivals: list[Request] = []
        self._cancels: list[Request] = []
        self._pauses: Counter[int] = Counter()  # by thread
        self._thread: threading.Thread | None = None

    @property
    def is_alive(self) -> bool:
        """Whether it is open, and its back end has lost none of its processes."""
        with self._lock:  # so that no close takes the back end away meanwhile
            return not self._closed and self.engine.runner.backend.is_alive

    @property
    def is_current_thread(self) -> bool:
        """Whether the caller is a callback, which runs inside a step."""
        return threading.current_thread() is self._thread

    def check_open(self) -> None:
        """Raises if the model has been closed."""
        if self._closed:
            raise TreadleError(self._closed)

    def check_may_wait(self) -> None:
        """Refuses a wait that could never end."""
        self._check_outside()
        if threading.get_ident() in self._pauses:
            raise TreadleError("this thread has paused the engine, so it cannot wait for it")

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues requests as one group for fair shares. Their events go to their `notify`."""
        for request in requests:
            request.group = requests[0].group
        with self._lock:
            self.check_open()
            self._arrivals += requests
            self._changed.notify_all()
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(
                    target=self._loop, name="treadle-engine", daemon=True
                )
                self._thread.start()

    def cancel(self, requests: Iterable[Request], error: TreadleError | None = None) -> None:
        """Has requests end after the step in hand, with `error` if there is one."""
        with self._lock:
            for request in requests:
                request.cancel_error, request.cancelled = request.cancel_error or error, True
                if self._thread:
                    self._cancels.append(request)
            self._changed.notify_all()

    def events(self, requests: Sequence[Request]) -> Generator[Event]:
        """Submits requests and yields their events. Leaving early cancels those that still run."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        running = set(requests)
        for request in requests:
            request.notify = events.put
        try:
            self.check_may_wait()
            self.submit(requests)
            while running:
                if events.empty():
                    self.check_may_wait()
                try:
                    event = events.get(timeout=_SLEEP_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(event, Request):
                    running.remove(event)
                yield event
        finally:
            self.cancel(running)

    def stream(self, requests: Sequence[Request]) -> Generator[Delta]:
        """Yields the deltas of requests. The first failure is raised, and cancels the others."""
        with closing(self.events(requests)) as events:
            for event in events:
                if isinstance(event, Delta):
                    yield event
                elif event.error:
                    raise event.error
                elif isinstance(event, GenerateRequest) and event.streaming:
                    yield event.last_delta()

    def run(self, requests: Sequence[Request]) -> None:
        """Runs requests to their end. The first failure is raised, and cancels the others."""
        for _ in self.stream(requests):
            pass

    @contextmanager
    def pause(self) -> Iterator[None]:
        """No step runs inside this block. Requests can still be added and cancelled."""
        self._check_outside()
        holder = Counter([threading.get_ident()])
        with self._lock:
            self._pauses += holder
            self._changed.notify_all()
        try:
            with self._stepping:  # waits for the step in hand
                pass
            yield
        finally:
            with self._lock:
                self._pauses -= holder
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[Engine]:
        """Lends the engine to the calling thread, between two steps."""
        with self.pause(), self._stepping:
            self.check_open()
            yield self.engine

    def close(self) -> None:
        """Fails the requests that still run, and frees the model's memory."""
        self._check_outside()
        with self._lock:
            was_closed, self._closed, thread = self._closed, self._closed or _CLOSED, self._thread
            self.engine.runner.is_closing = True
            self._changed.notify_all()
        if thread and thread.is_alive():
            thread.join()
        if not was_closed:
            with self._stepping:
                self.engine.close()

    def before_fork(self) -> None:
        """Waits for an idle thread to end, as the last caller gets its answer a moment before."""
        while (thread := self._thread) and thread.is_alive() and not self.is_current_thread:
            if self._arrivals or self._pauses or self.engine.requests:
                return
            thread.join(0.01)

    def after_fork(self) -> None:
        """Runs in the child, which has no engine thread. Work that it left half done closes it."""
        if self._thread or self._stepping.locked():
            self._closed = "the process was forked while the model was working: load it again"
        self._reset()

    def _check_outside(self) -> None:
        if self.is_current_thread:
            raise TreadleError("a callback runs inside a step, so it cannot wait for the engine")

    def _loop(self) -> None:
        engine, me = self.engine, threading.current_thread()
        while True:
            with self._lock:
                if self._thread is not me:  # its start was interrupted, and another took over
                    return
                while (
                    self._pauses
                    and engine.requests
                    and not (self._closed or self._arrivals or self._cancels)
                ):
                    self._changed.wait()
                arrivals, cancels = self._take_queued()
                if not (arrivals or engine.requests):
                    self._thread = None
                    return
            with self._stepping:
                self._turn(arrivals, cancels)
                while engine.pending:  # nobody else may have the engine with a step half done
                    with self._lock:
                        arrivals, cancels = self._take_queued()
                    self._turn(arrivals, cancels)

    def _take_queued(self) -> tuple[list[Request], list[Request]]:
        queued, self._arrivals, self._cancels = (self._arrivals, self._cancels), [], []
        return queued

    def _turn(self, arrivals: list[Request], cancels: list[Request]) -> None:
        engine = self.engine
        try:
            if arrivals:
                engine.add(arrivals)
            for request in cancels:
                engine.abort(request, request.cancel_error)
            if self._closed:
                for request in list(engine.requests.values()):
                    engine.abort(request, TreadleError(self._closed))
            elif self._pauses:
                engine.finish_pending()
            else:
                engine.step()
        except BaseException as error:  # whatever went wrong, nobody may be left waiting
            engine.recover(caused_by("the engine", error))


def wait_for(
    changed: threading.Condition, is_ready: Callable[[], object], timeout: float | None
) -> bool:
    """A `Condition.wait_for` that Ctrl-C always ends. The caller holds the condition's lock."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while not is_ready():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        changed.wait(min(left, _SLEEP_SECONDS))
    return True


_threads: weakref.WeakSet[EngineThread] = weakref.WeakSet()


def _before_fork() -> None:
    for thread in list(_threads):
        thread.before_fork()


def _after_fork() -> None:
    for thread in _threads:
        thread.after_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


@atexit.register
def _close_all() -> None:
    """No thread may be inside the kernels when the interpreter frees their memory."""
    for thread in list(_threads):
        thread.close()
