"""Writes what a reply must look like as a grammar, in llguidance's dialect of Lark.

Grammars describe text alone. A marker that is a control token counts as its spelling.
"""

import re
from collections.abc import Set
from typing import TypeVar

from treadle.text.grammar import schemas
from treadle.text.grammar.gbnf import add_grammar
from treadle.text.grammar.json_rules import JsonRules
from treadle.text.grammar.literal_rules import NOTATIONS
from treadle.text.grammar.response_format import ResponseFormat
from treadle.text.grammar.rules import ANY, SPACES, Rules, quoted
from treadle.text.grammar.xml_rules import ARGUMENT_TAGS, xml_arguments
from treadle.text.json_schema import Schema, properties_of, required_of, types_in
from treadle.text.output_spec import OutputSpec
from treadle.text.tool_formats.base import ToolFormat
from treadle.text.tool_formats.harmony import END, NEXT_MESSAGE, header_text
from treadle.text.tools import Tool

# llguidance writes out all the text that a grammar forces, to give it its usual tokens. A count can
# make that text endless, which would stall a step and then fail the reply.
_COUNT = re.compile(r'(?<!\[0-9\])\{\s*0*[1-9]|"minLength": [1-9]\d')
_NO_FORCING = '%llguidance {"no_forcing": true}\n'

_Values = TypeVar("_Values", bound=JsonRules)


def write_grammar(spec: OutputSpec, hard_patterns: Set[str] = frozenset()) -> str:
    """The grammar for a reply. Tools that are not strict go without `hard_patterns`."""
    text = GrammarBuilder(spec, hard_patterns).text()
    is_own = spec.response_format is not None and spec.response_format.kind == "grammar"
    return _NO_FORCING + text if is_own or _COUNT.search(text) else text


def optional_patterns(spec: OutputSpec) -> list[str]:
    """The regexes that may be dropped if they fail to compile: those of tools not strict."""
    lenient = [schemas.simplified(t.parameters) for t in spec.tools.values() if not t.strict]
    patterns = [part.get("pattern") for schema in lenient for part in schemas.parts_of(schema)]
    return list({pattern for pattern in patterns if isinstance(pattern, str)})


class GrammarBuilder:
    """Writes one reply's grammar. Its `ToolFormat` adds the rules for calls through it."""

    def __init__(self, spec: OutputSpec, hard_patterns: Set[str]) -> None:
        self.spec, self._hard_patterns = spec, hard_patterns
        self._rules = Rules()
        self.define = self._rules.define
        self.arguments: dict[str, str] = {}  # the rule for each tool's arguments, by its name

    def text(self) -> str:
        """The whole grammar."""
        if tool_format := self.spec.tool_format:
            tools = self.spec.tools.items()
            self.arguments = {name: tool_format.arguments_rule(self, tool) for name, tool in tools}
        start = self._channels() if self.spec.has_channels else self._thinking_and_answer()
        return "\n".join([f"start: {start}", *self._rules.lines])

    def shortest(self, terminal: str) -> str:
        """A rule that ends at a terminal's first match."""
        return self.define(terminal, options="[lazy]")

    def free_text(self, terminal: str) -> str:
        """A terminal for the answer. The longest match wins, so it excludes a thinking part."""
        if (tags := self.spec.thinking) and not self.spec.is_thinking:
            terminal = rf"({terminal}) & ~(/\s*/ {quoted(tags.open)} {ANY})"
        return self.define(terminal, "TEXT")

    def _thinking_and_answer(self) -> str:
        answer, tags, is_open = self._answer(), self.spec.thinking, self.spec.is_thinking
        if tags is None:
            return answer
        thinking = f"{'' if is_open else self._first(tags.open)} {ANY} {quoted(tags.close)}"
        gap = quoted(tags.exact_gap) if tags.exact_gap else ""
        return f"({self.shortest(thinking)} {gap}){'' if is_open else '?'} ({answer})"

    def _first(self, marker: str) -> str:
        """The terminal for a marker with which the reply may begin."""
        lead = self.spec.lead
        return self.define(f"{quoted(lead)}? {quoted(marker)}", "FIRST") if lead else quoted(marker)

    def _channels(self) -> str:
        """The rule for Harmony's messages: reasoning, perhaps a remark, and a call or an answer."""

        def optional(channel: str) -> str:
            message = self.shortest(f"{quoted(header_text(channel))} {ANY} {quoted(END)}")
            return f"({message} {quoted(NEXT_MESSAGE)})?"

        spec, wanted = self.spec, self.spec.response_format
        choices = [self.any_call()] if spec.tool_format else []
        if not spec.must_call:
            answer = self._formatted(wanted) if wanted else self.free_text(ANY)
            choices.append(f"{quoted(header_text('final'))} {answer}")
        remark = "" if spec.must_call or wanted else optional("commentary")
        return f"{optional('analysis')} {remark} ({' | '.join(choices)})"

    def _answer(self) -> str:
        spec, tool_format = self.spec, self.spec.tool_format
        if tool_format is None:
            assert spec.response_format
            return self._formatted(spec.response_format)
        opener, calls, more = quoted(tool_format.opener), tool_format.body_rule(self), ""
        if spec.parallel and tool_format.separators:
            openers = " | ".join(quoted(s + tool_format.opener) for s in tool_format.separators)
            more = f" (({openers}) {calls})*"
            # A separator alone must not commit the model to another call.
            more += "".join(f" {quoted(each)}?" for each in tool_format.separators if each)
        if spec.must_call and tool_format.needs_opener:
            return f"{self._first(tool_format.opener)} {calls}{more}"
        if spec.must_call:
            return f"{opener}? {calls}"
        if spec.response_format:
            return f"{opener} {calls}{more} | {self._formatted(spec.response_format)}"
        if not tool_format.needs_opener:
            prose = self.free_text(rf"/\s*[^{{\s](?s:.*)/ & ~({ANY} {opener} {ANY})")
            return f"{opener}? {calls} | {prose}"
        return self._prose_and_calls(tool_format, calls)

    def _prose_and_calls(self, tool_format: ToolFormat, calls: str) -> str:
        """The rule for prose with calls in it. It covers all that the parser takes for a call."""
        unmarked, not_a_call = tool_format.unmarked_rules(self)
        through_opener = self.free_text(f"({ANY} {quoted(tool_format.opener)}){not_a_call}")
        call = self.define(" | ".join([f"{self.shortest(through_opener)} {calls}", *unmarked]))
        prose = self.free_text(ANY + not_a_call)
        if not self.spec.thinking:
            return f"{call}* {prose}"
        # A call in the thinking part is held to nothing, so the model must not stop at that.
        return f"{call}+ {prose} | {self.define(f'{prose} & ~{SPACES}', 'TEXT')}"

    def _formatted(self, wanted: ResponseFormat) -> str:
        if wanted.kind == "json":
            schema = schemas.simplified(wanted.value)
            return JsonRules(self._rules, schema, strict=True, any_order=False).whole()
        if wanted.kind == "grammar":
            name = add_grammar(self._rules, wanted.value)
            return self.free_text(name) if name.isupper() else name
        if wanted.kind == "choice":
            return self.free_text(" | ".join(map(quoted, wanted.value)))
        return self.free_text(schemas.lark_regex(wanted.value))

    def any_call(self) -> str:
        """The rule for a call of any of the tools."""
        tool_format = self.spec.tool_format
        assert tool_format
        return self.define(
            " | ".join(tool_format.call_rule(*each) for each in self.arguments.items())
        )

    def calls_between(self, separator: str) -> str:
        """The rule for as many calls as the reply may have, with this text between them."""
        call = self.any_call()
        return f"{call} ({quoted(separator)} {call})*" if self.spec.parallel else call

    def json_arguments(self, tool: Tool) -> str:
        """The rule for a tool's arguments as a JSON object."""
        schema, values = self._value_rules(tool, JsonRules)
        if not schemas.has_only_pointers(schema):
            return values.delegated(_closed(schema, tool) | {"type": "object"})
        return values.any_of(_objects(values.resolver.alternatives(schema), tool))

    def tagged_arguments(self, tool: Tool, tag: str) -> str:
        """The rule for a tool's arguments in tags of this name, through the call's end."""
        schema, values = self._value_rules(tool, JsonRules)
        objects = _objects(values.resolver.alternatives(schema), tool)
        return xml_arguments(self._rules, values, objects, ARGUMENT_TAGS[tag])

    def literal_arguments(self, tool: Tool, notation: str) -> str:
        """The rule for a tool's arguments in one of the notations that resemble JSON."""
        schema, values = self._value_rules(tool, NOTATIONS[notation])
        return values.arguments(_objects(values.resolver.alternatives(schema), tool))

    def _value_rules(self, tool: Tool, kind: type[_Values]) -> tuple[Schema, _Values]:
        hard = frozenset() if tool.strict else self._hard_patterns
        schema = schemas.simplified(tool.parameters, hard)
        return schema, kind(self._rules, schema, strict=tool.strict, any_order=True)


def _objects(alternatives: list[Schema], tool: Tool) -> list[Schema]:
    """The alternatives that can be a tool's arguments, closed to unlisted keys."""
    return [
        _closed(alternative, tool) | {"type": ["object"]}
        for alternative in alternatives
        if "object" in (types_in(alternative) or ["object"])
    ]


def _closed(schema: Schema, tool: Tool) -> Schema:
    """Forbids the arguments that a tool does not list, which would only make its call fail."""
    is_listed = "properties" in schema or not tool.parameters.keys() - {"type"}
    is_listed &= schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref", "propertyNames"))
    if not is_listed or "additionalProperties" in schema:
        return schema
    unlisted = [key for key in required_of(schema) if key not in properties_of(schema)]
    properties = properties_of(schema) | dict.fromkeys(unlisted, True)
    return schema | {"properties": properties, "additionalProperties": False}
