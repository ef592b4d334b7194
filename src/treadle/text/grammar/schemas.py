"""Rewrites JSON schemas, their patterns and their string formats into what llguidance takes."""

import math
import re
from collections.abc import Callable, Set
from typing import Any

from llguidance import regex_to_lark

from treadle.text import limits
from treadle.text.grammar.numbers import BOUNDS, has_long_integer, is_wide
from treadle.text.json_schema import Schema, is_pointer, listed, properties_of, required_of

_DATA = ("const", "enum", "default", "examples")  # keywords whose values are no schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_FIRST_LOOK_AHEAD = re.compile(r"\^\(\?=((?:\\.|[^()\\])*+)\)")
# How Zod's patterns for two formats begin. The formats alone keep to what they look ahead for.
_ZOD_EMAIL, _ZOD_DURATION = r"^(?!\.)(?!.*\.\.)", r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)"


def lark_regex(pattern: str) -> str:
    """A schema's pattern as a terminal of Lark."""
    return f"/{regex_to_lark(pattern, 'dw') or '(?:)'}/"  # \d and \w are ASCII, as in a schema


def simplified(schema: Schema, hard_patterns: Set[str] = frozenset()) -> Schema:
    """A copy without `hard_patterns`, and without what generators write that llguidance refuses."""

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


def with_format_pattern(schema: Schema) -> Schema:
    """A string's schema with its `format` as a pattern, for a string that is not JSON."""
    name = schema.get("format")
    if not (isinstance(name, str) and name in _KNOWN_FORMATS):
        return schema
    pattern = {"pattern": f"^({_KNOWN_FORMATS[name]})$"}
    return schema | {"allOf": [*listed(schema.get("allOf")), pattern]}


def parts_of(schema: Schema) -> list[Schema]:
    """Every schema within one, at any depth, and last the schema itself."""
    parts: list[Schema] = []

    def keep(part: Schema) -> Schema:
        parts.append(part)
        return part

    _rewritten(schema, keep)
    return parts


def has_long_constant(part: Schema) -> bool:
    """Whether its `const` or `enum` holds an integer that a double cannot."""
    return has_long_integer([part.get("const"), part.get("enum")])


def is_beyond_llguidance(part: Schema) -> bool:
    """Whether a schema's own keywords need rules that llguidance cannot write."""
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
    if isinstance(name, str) and name not in _KNOWN_FORMATS:
        del part["format"]  # the standard makes it a mere note
        if name in _PATTERNS:
            part.setdefault("pattern", _PATTERNS[name])
    if part.get("contentEncoding") == "base64" and name is None:
        part.setdefault("pattern", _PATTERNS["base64"])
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
    """Makes a union's tags required: Zod 3 leaves them optional, but cannot parse without them."""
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


_HEX = "[0-9a-fA-F]"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_V4, _V4_PREFIX = rf"{_BYTE}(\.{_BYTE}){{3}}", "/(3[0-2]|[12]?[0-9])"
_V6_PREFIX = "/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"


def _groups(most: int) -> str:
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


def _base64(signs: str) -> str:
    digit = f"[A-Za-z0-9{signs}]"
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_SHORT_V6 = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_V6 = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_SHORT_V6})"
_V4_NETWORK, _V6_NETWORK = f"{_V4}({_V4_PREFIX})?", f"{_V6}({_V6_PREFIX})?"
_BODIES = {
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "ipvanyaddress": f"{_V4}|{_V6}",
    **dict.fromkeys(("ipv4network", "ipv4interface"), _V4_NETWORK),
    **dict.fromkeys(("ipv6network", "ipv6interface"), _V6_NETWORK),
    **dict.fromkeys(("ipvanynetwork", "ipvanyinterface"), f"{_V4_NETWORK}|{_V6_NETWORK}"),
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
}
# The string formats that llguidance does not know.
_PATTERNS = {name: f"^({body})$" for name, body in _BODIES.items()}

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_URI_TEXT = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
# Those that it enforces itself, in JSON. Each pattern takes the usual spellings of its format.
_KNOWN_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS})",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _V4,
    "ipv6": _V6,
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
