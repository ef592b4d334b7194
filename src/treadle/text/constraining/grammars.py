"""Writes what a reply must look like as a grammar, in llguidance's dialect of Lark.

Grammars describe text alone. A marker that is a control token counts as its spelling.
"""

import json
import re
from typing import Any

from treadle.errors import InputError
from treadle.text.constraining.constraints import ResponseFormat
from treadle.text.constraining.notations import add_grammar
from treadle.text.constraining.rules import Rules
from treadle.text.constraining.schemas import as_part, lark_regex, without_hard_patterns
from treadle.text.forms import ARGS, CALL_CLOSE, CALL_ID, CallForm
from treadle.text.replies.parsing import Shape
from treadle.text.tools import ID_LENGTH, Schema, Tool

_ANY = "/(?s:.*)/"
_ID = f"/{'[a-zA-Z0-9]' * ID_LENGTH}/"
# llguidance writes out all the text that a grammar forces, to give it its usual tokens. A count can
# make that text endless, which would stall a step and then fail the reply.
_COUNT = re.compile(r'\{\s*0*[1-9]|"minLength": [1-9]\d')
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
# One line, since a small model that may write whitespace can fill a whole reply with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}


def write_grammar(shape: Shape) -> str:
    text = _Writer(shape).text()
    is_own = shape.format is not None and shape.format.kind == "grammar"
    return _NO_FORCING + text if is_own or _COUNT.search(text) else text


class _Writer:
    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._rules = Rules()

    def text(self) -> str:
        start = self._answer()
        if form := self._shape.thinking:
            is_open = self._shape.is_thinking
            thought = f"{'' if is_open else _quoted(form.open)} {_ANY} {_quoted(form.close)}"
            gap = _quoted(form.gap) if form.gap else ""
            start = f"({self._shortest(thought)} {gap}){'' if is_open else '?'} ({start})"
        return "\n".join([f"start: {start}", *self._rules.lines])

    def _define(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Gives the name of a new rule or, if `kind` is in capitals, of a terminal."""
        return self._rules.define(body, kind, options)

    def _shortest(self, terminal: str) -> str:
        return self._define(terminal, options="[lazy]")

    def _free_text(self, terminal: str) -> str:
        """Of the answer. The longest match wins, so it must not match a thinking part too."""
        if (form := self._shape.thinking) and not self._shape.is_thinking:
            terminal = rf"({terminal}) & ~(/\s*/ {_quoted(form.open)} {_ANY})"
        return self._define(terminal, "TEXT")

    def _answer(self) -> str:
        shape, form = self._shape, self._shape.form
        if form is None:
            assert shape.format
            return self._formatted(shape.format)
        opener, calls = _quoted(form.opener), self._after_opener(form)
        repeats = shape.parallel and form not in (CallForm.LLAMA, CallForm.MISTRAL_LIST)
        again = _quoted("\n" + form.opener) if CALL_CLOSE in form.markers else opener
        more = f" ({again} {calls})*" if repeats else ""
        if more and CALL_CLOSE in form.markers:
            more += ' "\\n"?'  # or a line break would commit the model to another call
        if shape.must_call:
            return f"{opener}? {calls}" if form is CallForm.LLAMA else f"{opener} {calls}{more}"
        if shape.format:
            return f"{opener} {calls}{more} | {self._formatted(shape.format)}"
        if form is CallForm.LLAMA:
            prose = self._free_text(rf"/\s*[^{{\s](?s:.*)/ & ~({_ANY} {opener} {_ANY})")
            return f"{opener}? {calls} | {prose}"
        through_opener = self._shortest(self._free_text(f"{_ANY} {opener}"))
        return f"({through_opener} {calls})* {self._free_text(_ANY)}"

    def _formatted(self, wanted: ResponseFormat) -> str:
        if wanted.kind == "json":
            return self._json(wanted.value, strict=True)
        if wanted.kind == "grammar":
            name = add_grammar(self._rules, wanted.value)
            return self._free_text(name) if name.isupper() else name
        if wanted.kind == "choice":
            return self._free_text(" | ".join(map(_quoted, wanted.value)))
        return self._free_text(lark_regex(wanted.value))

    def _json(self, schema: Any, *, strict: bool) -> str:
        """Unless `strict`, keywords that cannot be enforced are passed over."""
        if not isinstance(schema, dict):
            raise InputError(f"a JSON schema must be a dict, not {type(schema).__name__}")
        options = _LAYOUT if strict else _LAYOUT | _LENIENT
        return self._define("%json " + json.dumps(schema | {"x-guidance": options}))

    def _after_opener(self, form: CallForm) -> str:
        call = self._define(" | ".join(self._call(form, t) for t in self._shape.tools.values()))
        if form is CallForm.MISTRAL_LIST:
            more = f'(", " {call})* ' if self._shape.parallel else ""
            return self._define(f'" "? "[" {call} {more}"]"')
        if form in (CallForm.HERMES, CallForm.XML):
            return self._define(f'"\\n" {call} "\\n{CALL_CLOSE}"')
        return call

    def _call(self, form: CallForm, tool: Tool) -> str:
        if not tool.strict:
            tool = tool._replace(parameters=without_hard_patterns(tool.parameters))
        if form is CallForm.XML:
            parameters = " ".join(self._xml_parameter(tool, key) for key in tool.properties)
            head = _quoted(f"<function={tool.name}>\n")
            return f'{head} {parameters} "</function>"'
        arguments = self._json(_closed(tool), strict=tool.strict)
        if form is CallForm.MISTRAL:
            return f"{_quoted(tool.name + ARGS)} {arguments}"
        if form is CallForm.MISTRAL_ID:
            return f"{_quoted(tool.name + CALL_ID)} {_ID} {_quoted(ARGS)} {arguments}"
        key = "parameters" if form is CallForm.LLAMA else "arguments"
        head = _quoted(f'{{"name": {_quoted(tool.name)}, "{key}": ')
        own_id = f'(", \\"id\\": \\"" {_ID} "\\"")? ' if form is CallForm.MISTRAL_LIST else ""
        return f'{head} {arguments} {own_id}"}}"'

    def _xml_parameter(self, tool: Tool, key: str) -> str:
        """Strings are written bare, and other values as JSON."""
        end, branches = '"\\n</parameter>\\n"', tool.branches(key)
        texts = [_bare_string(b) for b in branches if b.get("type", "string") == "string"]
        texts += ['"True" | "False"'] * ({"type": "boolean"} in map(_constraints, branches))
        values = [self._define(f"({' | '.join(texts)}) {end}", "VALUE")] if texts else []
        if others := [b for b in branches if b.get("type", "string") != "string"]:
            schema = as_part({"anyOf": others}, tool.parameters)
            values.append(f"{self._json(schema, strict=tool.strict)} {end}")
        head = _quoted(f"<parameter={key}>\n")
        return f"({head} ({' | '.join(values)}))" + ("" if key in tool.required else "?")


def _closed(tool: Tool) -> Schema:
    """A tool's schema. Arguments that it does not list would only make the call fail."""
    is_listed = "properties" in tool.parameters or not tool.parameters.keys() - {"type"}
    is_listed &= all(isinstance(key, str) and key in tool.properties for key in tool.required)
    is_listed &= tool.parameters.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref"))
    return (
        {"type": "object"}
        | ({"additionalProperties": False} if is_listed else {})
        | tool.parameters
    )


def _constraints(schema: Schema) -> Schema:
    return {key: schema[key] for key in ("type", "const") if key in schema}


def _bare_string(schema: Schema) -> str:
    if "const" in schema:
        return _quoted(schema["const"])
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if not (type(least) is int and (type(most) is int or most == "")):
        raise InputError("minLength and maxLength in a tool's schema must be integers")
    rules = [f"/(?s:.{{{least},{most}}})/", f'~({_ANY} "</parameter>" {_ANY})']
    if isinstance(pattern := schema.get("pattern"), str):  # which need only match a part
        before = "" if pattern.startswith("^") else _ANY
        rules.append(f"({before} {lark_regex(pattern)} {'' if pattern.endswith('$') else _ANY})")
    return f"({' & '.join(rules)})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
