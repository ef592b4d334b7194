"""Prepares schemas and patterns for llguidance."""

from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from treadle.text.tools import Schema

_DATA = ("const", "enum", "default")  # keywords whose values are no schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def lark_regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw') or '(?:)'}/"  # \d and \w are ASCII, as in a schema


def without_hard_patterns(schema: Schema) -> Schema:
    """Leaves out those that cannot be compiled, such as the many with a look-ahead."""

    def change(part: Schema) -> Schema:
        pattern = part.get("pattern")
        if isinstance(pattern, str) and LLMatcher.validate_grammar(f"start: {lark_regex(pattern)}"):
            del part["pattern"]
        return part

    changed: Schema = _rewritten(schema, change)
    return changed


def as_part(schema: Schema, whole: Schema) -> Schema:
    """A schema that can stand alone, from one whose references point into `whole`."""

    def change(part: Schema) -> Schema:
        target = part.get("$ref")
        if isinstance(target, str) and target.partition("/")[0] == "#":
            part["$ref"] = "#/$defs/whole" + target[1:]
        part.pop("$id", None)  # which would give references another root
        return part

    if "$ref" not in repr(schema):
        return schema
    changed: Schema = _rewritten(schema | {"$defs": {"whole": whole}}, change)
    return changed


def _rewritten(value: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy, with each schema in it changed."""
    if isinstance(value, list | tuple):
        return [_rewritten(item, change) for item in value]
    if not isinstance(value, dict):
        return value
    copy = dict(value)
    for key, item in value.items():
        if key in _BY_NAME and isinstance(item, dict):
            copy[key] = {name: _rewritten(part, change) for name, part in item.items()}
        elif key not in _DATA:
            copy[key] = _rewritten(item, change)
    return change(copy)
