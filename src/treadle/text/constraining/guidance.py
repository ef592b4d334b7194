"""Runs grammars in llguidance: which tokens may come next."""

import copy
import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from treadle.errors import InputError
from treadle.text.constraining.masks import Mask, mask_of
from treadle.text.forms import MARKERS
from treadle.text.tokenizing.codec import Codec
from treadle.text.tokenizing.decoders import ByteDecoder

_NO_TEXT = b"\xff<none>"  # llguidance takes this first byte to mean a special token
_PLACE = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*|<non-verbose/>.*", re.DOTALL)


class GrammarVocabulary:
    """The bytes of each of a model's tokens. Slow to make, and safe to share between threads."""

    def __init__(self, codec: Codec, size: int) -> None:
        """`size` is the model's. Ids that the tokenizer lacks are never allowed."""
        self._size = size
        self._spelling = _Spelling(codec, size)
        self._tokenizer = LLTokenizer(
            TokenizerWrapper(self._spelling), slices=LLTokenizer.json_slices()
        )

    def decoder(self) -> ByteDecoder:
        """Gives exactly the text that a grammar saw, where a tokenizer may drop a first space."""
        tokens = self._spelling.tokens
        return ByteDecoder(lambda i: b"" if tokens[i] is _NO_TEXT else tokens[i], strip_space=False)

    def spell(self, text: str) -> list[int]:
        """Tokens for exactly this text, in the middle of another."""
        return self._spelling(text)

    def guides(
        self, grammar: str, subject: str, end_ids: Sequence[int], count: int
    ) -> list["Guide"]:
        """Compiles a grammar once, for several replies. An error names `subject`."""
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        try:
            first = Guide(matcher, self._size, end_ids)
        except InputError as error:
            raise InputError(f"{subject} cannot be compiled: {error}") from None
        return [first, *(first.fork() for _ in range(count - 1))]


class Guide:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, size: int, end_ids: Sequence[int]) -> None:
        self._matcher = matcher
        self._ends = mask_of(end_ids, size)
        self._others = mask_of(slice(size), size) & ~self._ends
        self._look_ahead()

    def fork(self) -> "Guide":
        other = copy.copy(self)  # masks are replaced, never changed
        other._matcher = self._matcher.deep_copy()
        return other

    def advance(self, token: int) -> None:
        """Raises if the grammar turns out to be beyond llguidance's limits."""
        self._matcher.consume_token(token)
        self._look_ahead()

    def _look_ahead(self) -> None:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(self._others))
        if self._matcher.is_error():
            reason = " ".join(_PLACE.sub("", self._matcher.get_error()).split())[:300]
            raise InputError("no text fits it" if reason == "NoExtensionBias" else reason)
        self.allowed: Mask = words & self._others
        self.is_complete = False  # nothing can follow
        if self._matcher.is_accepting():
            self.is_complete = not self.allowed.any()
            self.allowed |= self._ends


class _Spelling:
    """A tokenizer, as llguidance wants one. End ids vary by request, so its own is an extra id."""

    bos_token_id = None

    def __init__(self, codec: Codec, size: int) -> None:
        self._codec = codec
        spelled = [codec.token_bytes(i) for i in range(min(size, codec.size))]
        for spelling, i in codec.controls.items():
            if i < len(spelled):
                spelled[i] = spelling.encode() if spelling in MARKERS else b""
        self.tokens = [data if data and data[0] != 0xFF else _NO_TEXT for data in spelled]
        self.tokens += [_NO_TEXT] * (size + 1 - len(spelled))
        self.eos_token_id = size
        self._ids = {data: i for i, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, given: bytes | str) -> list[int]:
        """The usual tokens for text that a grammar forces, which continues other text."""
        data = given.encode() if isinstance(given, str) else given
        for lead in ("", "\n"):  # which takes the space that SentencePiece puts first
            ids = self._codec.encode(lead + data.decode(errors="replace"))
            pieces = [self.tokens[min(i, self.eos_token_id)] for i in ids]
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
