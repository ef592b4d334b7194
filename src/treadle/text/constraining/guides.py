"""Follows replies through a grammar: which tokens may come next.

All of a model's replies advance on one thread, which need never wait for a worker.
"""

import itertools
import re
import weakref
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from treadle.errors import InputError, ResourceError, TreadleError
from treadle.text.constraining.masks import Mask
from treadle.text.constraining.workers import OverrunError, Worker, Workers, wait_for_any

_PLACE = re.compile(r"^((at )?\d+\(\d+\): )+|\n +\d+ \| .*|<(non-verbose/|backtrace)>.*", re.DOTALL)
_REASONS = {
    "NoExtensionBias": "no text fits it",
    "symbols.len() < u16::MAX": "it is over the limit of about 65,000 rules and terminals",
}
_MOST_IDLE = 32  # workers with no reply under way. Another grammar is compiled again in its turn
_WORN = 16 * 2**20  # bytes of lexer states, which replies share and which are never freed
_reply_ids = itertools.count()

Outlook = tuple[bytes, bool]  # a mask, and whether the text may end here


class Grammar:
    """A grammar that compiles, and the worker for its new replies."""

    def __init__(self, text: str, workers: Workers, idle: "deque[weakref.ref[Grammar]]") -> None:
        self._text, self._workers, self._idle = text, workers, idle
        worker, ([first], _, size) = workers.compile(text)
        if isinstance(start := _outlook(*first), InputError):
            raise start
        self.start = start
        self._line: _Line | None = None
        self._keep(_Line(workers, worker, size))

    def line(self) -> "_Line":
        line = self._line
        if line and not (line.is_worn or line.has_failed or line.worker.is_inherited):
            return line
        return self._keep(_Line(self._workers, self._workers.start(self._text)))

    def _keep(self, line: "_Line") -> "_Line":
        self._line = line
        self._idle.append(weakref.ref(self))
        if len(self._idle) > _MOST_IDLE and (old := self._idle.popleft()()) and old is not self:
            old._line = None  # its replies that are under way keep it
        return line


class _Move(NamedTuple):
    guide: "Guide"
    tokens: list[int]  # those that the worker has yet to see


class _Line:
    """The replies that wait for one worker. It is asked for all their masks at once."""

    def __init__(self, workers: Workers, worker: Worker, size: int | None = None) -> None:
        """`size` is the bytes that the worker had gained once it had compiled, if it has."""
        self._workers, self.worker, self._is_compiling = workers, worker, size is None
        self._size = self._first_size = size or 0
        self.has_failed = False
        self.seconds = 0.0  # of CPU time, for its last answer
        self.waiting: dict[int, _Move] = {}  # by reply
        self.ended: deque[int] = deque()  # replies that the worker has yet to forget
        self._asked: list[Guide] = []

    def __del__(self) -> None:
        if self._size < _WORN and not (self.has_failed or self._asked or self._is_compiling):
            self._workers.spare.append(self.worker)

    @property
    def is_worn(self) -> bool:
        return self._size > self._first_size + _WORN

    def move_on(self) -> None:
        """Hands out the answer if it has come, and asks the next question."""
        if self._asked or self._is_compiling:
            self._receive()
        if self.waiting and not (self._asked or self._is_compiling or self.has_failed):
            suspects = [reply for reply, move in self.waiting.items() if move.guide.is_suspect]
            moves = {reply: self.waiting.pop(reply) for reply in suspects[:1] or [*self.waiting]}
            self._asked = [move.guide for move in moves.values()]
            ended = [self.ended.popleft() for _ in range(len(self.ended))]
            self.worker.ask([(reply, move.tokens) for reply, move in moves.items()], ended)

    def _receive(self) -> None:
        asked = (
            [move.guide for move in self.waiting.values()] if self._is_compiling else self._asked
        )
        try:
            if (answer := self.worker.answer(wait=False)) is None:
                return
        except OverrunError as error:  # each tries once more alone, so that only the cause fails
            self.has_failed = True
            for guide in asked:
                guide.next, guide.is_suspect = error if guide.is_suspect else None, True
        else:
            outlooks, self.seconds, self._size = answer
            self.has_failed = bool(outlooks[-1][-1])
            if self._is_compiling:
                self._first_size = self._size
                outlooks *= len(asked) if self.has_failed else 0
            for guide, outlook in zip(asked, outlooks, strict=False):  # they stop at an error
                guide.next, guide.is_suspect = _outlook(*outlook), False
        self._asked, self._is_compiling = [], False
        if self.has_failed:  # those that wait will join another
            self.waiting.clear()


class Guide:
    """One reply's place in its grammar."""

    def __init__(self, grammar: Grammar, ends: Mask, others: Mask) -> None:
        self._line: _Line | None = None
        self._grammar, self._ends, self._others = grammar, ends, others
        self._id = next(_reply_ids)
        self._tokens: list[int] = []
        self._has_foreseen = False
        self.next: Outlook | TreadleError | None = None  # after the token that it has foreseen
        self.is_suspect = False  # a worker has ended while it worked for this reply
        self._look_ahead(grammar.start)

    @property
    def seconds(self) -> float:
        """How long its worker took last time."""
        return self._line.seconds if self._line else 0.0

    def foresee(self, token: int) -> None:
        """Joins the line with the token that `advance` will be given."""
        self._tokens.append(token)
        self._has_foreseen, self.next = True, None
        if self._line and not self._line.has_failed:
            self._line.waiting[self._id] = _Move(self, [token])
        else:
            self._join()

    def advance(self, token: int) -> None:
        """Raises if the grammar turns out to be beyond the limits."""
        if not self._has_foreseen:
            self.foresee(token)
        while self.next is None:
            wait_for([self], 1.0)
        self._has_foreseen = False
        if isinstance(self.next, TreadleError):
            self.close()
            raise type(self.next)(str(self.next))
        self._look_ahead(self.next)

    def close(self) -> None:
        if line := self._line:
            line.waiting.pop(self._id, None)
            line.ended.append(self._id)
        self._line = None

    __del__ = close  # of a reply that was cancelled

    def _join(self) -> None:
        """A worker that is new to it is told all its tokens."""
        self.close()
        try:
            self._line = self._grammar.line()
            self._line.waiting[self._id] = _Move(self, self._tokens)
        except ResourceError as error:
            self.next = error

    def _look_ahead(self, outlook: Outlook) -> None:
        mask, may_end = outlook
        self.allowed: Mask = np.frombuffer(mask, np.int32, len(self._others)) & self._others
        self.is_complete = may_end and not self.allowed.any()  # nothing can follow
        if may_end:
            self.allowed |= self._ends


def wait_for(guides: Iterable[Guide], seconds: float) -> None:
    """Puts their workers to work, and waits at most this long for news from any of them."""
    waiting = [guide for guide in guides if guide.next is None]
    for guide in waiting:
        if guide._line and guide._line.has_failed:
            guide._join()
    lines = {guide._line for guide in waiting if guide._line}
    for line in lines:
        line.move_on()
    is_news = any(line.has_failed for line in lines) or any(guide.next for guide in waiting)
    if lines and not is_news and wait_for_any([line.worker for line in lines], seconds):
        for line in lines:
            line.move_on()


def _outlook(mask: bytes, may_end: bool, error: str) -> Outlook | InputError:
    if not error:
        return mask, may_end
    reason = " ".join(_PLACE.sub("", error).split())[:300]
    return InputError(next((ours for its, ours in _REASONS.items() if its in reason), reason))
