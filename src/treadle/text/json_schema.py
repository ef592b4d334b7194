"""Expands a JSON schema into alternatives: schemas with no reference or union at their top.

An alternative has only keywords that constrain. Its `const` is an `enum`, and its `type` a list.
What cannot be merged stays under `allOf`.
"""

import json
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from treadle.errors import InputError

Schema = dict[str, Any]

TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    tuple: "array",
    dict: "object",
}
OBJECT_PARTS = ("properties", "additionalProperties", "patternProperties")
_ARRAY_PARTS = ("items", "prefixItems", "additionalItems")
_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_KEPT = {*OBJECT_PARTS, *_ARRAY_PARTS, *_LOWER, *_UPPER, "type", "enum", "required"}
_KEPT |= {"propertyNames", "pattern", "format", "multipleOf"}
_CONSTRAINING = _KEPT | {"const", "allOf", "anyOf", "oneOf", "$ref"}
_UNENFORCED = {"not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"}
_UNENFORCED |= {"dependencies", "dependentRequired", "dependentSchemas"}
_UNENFORCED |= {"$dynamicRef", "$recursiveRef"}
_IMPLIED = {"object": (*OBJECT_PARTS, "propertyNames", "required"), "array": _ARRAY_PARTS}
_DEEPEST = 100  # references and unions, with no object or array between them
_MOST_ALTERNATIVES = 1024  # from multiplying unions


class SchemaResolver:
    """Expands the parts of one schema. Unless `strict`, it ignores what cannot be enforced."""

    def __init__(self, root: Schema, *, strict: bool) -> None:
        self._root, self._strict = root, strict
        self._steps = 5000 + 2 * len(repr(root))
        # Both hold their schemas, so that no id is used again.
        self._alternatives: dict[int, tuple[Any, list[Schema]]] = {}
        self._joined: dict[frozenset[int], Schema] = {}

    def spend(self, steps: int) -> None:
        """Charges for work, and refuses a schema that needs far more than its size suggests."""
        self._steps -= steps
        if self._steps < 0:
            raise InputError("the schema's unions and references multiply to many times its size")

    def target(self, schema: Any) -> Any:
        """The schema that a bare `$ref` points at. Any other schema is returned as it is."""
        if isinstance(schema, dict) and schema.keys() & (_CONSTRAINING | _UNENFORCED) == {"$ref"}:
            return self._pointed_at(schema["$ref"]) if is_pointer(schema["$ref"]) else schema
        return schema

    def alternatives(self, schema: Any, depth: int = 0) -> list[Schema]:
        """Expands a schema. A value fits it if the value fits any of the results."""
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        if depth > _DEEPEST:
            raise InputError(f"references and unions loop, or nest past the limit of {_DEEPEST}")
        if id(schema) not in self._alternatives:
            self._alternatives[id(schema)] = schema, self._multiplied(schema, depth + 1)
        self.spend(1)
        return self._alternatives[id(schema)][1]

    def both(self, first: Any, second: Any) -> Any:
        """The intersection of two schemas.

        Equal parts always give the same object, so that a recursive schema stays finite.
        """
        parts: dict[int, Any] = {}
        for schema in map(self.target, (first, second)):
            members = schema["allOf"] if isinstance(schema, _AllOf) else [schema]
            parts |= {id(member): member for member in members if member is not True}
        if len(parts) < 2:
            return next(iter(parts.values()), True)
        return self._joined.setdefault(frozenset(parts), _AllOf(allOf=[*parts.values()]))

    def _multiplied(self, schema: Schema, depth: int) -> list[Schema]:
        if self._strict and (words := schema.keys() & _UNENFORCED):
            raise InputError(f"{min(words)} cannot be enforced")
        own = {key: value for key, value in schema.items() if key in _KEPT}
        own |= {key: listed(own[key]) for key in ("type", "enum") if key in own}
        found, parts = [own], listed(schema.get("allOf"))
        if "const" in schema:
            found = self._product(found, [{"enum": [schema["const"]]}])
        if is_pointer(reference := schema.get("$ref")):
            parts.append(self._pointed_at(schema["$ref"]))
        elif reference is not None:
            found = self._product(found, [{"allOf": [{"$ref": reference}]}])
        for part in parts:
            found = self._product(found, self.alternatives(part, depth))
        for word in ("anyOf", "oneOf"):
            if word not in schema:
                continue
            choices = [
                self._product(found, self.alternatives(c, depth)) for c in listed(schema[word])
            ]
            if word == "anyOf":
                found = [alternative for choice in choices for alternative in choice]
            elif (apart := self._exclusive(choices)) is not None:
                found = apart
            else:
                found = self._product(found, [{"allOf": [{word: schema[word]}]}])
        return [self._with_typed_enum(alternative) for alternative in found]

    def _with_typed_enum(self, alternative: Schema) -> Schema:
        """Drops `enum` values of other types. If none is left, a lenient schema drops its type."""
        if "enum" not in alternative or "type" not in alternative:
            return alternative
        self.spend(len(alternative["enum"]) // 8)
        types = set(types_in(alternative))
        types |= {"integer"} if "number" in types else set()
        kept = [v for v in alternative["enum"] if TYPE_NAMES[type(_whole(v))] in types]
        if kept or self._strict:
            return alternative | {"enum": kept}
        return {key: value for key, value in alternative.items() if key != "type"}

    def _product(self, left: list[Schema], right: list[Schema]) -> list[Schema]:
        if min(len(left), len(right)) > 1 and len(left) * len(right) > _MOST_ALTERNATIVES:
            raise InputError(
                f"unions multiply to more than the limit of {_MOST_ALTERNATIVES:,} cases"
            )
        self.spend(len(left) * len(right))
        return [m for a in left for b in right if (m := self._merged(a, b)) is not None]

    def _merged(self, a: Schema, b: Schema) -> Schema | None:
        """The intersection of two alternatives, or None if nothing fits both."""
        if not (a and b):
            return a or b
        self.spend(sum(len(v) for v in (*a.values(), *b.values()) if isinstance(v, list | dict)))
        merged = b | a
        rest: Schema = {}
        for group, hard in ((OBJECT_PARTS, "patternProperties"), (_ARRAY_PARTS, "prefixItems")):
            if a.keys().isdisjoint(group) or b.keys().isdisjoint(group):
                continue
            if hard in merged or any(isinstance(side.get("items"), list) for side in (a, b)):
                rest |= {key: b[key] for key in group if key in b}
                merged = {k: v for k, v in merged.items() if k in a or k not in group}
            elif group is OBJECT_PARTS:
                merged |= self._merged_properties(a, b)
            else:
                merged["items"] = self.both(a.get("items", True), b.get("items", True))
        for key in [key for key in a if key in b and key not in (*OBJECT_PARTS, *_ARRAY_PARTS)]:
            x, y = a[key], b[key]
            if key == "type":
                merged[key] = _shared_types(x, y)
            elif key == "enum":
                theirs = set(map(_spelled, y))
                merged[key] = [value for value in x if _spelled(value) in theirs]
            elif key in ("required", "allOf"):
                merged[key] = listed(x) + listed(y)
            elif key == "propertyNames":
                merged[key] = self.both(x, y)
            elif key in _LOWER + _UPPER and is_number(x) and is_number(y):
                merged[key] = max(x, y) if key in _LOWER else min(x, y)
            elif x != y:
                rest[key] = y
        if rest:
            merged["allOf"] = [*merged.get("allOf", ()), rest]
        return None if [] in (merged.get("type"), merged.get("enum")) else merged

    def _merged_properties(self, a: Schema, b: Schema) -> Schema:
        """Generators intersect closed objects, which nothing fits. Unless strict, they open up."""
        others = [side.get("additionalProperties", True) for side in (a, b)]
        x, y = (True if other is False and not self._strict else other for other in others)
        ours, theirs = properties_of(a), properties_of(b)
        merged: Schema = {
            "properties": {k: self.both(ours.get(k, x), theirs.get(k, y)) for k in ours | theirs}
        }
        if "additionalProperties" in a or "additionalProperties" in b:
            merged["additionalProperties"] = False if False in others else self.both(*others)
        return merged

    def _exclusive(self, choices: list[list[Schema]]) -> list[Schema] | None:
        """A `oneOf`'s alternatives, narrowed so that no value fits two choices, if possible."""
        flat = [
            (index, alternative) for index, choice in enumerate(choices) for alternative in choice
        ]
        if _are_apart([(index, alternative.get("enum")) for index, alternative in flat]):
            return [alternative for _, alternative in flat]
        others = [(index, v) for index, v in flat if types_in(v) != ["object"]]
        tag = self._tag([(index, v) for index, v in flat if types_in(v) == ["object"]])
        result = []
        for index, alternative in flat:
            rivals = flat
            if tag is not None and types_in(alternative) == ["object"]:
                alternative, rivals = _requiring(alternative, tag), others
            for other_index, other in rivals if self._strict else ():
                self.spend(1)
                narrowed = alternative if other_index == index else self._unlike(alternative, other)
                if narrowed is None:
                    return None
                alternative = narrowed
            result.append(alternative)
        return result

    def _tag(self, objects: list[tuple[int, Schema]]) -> str | None:
        """The key whose constant values tell these objects apart, if there is one."""
        for key in properties_of(objects[0][1]) if len(objects) > 1 else ():
            if self._values(objects[0][1], key) and _are_apart(
                [(index, self._values(alternative, key)) for index, alternative in objects]
            ):
                return key
        return None

    def _values(self, alternative: Schema, key: str) -> list[Any] | None:
        """The constants that a property allows. Unions are not followed, as they may recurse."""
        pending = [properties_of(alternative).get(key)]
        for _ in range(8):
            self.spend(1)
            if not pending:
                break
            if isinstance(part := self.target(pending.pop()), dict):
                if "const" in part or "enum" in part:
                    return [part["const"]] if "const" in part else listed(part["enum"])
                pending += listed(part.get("allOf"))
        return None

    def _unlike(self, alternative: Schema, other: Schema) -> Schema | None:
        """Narrows an alternative so that nothing fits `other` too. None if it cannot."""
        ours, theirs = types_in(alternative), types_in(other)
        if ours and listed(other.get("type")) and not _shared_types(ours, theirs):
            return alternative
        if ours != ["object"]:
            return None
        needed, wanted = required_of(alternative), required_of(other)
        self.spend(len(needed) + len(wanted))
        if any(_forbids(other, k) for k in needed) or any(_forbids(alternative, k) for k in wanted):
            return alternative
        if tag := self._tag([(0, alternative), (1, other)]):
            return _requiring(alternative, tag)
        properties = properties_of(alternative)
        key = min((k for k in wanted if k not in needed), key=properties.__contains__, default=None)
        return None if key is None else alternative | {"properties": properties | {key: False}}

    def _pointed_at(self, reference: str) -> Any:
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list | tuple) and step.isdecimal() and len(step) < 9:
                target = target[int(step)] if int(step) < len(target) else None
            else:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target.get(name) if isinstance(target, dict) else None
        if not isinstance(target, dict | bool):
            raise InputError(f"the schema that {reference!r:.80} refers to does not exist")
        return target


class _AllOf(dict[str, Any]):
    """An `allOf` that the resolver made."""


def is_pointer(reference: object) -> bool:
    """Whether a `$ref` is a path from the schema's root."""
    return isinstance(reference, str) and reference.partition("/")[0] == "#"


def is_number(value: object) -> bool:
    """Whether it is a JSON number, which a bool is not."""
    return type(value) in (int, float)


def listed(value: Any) -> list[Any]:
    """A keyword's value as a list, whether it holds none, one or many."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def types_in(alternative: Schema) -> list[str]:
    """The JSON types that an alternative names or implies. An empty list allows any."""
    if "type" in alternative:
        return [str(name) for name in alternative["type"]]
    return [name for name, words in _IMPLIED.items() if any(_is_set(alternative, w) for w in words)]


def properties_of(alternative: Schema) -> dict[str, Any]:
    """An object's `properties`, or none if they are malformed."""
    properties = alternative.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(alternative: Schema) -> dict[str, None]:
    """An object's `required` keys, as an ordered set."""
    return dict.fromkeys(key for key in listed(alternative.get("required")) if isinstance(key, str))


def _are_apart(choices: list[tuple[int, list[Any] | None]]) -> bool:
    """Whether each choice lists its values, and none is in two."""
    owners = defaultdict(set)
    for index, values in choices:
        if values is None:
            return False
        for value in values:
            owners[_spelled(value)].add(index)
    return all(len(indices) == 1 for indices in owners.values())


def _is_set(alternative: Schema, word: str) -> bool:
    """Whether a keyword is in use. Draft 3's `"required": true`, on any type, does not count."""
    return word in alternative and (word != "required" or bool(required_of(alternative)))


def _spelled(value: Any) -> str:
    return json.dumps(_whole(value))


def _whole(value: Any) -> Any:
    """Makes 1.0 an integer, as JSON Schema counts it."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _shared_types(ours: list[Any], theirs: list[Any]) -> list[str]:
    x, y = ([*map(str, names), *["integer"] * ("number" in names)] for names in (ours, theirs))
    shared = dict.fromkeys(x).keys() & y
    return sorted(shared - {"integer"} if "number" in shared else shared)


def _requiring(alternative: Schema, key: str) -> Schema:
    return alternative | {"required": [*required_of(alternative), key]}


def _forbids(alternative: Schema, key: str) -> bool:
    others = "patternProperties" in alternative or alternative.get("additionalProperties")
    return properties_of(alternative).get(key, others) is False
