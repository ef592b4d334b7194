"""Parses arguments that are written like JSON, and passes them on as JSON while they arrive.

It takes Python's literals and keyword arguments, bare keys, and strings between quote tokens.
"""

import json
import re
import string
import sys

from treadle.text.reader import Reading, Sink, TextReader
from treadle.text.tool_formats.literal import QUOTE_TOKEN
from treadle.text.tools import typed_json

_DEEPEST = 100  # lists and objects inside each other, each a generator on the stack
_BARE_KEY = re.compile(r"[^:=,(){}\[\]]*")
_BARE_VALUE = re.compile(r"[^,)}\]]*")
_COMMAS = re.compile(r"[\s,]*")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_AFTER_STRING = tuple(",:=)]}")
_ESCAPED = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class LiteralParser:
    """Reads values from `reader`. Each method tells whether it reached the end of its value."""

    def __init__(self, reader: TextReader, write: Sink) -> None:
        self._reader, self._write = reader, write

    def items(self, closer: str, *, has_keys: bool, depth: int = 0) -> Reading[bool]:
        """Reads on from the opening bracket of a list, an object or a call."""
        reader, lead = self._reader, ""
        self._write("{" if has_keys else "[")
        yield from reader.run(_COMMAS)
        while not (yield from reader.take(closer)):
            if not (yield from reader.peek()):
                return False
            self._write(lead)
            if has_keys and not (yield from self._key()):
                return False
            if not (yield from self._value(depth + 1)):
                return False
            yield from reader.run(_COMMAS)
            lead = ", "
        self._write("}" if has_keys else "]")
        return True

    def _key(self) -> Reading[bool]:
        reader, key = self._reader, None
        if quote := (yield from self._quote()):
            if not (yield from self._string(quote)):
                return False
        else:
            key = (yield from reader.run(_BARE_KEY)).strip()
        if not ((yield from reader.token(":")) or (yield from reader.take("="))):
            return False
        self._write(": " if key is None else f"{json.dumps(key, ensure_ascii=False)}: ")
        yield from reader.spaces()
        return True

    def _value(self, depth: int) -> Reading[bool]:
        reader = self._reader
        if quote := (yield from self._quote()):
            return (yield from self._string(quote))
        if (first := (yield from reader.peek())) in _CLOSERS:
            reader.advance(1)
            return depth < _DEEPEST and (
                yield from self.items(_CLOSERS[first], has_keys=first == "{", depth=depth)
            )
        word = (yield from reader.run(_BARE_VALUE)).strip()
        if not (word and reader.ahead):
            return False
        self._write(typed_json(word, [{}]) or "null")  # a number, a constant or else a string
        return True

    def _quote(self) -> Reading[str | None]:
        for quote in (QUOTE_TOKEN, '"', "'"):
            if (yield from self._reader.take(quote)):
                return quote
        return None

    def _string(self, quote: str) -> Reading[bool]:
        """Reads on from an opening quote."""
        reader = self._reader
        self._write('"')
        ends = [quote] if quote == QUOTE_TOKEN else [quote, "\\"]
        while end := (yield from reader.until(ends, self._text, is_due=True)):
            if end == "\\":
                yield from self._escape()
            elif end != QUOTE_TOKEN and (yield from reader.comes(_AFTER_STRING)) is False:
                self._text(end)  # some templates leave a string's own quotes unescaped
            else:
                self._write('"')
                return True
        return False

    def _escape(self) -> Reading[None]:
        """Reads on from a backslash, which stands for itself unless it begins an escape."""
        reader = self._reader
        letter = yield from reader.peek()
        text = reader.advance(1)
        length = 1 + _HEX_DIGITS.get(letter, 0)
        while len(text) < length and (digit := (yield from reader.peek())):
            if digit not in string.hexdigits:
                break
            text += reader.advance(1)
        if letter in _HEX_DIGITS and len(text) == length:
            # In ASCII, since it may be one half of a surrogate pair.
            self._write(json.dumps(chr(min(int(text[1:], 16), sys.maxunicode)))[1:-1])
        elif letter in _ESCAPED or (yield from reader.peek()):  # or else it was cut short
            self._text(_ESCAPED.get(letter, "\\" + text))

    def _text(self, text: str) -> None:
        self._write(json.dumps(text, ensure_ascii=False)[1:-1])
