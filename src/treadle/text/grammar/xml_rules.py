"""Rules for a call's arguments in XML, where strings are bare and other values are JSON.

They allow a missing `</parameter>`, as the parser does: a value's terminal runs on through the next
tag, so that no tag can pass for a part of it.
"""

import json
from typing import Any

from treadle.errors import InputError
from treadle.text.grammar import numbers
from treadle.text.grammar.json_rules import (
    JsonRules,
    MemberRule,
    count_of,
    in_any_order,
    members_of,
)
from treadle.text.grammar.rules import ANY, Rules, quoted
from treadle.text.grammar.schemas import lark_regex
from treadle.text.json_schema import Schema
from treadle.text.tool_formats import CALL_CLOSE, FUNCTION_CLOSE, PARAMETER_CLOSE, PARAMETER_OPEN
from treadle.text.tools import branches_of, types_of

_OPEN, _CLOSE = quoted(PARAMETER_OPEN), quoted(f"{FUNCTION_CLOSE}\n{CALL_CLOSE}")
_VALUE_END = '"\\n" ' + quoted(PARAMETER_CLOSE + "\n") + "?"
_TAGS = " | ".join(map(quoted, (PARAMETER_CLOSE, "\n" + PARAMETER_OPEN, CALL_CLOSE)))
_HAS_TAG = f"({ANY} ({_TAGS}) | {_OPEN}) {ANY}"
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]?[0-9])?/"
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_NAME = r"/[^<>\s\x1c-\x1f]([^<>\n]*[^<>\s\x1c-\x1f])?/"


def xml_arguments(rules: Rules, values: JsonRules, alternatives: list[Schema]) -> str:
    """The rule for a call from after its function's tag to its end."""
    choices = []
    for alternative in alternatives:
        members = members_of(alternative, values.resolver)
        if members is None:
            continue
        if values.strict and not (members.is_exact and "enum" not in alternative):
            raise InputError(
                "a strict tool's arguments have keywords that XML calls cannot keep to"
            )
        entries = [
            _entry(rules, values, quoted(f"{key}>\n"), schema, key in members.required)
            for key, schema in members.listed.items()
        ]
        other = None
        if members.others is not False:
            names = " | ".join(
                map(_bare_string, branches_of(values.resolver.alternatives(members.names)))
            )
            taken = "".join(f" & ~{quoted(key)}" for key in members.listed)
            head = rules.define(f'({_NAME} & ({names}){taken}) ">\\n"', "KEY")
            other = _entry(rules, values, head, members.others, False)
        choices += [_CLOSE] * members.may_be_empty
        choices += [f"{_OPEN} {in_any_order(rules, entries, other)}"] if entries or other else []
    if not choices:
        raise InputError("no text fits it")
    return rules.define(" | ".join(dict.fromkeys(choices)))


def _entry(
    rules: Rules, values: JsonRules, head: str, schema: Any, is_required: bool
) -> MemberRule:
    texts, others = [], []
    for alternative in values.resolver.alternatives(schema):
        branches = branches_of([alternative])
        words = {word for part in alternative.get("allOf", ()) for word in part} & {"oneOf", "$ref"}
        if words and values.strict and not types_of(branches).isdisjoint(("string", "any")):
            raise InputError(f"this {min(words)} cannot be enforced on a string in an XML call")
        values.resolver.spend(1 + len(branches) // 8)
        rest = []
        for branch in branches:
            if terminal := _terminal(branch, alternative):
                texts.append(terminal)
            else:
                rest.append(branch)
        if rest:
            word, field = ("enum", "const") if "enum" in alternative else ("type", "type")
            others.append(alternative | {word: [branch[field] for branch in rest]})
    text = rules.define(" | ".join(texts), "TEXT") if texts else None
    value = values.any_of(others) if others else None

    def through(tag: str) -> str:
        choices = [rules.define(f"{text} {_VALUE_END} {tag}", "VALUE")] if text else []
        choices += [f"{value} {rules.define(f'{_VALUE_END} {tag}', 'END')}"] if value else []
        return f"{head} {rules.define(' | '.join(choices))}"

    return MemberRule(through(_OPEN), through(_CLOSE), is_required)


def _terminal(branch: Schema, alternative: Schema) -> str | None:
    """A value as a terminal, if it can be one. Only so can it compete with a bare string."""
    kind = branch.get("type", "string")
    if kind == "string":
        return _bare_string(branch)
    if kind in ("boolean", "null"):  # templates print them as Python does
        choices = [branch["const"]] if "const" in branch else _CONSTANTS[kind]
        return " | ".join(quoted(spell(value)) for value in choices for spell in (json.dumps, str))
    if kind not in ("integer", "number") or not alternative.keys().isdisjoint(
        ("multipleOf", "allOf")
    ):
        return None
    is_bounded = any(key in alternative for keys in numbers.BOUNDS for key in keys)
    if "const" in branch:
        return None if is_bounded else quoted(json.dumps(branch["const"]))
    if kind == "number":
        return None if is_bounded else _NUMBER
    regexes = numbers.other_numbers(alternative, are_whole=True)
    return f"/{'|'.join(regexes)}/" if regexes else None


def _bare_string(schema: Schema) -> str:
    if "const" in schema and schema.keys() <= {"type", "enum", "const"}:
        return quoted(schema["const"])
    least, most = count_of(schema, "minLength") or 0, count_of(schema, "maxLength")
    rules = [f"/(?s:.{{{least},{'' if most is None else most}}})/", f"~({_HAS_TAG})"]
    rules += [quoted(schema["const"])] if "const" in schema else []
    for part in (schema, *schema.get("allOf", ())):
        if isinstance(pattern := part.get("pattern"), str):  # which need only match a part
            before = "" if pattern.startswith("^") else ANY
            after = "" if pattern.endswith(("$", "$)")) else ANY
            rules.append(f"({before} {lark_regex(pattern)} {after})")
    return f"({' & '.join(rules)})"
