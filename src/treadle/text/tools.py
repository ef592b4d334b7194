"""The tools that a caller offers, and what their schemas say about arguments."""

import hashlib
import json
import string
from typing import Any, NamedTuple
from urllib.parse import unquote

from treadle.errors import InputError
from treadle.text.prompts.messages import checked_tools

Schema = dict[str, Any]

ID_LENGTH = 9  # letters and digits: Mistral's templates take no other ids
_ID_ALPHABET = string.ascii_letters + string.digits
_MOST_BRANCHES = 256  # references may form a loop
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_IMPLIED_TYPES = {"properties": "object", "items": "array"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Tool(NamedTuple):
    name: str
    parameters: Schema
    strict: bool = False

    @property
    def properties(self) -> dict[str, Any]:
        properties = self._resolved(self.parameters).get("properties")
        return properties if isinstance(properties, dict) else {}

    @property
    def required(self) -> list[Any]:
        return _listed(self._resolved(self.parameters).get("required"))

    def branches(self, key: str) -> list[Schema]:
        """The schemas of which an argument must fit one. Each has one `type`, if it has any."""
        found: list[Schema] = []
        pending = [self.properties.get(key)]
        for _ in range(_MOST_BRANCHES):
            if not pending:
                return found
            schema = self._resolved(pending.pop(0))
            shared = {k: v for k, v in schema.items() if k not in ("anyOf", "oneOf")}
            values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
            if choices := _listed(schema.get("anyOf") or schema.get("oneOf")):
                pending += [shared | self._resolved(choice) for choice in choices]
            elif values:
                found += [{"type": _TYPE_NAMES.get(type(v)), "const": v} for v in values]
            else:
                implied = [kind for word, kind in _IMPLIED_TYPES.items() if word in schema]
                kinds = _listed(schema.get("type")) or implied
                found += [schema | {"type": kind} for kind in kinds] or [{}]
        return [*found, {}]

    def _resolved(self, schema: Any) -> Schema:
        """Follows references within the tool's own schema, and an `allOf` of one."""
        for _ in range(_MOST_BRANCHES):
            if not isinstance(schema, dict):
                break
            if len(_listed(schema.get("allOf"))) == 1:
                key, target = "allOf", _listed(schema["allOf"])[0]
            elif str(schema.get("$ref")).partition("/")[0] == "#":
                key, target = "$ref", _pointed_at(schema["$ref"], self.parameters)
            else:
                return schema
            if not isinstance(target, dict):
                return schema
            schema = target | {k: v for k, v in schema.items() if k != key}
        return {}


def read_tools(given: object) -> dict[str, Tool]:
    """By name. A tool is `{"type": "function", "function": {...}}`, or the inner object alone."""
    tools = {}
    for index, entry in enumerate(checked_tools(given) or ()):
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
    return tools


def types_of(branches: list[Schema]) -> set[str]:
    """The JSON types that an argument may have. "any" stands for a schema that names none."""
    return {str(branch.get("type", "any")) for branch in branches}


def typed_json(text: str, branches: list[Schema]) -> str:
    """The JSON for an argument that was written bare. What fits no other type is a string."""
    bare, types = text.strip(), types_of(branches)
    if any(branch.get("const") == text for branch in branches):
        return json.dumps(text, ensure_ascii=False)
    try:
        value = json.loads(_PYTHON_WORDS.get(bare, bare))
        if isinstance(value, float) and value.is_integer() and "number" not in types:
            value = int(value) if "integer" in types else value
        kind = _TYPE_NAMES[type(value)]
        fits = kind in types or (kind == "integer" and "number" in types) or "string" not in types
        if fits and kind != "string":
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            return written.encode(errors="backslashreplace").decode()  # for lone surrogates
    except (ValueError, RecursionError):
        pass
    return json.dumps(text, ensure_ascii=False)


def call_id(origin: bytes) -> str:
    digest = hashlib.sha256(origin).digest()
    return "".join(_ID_ALPHABET[byte % len(_ID_ALPHABET)] for byte in digest[:ID_LENGTH])


def _pointed_at(reference: str, target: Any) -> Any:
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list | tuple):
            target = {str(index): item for index, item in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
