"""Calls whose arguments are written like JSON, but with other quotes, keys and constants."""

import json
from typing import TYPE_CHECKING

from treadle.text.grammar.rules import quoted
from treadle.text.tool_formats.base import Function, ToolFormat

if TYPE_CHECKING:
    from treadle.text.grammar.builder import GrammarBuilder
    from treadle.text.reader import Reading
    from treadle.text.tool_parser import ToolCallParser
    from treadle.text.tools import Tool

QUOTE_TOKEN = '<|"|>'  # on both sides of a string, within which nothing is escaped


class QuoteTokenFormat(ToolFormat):
    """<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,true]}<tool_call|>"""

    name = "quote-token"
    markers = ("<|tool_call>", "<tool_call|>", QUOTE_TOKEN)
    separators = ("",)
    needs_calls_without_text = True  # the text would follow the results, and end the model's turn

    def is_used_by(self, template: str) -> bool:
        return self.opener in template and QUOTE_TOKEN in template

    def parse(self, parser: "ToolCallParser", *, is_marked: bool) -> "Reading[None]":
        if (yield from parser.reader.take("call:")) and (yield from parser.literal_call("{}")):
            yield from parser.reader.token(self.markers[1])

    def call_rule(self, name: str, arguments: str) -> str:
        return f"{quoted(f'call:{name}')} {arguments} {quoted(self.markers[1])}"

    def arguments_rule(self, grammar: "GrammarBuilder", tool: "Tool") -> str:
        return grammar.literal_arguments(tool, "quote-token")


class _Python(ToolFormat):
    """Calls with keyword arguments, NAME(KEY="TEXT", KEY=[1, True]), between two markers."""

    brackets: tuple[str, str]  # around all the calls, inside the markers
    between: str  # two calls

    def parse(self, parser: "ToolCallParser", *, is_marked: bool) -> "Reading[None]":
        yield from parser.reader.take("[")
        yield from parser.python_calls()
        yield from parser.reader.take("]")
        yield from parser.reader.token(self.markers[1])

    def call_rule(self, name: str, arguments: str) -> str:
        return f"{quoted(name)} {arguments}"

    def arguments_rule(self, grammar: "GrammarBuilder", tool: "Tool") -> str:
        return grammar.literal_arguments(tool, "python")

    def body_rule(self, grammar: "GrammarBuilder") -> str:
        first, last = self.brackets
        calls, end = grammar.calls_between(self.between), quoted(last + self.markers[1])
        return grammar.define(f"{quoted(first) if first else ''} {calls} {end}")

    def written(self, calls: list[Function]) -> str:
        texts = self.between.join(map(_python_call, calls))
        return self.opener + texts.join(self.brackets) + self.markers[1]


class PythonListFormat(_Python):
    """<|tool_call_start|>[NAME(KEY=VALUE), ...]<|tool_call_end|>"""

    name = "python-list"
    markers = ("<|tool_call_start|>", "<|tool_call_end|>")
    brackets, between = ("[", "]"), ", "

    def is_used_by(self, template: str) -> bool:
        # Those that write no calls are known by how they list the tools.
        signs = self.opener, "<|tool_list_start|>", '"List of tools: ["'
        return any(sign in template for sign in signs)


class PythonLinesFormat(_Python):
    """<function_calls>NAME(KEY=VALUE)</function_calls>, with a line for each call."""

    name = "python-lines"
    markers = ("<function_calls>", "</function_calls>")
    brackets, between = ("", ""), "\n"

    def is_used_by(self, template: str) -> bool:
        return self.opener in template and "<functions>" in template and "<invoke" not in template


def _python_call(call: Function) -> str:
    def literal(value: object) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

    arguments = call["arguments"].items() if isinstance(call["arguments"], dict) else ()
    return f"{call['name']}({', '.join(f'{key}={literal(value)}' for key, value in arguments)})"
