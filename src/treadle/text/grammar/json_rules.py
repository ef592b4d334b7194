"""Rules for the JSON that fits a schema.

llguidance's own keep an object's members in order, and take neither `propertyNames` nor long
numbers. Where that matters, objects, arrays and such numbers are written here, and the rest there.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.errors import InputError
from treadle.text.grammar import numbers, schemas
from treadle.text.grammar.rules import Rules, quoted
from treadle.text.json_schema import (
    Schema,
    SchemaResolver,
    listed,
    properties_of,
    required_of,
    types_in,
)

# One line, since a small model that may write whitespace can fill a whole reply with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_KEY = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'
_COUNTLESS = 2**31 - 1  # generators write this for no limit, and Lark takes no more
_BITS = 64  # of a rule's parameter in llguidance
_STRING = {"type": "string"}


class JsonRules:
    """Writes rules for a simplified schema and its parts. Unless `strict`, only what it can."""

    def __init__(self, rules: Rules, root: Schema, *, strict: bool, any_order: bool) -> None:
        self._rules, self._root, self.strict = rules, root, strict
        self._sequence = in_any_order if any_order else in_order
        self._comma, self._colon = rules.define("/, ?/", "COMMA"), rules.define("/: ?/", "COLON")
        self.resolver = SchemaResolver(root, strict=strict)
        self._names: dict[int, tuple[Any, str]] = {}  # by a schema's id, which it keeps in use
        self._pending: list[tuple[str, list[Schema]]] = []

    def whole(self) -> str:
        """The rule for the whole schema, with members in the schema's order."""
        is_hard = any(map(schemas.is_beyond_llguidance, schemas.parts_of(self._root)))
        if is_hard and schemas.has_only_pointers(self._root):
            return self.any_of(self.resolver.alternatives(self._root))
        return self.delegated(self._root)

    def any_of(self, alternatives: list[Schema]) -> str:
        """The rule for a value that fits any of these alternatives."""
        name = self._rules.name()
        self._pending.append((name, alternatives))
        self._write_pending()
        return name

    def _write_pending(self) -> None:
        while self._pending:  # no recursion, as references can form long chains
            head, alternatives = self._pending.pop()
            choices = [
                choice for alternative in alternatives for choice in self._choices(alternative)
            ]
            if not choices:
                raise InputError("no text fits it")
            self._rules.add(head, " | ".join(dict.fromkeys(choices)))

    def delegated(self, schema: Schema) -> str:
        """The rule for a schema with no outside references, which llguidance writes itself."""
        if any(map(schemas.has_long_constant, schemas.parts_of(schema))):
            raise InputError("an integer beyond 2^53 cannot be enforced among these keywords")
        options = _LAYOUT if self.strict else _LAYOUT | _LENIENT
        text = json.dumps(schema | {"x-guidance": options})
        self.resolver.spend(len(text) // 32)
        return self._rules.define(f"%json {text}")

    def _value(self, schema: Any) -> str:
        schema = self.resolver.target(schema)
        if id(schema) not in self._names:
            alternatives = self.resolver.alternatives(schema)
            if len(alternatives) == 1 and _is_scalar(alternatives[0]):
                name = self._part(alternatives[0])
            else:
                self._pending.append((name := self._rules.name(), alternatives))
            self._names[id(schema)] = schema, name
        return self._names[id(schema)][1]

    def _part(self, alternative: Schema) -> str:
        return self.delegated(schemas.as_part(alternative, self._root))

    def _choices(self, alternative: Schema) -> list[str]:
        self.resolver.spend(1)
        if "enum" in alternative:
            return self._constants(alternative)
        types = types_in(alternative) or ["number"] * numbers.is_wide(alternative)
        choices = [] if types else [self._part(alternative)]
        for name in dict.fromkeys(types):
            typed = alternative | {"type": [name]}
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

    def _constants(self, alternative: Schema) -> list[str]:
        usual = [value for value in alternative["enum"] if not numbers.has_long_integer(value)]
        rest = numbers.narrowed(alternative) if numbers.is_wide(alternative) else alternative
        choices = [self._part(rest | {"enum": usual})] if usual and rest else []
        types = set(types_in(alternative))
        for value in filter(numbers.has_long_integer, alternative["enum"]):
            is_fit = not types or not types.isdisjoint(("integer", "number"))
            if not isinstance(value, int) or (is_fit and numbers.is_within(value, alternative)):
                choices.append(self._literal(value))
        return choices

    def _object(self, alternative: Schema) -> list[str]:
        members = members_of(alternative, self.resolver)
        if members is None:
            return []
        if not members.is_exact:
            return self._counted_map(alternative) or [self._part(alternative)]
        return self._enclosed(members, "{}", self._colon, self._key)

    def _enclosed(
        self,
        members: "Members",
        brackets: str,
        colon: str,
        key_rule: Callable[[str | None, "Members"], str],
    ) -> list[str]:
        """Rules for these members between two brackets."""

        def entry(key: str | None, schema: Any) -> MemberRule:
            text = f"{key_rule(key, members)} {colon} {self._value(schema)}"
            return MemberRule(f"{text} {self._comma}", text, key in members.required)

        entries = [entry(key, schema) for key, schema in members.listed.items()]
        other = None if members.others is False else entry(None, members.others)
        first, last = map(quoted, brackets)
        choices = [f"{first} {last}"] if members.may_be_empty else []
        if entries or other:
            choices.append(f"{first} {self._sequence(self._rules, entries, other)} {last}")
        return choices

    def _counted_map(self, alternative: Schema) -> list[str]:
        """Rules for an object that lists no keys, but limits how many it has."""
        least, most = count_of(alternative, "minProperties"), count_of(alternative, "maxProperties")
        free = {k: v for k, v in alternative.items() if k not in ("minProperties", "maxProperties")}
        members = members_of(free, self.resolver)
        if not members or not members.is_exact or members.listed or members.others is False:
            return []
        key = self._key(None, members)
        member = self._rules.define(f"{key} {self._colon} {self._value(members.others)}")
        return self._list("{}", [], member, least or 0, most)

    def _key(self, key: str | None, members: "Members") -> str:
        """The rule for a listed key or, given None, for any other."""
        if members.names is not True:
            own = True if key is None else {"const": key}
            return self._value(self.resolver.both(members.names, own))
        if key is not None:
            return quoted(quoted(key))
        taken = " | ".join(quoted(quoted(key)) for key in members.listed)
        return self._rules.define(f"{_KEY} & ~({taken})" if taken else _KEY, "KEY")

    def _array(self, alternative: Schema) -> list[str]:
        if "allOf" in alternative:
            return [self._part(alternative)]
        first, others = listed(alternative.get("prefixItems")), alternative.get("items", True)
        if isinstance(others, list):  # before draft 2020
            first, others = others, alternative.get("additionalItems", True)
        names = []
        for schema in [*first, others]:
            if not can_fit(schema, self.resolver):
                break
            names.append(self._value(schema))
        other = names.pop() if len(names) > len(first) else None
        least, most = count_of(alternative, "minItems"), count_of(alternative, "maxItems")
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
            members = Members(value, {}, True, False, may_be_empty=False, is_exact=True)
            items = [
                f"{self._key(str(key), members)} {self._colon} {self._literal(item)}"
                for key, item in value.items()
            ]
        elif isinstance(value, list | tuple):
            items = [self._literal(item) for item in value]
        else:
            return self._scalar(value)
        opener, closer = "{}" if isinstance(value, dict) else "[]"
        return " ".join([quoted(opener), f" {self._comma} ".join(items), quoted(closer)])

    def _scalar(self, value: Any) -> str:
        return quoted(json.dumps(value, ensure_ascii=False))


def _is_scalar(alternative: Schema) -> bool:
    is_hard = numbers.is_wide(alternative) or schemas.has_long_constant(alternative)
    return not is_hard and {"object", "array"}.isdisjoint(types_in(alternative))


class Members(NamedTuple):
    """The members that an object, or the arguments of a call, can have."""

    listed: dict[str, Any]  # their schemas, by key
    required: dict[str, None]
    names: Any  # a schema for all keys
    others: Any  # a schema for the values of other keys. False if there are none
    may_be_empty: bool
    is_exact: bool  # or else the schema asks for more than this


class MemberRule(NamedTuple):
    """The rules for one member: when another follows it, and when none does."""

    more: str
    last: str
    is_required: bool = False


def members_of(alternative: Schema, resolver: SchemaResolver) -> Members | None:
    """The members that an alternative allows, or None if no object fits it."""
    required, others = required_of(alternative), alternative.get("additionalProperties", True)
    names, patterned = (
        alternative.get("propertyNames", True),
        alternative.get("patternProperties") or {},
    )
    own = properties_of(alternative)
    listed = own | {key: others for key in required if key not in own}
    is_exact = "allOf" not in alternative and not patterned
    is_map = isinstance(patterned, dict) and len(patterned) == 1 and not listed
    if is_map and alternative.get("additionalProperties", False) is False:
        [(pattern, others)] = patterned.items()
        names, is_exact = resolver.both(names, {"pattern": pattern}), "allOf" not in alternative
    if names is not True:
        names = resolver.both(names, _STRING)
        choices = resolver.alternatives(names)
        if all(choice.keys() == {"type", "enum"} for choice in choices):
            keys = [key for choice in choices for key in choice["enum"] if isinstance(key, str)]
            listed, names, others = {key: listed.get(key, others) for key in keys}, True, False
        elif listed:
            others = False  # which could not be kept from repeating a listed key
    resolver.spend(len(listed))
    listed = {key: schema for key, schema in listed.items() if can_fit(schema, resolver)}
    if not required.keys() <= listed.keys():
        return None
    others = others if can_fit(others, resolver) else False
    least, most = count_of(alternative, "minProperties"), count_of(alternative, "maxProperties")
    is_exact &= (least or 0) <= max(len(required), 1)
    is_exact &= most is None or (others is False and most >= len(listed))
    return Members(listed, required, names, others, not (required or least), is_exact)


def count_of(alternative: Schema, word: str) -> int | None:
    """The value of a keyword such as `minItems`, checked, or None if it is absent."""
    count = alternative.get(word)
    if count is not None and not (type(count) is int and count >= 0):
        raise InputError(f"{word} must be an integer from 0 up, not {count!r:.40}")
    return count


def in_any_order(rules: Rules, entries: list[MemberRule], other: MemberRule | None) -> str:
    """The rule for one or more members in any order. A bit of its parameter marks each written."""
    entries = sorted(entries, key=lambda entry: not entry.is_required)
    surplus = max(sum(entry.is_required for entry in entries) - _BITS, 0)
    lead, entries = " ".join(entry.more for entry in entries[:surplus]), entries[surplus:]
    marked, free = entries[:_BITS], entries[_BITS:] + ([other] if other else [])
    needed = sum(entry.is_required for entry in marked)
    if len(marked) == 1 and not free:
        return marked[0].last
    if not marked:
        return f"({free[0].more})* {free[0].last}"
    has_all = f"is_ones([0:{needed}])" if needed else "true"
    has_room = "true" if free else f"bit_count_lt([0:{len(marked)}], {len(marked) - 1})"
    name, choices = rules.name(), []
    for bit, entry in enumerate(marked):
        may_end = f"bit_count_eq([0:{needed}], {needed - 1})" if entry.is_required else has_all
        choices.append(f"{entry.more} {name}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})")
        choices.append(f"{entry.last} %if and(bit_clear({bit}), {may_end})")
    for entry in free:
        choices += [f"{entry.more} {name}::_", f"{entry.last} %if {has_all}"]
    rules.add(f"{name}::_", "\n  | ".join(choices))
    return f"{lead} {name}::0x0"


def in_order(rules: Rules, entries: list[MemberRule], other: MemberRule | None) -> str:
    """The rule for one or more members in their order, with any unlisted ones last."""
    rest = rules.define(f"({other.more})* {other.last}") if other else None
    may_end = True
    for entry in reversed(entries):
        choices = [entry.last] if may_end else []
        if rest:
            choices += [f"{entry.more} {rest}"] + ([] if entry.is_required else [rest])
        rest, may_end = rules.define(" | ".join(choices)), may_end and not entry.is_required
    assert rest
    return rest


def can_fit(schema: Any, resolver: SchemaResolver) -> bool:
    """Whether any value may fit a schema."""
    return any(alternative.get("enum") != [] for alternative in resolver.alternatives(schema))
