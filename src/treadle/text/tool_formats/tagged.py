"""Calls within <tool_call> tags, with their arguments in JSON or in further tags."""

from typing import TYPE_CHECKING

from treadle.text.grammar.rules import ANY, SPACES, quoted
from treadle.text.tool_formats.base import ToolFormat, json_head

if TYPE_CHECKING:
    from treadle.text.grammar.builder import GrammarBuilder
    from treadle.text.reader import Reading
    from treadle.text.tool_parser import ToolCallParser
    from treadle.text.tools import Tool

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
RESPONSE_OPEN, RESPONSE_CLOSE = "<tool_response>", "</tool_response>"
FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"
KEY_OPEN, KEY_CLOSE = "<arg_key>", "</arg_key>"
VALUE_OPEN, VALUE_CLOSE = "<arg_value>", "</arg_value>"


class _Tagged(ToolFormat):
    """Calls within <tool_call> tags. A model may write JSON or XML there, whichever it learnt."""

    markers = (CALL_OPEN, CALL_CLOSE)
    separators = ("\n",)
    unmarked_starts = (FUNCTION_OPEN, "{")

    def parse(self, parser: "ToolCallParser", *, is_marked: bool) -> "Reading[None]":
        is_xml = yield from parser.reader.take(FUNCTION_OPEN)
        if (yield from parser.xml_call() if is_xml else parser.json_call()):
            yield from parser.reader.token(CALL_CLOSE)


class HermesFormat(_Tagged):
    """<tool_call>{"name": NAME, "arguments": {...}}</tool_call>"""

    name = "hermes"
    body_start = "{"

    def is_used_by(self, template: str) -> bool:
        return CALL_OPEN in template

    def call_rule(self, name: str, arguments: str) -> str:
        return f'{json_head(name, "arguments")} {arguments} "}}"'

    def body_rule(self, grammar: "GrammarBuilder") -> str:
        return grammar.define(f'"\\n" {grammar.any_call()} "\\n{CALL_CLOSE}"')

    def unmarked_rules(self, grammar: "GrammarBuilder") -> tuple[list[str], str]:
        def spaced(*terminals: str) -> str:
            return grammar.define(" ".join(f"{SPACES} {each}" for each in terminals), "HEAD")

        before = spaced(f"{quoted(CALL_CLOSE)}?", '"{"', quoted('"name"'), '":"', "")
        after = spaced('","', quoted('"arguments"'), '":"')
        names = {quoted(quoted(name)): rule for name, rule in grammar.arguments.items()}
        calls = [
            f'{grammar.define(f"{before} {name} {after}", "HEAD")} " "? {arguments} "}}"'
            for name, arguments in names.items()
        ]
        return calls, f" & ~({before} ({' | '.join(names)}) {after} {ANY})"


class XmlFormat(_Tagged):
    """<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"""

    name = "xml"
    body_start = FUNCTION_OPEN
    unmarked_starts_in_thinking = (FUNCTION_OPEN,)

    def is_used_by(self, template: str) -> bool:
        return FUNCTION_OPEN in template and PARAMETER_OPEN in template

    def call_rule(self, name: str, arguments: str) -> str:
        return quoted(f"{name}>\n") + f" {arguments}"

    def arguments_rule(self, grammar: "GrammarBuilder", tool: "Tool") -> str:
        return grammar.tagged_arguments(tool, "parameter")

    def body_rule(self, grammar: "GrammarBuilder") -> str:
        return grammar.define(f'"\\n{FUNCTION_OPEN}" {grammar.any_call()}')

    def unmarked_rules(self, grammar: "GrammarBuilder") -> tuple[list[str], str]:
        through_tag = grammar.shortest(grammar.free_text(f"{ANY} {quoted(FUNCTION_OPEN)}"))
        return [f"{through_tag} {grammar.any_call()}"], ""


class ArgKeyFormat(ToolFormat):
    """<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>

    Some templates begin a new line between the tags.
    """

    name = "arg-key"
    markers = (CALL_OPEN, CALL_CLOSE, KEY_OPEN, KEY_CLOSE, VALUE_OPEN, VALUE_CLOSE)
    separators = ("\n", "")

    def is_used_by(self, template: str) -> bool:
        return CALL_OPEN in template and KEY_OPEN in template

    def parse(self, parser: "ToolCallParser", *, is_marked: bool) -> "Reading[None]":
        yield from parser.arg_key_call()

    def call_rule(self, name: str, arguments: str) -> str:
        return f"{quoted(name)} {arguments}"

    def arguments_rule(self, grammar: "GrammarBuilder", tool: "Tool") -> str:
        return grammar.tagged_arguments(tool, "arg_key")
