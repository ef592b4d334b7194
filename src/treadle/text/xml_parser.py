"""Parses arguments in XML tags, and passes them on as JSON while they arrive.

A value is bare text, so its type comes from the tool's schema.
"""

import json
import re

from treadle.text.reader import Reading, Sink, TextReader
from treadle.text.tool_formats.tagged import (
    CALL_CLOSE,
    CALL_OPEN,
    FUNCTION_CLOSE,
    KEY_CLOSE,
    KEY_OPEN,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
    VALUE_CLOSE,
    VALUE_OPEN,
)
from treadle.text.tools import Tool, typed_json, types_of

TAG_NAME = re.compile(r"[^<>\n]*")
_NEXT_TAGS = (PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE)
_VALUE_ENDS = [lead + tag for tag in (PARAMETER_CLOSE, *_NEXT_TAGS) for lead in ("\n", "")]
# What must follow a closing tag, unless the reply ends there.
_FOLLOWERS = {PARAMETER_CLOSE: _NEXT_TAGS, FUNCTION_CLOSE: (CALL_CLOSE,), CALL_CLOSE: (CALL_OPEN,)}


class XmlArgumentParser:
    """Reads a call's `<parameter=KEY>` tags, and writes them as one JSON object."""

    next_tags: tuple[str, ...] = _NEXT_TAGS  # the first begins an argument, and others end the call
    _after_value = PARAMETER_CLOSE

    def __init__(self, reader: TextReader, tool: Tool, write: Sink) -> None:
        self._reader, self._tool, self._write = reader, tool, write
        self._texts: dict[str, str] = {}  # by key
        self._undecided: list[str] = []  # keys whose type depends on the other arguments
        self._lead = ""  # what precedes the next member of the JSON object

    def read(self) -> Reading[bool]:
        """Reads on from the end of the function's tag, and tells whether the call was finished."""
        self._write("{")
        tag = yield from self._next_tag()
        while tag == self.next_tags[0]:
            key = (yield from self._reader.run(TAG_NAME)).strip()
            if not (yield from self._before_value()):
                return False
            tag = yield from self._value(key)
        if tag is None:
            return False
        alternatives = [self._tool.best_alternative(self._texts)] if self._undecided else None
        for key in self._undecided:
            self._add(key, typed_json(self._texts[key], self._tool.branches(key, alternatives)))
        self._write("}")
        return True

    def _before_value(self) -> Reading[bool]:
        return self._reader.take(">")

    def _next_tag(self) -> Reading[str | None]:
        for tag in self.next_tags:
            if (yield from self._reader.token(tag)):
                return tag
        return CALL_CLOSE if self._texts and self._reader.is_over else None

    def _value(self, key: str) -> Reading[str | None]:
        """Reads a value and the tag after it, and returns that tag."""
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
        return (yield from self._next_tag()) if tag == self._after_value else tag

    def _text(self, sink: Sink) -> Reading[str | None]:
        """Gives `sink` a value's text, and returns the tag that ends it.

        Nothing is escaped, so a tag ends a value only where the call can go on from it. One line
        break on each side belongs to the tags, and other whitespace to the value.
        """
        reader, keys = self._reader, self._tool.keys
        has_lines = yield from reader.take("\n")
        is_first = (yield from reader.peek()) == "<" and (
            yield from reader.comes((PARAMETER_OPEN,))
        )
        while end := (yield from reader.until(_VALUE_ENDS, sink, is_due=True)):
            tag = end.lstrip()
            if tag != PARAMETER_OPEN:
                is_end = yield from reader.comes(_FOLLOWERS[tag])
            elif has_lines and end == tag and not is_first:
                is_end = False
            else:
                is_end = keys is None or (yield from reader.comes(tuple(f"{k}>" for k in keys)))
            if is_end is not False:
                return tag if is_end or (tag != PARAMETER_OPEN and reader.is_over) else None
            sink(end)
            is_first = False
        return None

    def _add(self, key: str, value: str | None) -> None:
        if value is not None:
            self._write(f"{self._lead}{json.dumps(key, ensure_ascii=False)}: {value}")
            self._lead = ", "


class ArgKeyParser(XmlArgumentParser):
    """Reads a call's `<arg_key>` and `<arg_value>` tags, through the tag that closes the call."""

    next_tags = (KEY_OPEN, CALL_CLOSE)
    _after_value = VALUE_CLOSE

    def _before_value(self) -> Reading[bool]:
        reader = self._reader
        return (yield from reader.take(KEY_CLOSE)) and (yield from reader.token(VALUE_OPEN))

    def _text(self, sink: Sink) -> Reading[str | None]:
        while (yield from self._reader.until([VALUE_CLOSE], sink, is_due=True)):
            if (yield from self._reader.comes(self.next_tags)) is not False:
                return VALUE_CLOSE
            sink(VALUE_CLOSE)
        return None
