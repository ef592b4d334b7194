"""Reads text that arrives in chunks as if it were all there.

The reading methods are generators that yield while they need more text, and decide nothing early.
So a parser written with `yield from` gives the same result however the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Reading: TypeAlias = Generator[None, None, _Result]
Sink = Callable[[str], object]

_SPACES = re.compile(r"\s*")
_WORD = re.compile(r"[\w.:/+-]*")
_IN_STRING = re.compile(r'["\\]')
_IN_CONTAINER = re.compile(r'["{}\[\]]')


class TextReader:
    """A position in a growing text. Its owner appends to `ahead`, and resumes the parser."""

    def __init__(self) -> None:
        self.ahead = ""  # has arrived, and is not yet read
        self.ended = False  # nothing more will arrive
        self.is_cut = False  # it ended though the model had more to write
        self._read: list[str] | None = None  # what has been read since the mark

    def mark(self) -> None:
        """Remembers this position, for `rewind` or `since_mark`."""
        self._read = []

    def rewind(self) -> None:
        """Goes back to the mark."""
        self.ahead = self.since_mark() + self.ahead

    def since_mark(self) -> str:
        """The text read since the mark, which is then dropped."""
        text, self._read = "".join(self._read or ()), None
        return text

    @property
    def is_over(self) -> bool:
        """Whether the model has ended the text, and only whitespace is unread."""
        return self.ended and not self.is_cut and not self.ahead.strip()

    def advance(self, count: int) -> str:
        """Reads up to `count` characters of those that have arrived."""
        text, self.ahead = self.ahead[:count], self.ahead[count:]
        if self._read is not None:
            self._read.append(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while not (self.ahead or self.ended):
            yield
        return self.ahead[:1]

    def take(self, literal: str) -> Reading[bool]:
        """Reads the literal, if it comes next."""
        while not self.ended and self.ahead != literal and literal.startswith(self.ahead):
            yield
        found = self.ahead.startswith(literal)
        self.advance(len(literal) if found else 0)
        return found

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads all that a pattern of the form `[...]*` matches."""
        text = ""
        while (yield from self.peek()):
            found = characters.match(self.ahead)
            text += self.advance(found.end() if found else 0)
            if self.ahead:
                break
        return text

    def spaces(self) -> Reading[str]:
        """Reads any whitespace."""
        return self.run(_SPACES)

    def word(self) -> Reading[str]:
        """Reads a name, an id, or a JSON number or constant."""
        return self.run(_WORD)

    def token(self, literal: str) -> Reading[bool]:
        """Reads any whitespace, and then the literal if it comes next."""
        yield from self.spaces()
        return (yield from self.take(literal))

    def comes(self, literals: tuple[str, ...]) -> Reading[bool | None]:
        """Whether a literal is next after whitespace, reading nothing. None if the text ends."""
        while not (text := self.ahead.lstrip()).startswith(literals):
            if not any(literal.startswith(text) for literal in literals):
                return False
            if self.ended:
                return None
            yield
        return True

    def until(
        self, markers: Sequence[str], sink: Sink, is_due: bool = False
    ) -> Reading[str | None]:
        """Gives `sink` the text before the first marker, and reads and returns that marker.

        None if the text ends first. If a marker `is_due`, the beginning of one at the very end is
        not taken for text.
        """
        while True:
            place, marker = self._first(markers, may_grow=is_due or not self.ended)
            if place:
                sink(self.advance(place))
            if marker or self.ended:
                self.advance(len(marker or ""))
                return marker
            yield

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Gives `sink` a JSON string, object or array, and tells whether it was closed.

        Only quotes and brackets are looked at, so it need not be valid.
        """
        depth, in_string = 0, False
        while (yield from self.peek()):
            found = (_IN_STRING if in_string else _IN_CONTAINER).search(self.ahead)
            sink(self.advance(found.end() if found else len(self.ahead)))
            if not found:
                continue
            if found[0] == "\\":
                yield from self.peek()
                sink(self.advance(1))
            elif found[0] == '"':
                in_string = not in_string
            else:
                depth += 1 if found[0] in "{[" else -1
            if depth <= 0 and not in_string:
                return True
        return False

    def _first(self, markers: Sequence[str], may_grow: bool) -> tuple[int, str | None]:
        """Where the first marker is, or may yet turn out to be."""
        text = self.ahead
        best: tuple[int, str | None] = len(text), None
        for marker in markers:
            place = text.find(marker[0])
            while 0 <= place < best[0]:
                if text.startswith(marker, place):
                    best = place, marker
                elif may_grow and marker.startswith(text[place : place + len(marker)]):
                    best = place, None
                place = text.find(marker[0], place + 1)
        return best
