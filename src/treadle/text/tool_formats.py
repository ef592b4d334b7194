"""How each family of models writes its tool calls, and the tags around its thinking.

A format is one class here: how a chat template shows it, how a reply in it is parsed, and its rules
in a grammar. To add one, subclass `ToolFormat` and list it in `TOOL_FORMATS`.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from treadle.text.grammar.rules import ANY, SPACES, quoted

if TYPE_CHECKING:  # a plain chat imports neither the parser nor llguidance
    from treadle.text.grammar.builder import GrammarBuilder
    from treadle.text.reader import Reading
    from treadle.text.tool_parser import ToolCallParser
    from treadle.text.tools import Tool

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
RESPONSE_OPEN, RESPONSE_CLOSE = "<tool_response>", "</tool_response>"
FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"
_TOOL_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

ID_LENGTH = 9  # letters and digits in a call's id: Mistral's templates take no other ids
_ID = f"/{'[a-zA-Z0-9]' * ID_LENGTH}/"


class ThinkingTags(NamedTuple):
    """The markers around a model's reasoning."""

    open: str
    close: str
    gap: str  # between the closing tag and the answer


class ToolFormat(ABC):
    """One way to write tool calls. Methods named `*_rule` return llguidance's Lark."""

    name: str
    markers: tuple[str, ...]  # which a vocabulary may have as control tokens; the opener is first
    needs_opener = True  # or else a reply may begin with a call that has no marker
    separator: str | None = None  # before the opener of another call. None: the opener comes once
    body_start: str | None = None  # how a call begins if the model forgets the opener
    unmarked_starts: tuple[str, ...] = ()  # what may begin such a call in an answer
    unmarked_starts_in_thinking: tuple[str, ...] = ()
    needs_short_ids = False  # the template refuses ids that are not ID_LENGTH letters and digits
    one_call_per_message = False  # the template refuses a message with more

    @property
    def opener(self) -> str:
        """The marker that begins a call."""
        return self.markers[0]

    @abstractmethod
    def is_used_by(self, template: str) -> bool:
        """Whether a chat template with this text writes calls in this format."""

    @abstractmethod
    def parse(self, parser: "ToolCallParser", *, is_marked: bool) -> "Reading[None]":
        """Reads what follows an opener or, unless `is_marked`, text that may be a call."""

    @abstractmethod
    def call_rule(self, name: str, arguments: str) -> str:
        """A call of the tool `name`, whose arguments follow the rule `arguments`."""

    def arguments_rule(self, grammar: "GrammarBuilder", tool: "Tool") -> str:
        """The arguments that fit a tool's schema."""
        return grammar.json_arguments(tool)

    def body_rule(self, grammar: "GrammarBuilder") -> str:
        """All that follows one opener."""
        return grammar.any_call()

    def unmarked_rules(self, grammar: "GrammarBuilder") -> tuple[list[str], str]:
        """Rules for calls without an opener, and a Lark suffix that keeps prose from being one."""
        return [], ""


class _Tagged(ToolFormat):
    """Calls within <tool_call> tags. A model may write JSON or XML there, whichever it learnt."""

    markers = (CALL_OPEN, CALL_CLOSE)
    separator = "\n"
    unmarked_starts = (FUNCTION_OPEN, "{")

    def parse(self, parser: "ToolCallParser", *, is_marked: bool) -> "Reading[None]":
        is_xml = yield from parser.reader.take(FUNCTION_OPEN)
        if (yield from parser.xml_call() if is_xml else parser.json_call()):
            yield from parser.reader.token(CALL_CLOSE)


class _Hermes(_Tagged):
    """<tool_call>{"name": NAME, "arguments": {...}}</tool_call>"""

    name = "hermes"
    body_start = "{"

    def is_used_by(self, template: str) -> bool:
        return CALL_OPEN in template

    def call_rule(self, name: str, arguments: str) -> str:
        return f'{_json_head(name, "arguments")} {arguments} "}}"'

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


class _Xml(_Tagged):
    """<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"""

    name = "xml"
    body_start = FUNCTION_OPEN
    unmarked_starts_in_thinking = (FUNCTION_OPEN,)

    def is_used_by(self, template: str) -> bool:
        return FUNCTION_OPEN in template and PARAMETER_OPEN in template

    def call_rule(self, name: str, arguments: str) -> str:
        return quoted(f"{name}>\n") + f" {arguments}"

    def arguments_rule(self, grammar: "GrammarBuilder", tool: "Tool") -> str:
        return grammar.xml_arguments(tool)

    def body_rule(self, grammar: "GrammarBuilder") -> str:
        return grammar.define(f'"\\n{FUNCTION_OPEN}" {grammar.any_call()}')

    def unmarked_rules(self, grammar: "GrammarBuilder") -> tuple[list[str], str]:
        through_tag = grammar.shortest(grammar.free_text(f"{ANY} {quoted(FUNCTION_OPEN)}"))
        return [f"{through_tag} {grammar.any_call()}"], ""


class _Llama(ToolFormat):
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
        return f'{_json_head(name, "parameters")} {arguments} "}}"'


class _Mistral(ToolFormat):
    """[TOOL_CALLS]NAME[ARGS]{...}. The parser also takes the two formats that derive from this."""

    name = "mistral"
    markers = (_TOOL_CALLS, _CALL_ID, _ARGS)
    separator: str | None = ""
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


class _MistralWithId(_Mistral):
    """[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}"""

    name = "mistral-id"

    def is_used_by(self, template: str) -> bool:
        return super().is_used_by(template) and _CALL_ID in template

    def call_rule(self, name: str, arguments: str) -> str:
        return f"{quoted(name + _CALL_ID)} {_ID} {quoted(_ARGS)} {arguments}"


class _MistralList(_Mistral):
    """[TOOL_CALLS][{"name": NAME, "arguments": {...}}, ...]"""

    name = "mistral-list"
    separator = None

    def is_used_by(self, template: str) -> bool:
        return _TOOL_CALLS in template and _ARGS not in template

    def call_rule(self, name: str, arguments: str) -> str:
        own_id = f'(", \\"id\\": \\"" {_ID} "\\"")?'
        return f'{_json_head(name, "arguments")} {arguments} {own_id} "}}"'

    def body_rule(self, grammar: "GrammarBuilder") -> str:
        call = grammar.any_call()
        more = f'(", " {call})* ' if grammar.spec.parallel else ""
        return grammar.define(f'" "? "[" {call} {more}"]"')


def _json_head(name: str, key: str) -> str:
    """The terminal for a call in JSON, up to its arguments."""
    return quoted(f'{{"name": {quoted(name)}, "{key}": ')


# By name. A template has the first format that it uses, so the more specific come first.
TOOL_FORMATS: dict[str, ToolFormat] = {
    each.name: each
    for each in (_Xml(), _MistralList(), _MistralWithId(), _Mistral(), _Hermes(), _Llama())
}
THINKING_TAGS = ThinkingTags("<think>", "</think>", "\n\n"), ThinkingTags("[THINK]", "[/THINK]", "")
# The control tokens that parsers and grammars see as text.
MARKERS = frozenset(marker for each in TOOL_FORMATS.values() for marker in each.markers) | {
    marker for tags in THINKING_TAGS for marker in (tags.open, tags.close)
}


def tool_format_of(template: str) -> ToolFormat | None:
    """The format in which a chat template writes calls, if it is a known one."""
    return next((each for each in TOOL_FORMATS.values() if each.is_used_by(template)), None)


def thinking_tags_of(template: str) -> ThinkingTags | None:
    """The thinking tags that a chat template mentions, if any."""
    return next((t for t in THINKING_TAGS if t.open in template or t.close in template), None)
