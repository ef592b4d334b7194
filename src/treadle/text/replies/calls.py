"""Reads tool calls in each family's form, and passes on their arguments as they arrive.

A call exists from the moment that its name is known. Until then, the text may be no call at all.
"""

import json
import re
from collections.abc import Callable, Mapping

from treadle.text.forms import ARGS, CALL_CLOSE, CALL_ID, FUNCTION_OPEN, CallForm
from treadle.text.replies.cursor import Cursor, Reading, Sink
from treadle.text.replies.xml_arguments import NEXT_TAGS, TAG_NAME, XmlArguments
from treadle.text.tools import Tool

_ARGUMENT_KEYS = ("arguments", "parameters")
_WORD = re.compile(r"[\w.:/+-]*")
_PLAIN_NAME = re.compile(r'[^"\\\n]*')
_SEPARATORS = re.compile(r"[\s,]*")


class CallReader:
    def __init__(
        self,
        cursor: Cursor,
        tools: Mapping[str, Tool],
        parallel: bool,
        on_call: Callable[[str], None],
        on_arguments: Sink,
    ) -> None:
        self.count = 0
        self.is_open = False  # the last call's arguments are unfinished
        self._cursor, self._tools, self._parallel = cursor, tools, parallel
        self._on_call, self._write = on_call, on_arguments

    def read(self, form: CallForm, *, is_marked: bool) -> Reading[None]:
        """Reads what follows an opening marker or, unless `is_marked`, what may be a bare call."""
        cursor = self._cursor
        yield from cursor.spaces()
        if form is CallForm.LLAMA:
            yield from self._json_call(known_only=not is_marked)
        elif form in (CallForm.HERMES, CallForm.XML):  # a model of either may write the other
            is_xml = yield from cursor.take(FUNCTION_OPEN)
            if (yield from self._xml_call() if is_xml else self._json_call()):
                yield from cursor.token(CALL_CLOSE)
        elif (yield from cursor.take("[")):
            while (yield from self._json_call()) and self._parallel:
                yield from cursor.run(_SEPARATORS)
            yield from cursor.take("]")
        else:
            yield from self._named_call()

    def begins_call(self) -> Reading[bool]:
        """Reads as far as it takes to tell whether an offered tool is called, with no marker."""
        cursor = self._cursor
        if (yield from cursor.take(FUNCTION_OPEN)):
            name = yield from cursor.run(TAG_NAME)
            is_offered = name.strip() in self._tools and (yield from cursor.take(">"))
            return is_offered and bool((yield from cursor.comes(NEXT_TAGS)))
        for literal in ("{", '"name"', ":", '"'):
            if not (yield from cursor.token(literal)):
                return False
        if (yield from cursor.run(_PLAIN_NAME)) not in self._tools:
            return False
        if not (yield from cursor.take('"')):
            return False
        for literal in (",", '"arguments"', ":", "{"):  # with "parameters", it is a definition
            if not (yield from cursor.token(literal)):
                return False
        return True

    def _begin(self, name: str) -> None:
        self._on_call(name)
        self.count, self.is_open = self.count + 1, True

    def _end(self, rest: str = "") -> bool:
        self._write(rest)
        self.is_open = False
        return True

    def _json_call(self, known_only: bool = False) -> Reading[bool]:
        """An object with a name and arguments, in either order. Other fields are passed over."""
        cursor = self._cursor
        name = arguments = None
        if not (yield from cursor.token("{")):
            return False
        while (key := (yield from self._json_key())) is not None:
            is_arguments = key in _ARGUMENT_KEYS and arguments is None
            if is_arguments and name and (yield from cursor.peek()) == "{":
                if not (yield from cursor.json_value(self._write)):
                    return False
                arguments = ""  # they have been passed on
            elif (value := (yield from self._json_text())) is None:
                return False
            elif is_arguments:  # some models write them as a string of JSON
                arguments = "{}" if value == "null" else (_string(value) or value)
            elif key == "name" and not name:
                name = _string(value)
                if not name or (known_only and name not in self._tools):
                    return False
                self._begin(name)
            if name and arguments is not None and self.is_open:
                self._end(arguments)
        if not (name and (yield from cursor.take("}"))):
            return bool(name) and not self.is_open
        return self._end("{}" if self.is_open else "")

    def _json_key(self) -> Reading[str | None]:
        yield from self._cursor.run(_SEPARATORS)
        if (yield from self._cursor.peek()) != '"':
            return None
        key = yield from self._json_text()
        if key is None or not (yield from self._cursor.token(":")):
            return None
        yield from self._cursor.spaces()
        return _string(key)

    def _json_text(self) -> Reading[str | None]:
        """The text of one whole value."""
        if (yield from self._cursor.peek()) not in ('"', "{", "["):
            word = yield from self._cursor.run(_WORD)
            return word if word and self._cursor.ahead else None
        parts: list[str] = []
        return "".join(parts) if (yield from self._cursor.json_value(parts.append)) else None

    def _named_call(self) -> Reading[None]:
        cursor = self._cursor
        name = yield from cursor.run(_WORD)
        if (yield from cursor.take(CALL_ID)):
            yield from cursor.run(_WORD)
        has_marker = yield from cursor.take(ARGS)
        yield from cursor.spaces()
        has_object = (yield from cursor.peek()) == "{"
        if name and (has_marker or has_object):
            self._begin(name)
            if has_object and (yield from cursor.json_value(self._write)):
                self._end()

    def _xml_call(self) -> Reading[bool]:
        name = (yield from self._cursor.run(TAG_NAME)).strip()
        if not (name and (yield from self._cursor.take(">"))):
            return False
        self._begin(name)
        tool = self._tools.get(name) or Tool(name, {})
        return (yield from XmlArguments(self._cursor, tool, self._write).read()) and self._end()


def _string(json_text: str) -> str | None:
    """The string that this JSON is, if it is one."""
    try:
        value = json.loads(json_text) if json_text[0] == '"' else None
    except ValueError:
        return None
    return value.encode(errors="backslashreplace").decode() if value else None
