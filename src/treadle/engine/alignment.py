"""Finds what each token of a reply wrote of its text, for those who report logprobs by the text."""

import codecs
import re
from collections import deque
from collections.abc import Set

from treadle.backends import TokenLogprob
from treadle.engine.results import TextToken
from treadle.text import Tokenizer
from treadle.text.tool_formats import MARKERS

_MARKER = re.compile("|".join(map(re.escape, MARKERS)).encode())
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # the bytes of UTF-8 that begin no character


class Aligner:
    """Places a reply's tokens in its text.

    The text is what the tokens spell, less reasoning, calls and a stop string, and it may lag. So
    each new piece of it is looked up in what they have spelled since the last piece.
    """

    def __init__(self, tokenizer: Tokenizer, skipped: Set[int]) -> None:
        self.placed: list[TextToken] = []
        self._tokenizer, self._skipped = tokenizer, skipped
        self._spelled = bytearray()  # valid UTF-8
        self._unfinished = b""  # the start of the next character
        self._waiting: deque[tuple[TokenLogprob, int]] = deque()  # each with its end in `_spelled`
        self._at = 0  # the bytes before this are known to be text, or known not to be
        self._data = b""  # what the first waiting token has written so far
        self._characters = 0  # how many the placed tokens have begun

    def add(self, logprob: TokenLogprob, text: str, *, is_end: bool) -> None:
        """Takes a token, and the text that it has made certain. An end token spells nothing."""
        is_silent = is_end or logprob.token_id in self._skipped
        self._spell(b"" if is_silent else self._tokenizer.token_bytes(logprob.token_id))
        self._waiting.append((logprob, len(self._spelled) + len(self._unfinished)))
        self._place(text.encode())

    def finish(self, text: str = "") -> None:
        """Places the remaining tokens, given the text that was kept back until the end."""
        self._spell(b"", is_last=True)
        self._place(text.encode())
        self._advance(len(self._spelled), is_text=False)

    def _spell(self, new: bytes, *, is_last: bool = False) -> None:
        data, before = self._unfinished + new, len(self._spelled)
        text, used = codecs.utf_8_decode(data, "replace", is_last)
        broken = self._unfinished.decode(errors="replace").encode()
        if broken and text.encode().startswith(broken) and not data.startswith(broken):
            for i in reversed(range(len(self._waiting))):  # U+FFFD goes to the token at fault
                logprob, end = self._waiting[i]
                if end <= before:
                    break
                self._waiting[i] = logprob, before + len(broken)
        self._spelled += text.encode()
        self._unfinished = data[used:]

    def _place(self, text: bytes) -> None:
        # What was kept back before some markup comes out with the text after it.
        while text and (start := self._find(text)) < 0 and self._is_next(text):
            self._advance(self._at + 1, is_text=True)
            text = text[1:]
        if not text:
            self._advance(self._at, is_text=False)
        elif start >= 0:
            self._advance(start, is_text=False)
            self._advance(start + len(text), is_text=True)
        else:  # the tokenizer's decoder rewrites text, so the latest token answers for it
            self._advance(len(self._spelled), is_text=False)
            if self._waiting:
                self._data += text
            else:
                self.placed[-1] = self.placed[-1]._replace(data=self.placed[-1].data + text)
                self._characters += len(text.decode())

    def _is_next(self, text: bytes) -> bool:
        """Whether the text's first character, or what is left of it, comes next."""
        length = len(text) - len(text[1:].lstrip(_CONTINUATIONS))
        return self._spelled.startswith(text[:length], self._at)

    def _find(self, text: bytes) -> int:
        """Where `text` was spelled: after the last text or marker or, failing that, latest."""
        after_markers = max((m.end() for m in _MARKER.finditer(self._spelled, self._at)), default=0)
        start = max(self._at, after_markers)
        if self._spelled.startswith(text, start):
            return start
        return self._spelled.rfind(text, self._at)

    def _advance(self, to: int, *, is_text: bool) -> None:
        while self._waiting:
            logprob, end = self._waiting[0]
            start, self._at = self._at, min(end, to)
            if is_text:
                self._data += self._spelled[start : self._at]
            if end > to:
                return
            data, self._data = self._data, b""
            is_inside = bool(data) and data[0] in _CONTINUATIONS
            self.placed.append(TextToken(logprob, self._characters - is_inside, data))
            self._characters += len(data.translate(None, _CONTINUATIONS))
            self._waiting.popleft()
