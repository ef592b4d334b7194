"""Parses tool calls and passes their arguments on as JSON while they arrive.

A call exists from the moment that its name is known. Until then, the text may be no call at all.
"""

import json
import re
from collections.abc import Callable, Mapping

from treadle.text.literal_parser import LiteralParser
from treadle.text.reader import Reading, Sink, TextReader
from treadle.text.tool_formats.base import ToolFormat
from treadle.text.tool_formats.tagged import FUNCTION_OPEN
from treadle.text.tools import Tool
from treadle.text.xml_parser import TAG_NAME, ArgKeyParser, XmlArgumentParser

_ARGUMENT_KEYS = ("arguments", "parameters")
_PLAIN_NAME = re.compile(r'[^"\\\n]*')
_SEPARATORS = re.compile(r"[\s,]*")
_BARE_NAME = re.compile(r"[^<>(){}\[\],\n]*")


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
        self.reader, self.tools, self._parallel = reader, tools, parallel
        self._on_call, self.write_arguments = on_call, on_arguments

    def parse(self, tool_format: ToolFormat, *, is_marked: bool) -> Reading[None]:
        """Reads what follows an opening marker or, unless `is_marked`, what may be a bare call."""
        yield from self.reader.spaces()
        yield from tool_format.parse(self, is_marked=is_marked)

    def begins_call(self) -> Reading[bool]:
        """Reads as far as it takes to tell whether an offered tool is called, with no marker."""
        reader = self.reader
        if (yield from reader.take(FUNCTION_OPEN)):
            name = yield from reader.run(TAG_NAME)
            is_offered = name.strip() in self.tools and (yield from reader.take(">"))
            return is_offered and bool((yield from reader.comes(XmlArgumentParser.next_tags)))
        for literal in ("{", '"name"', ":", '"'):
            if not (yield from reader.token(literal)):
                return False
        if (yield from reader.run(_PLAIN_NAME)) not in self.tools:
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
                if not name or (known_only and name not in self.tools):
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
        name = (yield from self.reader.run(TAG_NAME)).strip()
        if not (name and (yield from self.reader.take(">"))):
            return False
        return (yield from self._tagged_call(name, XmlArgumentParser))

    def arg_key_call(self) -> Reading[bool]:
        """Reads a name and its `<arg_key>` tags, and tells whether a call was finished."""
        name = yield from self._bare_name()
        if not (name and (yield from self.reader.comes(ArgKeyParser.next_tags))):
            return False
        return (yield from self._tagged_call(name, ArgKeyParser))

    def literal_call(self, brackets: str) -> Reading[bool]:
        """Reads a name and its arguments in brackets, and tells whether a call was finished."""
        name = yield from self._bare_name()
        if not (name and (yield from self.reader.take(brackets[0]))):
            return False
        self.begin_call(name)
        arguments = LiteralParser(self.reader, self.write_arguments)
        return (yield from arguments.items(brackets[1], has_keys=True)) and self.end_call()

    def python_calls(self) -> Reading[None]:
        """Reads calls in Python's syntax, or in JSON if a prompt has asked the model for that."""
        yield from self.reader.spaces()
        if (yield from self.reader.peek()) == "{":
            yield from self.json_calls()
            return
        while (yield from self.literal_call("()")) and self._parallel:
            yield from self.reader.run(_SEPARATORS)

    def _bare_name(self) -> Reading[str | None]:
        """Reads a name that nothing sets off. Several words are prose, unless they name a tool."""
        name = (yield from self.reader.run(_BARE_NAME)).strip()
        return name if name in self.tools or len(name.split()) == 1 else None

    def _tagged_call(self, name: str, kind: type[XmlArgumentParser]) -> Reading[bool]:
        self.begin_call(name)
        arguments = kind(self.reader, self.tools.get(name) or Tool(name, {}), self.write_arguments)
        return (yield from arguments.read()) and self.end_call()


def _string(json_text: str) -> str | None:
    """The string that this JSON is, if it is one."""
    try:
        value = json.loads(json_text) if json_text[0] == '"' else None
    except ValueError:
        return None
    return value.encode(errors="backslashreplace").decode() if value else None
