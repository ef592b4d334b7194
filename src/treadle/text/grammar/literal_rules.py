"""Rules for arguments that are written like JSON, but with other quotes, keys and constants."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from treadle.errors import InputError
from treadle.text.grammar.json_rules import JsonRules, Members, members_of
from treadle.text.grammar.rules import ANY, quoted
from treadle.text.grammar.schemas import with_format_pattern
from treadle.text.grammar.xml_rules import bare_names, bare_string, constants_of
from treadle.text.json_schema import Schema
from treadle.text.tool_formats.literal import QUOTE_TOKEN
from treadle.text.tools import branches_of

_TYPES = ["object", "array", "string", "number", "boolean", "null"]
# A key that the parser reads back without quotes.
_EDGE = r"[^:=,(){}\[\]<\x22'\s\x1c-\x1f]"
_BARE_KEY = rf"{_EDGE}([^:=,(){{}}\[\]\n]*{_EDGE})?"
_NO_ESCAPES = r"/[^'\\]*/"
_SINGLE_QUOTED = r"/'([^'\\]|\\['\x22\\nrt]|\\x[0-9a-f][0-9a-f])*'/"
_STRING_WORDS = ("const", "minLength", "maxLength", "pattern", "allOf")


class LiteralRules(JsonRules, ABC):
    """Leaves only numbers to llguidance, which knows no other notation than JSON."""

    def arguments(self, alternatives: list[Schema]) -> str:
        """The rule for a call's arguments, with their brackets."""
        return self.any_of(alternatives)

    @abstractmethod
    def _string(self, schema: Schema) -> str:
        """The rule for a string that fits a schema, with its quotes."""

    def _part(self, alternative: Schema) -> str:
        branches = branches_of([alternative])
        self.resolver.spend(1 + len(branches) // 8)
        choices = [choice for branch in branches for choice in self._branch(branch)]
        if not choices:
            raise InputError("no text fits it")
        return self._rules.define(" | ".join(choices))

    def _branch(self, branch: Schema) -> list[str]:
        """Rules for the values of one type, or for one value."""
        kind = branch.get("type")
        if kind is None:
            return [self._value(branch | {"type": _TYPES})]
        if kind in ("integer", "number"):
            return [super()._part(_alone(branch))]
        words = {word for part in branch.get("allOf", ()) for word in part} - {"pattern"}
        if words and self.strict:
            raise InputError(f"this {min(words)} cannot be enforced in this model's calls")
        if kind == "string":
            return [self._string(_alone(branch))]
        if kind in ("boolean", "null"):
            return [constants_of(branch)]
        if "const" in branch:
            return [self._literal(branch["const"])]
        if kind == "array":
            return self._array({key: part for key, part in branch.items() if key != "allOf"})
        if kind != "object":
            raise InputError(f"{kind!r:.40} is not a type")
        members = self._members(branch)
        return self._enclosed(members, "{}", self._colon, self._key) if members else []

    def _members(self, alternative: Schema) -> Members | None:
        members = members_of(alternative, self.resolver)
        if members and self.strict and not (members.is_exact and "enum" not in alternative):
            raise InputError("an object has keywords that this model's calls cannot keep to")
        return members

    def _bare_key(self, key: str | None, members: Members) -> str:
        """The rule for a key without quotes, if it can do without. None is any unlisted one."""
        if key is None:
            taken = "".join(f" & ~{quoted(key)}" for key in members.listed)
            names = bare_names(members, self.resolver)
            return self._rules.define(f"/{_BARE_KEY}/ & ({names}){taken}", "KEY")
        return quoted(key) if re.fullmatch(_BARE_KEY, key) else self._string({"const": key})

    def _scalar(self, value: Any) -> str:
        if isinstance(value, str):
            return self._string({"const": value})
        if isinstance(value, bool | None):
            return f"({constants_of({'const': value})})"
        return super()._scalar(value)


class QuoteTokenRules(LiteralRules):
    """{key:<|"|>text<|"|>,key:[1,true]}"""

    def _string(self, schema: Schema) -> str:
        quote = quoted(QUOTE_TOKEN)
        text = bare_string(with_format_pattern(schema), f"~({ANY} {quote} {ANY})")
        return self._rules.define(f"{quote} {text} {quote}", "STRING")

    def _key(self, key: str | None, members: Members) -> str:
        return self._bare_key(key, members)


class PythonRules(LiteralRules):
    """(key="text", key={'a': [1, True]}). Strings and constants may be Python's or JSON's."""

    def arguments(self, alternatives: list[Schema]) -> str:
        choices = [
            choice
            for members in filter(None, map(self._members, alternatives))
            for choice in self._enclosed(members, "()", '"="', self._bare_key)
        ]
        if not choices:
            raise InputError("no text fits it")
        self._write_pending()
        return self._rules.define(" | ".join(dict.fromkeys(choices)))

    def _string(self, schema: Schema) -> str:
        text = schema.get("const", "")
        if schema.keys() <= {"type", "enum", "const"} and "const" in schema:
            return self._rules.define(" | ".join(_spellings(text)), "STRING")
        double = JsonRules._part(self, schema)
        if not {"'", "\\"}.isdisjoint(text):
            return double
        schema, single = with_format_pattern(schema), _SINGLE_QUOTED
        if not schema.keys().isdisjoint(_STRING_WORDS):
            single = f'''"'" {bare_string(schema, _NO_ESCAPES)} "'"'''
        return self._rules.define(f"{double} | {self._rules.define(single, 'STRING')}")

    def _key(self, key: str | None, members: Members) -> str:
        if members.names is not True:  # written as any other string
            return super()._key(key, members)
        if key is not None:
            return self._string({"const": key})
        taken = "".join(f" & ~{quoted(key)}" for key in members.listed)
        single = self._rules.define(f'''"'" ({_NO_ESCAPES}{taken}) "'"''', "KEY")
        return f"({super()._key(key, members)} | {single})"


def _alone(branch: Schema) -> Schema:
    """A branch without the other values of its `enum`."""
    return branch | {"enum": [branch["const"]]} if "const" in branch else branch


def _spellings(text: str) -> list[str]:
    return [quoted(each) for each in sorted({json.dumps(text, ensure_ascii=False), repr(text)})]


NOTATIONS: dict[str, type[LiteralRules]] = {"quote-token": QuoteTokenRules, "python": PythonRules}
