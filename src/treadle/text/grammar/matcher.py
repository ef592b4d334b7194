"""Follows replies through a grammar, to tell which tokens may come next.

All of a model's replies advance on one thread, which need never wait for a worker.
"""

import itertools
import re
import time
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from treadle.errors import InputError, ResourceError, TreadleError
from treadle.text.grammar.masks import Mask
from treadle.text.grammar.worker_pool import (
    GrammarWorker,
    GrammarWorkerPool,
    WorkerDiedError,
    wait_for_any,
)

# The positions and backtraces in llguidance's errors, which refer to a grammar that we wrote.
_PLACE = re.compile(r"^((at )?\d+\(\d+\): )+|\n +\d+ \| .*|<(non-verbose/|backtrace)>.*", re.DOTALL)
_REASONS = {
    "NoExtensionBias": "no text fits it",
    "symbols.len() < u16::MAX": "it is over the limit of about 65,000 rules and terminals",
}
_MOST_IDLE = 32  # workers with no reply under way. Another grammar is compiled again in its turn
_WORN = 16 * 2**20  # bytes of lexer states, which replies share and which are never freed
_reply_ids = itertools.count()

NextMask = tuple[bytes, bool]  # the allowed tokens, and whether the text may end here


class CompiledGrammar:
    """A grammar that compiles, and the worker for its new replies."""

    def __init__(
        self, text: str, pool: GrammarWorkerPool, idle: "deque[weakref.ref[CompiledGrammar]]"
    ) -> None:
        self._text, self._pool, self._idle = text, pool, idle
        worker, ([first], _, size) = pool.compile(text)
        if isinstance(start := _checked_mask(*first), InputError):
            raise start
        self.start = start
        self._queue: _WorkerQueue | None = None
        self._keep(_WorkerQueue(pool, worker, size))

    def queue(self) -> "_WorkerQueue":
        """The queue for a new reply. A worker that has failed or grown too large is replaced."""
        queue = self._queue
        if queue and not (queue.is_worn or queue.has_failed or queue.worker.is_inherited):
            return queue
        return self._keep(_WorkerQueue(self._pool, self._pool.start(self._text)))

    def _keep(self, queue: "_WorkerQueue") -> "_WorkerQueue":
        self._queue = queue
        self._idle.append(weakref.ref(self))
        if len(self._idle) > _MOST_IDLE and (old := self._idle.popleft()()) and old is not self:
            old._queue = None  # its replies that are under way keep it
        return queue


class _MaskRequest(NamedTuple):
    matcher: "GrammarMatcher"
    draft: tuple[int, ...] = ()  # tokens that may follow the reply's, if the mask is for them


class _WorkerQueue:
    """The replies that wait for one worker. It is asked for all their masks at once."""

    def __init__(
        self, pool: GrammarWorkerPool, worker: GrammarWorker, size: int | None = None
    ) -> None:
        """`size` is the bytes of memory that compiling took, or None if it is still under way."""
        self._pool, self.worker, self._is_compiling = pool, worker, size is None
        self._size = self._first_size = size or 0
        self.has_failed = False
        self.seconds = 0.0  # of CPU time, for its last answer
        self.waiting: dict[int, _MaskRequest] = {}  # by reply
        self.ended: deque[int] = deque()  # replies that the worker has yet to forget
        self._asked: list[_MaskRequest] = []

    def __del__(self) -> None:
        if self._size < _WORN and not (self.has_failed or self.is_busy):
            self._pool.spare.append(self.worker)

    @property
    def is_worn(self) -> bool:
        """Whether its worker has gained too much memory to take new replies."""
        return self._size > self._first_size + _WORN

    @property
    def is_busy(self) -> bool:
        """Whether its worker has yet to answer."""
        return bool(self._asked) or self._is_compiling

    def poll(self) -> None:
        """Hands out the worker's masks if they have come, and then sends it the waiting tokens."""
        if self.is_busy:
            self._receive()
        if self.waiting and not (self.is_busy or self.has_failed):
            suspects = [
                reply for reply, request in self.waiting.items() if request.matcher.is_suspect
            ]
            requests = {reply: self.waiting.pop(reply) for reply in suspects[:1] or [*self.waiting]}
            self._asked = list(requests.values())
            ended = [self.ended.popleft() for _ in range(len(self.ended))]
            moves = [(reply, r.matcher.take_unsent(), [*r.draft]) for reply, r in requests.items()]
            self.worker.ask(moves, ended)

    def _receive(self) -> None:
        asked = list(self.waiting.values()) if self._is_compiling else self._asked
        try:
            if (answer := self.worker.answer(wait=False)) is None:
                return
        except WorkerDiedError as error:  # each tries once more alone, so that only the cause fails
            self.has_failed = True
            for matcher, draft in asked:
                if draft:
                    matcher.keep_ahead(draft, error)
                else:
                    matcher.result, matcher.is_suspect = error if matcher.is_suspect else None, True
        else:
            next_masks, self.seconds, self._size = answer
            self.has_failed = bool(next_masks[-1][-1])
            if self._is_compiling:
                self._first_size = self._size
                next_masks *= len(asked) if self.has_failed else 0
            for (matcher, draft), each in zip(asked, next_masks, strict=False):  # up to an error
                if draft:
                    matcher.keep_ahead(draft, _checked_mask(*each))
                else:
                    matcher.result, matcher.is_suspect = _checked_mask(*each), False
        self._asked, self._is_compiling = [], False
        if self.has_failed:  # the waiting replies will join a new worker
            self.waiting.clear()


class GrammarMatcher:
    """One reply's place in its grammar. `allowed` is the mask for its next token.

    `submit` a token to have a worker compute the mask after it, and `advance` to take that mask.
    The masks that were computed along a draft serve again if its tokens are submitted.
    """

    def __init__(self, grammar: CompiledGrammar, ends: Mask, others: Mask) -> None:
        self.queue: _WorkerQueue | None = None
        self._grammar, self._ends, self._others = grammar, ends, others
        self._id = next(_reply_ids)
        self._tokens: list[int] = []
        self._sent = 0  # how many of them its worker has been told
        self._ahead: dict[tuple[int, ...], NextMask] = {}  # by the tokens that would lead to each
        self._may_look_ahead = True
        self.awaited: tuple[int, ...] = ()  # the draft whose mask has been asked for
        self._is_submitted = False
        self.result: NextMask | TreadleError | None = None  # after the submitted token
        self.is_suspect = False  # a worker has ended while it worked for this reply
        self._apply(grammar.start)

    @property
    def is_ready(self) -> bool:
        """Whether the mask after the submitted token has come, so that `advance` will not wait."""
        return self.result is not None

    @property
    def mask_seconds(self) -> float:
        """The CPU time that its worker took for the last masks."""
        return self.queue.seconds if self.queue else 0.0

    def submit(self, token: int) -> None:
        """Asks, without waiting, for the mask after the token that `advance` will be given."""
        self._tokens.append(token)
        self._is_submitted, self.result, self.awaited = True, self._ahead.get((token,)), ()
        self._ahead = {key[1:]: mask for key, mask in self._ahead.items() if key[:1] == (token,)}
        if self.result is not None:
            if self.queue:  # a draft that it has yet to ask about would now begin elsewhere
                self.queue.waiting.pop(self._id, None)
        elif self.queue and not self.queue.has_failed:
            self.queue.waiting[self._id] = _MaskRequest(self)
        else:
            self.join()

    def submit_draft(self, draft: Sequence[int]) -> None:
        """Asks, without waiting, for the mask after some allowed tokens, and stays where it is."""
        queue, key = self.queue, tuple(draft)
        is_free = queue and not (queue.has_failed or queue.is_busy)  # so answers cannot be confused
        if queue and is_free and self._may_look_ahead and key not in self._ahead:
            queue.waiting[self._id], self.awaited = _MaskRequest(self, key), key

    def keep_ahead(self, draft: tuple[int, ...], result: NextMask | TreadleError) -> None:
        """Takes a draft's mask, unless the reply has moved on. A failure only ends its drafts."""
        if isinstance(result, TreadleError):
            self._may_look_ahead = False
        elif draft == self.awaited:
            self._ahead[draft] = result
        self.awaited = ()

    def allowed_after(self, draft: Sequence[int]) -> Mask | None:
        """The mask after a draft. None if it has not come, or if the draft ends the reply."""
        if (next_mask := self._ahead.get(tuple(draft))) is None:
            return None
        allowed, is_complete = self._read(next_mask)
        return None if is_complete else allowed

    def take_unsent(self) -> list[int]:
        """The tokens that its worker has yet to be told."""
        unsent, self._sent = self._tokens[self._sent :], len(self._tokens)
        return unsent

    def advance(self, token: int) -> None:
        """Moves past a token, waiting for the next mask. Raises if that is beyond the limits."""
        if not self._is_submitted:
            self.submit(token)
        while self.result is None:
            wait_for_masks([self], 1.0)
        self._is_submitted = False
        if isinstance(self.result, TreadleError):
            self.close()
            raise type(self.result)(str(self.result))
        self._apply(self.result)

    def close(self) -> None:
        """Lets the worker forget this reply."""
        if queue := self.queue:
            queue.waiting.pop(self._id, None)
            queue.ended.append(self._id)
        self.queue = None

    __del__ = close  # for a reply that was cancelled

    def join(self) -> None:
        """Joins the queue of the grammar's current worker, which is told all tokens so far."""
        self.close()
        try:
            self.queue, self._sent = self._grammar.queue(), 0
            self.queue.waiting[self._id] = _MaskRequest(self)
        except ResourceError as error:
            self.result = error

    def _apply(self, next_mask: NextMask) -> None:
        self.allowed, self.is_complete = self._read(next_mask)

    def _read(self, next_mask: NextMask) -> tuple[Mask, bool]:
        """The allowed tokens, and whether the text is complete: only its end can follow."""
        mask, may_end = next_mask
        allowed = np.frombuffer(mask, np.int32, len(self._others)) & self._others
        return (allowed | self._ends, not allowed.any()) if may_end else (allowed, False)


def wait_for_masks(matchers: Iterable[GrammarMatcher], seconds: float) -> None:
    """Sends the submitted tokens to the workers, and waits at most `seconds` for any answer."""
    waiting = [matcher for matcher in matchers if matcher.result is None]
    for matcher in waiting:
        if matcher.queue and matcher.queue.has_failed:
            matcher.join()
    queues = {matcher.queue for matcher in waiting if matcher.queue}
    for queue in queues:
        queue.poll()
    is_news = any(queue.has_failed for queue in queues) or any(
        matcher.result for matcher in waiting
    )
    if queues and not is_news and wait_for_any([queue.worker for queue in queues], seconds):
        for queue in queues:
            queue.poll()


def masks_after(
    drafts: Mapping[GrammarMatcher, Sequence[int]], seconds: float
) -> dict[GrammarMatcher, Mask]:
    """The masks that follow some drafts, as far as they come within `seconds`."""
    for matcher, draft in drafts.items():
        matcher.submit_draft(draft)
    deadline = time.perf_counter() + seconds
    while queues := {m.queue for m in drafts if m.awaited and m.queue and not m.queue.has_failed}:
        for queue in queues:
            queue.poll()
        workers = [queue.worker for queue in queues if queue.is_busy]
        if not (workers and wait_for_any(workers, max(deadline - time.perf_counter(), 0))):
            break
    masks = {matcher: matcher.allowed_after(draft) for matcher, draft in drafts.items()}
    return {matcher: mask for matcher, mask in masks.items() if mask is not None}


def _checked_mask(mask: bytes, may_end: bool, error: str) -> NextMask | InputError:
    if not error:
        return mask, may_end
    reason = " ".join(_PLACE.sub("", error).split())[:300]
    return InputError(next((ours for its, ours in _REASONS.items() if its in reason), reason))
