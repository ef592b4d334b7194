"""Keeps the control tokens that a message spells apart from those that the template writes.

Before rendering, the first character of each spelling in the caller's text gives way to a code.
What spells a control token afterwards is the template's. The codes are digits, which pass unchanged
through a template's `tojson`, `trim` and `upper`, and begin with a random key that no text has.
"""

import os
import re
from bisect import bisect
from collections.abc import Mapping
from typing import Any

_DIGITS = 7  # of the highest code point


class ControlEscaper:
    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._initials = {spelling[0] for spelling in controls}
        self._sorted = sorted(controls)
        self._longest = max(map(len, controls), default=0)
        spellings = "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
        self._spelling = re.compile(f"({spellings or '(?!)'})")
        self._key = str(int.from_bytes(b"\1" + os.urandom(16)))
        self._code = re.compile(rf"{self._key}(\d{{{_DIGITS}}})")

    def escape(self, value: Any) -> Any:
        """A copy of plain data with every string escaped."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.escape, value))
        return value

    def is_escaped(self, rendered: str) -> bool:
        return self._key in rendered

    def unescaped(self, rendered: str) -> str:
        return self._code.sub(lambda code: chr(int(code[1])), rendered)

    def split(self, rendered: str) -> list[str | int]:
        """The template's control ids, and the texts between them with their codes undone."""
        return [
            self._controls[part] if i % 2 else self.unescaped(part)
            for i, part in enumerate(self._spelling.split(rendered))
            if part
        ]

    def _escape_text(self, text: str) -> str:
        starts = set()
        found = self._spelling.search(text)
        while found:
            starts.add(found.start())
            found = self._spelling.search(text, found.start() + 1)  # spellings may overlap
        # Whatever the template puts next could finish a spelling that the text only begins.
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if text[start] in self._initials and self._is_beginning(text[start:end]):
                starts.add(start)
        pieces, done = [], 0
        for start in sorted(starts):
            pieces += [text[done:start], f"{self._key}{ord(text[start]):0{_DIGITS}}"]
            done = start + 1
        return "".join(pieces) + text[done:]

    def _is_beginning(self, text: str) -> bool:
        """Of a longer spelling."""
        after = bisect(self._sorted, text)
        return after < len(self._sorted) and self._sorted[after].startswith(text)
