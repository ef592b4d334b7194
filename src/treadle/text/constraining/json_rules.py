"""Rules for the JSON that fits a schema.

llguidance's own keep an object's members in order, and take neither `propertyNames` nor long
numbers. Where that matters, objects, arrays and such numbers are written here, and the rest there.
"""

import json
from typing import Any

from treadle.errors import InputError
from treadle.text.constraining import numbers, schemas
from treadle.text.constraining.members import (
    Entry,
    can_fit,
    count_of,
    in_any_order,
    in_order,
    members_of,
)
from treadle.text.constraining.rules import Rules, quoted
from treadle.text.variants import Resolver, Schema, listed, types_in

# One line, since a small model that may write whitespace can fill a whole reply with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_KEY = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'
_COUNTLESS = 2**31 - 1  # generators write this for no limit, and Lark takes no more


class JsonRules:
    """For a simplified schema and its parts. Unless `strict`, it enforces only what it can."""

    def __init__(self, rules: Rules, root: Schema, *, strict: bool, any_order: bool) -> None:
        self._rules, self._root, self.strict = rules, root, strict
        self._sequence = in_any_order if any_order else in_order
        self._comma, self._colon = rules.define("/, ?/", "COMMA"), rules.define("/: ?/", "COLON")
        self.resolver = Resolver(root, strict=strict)
        self._names: dict[int, tuple[Any, str]] = {}  # by a schema's id, which it keeps in use
        self._pending: list[tuple[str, list[Schema]]] = []

    def whole(self) -> str:
        """With members in the schema's order."""
        is_hard = any(map(schemas.is_beyond_llguidance, schemas.parts_of(self._root)))
        if is_hard and schemas.has_only_pointers(self._root):
            return self.any_of(self.resolver.variants(self._root))
        return self.delegated(self._root)

    def any_of(self, variants: list[Schema]) -> str:
        name = self._rules.name()
        self._pending.append((name, variants))
        while self._pending:  # no recursion, as references can form long chains
            head, variants = self._pending.pop()
            choices = [choice for variant in variants for choice in self._choices(variant)]
            if not choices:
                raise InputError("no text fits it")
            self._rules.add(head, " | ".join(dict.fromkeys(choices)))
        return name

    def delegated(self, schema: Schema) -> str:
        """Leaves a schema that stands alone to llguidance."""
        if any(map(schemas.has_long_constant, schemas.parts_of(schema))):
            raise InputError("an integer beyond 2^53 cannot be enforced among these keywords")
        options = _LAYOUT if self.strict else _LAYOUT | _LENIENT
        text = json.dumps(schema | {"x-guidance": options})
        self.resolver.spend(len(text) // 32)
        return self._rules.define(f"%json {text}")

    def _value(self, schema: Any) -> str:
        schema = self.resolver.target(schema)
        if id(schema) not in self._names:
            variants = self.resolver.variants(schema)
            if len(variants) == 1 and _is_scalar(variants[0]):
                name = self._part(variants[0])
            else:
                self._pending.append((name := self._rules.name(), variants))
            self._names[id(schema)] = schema, name
        return self._names[id(schema)][1]

    def _part(self, variant: Schema) -> str:
        return self.delegated(schemas.as_part(variant, self._root))

    def _choices(self, variant: Schema) -> list[str]:
        self.resolver.spend(1)
        if "enum" in variant:
            return self._constants(variant)
        types = types_in(variant) or ["number"] * numbers.is_wide(variant)
        choices = [] if types else [self._part(variant)]
        for name in dict.fromkeys(types):
            typed = variant | {"type": [name]}
            if name == "object":
                choices += self._object(typed)
            elif name == "array":
                choices += self._array(typed)
            elif name in ("integer", "number") and numbers.is_wide(typed):
                usual = numbers.narrowed(typed)
                choices += [self._part(usual)] if usual else []
                rest = numbers.other_numbers(typed, are_whole=name == "integer")
                choices += [self._rules.define(f"/{'|'.join(rest)}/", "NUMBER")] if rest else []
            else:
                choices.append(self._part(typed))
        return choices

    def _constants(self, variant: Schema) -> list[str]:
        usual = [value for value in variant["enum"] if not numbers.has_long_integer(value)]
        rest = numbers.narrowed(variant) if numbers.is_wide(variant) else variant
        choices = [self._part(rest | {"enum": usual})] if usual and rest else []
        types = set(types_in(variant))
        for value in filter(numbers.has_long_integer, variant["enum"]):
            is_fit = not types or not types.isdisjoint(("integer", "number"))
            if not isinstance(value, int) or (is_fit and numbers.is_within(value, variant)):
                choices.append(self._literal(value))
        return choices

    def _object(self, variant: Schema) -> list[str]:
        members = members_of(variant, self.resolver)
        if members is None:
            return []
        if not members.is_exact:
            return self._counted_map(variant) or [self._part(variant)]

        def entry(key: str, schema: Any, is_required: bool = False) -> Entry:
            text = f"{key} {self._colon} {self._value(schema)}"
            return Entry(f"{text} {self._comma}", text, is_required)

        entries = [
            entry(self._key(key, members.names), schema, key in members.required)
            for key, schema in members.listed.items()
        ]
        other = None
        if members.others is not False:
            taken = " | ".join(quoted(quoted(key)) for key in members.listed)
            free = self._rules.define(f"{_KEY} & ~({taken})" if taken else _KEY, "KEY")
            key = free if members.names is True else self._value(members.names)
            other = entry(key, members.others)
        choices = ['"{" "}"'] if members.may_be_empty else []
        if entries or other:
            choices.append(f'"{{" {self._sequence(self._rules, entries, other)} "}}"')
        return choices

    def _counted_map(self, variant: Schema) -> list[str]:
        """With limits on the count of its keys, none of which is listed."""
        least, most = count_of(variant, "minProperties"), count_of(variant, "maxProperties")
        free = {k: v for k, v in variant.items() if k not in ("minProperties", "maxProperties")}
        members = members_of(free, self.resolver)
        if not members or not members.is_exact or members.listed or members.others is False:
            return []
        key = _KEY if members.names is True else self._value(members.names)
        member = self._rules.define(f"{key} {self._colon} {self._value(members.others)}")
        return self._list("{}", [], member, least or 0, most)

    def _key(self, key: str, names: Any) -> str:
        if names is True:
            return quoted(quoted(key))
        return self._value(self.resolver.both(names, {"const": key}))

    def _array(self, variant: Schema) -> list[str]:
        if "allOf" in variant:
            return [self._part(variant)]
        first, others = listed(variant.get("prefixItems")), variant.get("items", True)
        if isinstance(others, list):  # before draft 2020
            first, others = others, variant.get("additionalItems", True)
        names = []
        for schema in [*first, others]:
            if not can_fit(schema, self.resolver):
                break
            names.append(self._value(schema))
        other = names.pop() if len(names) > len(first) else None
        least, most = count_of(variant, "minItems"), count_of(variant, "maxItems")
        return self._list("[]", names, other, least or 0, most)

    def _list(
        self, brackets: str, first: list[str], other: str | None, least: int, most: int | None
    ) -> list[str]:
        """From `least` to `most` items: those that come first, and then any number of the other."""
        most = _COUNTLESS if most is None else min(most, _COUNTLESS)
        most = most if other else min(most, len(first))
        if least > most:
            return []
        first, rest = (first or [other or ""])[:most], ""
        if most > len(first):
            more, fewest = f"({self._comma} {other})", max(least - len(first), 0)
            if most == _COUNTLESS:
                rest = (f"{more}~{fewest}..{fewest} " if fewest else "") + f"{more}*"
            else:
                rest = f"{more}~{fewest}..{most - len(first)}"
        for index in reversed(range(len(first))):
            item = self._rules.define(f"{self._comma if index else ''} {first[index]} {rest}")
            rest = item if index < least else f"{item}?"
        return [f'"{brackets[0]}" {rest} "{brackets[1]}"']

    def _literal(self, value: Any) -> str:
        if isinstance(value, dict):
            items = [
                f"{self._literal(str(key))} {self._colon} {self._literal(item)}"
                for key, item in value.items()
            ]
        elif isinstance(value, list | tuple):
            items = [self._literal(item) for item in value]
        else:
            return quoted(json.dumps(value, ensure_ascii=False))
        opener, closer = "{}" if isinstance(value, dict) else "[]"
        return " ".join([quoted(opener), f" {self._comma} ".join(items), quoted(closer)])


def _is_scalar(variant: Schema) -> bool:
    is_hard = numbers.is_wide(variant) or schemas.has_long_constant(variant)
    return not is_hard and {"object", "array"}.isdisjoint(types_in(variant))
