"""Writes what a reply must look like as a grammar, in llguidance's dialect of Lark.

Grammars describe text alone. A marker that is a control token counts as its spelling.
"""

import re
from collections.abc import Set

from treadle.text.constraining import schemas
from treadle.text.constraining.constraints import ResponseFormat
from treadle.text.constraining.json_rules import JsonRules
from treadle.text.constraining.notations import add_grammar
from treadle.text.constraining.rules import ANY, Rules, quoted
from treadle.text.constraining.xml_rules import xml_arguments
from treadle.text.forms import ARGS, CALL_CLOSE, CALL_ID, FUNCTION_OPEN, CallForm
from treadle.text.replies.parsing import Shape
from treadle.text.tools import ID_LENGTH, Tool
from treadle.text.variants import Schema, properties_of, required_of, types_in

_ID = f"/{'[a-zA-Z0-9]' * ID_LENGTH}/"
_SPACES = r"/[\s\x1c-\x1f]*/"  # as Python's \s
# llguidance writes out all the text that a grammar forces, to give it its usual tokens. A count can
# make that text endless, which would stall a step and then fail the reply.
_COUNT = re.compile(r'(?<!\[0-9\])\{\s*0*[1-9]|"minLength": [1-9]\d')
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


def write_grammar(shape: Shape, hard_patterns: Set[str] = frozenset()) -> str:
    """Tools that are not strict go without the hard patterns."""
    text = _Writer(shape, hard_patterns).text()
    is_own = shape.format is not None and shape.format.kind == "grammar"
    return _NO_FORCING + text if is_own or _COUNT.search(text) else text


def optional_patterns(shape: Shape) -> list[str]:
    """Those of the tools that are not strict."""
    lenient = [schemas.simplified(t.parameters) for t in shape.tools.values() if not t.strict]
    patterns = [part.get("pattern") for schema in lenient for part in schemas.parts_of(schema)]
    return list({pattern for pattern in patterns if isinstance(pattern, str)})


class _Writer:
    def __init__(self, shape: Shape, hard_patterns: Set[str]) -> None:
        self._shape, self._hard_patterns = shape, hard_patterns
        self._rules = Rules()
        self._define = self._rules.define
        self._arguments: dict[str, str] = {}  # rules, by the tool's name

    def text(self) -> str:
        start = self._answer()
        if form := self._shape.thinking:
            is_open = self._shape.is_thinking
            thought = f"{'' if is_open else quoted(form.open)} {ANY} {quoted(form.close)}"
            gap = quoted(form.gap) if form.gap else ""
            start = f"({self._shortest(thought)} {gap}){'' if is_open else '?'} ({start})"
        return "\n".join([f"start: {start}", *self._rules.lines])

    def _shortest(self, terminal: str) -> str:
        return self._define(terminal, options="[lazy]")

    def _free_text(self, terminal: str) -> str:
        """Of the answer. The longest match wins, so it must not match a thinking part too."""
        if (form := self._shape.thinking) and not self._shape.is_thinking:
            terminal = rf"({terminal}) & ~(/\s*/ {quoted(form.open)} {ANY})"
        return self._define(terminal, "TEXT")

    def _answer(self) -> str:
        shape, form = self._shape, self._shape.form
        if form is None:
            assert shape.format
            return self._formatted(shape.format)
        self._arguments = {name: self._arguments_of(form, t) for name, t in shape.tools.items()}
        opener, calls = quoted(form.opener), self._after_opener(form)
        repeats = shape.parallel and form not in (CallForm.LLAMA, CallForm.MISTRAL_LIST)
        again = quoted("\n" + form.opener) if CALL_CLOSE in form.markers else opener
        more = f" ({again} {calls})*" if repeats else ""
        if more and CALL_CLOSE in form.markers:
            more += ' "\\n"?'  # or a line break would commit the model to another call
        if shape.must_call:
            return f"{opener}? {calls}" if form is CallForm.LLAMA else f"{opener} {calls}{more}"
        if shape.format:
            return f"{opener} {calls}{more} | {self._formatted(shape.format)}"
        if form is CallForm.LLAMA:
            prose = self._free_text(rf"/\s*[^{{\s](?s:.*)/ & ~({ANY} {opener} {ANY})")
            return f"{opener}? {calls} | {prose}"
        return self._prose_and_calls(form, calls)

    def _prose_and_calls(self, form: CallForm, calls: str) -> str:
        """Whatever the parser would take for a call, with its marker or without, is held too."""
        unmarked, not_a_call = [], ""
        if form is CallForm.XML:
            through_tag = self._shortest(self._free_text(f"{ANY} {quoted(FUNCTION_OPEN)}"))
            unmarked.append(f"{through_tag} {self._any_call(form)}")
        elif form is CallForm.HERMES:
            before = _spaced(f"{quoted(CALL_CLOSE)}?", '"{"', quoted('"name"'), '":"', "")
            after = _spaced('","', quoted('"arguments"'), '":"')
            before, after = self._define(before, "HEAD"), self._define(after, "HEAD")
            names = {quoted(quoted(name)): rule for name, rule in self._arguments.items()}
            for name, arguments in names.items():
                head = self._define(f"{before} {name} {after}", "HEAD")
                unmarked.append(f'{head} " "? {arguments} "}}"')
            not_a_call = f" & ~({before} ({' | '.join(names)}) {after} {ANY})"
        through_opener = self._free_text(f"({ANY} {quoted(form.opener)}){not_a_call}")
        call = self._define(" | ".join([f"{self._shortest(through_opener)} {calls}", *unmarked]))
        prose = self._free_text(ANY + not_a_call)
        if not self._shape.thinking:
            return f"{call}* {prose}"
        # A call in the thinking part is held to nothing, so the model must not stop at that.
        return f"{call}+ {prose} | {self._define(f'{prose} & ~{_SPACES}', 'TEXT')}"

    def _formatted(self, wanted: ResponseFormat) -> str:
        if wanted.kind == "json":
            schema = schemas.simplified(wanted.value)
            return JsonRules(self._rules, schema, strict=True, any_order=False).whole()
        if wanted.kind == "grammar":
            name = add_grammar(self._rules, wanted.value)
            return self._free_text(name) if name.isupper() else name
        if wanted.kind == "choice":
            return self._free_text(" | ".join(map(quoted, wanted.value)))
        return self._free_text(schemas.lark_regex(wanted.value))

    def _after_opener(self, form: CallForm) -> str:
        call = self._any_call(form)
        if form is CallForm.MISTRAL_LIST:
            more = f'(", " {call})* ' if self._shape.parallel else ""
            return self._define(f'" "? "[" {call} {more}"]"')
        if form is CallForm.XML:
            return self._define(f'"\\n{FUNCTION_OPEN}" {call}')
        if form is CallForm.HERMES:
            return self._define(f'"\\n" {call} "\\n{CALL_CLOSE}"')
        return call

    def _any_call(self, form: CallForm) -> str:
        return self._define(" | ".join(_call(form, *each) for each in self._arguments.items()))

    def _arguments_of(self, form: CallForm, tool: Tool) -> str:
        hard = frozenset() if tool.strict else self._hard_patterns
        schema = schemas.simplified(tool.parameters, hard)
        values = JsonRules(self._rules, schema, strict=tool.strict, any_order=True)
        if form is not CallForm.XML and not schemas.has_only_pointers(schema):
            return values.delegated(_closed(schema, tool) | {"type": "object"})
        variants = [
            _closed(variant, tool) | {"type": ["object"]}
            for variant in values.resolver.variants(schema)
            if "object" in (types_in(variant) or ["object"])
        ]
        if form is CallForm.XML:
            return xml_arguments(self._rules, values, variants)
        return values.any_of(variants)


def _call(form: CallForm, name: str, arguments: str) -> str:
    if form is CallForm.XML:
        return quoted(f"{name}>\n") + f" {arguments}"
    if form is CallForm.MISTRAL:
        return f"{quoted(name + ARGS)} {arguments}"
    if form is CallForm.MISTRAL_ID:
        return f"{quoted(name + CALL_ID)} {_ID} {quoted(ARGS)} {arguments}"
    key = "parameters" if form is CallForm.LLAMA else "arguments"
    head = quoted(f'{{"name": {quoted(name)}, "{key}": ')
    own_id = f'(", \\"id\\": \\"" {_ID} "\\"")? ' if form is CallForm.MISTRAL_LIST else ""
    return f'{head} {arguments} {own_id}"}}"'


def _closed(schema: Schema, tool: Tool) -> Schema:
    """Arguments that a tool does not list would only make its call fail."""
    is_listed = "properties" in schema or not tool.parameters.keys() - {"type"}
    is_listed &= schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref", "propertyNames"))
    if not is_listed or "additionalProperties" in schema:
        return schema
    unlisted = [key for key in required_of(schema) if key not in properties_of(schema)]
    properties = properties_of(schema) | dict.fromkeys(unlisted, True)
    return schema | {"properties": properties, "additionalProperties": False}


def _spaced(*terminals: str) -> str:
    return " ".join(f"{_SPACES} {terminal}" for terminal in terminals)
