"""Calls with their arguments in JSON, after a marker."""

import json
from typing import TYPE_CHECKING

from treadle.text.grammar.rules import quoted
from treadle.text.tool_formats.base import ID_LENGTH, Function, ToolFormat, json_head

if TYPE_CHECKING:
    from treadle.text.grammar.builder import GrammarBuilder
    from treadle.text.reader import Reading
    from treadle.text.tool_parser import ToolCallParser

_TOOL_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = f"/{'[a-zA-Z0-9]' * ID_LENGTH}/"


class LlamaFormat(ToolFormat):
    """{"name": NAME, "parameters": {...}}, with or without <|python_tag|> before it."""

    name = "llama"
    markers = ("<|python_tag|>",)
    needs_opener = False
    one_call_per_message = True

    def is_used_by(self, template: str) -> bool:
        return "<|start_header_id|>" in template and "parameters" in template

    def parse(self, parser: "ToolCallParser", *, is_marked: bool) -> "Reading[None]":
        yield from parser.json_call(known_only=not is_marked)

    def call_rule(self, name: str, arguments: str) -> str:
        return f'{json_head(name, "parameters")} {arguments} "}}"'


class MistralFormat(ToolFormat):
    """[TOOL_CALLS]NAME[ARGS]{...}. The parser also takes the two formats that derive from this."""

    name = "mistral"
    markers = (_TOOL_CALLS, _CALL_ID, _ARGS)
    separators: tuple[str, ...] = ("",)
    needs_short_ids = True

    def is_used_by(self, template: str) -> bool:
        return _TOOL_CALLS in template and _ARGS in template

    def parse(self, parser: "ToolCallParser", *, is_marked: bool) -> "Reading[None]":
        reader = parser.reader
        if (yield from reader.take("[")):
            yield from parser.json_calls()
            yield from reader.take("]")
            return
        name = yield from reader.word()
        if (yield from reader.take(_CALL_ID)):
            yield from reader.word()
        has_marker = yield from reader.take(_ARGS)
        yield from reader.spaces()
        has_object = (yield from reader.peek()) == "{"
        if name and (has_marker or has_object):
            parser.begin_call(name)
            if has_object and (yield from reader.json_value(parser.write_arguments)):
                parser.end_call()

    def call_rule(self, name: str, arguments: str) -> str:
        return f"{quoted(name + _ARGS)} {arguments}"


class MistralIdFormat(MistralFormat):
    """[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}"""

    name = "mistral-id"

    def is_used_by(self, template: str) -> bool:
        return super().is_used_by(template) and _CALL_ID in template

    def call_rule(self, name: str, arguments: str) -> str:
        return f"{quoted(name + _CALL_ID)} {_ID} {quoted(_ARGS)} {arguments}"


class MistralListFormat(MistralFormat):
    """[TOOL_CALLS][{"name": NAME, "arguments": {...}}, ...]"""

    name = "mistral-list"
    separators = ()

    def is_used_by(self, template: str) -> bool:
        return _TOOL_CALLS in template and _ARGS not in template

    def call_rule(self, name: str, arguments: str) -> str:
        own_id = f'(", \\"id\\": \\"" {_ID} "\\"")?'
        return f'{json_head(name, "arguments")} {arguments} {own_id} "}}"'

    def body_rule(self, grammar: "GrammarBuilder") -> str:
        return grammar.define(f'" "? "[" {grammar.calls_between(", ")} "]"')


class JsonListFormat(ToolFormat):
    """OPENER[{"name": NAME, "arguments": {...}}, ...]CLOSER, where there may be no closer."""

    def __init__(self, name: str, opener: str, closer: str = "") -> None:
        self.name, self._closer = name, closer
        self.markers = (opener, closer) if closer else (opener,)

    def is_used_by(self, template: str) -> bool:
        return self.opener in template

    def parse(self, parser: "ToolCallParser", *, is_marked: bool) -> "Reading[None]":
        yield from parser.reader.take("[")
        yield from parser.json_calls()
        yield from parser.reader.take("]")
        yield from parser.reader.token(self._closer)

    def call_rule(self, name: str, arguments: str) -> str:
        return f'{json_head(name, "arguments")} {arguments} "}}"'

    def body_rule(self, grammar: "GrammarBuilder") -> str:
        return grammar.define(f'"[" {grammar.calls_between(", ")} {quoted("]" + self._closer)}')

    def written(self, calls: list[Function]) -> str:
        return self.opener + json.dumps(calls, ensure_ascii=False) + self._closer
