"""Finds the calls with which a thinking part ends. If no answer follows, they were meant."""

from collections.abc import Mapping

from treadle.text.forms import FUNCTION_OPEN, CallForm
from treadle.text.replies.calls import CallReader
from treadle.text.replies.cursor import Cursor, Reading, Sink
from treadle.text.tools import Tool


class Thought:
    """Passes reasoning on, but keeps whole calls of offered tools back until more text follows."""

    def __init__(self, form: CallForm, tools: Mapping[str, Tool], on_reasoning: Sink) -> None:
        self._form, self._tools, self._on_reasoning = form, tools, on_reasoning
        self._cursor, self._held = Cursor(), ""
        self._reading = self._read()

    def push(self, text: str) -> None:
        self._cursor.ahead += text
        next(self._reading, None)

    def finish(self) -> str:
        """The text of the last calls, if nothing has followed them."""
        self._cursor.ended = True
        next(self._reading, None)
        return self._held

    def _read(self) -> Reading[None]:
        cursor, form = self._cursor, self._form
        openers = [form.opener, FUNCTION_OPEN] if form is CallForm.XML else [form.opener]
        while opener := (yield from cursor.until(openers, self._add)):
            cursor.ahead = opener + cursor.ahead
            cursor.mark()
            yield from cursor.take(form.opener)
            names: list[str] = []
            reader = CallReader(cursor, self._tools, True, names.append, lambda _: None)
            yield from reader.read(form, is_marked=True)
            if names and not reader.is_open and all(name in self._tools for name in names):
                self._held += cursor.since_mark()
            else:
                cursor.rewind()
                self._add(cursor.advance(len(opener)))

    def _add(self, text: str) -> None:
        if self._held and text.isspace():
            self._held += text
        else:
            self._on_reasoning(self._held + text)
            self._held = ""
