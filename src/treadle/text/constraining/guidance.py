"""Runs grammars in llguidance: which tokens may come next."""

import itertools
import re
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

import numpy as np

from treadle.errors import InputError
from treadle.text.constraining.grammars import optional_patterns, write_grammar
from treadle.text.constraining.masks import Mask, mask_of
from treadle.text.constraining.schemas import lark_regex
from treadle.text.constraining.workers import OverrunError, Worker, Workers
from treadle.text.forms import MARKERS
from treadle.text.replies.parsing import Shape
from treadle.text.tokenizing.codec import Codec
from treadle.text.tokenizing.decoders import ByteDecoder

_NO_TEXT = b"\xff<none>"  # llguidance takes this first byte to mean a special token
_PLACE = re.compile(r"^((at )?\d+\(\d+\): )+|\n +\d+ \| .*|<(non-verbose/|backtrace)>.*", re.DOTALL)
_REASONS = {
    "NoExtensionBias": "no text fits it",
    "symbols.len() < u16::MAX": "it is over the limit of about 65,000 rules and terminals",
}
_KEPT = 8  # grammars that stay compiled for later requests
_MOST_IDLE = 32  # workers with no reply under way. Another grammar is compiled again in its turn
_MOST_LOST = 5.0  # seconds for which one grammar's failures may hold the engine up
_reply_ids = itertools.count()

Outlook = tuple[bytes, bool]  # a mask, and whether the text may end here


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: "Grammar | str | None" = None  # or why there is none


class GrammarVocabulary:
    """The bytes of each of a model's tokens. Slow to make, and safe to share between threads."""

    def __init__(self, codec: Codec, size: int) -> None:
        """`size` is the model's. Ids that the tokenizer lacks are never allowed."""
        self._size = size
        self._spelling = _Spelling(codec, size)
        self._workers = Workers(self._spelling.tokens, self._spelling)
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._idle: deque[weakref.ref[Grammar]] = deque()
        self._lock = threading.Lock()

    def decoder(self) -> ByteDecoder:
        """Gives exactly the text that a grammar saw, where a tokenizer may drop a first space."""
        tokens = self._spelling.tokens
        return ByteDecoder(lambda i: b"" if tokens[i] is _NO_TEXT else tokens[i], strip_space=False)

    def spell(self, text: str) -> list[int]:
        """Tokens for exactly this text, in the middle of another."""
        return self._spelling(text.encode())

    def guides(self, shape: Shape, end_ids: Collection[int], count: int) -> list["Guide"]:
        """For several replies. Requests of one shape share one compiling, or its error."""
        key = shape.key
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _Entry())
            if len(self._entries) > _KEPT:
                self._entries.popitem(last=False)
        with entry.lock:
            if entry.result is None or (isinstance(entry.result, Grammar) and entry.result.lost):
                try:
                    entry.result = self._compiled(shape)
                except InputError as error:
                    entry.result = str(error)
            grammar = entry.result
        if isinstance(grammar, str):
            subjects = ["response_format"] * bool(shape.format) + ["tools"] * bool(shape.form)
            raise InputError(f"{' or '.join(subjects)} cannot be compiled: {grammar}")
        ends = mask_of(list(end_ids), self._size)
        others = mask_of(slice(self._size), self._size) & ~ends
        return [Guide(grammar, ends, others) for _ in range(count)]

    def _compiled(self, shape: Shape) -> "Grammar":
        text = write_grammar(shape)
        try:
            return Grammar(text, self._workers, self._idle)
        except InputError:
            if not (hard := self._hard(optional_patterns(shape))):
                raise
        return Grammar(write_grammar(shape, hard), self._workers, self._idle)

    def _hard(self, patterns: list[str]) -> set[str]:
        """Those that cannot be compiled, such as the many with a look-ahead."""
        grammars = [f"start: {lark_regex(pattern)}" for pattern in patterns]
        are_valid = self._workers.start(grammars, may_wait=True)[1] if patterns else []
        return {p for p, is_valid in zip(patterns, are_valid, strict=True) if not is_valid}


class Grammar:
    """A grammar that compiles, and the worker for its new replies."""

    def __init__(self, text: str, workers: Workers, idle: "deque[weakref.ref[Grammar]]") -> None:
        self._text, self._workers, self._idle = text, workers, idle
        self.lost = 0.0  # seconds
        self._worker: Worker | None = None
        _, self.start = self._compile(may_wait=True)

    def worker(self) -> Worker:
        worker = self._worker
        if worker and not (worker.is_worn or worker.is_gone):
            return worker
        if self.lost > _MOST_LOST:
            raise InputError("too many of its replies have outgrown the limits")
        start = time.monotonic()
        try:
            return self._compile(may_wait=False)[0]
        except OverrunError:
            self.lost = _MOST_LOST  # or each waiting reply would try again
            raise
        finally:
            self.lost += time.monotonic() - start if self.lost else 0

    def _compile(self, *, may_wait: bool) -> tuple[Worker, Outlook]:
        worker, answer = self._workers.start(self._text, may_wait=may_wait)
        outlook = _outlook(worker, answer)
        self._worker = worker
        self._idle.append(weakref.ref(self))
        if len(self._idle) > _MOST_IDLE and (old := self._idle.popleft()()) and old is not self:
            old._worker = None  # its replies that are under way keep it
        return worker, outlook


class Guide:
    """One reply's place in its grammar. All of a model's advance on one thread."""

    def __init__(self, grammar: Grammar, ends: Mask, others: Mask) -> None:
        self._worker: Worker | None = None
        self._grammar, self._ends, self._others = grammar, ends, others
        self._id = next(_reply_ids)
        self._tokens: list[int] = []
        self._look_ahead(grammar.start)

    def advance(self, token: int) -> None:
        """Raises if the grammar turns out to be beyond the limits."""
        self._tokens.append(token)
        new = [token]
        if self._worker is None or self._worker.has_failed:  # through another reply's fault
            self._worker, new = self._grammar.worker(), self._tokens
        worker, start = self._worker, time.monotonic()
        ended = [worker.ended.popleft() for _ in range(len(worker.ended))]
        try:
            self._look_ahead(_outlook(worker, worker.ask(self._id, new, ended)))
        except InputError:
            self._grammar.lost += time.monotonic() - start
            self.close()
            raise

    def close(self) -> None:
        if worker := self._worker:
            worker.ended.append(self._id)
        self._worker = None

    __del__ = close  # of a reply that was cancelled

    def _look_ahead(self, outlook: Outlook) -> None:
        mask, may_end = outlook
        self.allowed: Mask = np.frombuffer(mask, np.int32, len(self._others)) & self._others
        self.is_complete = may_end and not self.allowed.any()  # nothing can follow
        if may_end:
            self.allowed |= self._ends


def _outlook(worker: Worker, answer: tuple[bytes, bool, str, bool]) -> Outlook:
    mask, may_end, error, worker.is_worn = answer
    if error:
        worker.has_failed = True  # its replies share a lexer, which keeps an error for good
        reason = " ".join(_PLACE.sub("", error).split())[:300]
        raise InputError(next((ours for its, ours in _REASONS.items() if its in reason), reason))
    return mask, may_end


class _Spelling:
    """Tokens as a grammar sees them, and one more that stands for the end."""

    def __init__(self, codec: Codec, size: int) -> None:
        self._codec = codec
        spelled = [codec.token_bytes(i) for i in range(min(size, codec.size))]
        for spelling, i in codec.controls.items():
            if i < len(spelled):
                spelled[i] = spelling.encode() if spelling in MARKERS else b""
        self.tokens = [data if data and data[0] != 0xFF else _NO_TEXT for data in spelled]
        self.tokens += [_NO_TEXT] * (size + 1 - len(spelled))
        self._ids = {data: i for i, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, data: bytes) -> list[int]:
        """The usual tokens for text that a grammar forces, which continues other text."""
        for lead in ("", "\n"):  # which takes the space that SentencePiece puts first
            ids = self._codec.encode(lead + data.decode(errors="replace"))
            pieces = [self.tokens[min(i, len(self.tokens) - 1)] for i in ids]
            for start in range(min(len(ids), 3)):
                if b"".join(pieces[start:]) == data:
                    return ids[start:]
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        ids = []
        while data:
            ends = range(min(len(data), self._longest), 0, -1)
            end = next((end for end in ends if data[:end] in self._ids), None)
            if end is None:
                break
            ids.append(self._ids[data[:end]])
            data = data[end:]
        return ids
