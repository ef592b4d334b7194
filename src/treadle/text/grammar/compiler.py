"""Compiles grammars for a model's vocabulary, and keeps the latest."""

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from treadle.errors import InputError
from treadle.text.detokenizer import ByteDecoder
from treadle.text.grammar.builder import optional_patterns, write_grammar
from treadle.text.grammar.masks import mask_of
from treadle.text.grammar.matcher import CompiledGrammar, GrammarMatcher
from treadle.text.grammar.schemas import lark_regex
from treadle.text.grammar.worker_pool import GrammarWorkerPool
from treadle.text.output_spec import OutputSpec
from treadle.text.tokenizer.base import Codec, Tokenizer
from treadle.text.tool_formats import MARKERS

_NO_TEXT = b"\xff<none>"  # llguidance takes this first byte to mean a special token
_KEPT = 8  # grammars that stay compiled for later requests


@dataclass
class _CachedGrammar:
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: CompiledGrammar | str | None = None  # or why there is none


class GrammarCompiler:
    """Gives replies their matchers. Slow to make, and safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        """`vocab_size` is the model's. Ids that the tokenizer lacks are never allowed."""
        self._size = vocab_size
        self._tokenizer = _GrammarTokenizer(tokenizer.codec, vocab_size)
        self._pool = GrammarWorkerPool(self._tokenizer.tokens, self._tokenizer)
        self._entries: OrderedDict[Hashable, _CachedGrammar] = OrderedDict()
        self._idle: deque[weakref.ref[CompiledGrammar]] = deque()
        self._lock = threading.Lock()

    def decoder(self) -> ByteDecoder:
        """A decoder for exactly the text that a grammar saw: a tokenizer may drop a first space."""
        tokens = self._tokenizer.tokens
        return ByteDecoder(lambda i: b"" if tokens[i] is _NO_TEXT else tokens[i], strip_space=False)

    def spell(self, text: str) -> list[int]:
        """The ids that spell exactly this text when it continues another."""
        return self._tokenizer(text.encode())

    def matchers(
        self, spec: OutputSpec, end_ids: Collection[int], count: int
    ) -> list[GrammarMatcher]:
        """A matcher for each of `count` replies. Equal specs share one compiling, or its error."""
        key = spec.key
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _CachedGrammar())
            if len(self._entries) > _KEPT:
                self._entries.popitem(last=False)
        with entry.lock:
            if entry.result is None:
                try:
                    entry.result = self._compiled(spec)
                except InputError as error:
                    entry.result = str(error)
            grammar = entry.result
        if isinstance(grammar, str):
            given = {"response_format": spec.response_format, "tools": spec.tool_format}
            subject = " or ".join(name for name, value in given.items() if value)
            raise InputError(f"{subject} cannot be compiled: {grammar}")
        ends = mask_of(list(end_ids), self._size)
        others = mask_of(slice(self._size), self._size) & ~ends
        return [GrammarMatcher(grammar, ends, others) for _ in range(count)]

    def _compiled(self, spec: OutputSpec) -> CompiledGrammar:
        text = write_grammar(spec)
        try:
            return CompiledGrammar(text, self._pool, self._idle)
        except InputError:
            if not (hard := self._hard(optional_patterns(spec))):
                raise
        return CompiledGrammar(write_grammar(spec, hard), self._pool, self._idle)

    def _hard(self, patterns: list[str]) -> set[str]:
        """The patterns that cannot be compiled, such as the many with a look-ahead."""
        grammars = [f"start: {lark_regex(pattern)}" for pattern in patterns]
        are_valid = self._pool.compile(grammars)[1] if patterns else []
        return {p for p, is_valid in zip(patterns, are_valid, strict=True) if not is_valid}


class _GrammarTokenizer:
    """Each token's bytes as a grammar sees them, and one more token that stands for the end."""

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
        """Encodes text that a grammar forces, as the tokenizer would in the middle of a text."""
        for lead in ("", "\n"):  # which takes the space that SentencePiece puts first
            ids = self._codec.encode(lead + data.decode(errors="replace"))
            spelled = [self.tokens[min(i, len(self.tokens) - 1)] for i in ids]
            for start in range(min(len(ids), 3)):
                if b"".join(spelled[start:]) == data:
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
