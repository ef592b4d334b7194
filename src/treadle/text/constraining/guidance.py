"""Compiles grammars for a model's vocabulary, and keeps the latest."""

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from treadle.errors import InputError
from treadle.text.constraining.grammars import optional_patterns, write_grammar
from treadle.text.constraining.guides import Grammar, Guide
from treadle.text.constraining.masks import mask_of
from treadle.text.constraining.schemas import lark_regex
from treadle.text.constraining.workers import Workers
from treadle.text.forms import MARKERS
from treadle.text.replies.parsing import Shape
from treadle.text.tokenizing.codec import Codec
from treadle.text.tokenizing.decoders import ByteDecoder

_NO_TEXT = b"\xff<none>"  # llguidance takes this first byte to mean a special token
_KEPT = 8  # grammars that stay compiled for later requests


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: Grammar | str | None = None  # or why there is none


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

    def guides(self, shape: Shape, end_ids: Collection[int], count: int) -> list[Guide]:
        """For several replies. Requests of one shape share one compiling, or its error."""
        key = shape.key
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _Entry())
            if len(self._entries) > _KEPT:
                self._entries.popitem(last=False)
        with entry.lock:
            if entry.result is None:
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

    def _compiled(self, shape: Shape) -> Grammar:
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
        are_valid = self._workers.compile(grammars)[1] if patterns else []
        return {p for p, is_valid in zip(patterns, are_valid, strict=True) if not is_valid}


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
