"""Harmony, in which a reply is several messages, each with a header that names its channel.

`analysis` holds reasoning, `final` the answer, and `commentary` a call or the text before one.
"""

import json
import re
from collections.abc import Container
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.text.grammar.rules import quoted
from treadle.text.tool_formats.base import ToolFormat

if TYPE_CHECKING:
    from treadle.text.reader import Reading, TextReader
    from treadle.text.tool_parser import ToolCallParser

CHANNEL, MESSAGE, END = "<|channel|>", "<|message|>", "<|end|>"
_START, _CONSTRAIN = "<|start|>", "<|constrain|>"
NEXT_MESSAGE = f"{_START}assistant"  # with which the prompt ends, too
_FUNCTIONS = "functions."

_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)([^<]*)")


class Header(NamedTuple):
    """What precedes a message's text."""

    channel: str
    recipient: str  # empty, unless the message is for a tool
    is_whole: bool  # or else the reply ended inside it

    def function(self, offered: Container[str]) -> str | None:
        """The caller's function that the message calls. The model also knows tools of its own."""
        name = self.recipient.removeprefix(_FUNCTIONS)
        return name if name and (name != self.recipient or name in offered) else None


def header_text(channel: str) -> str:
    """The header of a message that has no recipient."""
    return CHANNEL + channel + MESSAGE


def read_header(reader: "TextReader") -> "Reading[Header | None]":
    """Reads a header, or nothing if none comes next."""
    if not (yield from reader.comes((_START, CHANNEL, "to="))):
        return None
    parts: list[str] = []
    is_whole = bool((yield from reader.until([MESSAGE], parts.append)))
    text = "".join(parts)
    channels, recipient = _CHANNEL_NAME.findall(text), _RECIPIENT.search(text)
    name = recipient[1].strip().removesuffix(" json").strip() if recipient else ""
    return Header(channels[-1] if channels else "final", name, is_whole)


class HarmonyFormat(ToolFormat):
    """<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}

    The recipient may also come before the channel. An end token follows, so a reply has one call.
    """

    name = "harmony"
    markers = (CHANNEL, MESSAGE, END, _START, _CONSTRAIN)
    needs_opener = False  # none is particular to calls
    one_call_per_message = needs_result_after_call = needs_calls_without_text = True

    def is_used_by(self, template: str) -> bool:
        return header_text("final") in template and _FUNCTIONS in template

    def parse(self, parser: "ToolCallParser", *, is_marked: bool) -> "Reading[None]":
        header = yield from read_header(parser.reader)
        if not (header and (name := header.function(parser.tools))):
            return
        parser.begin_call(name)
        yield from parser.reader.spaces()
        if (yield from parser.reader.peek()) == "{":
            if (yield from parser.reader.json_value(parser.write_arguments)):
                parser.end_call()
        elif parser.reader.is_over:
            parser.end_call("{}")
        elif (yield from parser.reader.until([END], parser.write_arguments)) or (
            parser.reader.is_over
        ):
            parser.end_call()

    def call_rule(self, name: str, arguments: str) -> str:
        channel, recipient = f"{CHANNEL}commentary", f" to={_FUNCTIONS}{name}"
        kinds = " | ".join(map(quoted, (" json", f" {_CONSTRAIN}json", f"{_CONSTRAIN}json")))
        orders = f"{quoted(channel + recipient)} | {quoted(recipient + channel)}"
        return f"({orders}) ({kinds})? {quoted(MESSAGE)} {arguments}"

    def listed(self, tool: dict[str, Any]) -> dict[str, Any]:
        return {key: _with_printed_defaults(value) for key, value in tool.items()}


def _with_printed_defaults(value: Any) -> Any:
    """A copy in which the default of a choice is a string, as the template adds it to one."""
    if not isinstance(value, dict):
        return value
    copy = {key: _with_printed_defaults(item) for key, item in value.items()}
    is_choice = any(isinstance(copy.get(word), list) for word in ("enum", "oneOf"))
    if is_choice and not isinstance(copy.get("default", ""), str):
        copy["default"] = json.dumps(value["default"], ensure_ascii=False)
    return copy
