"""The tools that a caller offers, the calls that come back, and the types of their arguments."""

import hashlib
import json
import re
import string
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from treadle.errors import InputError
from treadle.text import limits
from treadle.text.checks import digest_of, is_model_class, json_schema_of, plain_data
from treadle.text.json_schema import (
    TYPE_NAMES,
    Schema,
    SchemaResolver,
    properties_of,
    required_of,
    types_in,
)
from treadle.text.tool_formats.base import ID_LENGTH

_ID_ALPHABET = string.ascii_letters + string.digits
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_SIGNS = _PYTHON_WORDS | {"(": "[", ")": "]"}
_PYTHON_TOKEN = re.compile(
    r"""(?P<quote>['"])(?P<inside>(?:\\.|(?!(?P=quote))[^\\])*+)(?P<end>(?P=quote))?"""
    r"|[A-Za-z]+|[()]|,(?=\s*+[])}])",
    re.DOTALL,
)
_ESCAPE = re.compile(r'\\x[0-9a-fA-F]{2}|\\U[0-9a-fA-F]{8}|\\.|["\n\t]', re.DOTALL)
_RESPELLED = {r"\'": "'", '"': r"\"", "\n": r"\n", "\t": r"\t"}


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. A `strict` one's arguments are held to its schema."""

    name: str
    parameters: Schema
    strict: bool = False

    @cached_property
    def digest(self) -> bytes:
        """A hash of all that bears on its grammar."""
        return digest_of([self.name, self.parameters, self.strict])

    @cached_property
    def alternatives(self) -> list[Schema]:
        """The schemas of which the arguments must fit one."""
        return self._alternatives(self.parameters)

    @cached_property
    def keys(self) -> tuple[str, ...] | None:
        """The names of its arguments. None if it takes others too."""
        words = ("additionalProperties", "patternProperties", "propertyNames")
        if any(v.get(word, False) is not False for v in self.alternatives for word in words):
            return None
        names = {
            str(key) for v in self.alternatives for key in (*properties_of(v), *required_of(v))
        }
        return tuple(names) or None

    def branches(self, key: str, alternatives: list[Schema] | None = None) -> list[Schema]:
        """The schemas of which an argument must fit one. Each has one `type`, if it has any."""
        alternatives = alternatives or self.alternatives
        schemas = [properties_of(v)[key] for v in alternatives if key in properties_of(v)]
        for alternative in alternatives if not schemas else ():
            patterned = alternative.get("patternProperties")
            schemas += patterned.values() if isinstance(patterned, dict) else ()
            schemas += filter(None, [alternative.get("additionalProperties")])
        distinct = {id(schema): schema for schema in schemas if schema is not False}
        return branches_of([v for s in distinct.values() for v in self._alternatives(s)]) or [{}]

    def best_alternative(self, texts: Mapping[str, str]) -> Schema:
        """The alternative that fits best, given each argument's text as an XML call has it."""

        def faults(alternative: Schema) -> int:
            count = len(required_of(alternative).keys() - texts.keys())
            for key, text in texts.items():
                is_listed = properties_of(alternative).get(key, False) is not False
                count += not (is_listed and _fits(text, self.branches(key, [alternative])))
            return count

        return min(self.alternatives, key=faults)

    def _alternatives(self, schema: Any) -> list[Schema]:
        """Expands a part of the schema. A malformed part allows any value."""
        if id(schema) not in self._found:
            try:
                self._found[id(schema)] = self._resolver.alternatives(schema) or [{}]
            except InputError:
                self._found[id(schema)] = [{}]
        return self._found[id(schema)]

    @cached_property
    def _found(self) -> dict[int, list[Schema]]:
        return {}

    @cached_property
    def _resolver(self) -> SchemaResolver:
        return SchemaResolver(self.parameters, strict=False)


def read_tools(given: object) -> dict[str, Tool]:
    """The tools by name. Each is `{"type": "function", "function": {...}}`, or the inner object."""
    entries = checked_tools(given)
    if not entries:
        return {}
    tools: dict[str, Tool] = entries.by_name or {}
    for index, entry in enumerate(() if tools else entries):
        function = entry.get("function", entry)
        name = function.get("name") if isinstance(function, dict) else None
        if not (isinstance(name, str) and name):
            raise InputError(f"tools[{index}] must be a function with a name")
        if name in tools:
            raise InputError(f"tools has two functions named {name!r:.60}")
        parameters = function.get("parameters")
        if not isinstance(parameters, dict | None):
            raise InputError(f"the parameters of tools[{index}] must be a JSON schema, as a dict")
        tools[name] = Tool(name, parameters or {}, function.get("strict") is True)
    entries.by_name = tools
    return tools


def call_id(origin: bytes) -> str:
    """The id of a tool call, derived from `origin` so that a seeded reply repeats exactly."""
    digest = hashlib.sha256(origin).digest()
    return "".join(_ID_ALPHABET[byte % len(_ID_ALPHABET)] for byte in digest[:ID_LENGTH])


class CheckedTools(list[dict[str, Any]]):
    """Tools as plain data that has passed the checks. Prompts that share them skip the checks."""

    by_name: dict[str, Tool] | None = None  # what `read_tools` made of them


def checked_tools(tools: Any) -> CheckedTools | None:
    """Checks a caller's `tools` against the limits, and copies them as plain data."""
    if tools is None or isinstance(tools, CheckedTools):
        return tools
    if isinstance(tools, list | tuple):
        limits.check_count("tools", len(tools), limits.MOST_TOOLS)
        tools = [_tool_of(tool) if is_model_class(tool) else tool for tool in tools]
    limits.check_size(tools, "tools")
    schemas = plain_data(tools, "tools")
    if not isinstance(schemas, list) or not all(isinstance(s, dict) for s in schemas):
        raise InputError("tools must be a list of dicts, each one tool's JSON schema")
    return CheckedTools(schemas)


def _tool_of(model: Any) -> dict[str, Any]:
    schema = json_schema_of(model)
    description = {"description": schema.pop("description")} if "description" in schema else {}
    function = {"name": model.__name__, **description, "parameters": schema}
    return {"type": "function", "function": function}


class ToolChoice(NamedTuple):
    """Whether the model may, must or must not call a tool."""

    mode: str = "auto"  # or "none", or "required"
    name: str | None = None  # the tool that is required, if only one will do


def read_tool_choice(given: object) -> ToolChoice:
    """Parses OpenAI's `tool_choice`."""
    if isinstance(given, str) and given in ("auto", "none", "required"):
        return ToolChoice(given)
    if isinstance(given, Mapping) and given.get("type") == "function":
        function = given.get("function", given)
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            return ToolChoice("required", function["name"])
    raise InputError(
        'tool_choice must be "auto", "none", "required" or {"type": "function", "function": '
        f'{{"name": ...}}}}, not {given!r:.60}'
    )


@dataclass(frozen=True, kw_only=True)
class ToolCallDelta:
    """The next part of one tool call."""

    index: int  # of the call in the reply
    id: str | None = None  # in the call's first part only, like the name
    name: str | None = None
    arguments: str = ""  # more of the JSON text


def joined_calls(deltas: Iterable[ToolCallDelta]) -> list[dict[str, Any]]:
    """Joins streamed parts into whole calls, as OpenAI's API has them."""
    groups = [list(group) for _, group in groupby(deltas, lambda delta: delta.index)]
    return [
        {
            "id": group[0].id,
            "type": "function",
            "function": {"name": group[0].name, "arguments": "".join(d.arguments for d in group)},
        }
        for group in groups
    ]


def branches_of(alternatives: list[Schema]) -> list[Schema]:
    """Splits alternatives so that each has one type, and at most one `enum` value as `const`."""
    found: list[Schema] = []
    for alternative in alternatives:
        if "enum" in alternative:
            found += [
                alternative | {"type": TYPE_NAMES[type(v)], "const": v} for v in alternative["enum"]
            ]
        else:
            found += [alternative | {"type": name} for name in types_in(alternative)] or [
                alternative
            ]
    return found


def types_of(branches: list[Schema]) -> set[str]:
    """The JSON types that an argument may have. "any" stands for a schema that names none."""
    return {str(branch.get("type", "any")) for branch in branches}


def typed_json(text: str, branches: list[Schema]) -> str | None:
    """The JSON for an argument written as bare text. What fits no other type is a string.

    None if it was left blank and cannot be a string or null, which counts as left out.
    """
    bare, types = text.strip(), types_of(branches)
    may_be_text = not types.isdisjoint(("string", "any"))
    if any(branch.get("const") == text for branch in branches):
        return json.dumps(text, ensure_ascii=False)
    if not (bare or may_be_text):
        return "null" if "null" in types else None
    try:
        source = _PYTHON_WORDS.get(bare, bare) if may_be_text else _as_json(bare)
        if source.startswith('"') and not may_be_text:  # a number or a list, in quotes
            source = _as_json(json.loads(source))
        value = json.loads(source, parse_constant=int)  # which refuses NaN and Infinity
        if isinstance(value, float) and value.is_integer() and "number" not in types:
            from decimal import Decimal  # slow to import, and seldom needed

            value = int(Decimal(repr(value))) if "integer" in types else value
        kind = TYPE_NAMES[type(value)]
        is_fit = kind in types or (kind == "integer" and "number" in types) or "string" not in types
        if is_fit and kind != "string":
            written = json.dumps(value, ensure_ascii=False)
            written = source if "Infinity" in written else written  # 1e999 is JSON, but no double
            return written.encode(errors="backslashreplace").decode()  # for lone surrogates
    except (ValueError, RecursionError):
        pass
    return json.dumps(text, ensure_ascii=False)


def _fits(text: str, branches: list[Schema]) -> bool:
    value = json.loads(typed_json(text, branches) or "null")
    names = {TYPE_NAMES[type(value)], "any", "number" if type(value) is int else "any"}
    return any(b.get("type", "any") in names and b.get("const", value) == value for b in branches)


def _as_json(text: str) -> str:
    """Rewrites a Python literal as JSON. JSON stays as it is."""
    return _PYTHON_TOKEN.sub(_json_token, text)


def _json_token(token: re.Match[str]) -> str:
    quote = token["quote"]
    if not quote:
        return "" if token[0] == "," else _PYTHON_SIGNS.get(token[0].capitalize(), token[0])
    inside = _ESCAPE.sub(lambda m: _RESPELLED.get(m[0]) or _json_escape(m[0]), token["inside"])
    return f'"{inside}"' if token["end"] else token[0]


def _json_escape(escape: str) -> str:
    if len(escape) > 2:
        return json.dumps(chr(min(int(escape[2:], 16), sys.maxunicode)))[1:-1]
    return escape if escape[1] in '"\\/bfnrtu' else "\\" + escape
