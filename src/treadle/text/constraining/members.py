"""The members of an object, or the arguments of a call: which there can be, and in what order."""

from typing import Any, NamedTuple

from treadle.errors import InputError
from treadle.text.constraining.rules import Rules
from treadle.text.variants import Resolver, Schema, properties_of, required_of

_BITS = 64  # of a rule's parameter in llguidance
_STRING = {"type": "string"}


class Members(NamedTuple):
    listed: dict[str, Any]  # their schemas, by key
    required: dict[str, None]
    names: Any  # a schema for all keys
    others: Any  # a schema for the values of other keys. False if there are none
    may_be_empty: bool
    is_exact: bool  # or else the schema asks for more than this


class Entry(NamedTuple):
    """How a member is written: when another follows it, and when none does."""

    more: str
    last: str
    is_required: bool = False


def members_of(variant: Schema, resolver: Resolver) -> Members | None:
    """None if no object fits."""
    required, others = required_of(variant), variant.get("additionalProperties", True)
    names, patterned = variant.get("propertyNames", True), variant.get("patternProperties") or {}
    own = properties_of(variant)
    listed = own | {key: others for key in required if key not in own}
    is_exact = "allOf" not in variant and not patterned
    is_map = isinstance(patterned, dict) and len(patterned) == 1 and not listed
    if is_map and variant.get("additionalProperties", False) is False:
        [(pattern, others)] = patterned.items()
        names, is_exact = resolver.both(names, {"pattern": pattern}), "allOf" not in variant
    if names is not True:
        names = resolver.both(names, _STRING)
        choices = resolver.variants(names)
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
    least, most = count_of(variant, "minProperties"), count_of(variant, "maxProperties")
    is_exact &= (least or 0) <= max(len(required), 1)
    is_exact &= most is None or (others is False and most >= len(listed))
    return Members(listed, required, names, others, not (required or least), is_exact)


def count_of(variant: Schema, word: str) -> int | None:
    count = variant.get(word)
    if count is not None and not (type(count) is int and count >= 0):
        raise InputError(f"{word} must be an integer from 0 up, not {count!r:.40}")
    return count


def in_any_order(rules: Rules, entries: list[Entry], other: Entry | None) -> str:
    """One or more members. A bit in the rule's parameter marks each that has been written."""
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


def in_order(rules: Rules, entries: list[Entry], other: Entry | None) -> str:
    """One or more members, with any others last."""
    rest = rules.define(f"({other.more})* {other.last}") if other else None
    may_end = True
    for entry in reversed(entries):
        choices = [entry.last] if may_end else []
        if rest:
            choices += [f"{entry.more} {rest}"] + ([] if entry.is_required else [rest])
        rest, may_end = rules.define(" | ".join(choices)), may_end and not entry.is_required
    assert rest
    return rest


def can_fit(schema: Any, resolver: Resolver) -> bool:
    return any(variant.get("enum") != [] for variant in resolver.variants(schema))
