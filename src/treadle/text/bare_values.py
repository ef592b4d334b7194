"""Gives types to arguments that are written bare, as in the XML form of a call."""

import json
import re
import sys
from decimal import Decimal

from treadle.text.variants import TYPE_NAMES, Schema, types_in

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_SIGNS = _PYTHON_WORDS | {"(": "[", ")": "]"}
_PYTHON_TOKEN = re.compile(
    r"""(?P<quote>['"])(?P<inside>(?:\\.|(?!(?P=quote))[^\\])*+)(?P<end>(?P=quote))?"""
    r"|[A-Za-z]+|[()]|,(?=\s*+[])}])",
    re.DOTALL,
)
_ESCAPE = re.compile(r'\\x[0-9a-fA-F]{2}|\\U[0-9a-fA-F]{8}|\\.|["\n\t]', re.DOTALL)
_RESPELLED = {r"\'": "'", '"': r"\"", "\n": r"\n", "\t": r"\t"}


def branches_of(variants: list[Schema]) -> list[Schema]:
    """Splits variants by type, and an `enum` by value."""
    found: list[Schema] = []
    for variant in variants:
        if "enum" in variant:
            found += [variant | {"type": TYPE_NAMES[type(v)], "const": v} for v in variant["enum"]]
        else:
            found += [variant | {"type": name} for name in types_in(variant)] or [variant]
    return found


def types_of(branches: list[Schema]) -> set[str]:
    """The JSON types that an argument may have. "any" stands for a schema that names none."""
    return {str(branch.get("type", "any")) for branch in branches}


def typed_json(text: str, branches: list[Schema]) -> str | None:
    """The JSON for an argument that was written bare. What fits no other type is a string.

    None if it was left blank and cannot be a string or null, which is as good as left out.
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


def fits(text: str, branches: list[Schema]) -> bool:
    value = json.loads(typed_json(text, branches) or "null")
    names = {TYPE_NAMES[type(value)], "any", "number" if type(value) is int else "any"}
    return any(b.get("type", "any") in names and b.get("const", value) == value for b in branches)


def _as_json(text: str) -> str:
    """From a literal in Python's spelling. JSON stays as it is."""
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
