"""Parses tool calls in JSON or XML, and passes their arguments on as JSON while they arrive.

A call exists from the moment that its name is known. Until then, the text may be no call at all.
"""

import json
import re
from collections.abc import Callable, Mapping

from treadle.text.reader import Reading, Sink, TextReader
from treadle.text.tool_formats import (
    CALL_CLOSE,
    CALL_OPEN,
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
    ToolFormat,
)
from treadle.text.tools import Tool, typed_json, types_of

_ARGUMENT_KEYS = ("arguments", "parameters")
_PLAIN_NAME = re.compile(r'[^"\\\n]*')
_SEPARATORS = re.compile(r"[\s,]*")


_TAG_NAME = re.compile(r"[^<>\n]*")
_NEXT_TAGS = (PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE)
_VALUE_ENDS = [lead + tag for tag in (PARAMETER_CLOSE, *_NEXT_TAGS) for lead in ("\n", "")]
# What must follow a closing tag, unless the reply ends there.
_FOLLOWERS = {PARAMETER_CLOSE: _NEXT_TAGS, FUNCTION_CLOSE: (CALL_CLOSE,), CALL_CLOSE: (CALL_OPEN,)}


class ToolCallParser:
    """Reads calls from `reader`, and reports each name and the text of its arguments.

    A `ToolFormat` says in which order its markers and these methods come.
    """

    def __init__(
        self,
        reader: TextReader,
        tools: Mapping[str, Tool],
        parallel: bool,
        on_call: Callable[[str], None],
        on_arguments: Sink,
    ) -> None:
        self.count = 0
        self.is_open = False  # the last call's arguments are unfinished
        self.reader, self._tools, self._parallel = reader, tools, parallel
        self._on_call, self.write_arguments = on_call, on_arguments

    def parse(self, tool_format: ToolFormat, *, is_marked: bool) -> Reading[None]:
        """Reads what follows an opening marker or, unless `is_marked`, what may be a bare call."""
        yield from self.reader.spaces()
        yield from tool_format.parse(self, is_marked=is_marked)

    def begins_call(self) -> Reading[bool]:
        """Reads as far as it takes to tell whether an offered tool is called, with no marker."""
        reader = self.reader
        if (yield from reader.take(FUNCTION_OPEN)):
            name = yield from reader.run(_TAG_NAME)
            is_offered = name.strip() in self._tools and (yield from reader.take(">"))
            return is_offered and bool((yield from reader.comes(_NEXT_TAGS)))
        for literal in ("{", '"name"', ":", '"'):
            if not (yield from reader.token(literal)):
                return False
        if (yield from reader.run(_PLAIN_NAME)) not in self._tools:
            return False
        if not (yield from reader.take('"')):
            return False
        for literal in (",", '"arguments"', ":", "{"):  # with "parameters", it is a definition
            if not (yield from reader.token(literal)):
                return False
        return True

    def begin_call(self, name: str) -> None:
        """Reports that a call of this tool has begun."""
        self._on_call(name)
        self.count, self.is_open = self.count + 1, True

    def end_call(self, rest: str = "") -> bool:
        """Writes the last of a call's arguments, and returns True."""
        self.write_arguments(rest)
        self.is_open = False
        return True

    def json_call(self, known_only: bool = False) -> Reading[bool]:
        """Reads an object with a name and arguments in either order. Tells whether it was a call.

        Other fields are skipped. With `known_only`, the name must be an offered tool's.
        """
        reader = self.reader
        name = arguments = None
        if not (yield from reader.token("{")):
            return False
        while (key := (yield from self._json_key())) is not None:
            is_arguments = key in _ARGUMENT_KEYS and arguments is None
            if is_arguments and name and (yield from reader.peek()) == "{":
                if not (yield from reader.json_value(self.write_arguments)):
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
                self.begin_call(name)
            if name and arguments is not None and self.is_open:
                self.end_call(arguments)
        if not (name and (yield from reader.take("}"))):
            return bool(name) and not self.is_open
        return self.end_call("{}" if self.is_open else "")

    def json_calls(self) -> Reading[None]:
        """Reads calls in JSON with commas between them, or only the first unless `parallel`."""
        while (yield from self.json_call()) and self._parallel:
            yield from self.reader.run(_SEPARATORS)

    def _json_key(self) -> Reading[str | None]:
        yield from self.reader.run(_SEPARATORS)
        if (yield from self.reader.peek()) != '"':
            return None
        key = yield from self._json_text()
        if key is None or not (yield from self.reader.token(":")):
            return None
        yield from self.reader.spaces()
        return _string(key)

    def _json_text(self) -> Reading[str | None]:
        """Reads one whole JSON value, and returns its text."""
        if (yield from self.reader.peek()) not in ('"', "{", "["):
            word = yield from self.reader.word()
            return word if word and self.reader.ahead else None
        parts: list[str] = []
        return "".join(parts) if (yield from self.reader.json_value(parts.append)) else None

    def xml_call(self) -> Reading[bool]:
        """Reads on from `<function=`, and tells whether a call was finished."""
        name = (yield from self.reader.run(_TAG_NAME)).strip()
        if not (name and (yield from self.reader.take(">"))):
            return False
        self.begin_call(name)
        tool = self._tools.get(name) or Tool(name, {})
        return (
            yield from _XmlArgumentParser(self.reader, tool, self.write_arguments).read()
        ) and self.end_call()


def _string(json_text: str) -> str | None:
    """The string that this JSON is, if it is one."""
    try:
        value = json.loads(json_text) if json_text[0] == '"' else None
    except ValueError:
        return None
    return value.encode(errors="backslashreplace").decode() if value else None


class _XmlArgumentParser:
    """Reads a call's `<parameter=KEY>` tags, and writes them as one JSON object."""

    def __init__(self, reader: TextReader, tool: Tool, write: Sink) -> None:
        self._reader, self._tool, self._write = reader, tool, write
        self._texts: dict[str, str] = {}  # by key
        self._undecided: list[str] = []  # keys whose type depends on the other arguments
        self._lead = ""  # what precedes the next member of the JSON object

    def read(self) -> Reading[bool]:
        """Reads on from the end of the function's tag, and tells whether the call was finished."""
        self._write("{")
        tag = yield from self._next_tag()
        while tag == PARAMETER_OPEN:
            key = (yield from self._reader.run(_TAG_NAME)).strip()
            tag = (yield from self._value(key)) if (yield from self._reader.take(">")) else None
        if tag is None:
            return False
        alternatives = [self._tool.best_alternative(self._texts)] if self._undecided else None
        for key in self._undecided:
            self._add(key, typed_json(self._texts[key], self._tool.branches(key, alternatives)))
        self._write("}")
        return True

    def _next_tag(self) -> Reading[str | None]:
        for tag in _NEXT_TAGS:
            if (yield from self._reader.token(tag)):
                return tag
        return FUNCTION_CLOSE if self._texts and self._reader.is_over else None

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
        return (yield from self._next_tag()) if tag == PARAMETER_CLOSE else tag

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
