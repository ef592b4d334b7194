"""Reads a call's arguments in the XML form, and writes them as JSON."""

import json
import re

from treadle.text.bare_values import typed_json, types_of
from treadle.text.forms import (
    CALL_CLOSE,
    CALL_OPEN,
    FUNCTION_CLOSE,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
)
from treadle.text.replies.cursor import Cursor, Reading, Sink
from treadle.text.tools import Tool

TAG_NAME = re.compile(r"[^<>\n]*")
NEXT_TAGS = (PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE)
_VALUE_ENDS = [lead + tag for tag in (PARAMETER_CLOSE, *NEXT_TAGS) for lead in ("\n", "")]
# What must follow a closing tag, unless the reply ends there.
_FOLLOWERS = {PARAMETER_CLOSE: NEXT_TAGS, FUNCTION_CLOSE: (CALL_CLOSE,), CALL_CLOSE: (CALL_OPEN,)}


class XmlArguments:
    def __init__(self, cursor: Cursor, tool: Tool, write: Sink) -> None:
        self._cursor, self._tool, self._write = cursor, tool, write
        self._texts: dict[str, str] = {}  # by key
        self._undecided: list[str] = []  # keys whose type depends on the other arguments
        self._lead = ""

    def read(self) -> Reading[bool]:
        """From after the function's tag. Tells whether the call was finished."""
        self._write("{")
        tag = yield from self._next_tag()
        while tag == PARAMETER_OPEN:
            key = (yield from self._cursor.run(TAG_NAME)).strip()
            tag = (yield from self._value(key)) if (yield from self._cursor.take(">")) else None
        if tag is None:
            return False
        variants = [self._tool.best_alternative(self._texts)] if self._undecided else None
        for key in self._undecided:
            self._add(key, typed_json(self._texts[key], self._tool.branches(key, variants)))
        self._write("}")
        return True

    def _next_tag(self) -> Reading[str | None]:
        for tag in NEXT_TAGS:
            if (yield from self._cursor.token(tag)):
                return tag
        return FUNCTION_CLOSE if self._texts and self._cursor.is_over else None

    def _value(self, key: str) -> Reading[str | None]:
        """Reads on through the next tag, and gives that."""
        branches, parts = self._tool.branches(key), list[str]()
        is_string = types_of(branches) == {"string"}

        def add(text: str) -> None:
            parts.append(text)
            if is_string:
                self._write(json.dumps(text, ensure_ascii=False)[1:-1])

        self._add(key, '"' if is_string else None)
        tag = yield from self._text(add)
        if tag is None:
            return None
        text = self._texts[key] = "".join(parts)
        if is_string:
            self._write('"')
        elif len(self._tool.alternatives) > 1 and len(types_of(branches)) > 1:
            self._undecided.append(key)
        else:
            self._add(key, typed_json(text, branches))
        return (yield from self._next_tag()) if tag == PARAMETER_CLOSE else tag

    def _text(self, sink: Sink) -> Reading[str | None]:
        """Nothing is escaped, so a tag ends a value only where the call can go on from it.

        One line break on each side belongs to the tags, and other whitespace to the value.
        """
        cursor, keys = self._cursor, self._tool.keys
        has_lines = yield from cursor.take("\n")
        is_first = (yield from cursor.peek()) == "<" and (
            yield from cursor.comes((PARAMETER_OPEN,))
        )
        while end := (yield from cursor.until(_VALUE_ENDS, sink, is_due=True)):
            tag = end.lstrip()
            if tag != PARAMETER_OPEN:
                is_end = yield from cursor.comes(_FOLLOWERS[tag])
            elif has_lines and end == tag and not is_first:
                is_end = False
            else:
                is_end = keys is None or (yield from cursor.comes(tuple(f"{k}>" for k in keys)))
            if is_end is not False:
                return tag if is_end or (tag != PARAMETER_OPEN and cursor.is_over) else None
            sink(end)
            is_first = False
        return None

    def _add(self, key: str, value: str | None) -> None:
        if value is not None:
            self._write(f"{self._lead}{json.dumps(key, ensure_ascii=False)}: {value}")
            self._lead = ", "
