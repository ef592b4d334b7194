"""Rewrites schemas and patterns into what llguidance takes."""

import math
import re
from collections.abc import Callable, Set
from typing import Any

from llguidance import regex_to_lark

from treadle.text import limits
from treadle.text.constraining.formats import KNOWN_FORMATS, PATTERNS
from treadle.text.constraining.numbers import BOUNDS, has_long_integer, is_wide
from treadle.text.variants import Schema, is_pointer, listed, properties_of, required_of

_DATA = ("const", "enum", "default", "examples")  # keywords whose values are no schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_FIRST_LOOK_AHEAD = re.compile(r"\^\(\?=((?:\\.|[^()\\])*+)\)")
# How Zod's patterns for two formats begin. The formats alone keep to what they look ahead for.
_ZOD_EMAIL, _ZOD_DURATION = r"^(?!\.)(?!.*\.\.)", r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)"


def lark_regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw') or '(?:)'}/"  # \d and \w are ASCII, as in a schema


def simplified(schema: Schema, hard_patterns: Set[str] = frozenset()) -> Schema:
    """A copy without the hard patterns, or what generators write that llguidance would refuse."""

    def change(part: Schema) -> Schema:
        _simplify_string(part, hard_patterns)
        _simplify_bounds(part)
        _require_tags(part)
        if "const" not in part:
            part.pop("default", None)  # which may be NaN
        part.pop("examples", None)
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        if part.get("propertyNames") in (True, {}, {"type": "string"}):
            del part["propertyNames"]
        if part.get("not") in (True, {}):
            del part["not"]
            part["enum"] = []
        return part

    changed: Schema = _rewritten(schema, change)
    return changed


def parts_of(schema: Schema) -> list[Schema]:
    """The schemas in it, at any depth."""
    parts: list[Schema] = []

    def keep(part: Schema) -> Schema:
        parts.append(part)
        return part

    _rewritten(schema, keep)
    return parts


def has_long_constant(part: Schema) -> bool:
    return has_long_integer([part.get("const"), part.get("enum")])


def is_beyond_llguidance(part: Schema) -> bool:
    return "oneOf" in part or "propertyNames" in part or is_wide(part) or has_long_constant(part)


def has_only_pointers(schema: Schema) -> bool:
    """Whether each reference is a path from the root."""
    *inner, root = parts_of(schema)
    references = [part["$ref"] for part in (*inner, root) if "$ref" in part]
    has_other_root = any(isinstance(part.get("$id"), str) for part in inner)
    return not references or (all(map(is_pointer, references)) and not has_other_root)


def as_part(schema: Schema, whole: Schema) -> Schema:
    """A schema that can stand alone, from one whose references point into `whole`."""

    def change(part: Schema) -> Schema:
        if is_pointer(part.get("$ref")):
            part["$ref"] = "#/$defs/whole" + part["$ref"][1:]
        part.pop("$id", None)  # which would give references another root
        return part

    if "$ref" not in repr(schema):
        return schema
    changed: Schema = _rewritten(schema | {"$defs": {"whole": whole}}, change)
    return changed


def _simplify_string(part: Schema, hard_patterns: Set[str]) -> None:
    name, keyed = part.get("format"), part.get("patternProperties")
    for pattern in keyed if isinstance(keyed, dict) else ():
        limits.check_regex(str(pattern))
    if isinstance(name, str) and name not in KNOWN_FORMATS:
        del part["format"]  # the standard makes it a mere note
        if name in PATTERNS:
            part.setdefault("pattern", PATTERNS[name])
    if part.get("contentEncoding") == "base64" and name is None:
        part.setdefault("pattern", PATTERNS["base64"])
    if not isinstance(part.get("pattern"), str):
        return
    pattern = part.pop("pattern")
    limits.check_regex(pattern)
    if name == "duration" and pattern.startswith(_ZOD_DURATION):
        return
    if name == "email" and pattern.startswith(_ZOD_EMAIL):
        pattern = "^" + pattern.removeprefix(_ZOD_EMAIL)
    while found := _FIRST_LOOK_AHEAD.match(pattern):  # which is only one more pattern to match
        ahead, pattern = f"^(?:{found[1]})", "^" + pattern[found.end() :]
        if ahead not in hard_patterns:
            part["allOf"] = [*listed(part.get("allOf")), {"pattern": ahead}]
    if pattern not in hard_patterns:
        part["pattern"] = pattern


def _require_tags(part: Schema) -> None:
    """Zod 3 writes a discriminated union as `anyOf`, and cannot read one without its tag."""
    for choice in listed(part.get("anyOf")):
        named = properties_of(choice).items() if isinstance(choice, dict) else ()
        tags = [k for k, v in named if isinstance(v, dict) and "const" in v and "default" in v]
        if tags:
            choice["required"] = [*required_of(choice) | dict.fromkeys(tags)]


def _simplify_bounds(part: Schema) -> None:
    for inclusive, exclusive in BOUNDS:
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and inclusive in part:
            part[exclusive] = part.pop(inclusive)  # draft 4's spelling
        endless = -math.inf if inclusive == "minimum" else math.inf
        for key in (inclusive, exclusive):
            if part.get(key) == endless:
                del part[key]


def _rewritten(value: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy, with each schema in it changed."""
    if isinstance(value, list | tuple):
        return [_rewritten(item, change) for item in value]
    if not isinstance(value, dict):
        return value
    copy = dict(value)
    for key, item in value.items():
        if key in _BY_NAME and isinstance(item, dict):
            copy[key] = {str(name): _rewritten(part, change) for name, part in item.items()}
        elif key not in _DATA and isinstance(item, dict | list | tuple):
            copy[key] = _rewritten(item, change)
    return change(copy)
