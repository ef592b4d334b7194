"""Rules for a call's arguments in XML, where strings are bare and other values are JSON.

A value's terminal runs on through the next tag, so that no tag can pass for a part of it.
"""

import json
from typing import Any, NamedTuple

from treadle.errors import InputError
from treadle.text.grammar import numbers
from treadle.text.grammar.json_rules import (
    JsonRules,
    MemberRule,
    Members,
    count_of,
    in_any_order,
    members_of,
)
from treadle.text.grammar.rules import ANY, Rules, quoted
from treadle.text.grammar.schemas import lark_regex, with_format_pattern
from treadle.text.json_schema import Schema, SchemaResolver
from treadle.text.tool_formats.tagged import (
    CALL_CLOSE,
    FUNCTION_CLOSE,
    KEY_CLOSE,
    KEY_OPEN,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
    VALUE_CLOSE,
    VALUE_OPEN,
)
from treadle.text.tools import branches_of, types_of

_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]?[0-9])?/"
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_NAME = r"/[^<>\s\x1c-\x1f]([^<>\n]*[^<>\s\x1c-\x1f])?/"


class ArgumentTags(NamedTuple):
    """What surrounds the keys and values of a call, each as a terminal."""

    before_key: str
    before_value: str
    after_value: str
    end: str  # of the call
    text: str  # all that a string can be
    keeps_formats: bool = False  # whether a string is held to a `format` such as "date"


_ENDS_VALUE = " | ".join(map(quoted, (PARAMETER_CLOSE, "\n" + PARAMETER_OPEN, CALL_CLOSE)))
ARGUMENT_TAGS = {
    "parameter": ArgumentTags(
        before_key=quoted(PARAMETER_OPEN),
        before_value='">\\n"',
        after_value='"\\n" ' + quoted(PARAMETER_CLOSE + "\n") + "?",  # optional, as in the parser
        end=quoted(f"{FUNCTION_CLOSE}\n{CALL_CLOSE}"),
        text=f"~(({ANY} ({_ENDS_VALUE}) | {quoted(PARAMETER_OPEN)}) {ANY})",
    ),
    "arg_key": ArgumentTags(
        before_key=f'"\\n"? {quoted(KEY_OPEN)}',
        before_value=f'{quoted(KEY_CLOSE)} "\\n"? {quoted(VALUE_OPEN)}',
        after_value=quoted(VALUE_CLOSE),
        end=f'"\\n"? {quoted(CALL_CLOSE)}',
        text=f"~({ANY} {quoted(VALUE_CLOSE)} {ANY})",
        keeps_formats=True,
    ),
}


def xml_arguments(
    rules: Rules, values: JsonRules, alternatives: list[Schema], tags: ArgumentTags
) -> str:
    """The rule for a call from after its function's name to its end."""

    def entry(key: str, schema: Any, is_required: bool = False) -> MemberRule:
        head = rules.define(f"{key} {tags.before_value}", "KEY")
        return _entry(rules, values, tags, head, schema)._replace(is_required=is_required)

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
            entry(quoted(key), schema, key in members.required)
            for key, schema in members.listed.items()
        ]
        other = None
        if members.others is not False:
            taken = "".join(f" & ~{quoted(key)}" for key in members.listed)
            names = bare_names(members, values.resolver, tags.text)
            other = entry(f"({_NAME} & ({names}){taken})", members.others)
        choices += [tags.end] * members.may_be_empty
        if entries or other:
            choices.append(f"{tags.before_key} {in_any_order(rules, entries, other)}")
    if not choices:
        raise InputError("no text fits it")
    return rules.define(" | ".join(dict.fromkeys(choices)))


def _entry(
    rules: Rules, values: JsonRules, tags: ArgumentTags, head: str, schema: Any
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
            if terminal := _terminal(branch, alternative, tags):
                texts.append(terminal)
            else:
                rest.append(branch)
        if rest:
            word, field = ("enum", "const") if "enum" in alternative else ("type", "type")
            others.append(alternative | {word: [branch[field] for branch in rest]})
    text = rules.define(" | ".join(texts), "TEXT") if texts else None
    value = values.any_of(others) if others else None

    def through(tag: str) -> str:
        end = f"{tags.after_value} {tag}"
        choices = [rules.define(f"{text} {end}", "VALUE")] if text else []
        choices += [f"{value} {rules.define(end, 'END')}"] if value else []
        return f"{head} {rules.define(' | '.join(choices))}"

    return MemberRule(through(tags.before_key), through(tags.end))


def _terminal(branch: Schema, alternative: Schema, tags: ArgumentTags) -> str | None:
    """A value as a terminal, if it can be one. Only so can it compete with a bare string."""
    kind = branch.get("type", "string")
    if kind == "string":
        return bare_string(with_format_pattern(branch) if tags.keeps_formats else branch, tags.text)
    if kind in ("boolean", "null"):
        return constants_of(branch)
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


def constants_of(branch: Schema) -> str:
    """The spellings of a boolean or of null: JSON's, and Python's as templates print them."""
    choices = [branch["const"]] if "const" in branch else _CONSTANTS[branch["type"]]
    return " | ".join(quoted(spell(value)) for value in choices for spell in (json.dumps, str))


def bare_names(members: Members, resolver: SchemaResolver, text: str = ANY) -> str:
    """The terminal for the keys that an object may have, without quotes."""
    branches = branches_of(resolver.alternatives(members.names))
    return " | ".join(bare_string(branch, text) for branch in branches)


def bare_string(schema: Schema, text: str) -> str:
    """The terminal for a string without quotes or escapes, which the terminal `text` matches."""
    if "const" in schema and schema.keys() <= {"type", "enum", "const"}:
        return quoted(schema["const"])
    least, most = count_of(schema, "minLength") or 0, count_of(schema, "maxLength")
    rules = [f"/(?s:.{{{least},{'' if most is None else most}}})/", text]
    rules += [quoted(schema["const"])] if "const" in schema else []
    for part in (schema, *schema.get("allOf", ())):
        if isinstance(pattern := part.get("pattern"), str):  # which need only match a part
            before = "" if pattern.startswith("^") else ANY
            after = "" if pattern.endswith(("$", "$)")) else ANY
            rules.append(f"({before} {lark_regex(pattern)} {after})")
    return f"({' & '.join(rules)})"
