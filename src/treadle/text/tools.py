"""The tools that a caller offers, and what their schemas say about arguments."""

import hashlib
import string
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from treadle.errors import InputError
from treadle.text.bare_values import branches_of, fits
from treadle.text.prompts.messages import checked_tools, digest_of
from treadle.text.variants import Resolver, Schema, properties_of, required_of

ID_LENGTH = 9  # letters and digits: Mistral's templates take no other ids
_ID_ALPHABET = string.ascii_letters + string.digits


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False

    @cached_property
    def digest(self) -> bytes:
        return digest_of([self.name, self.parameters, self.strict])

    @cached_property
    def variants(self) -> list[Schema]:
        """The schemas of which the arguments must fit one."""
        return self._variants(self.parameters)

    @cached_property
    def keys(self) -> tuple[str, ...] | None:
        """The names of its arguments. None if it takes others too."""
        words = ("additionalProperties", "patternProperties", "propertyNames")
        if any(v.get(word, False) is not False for v in self.variants for word in words):
            return None
        names = {str(key) for v in self.variants for key in (*properties_of(v), *required_of(v))}
        return tuple(names) or None

    def branches(self, key: str, variants: list[Schema] | None = None) -> list[Schema]:
        """The schemas of which an argument must fit one. Each has one `type`, if it has any."""
        variants = variants or self.variants
        schemas = [properties_of(v)[key] for v in variants if key in properties_of(v)]
        for variant in variants if not schemas else ():
            patterned = variant.get("patternProperties")
            schemas += patterned.values() if isinstance(patterned, dict) else ()
            schemas += filter(None, [variant.get("additionalProperties")])
        distinct = {id(schema): schema for schema in schemas if schema is not False}
        return branches_of([v for s in distinct.values() for v in self._variants(s)]) or [{}]

    def fitting(self, texts: Mapping[str, str]) -> Schema:
        """The variant that arguments, as they were written bare, fit best."""

        def faults(variant: Schema) -> int:
            count = len(required_of(variant).keys() - texts.keys())
            for key, text in texts.items():
                is_listed = properties_of(variant).get(key, False) is not False
                count += not (is_listed and fits(text, self.branches(key, [variant])))
            return count

        return min(self.variants, key=faults)

    def _variants(self, schema: Any) -> list[Schema]:
        """A schema that makes no sense says nothing of types."""
        if id(schema) not in self._found:
            try:
                self._found[id(schema)] = self._resolver.variants(schema) or [{}]
            except InputError:
                self._found[id(schema)] = [{}]
        return self._found[id(schema)]

    @cached_property
    def _found(self) -> dict[int, list[Schema]]:
        return {}

    @cached_property
    def _resolver(self) -> Resolver:
        return Resolver(self.parameters, strict=False)


def read_tools(given: object) -> dict[str, Tool]:
    """By name. A tool is `{"type": "function", "function": {...}}`, or the inner object alone."""
    entries = checked_tools(given)
    if not entries:
        return {}
    tools: dict[str, Tool] = entries.by_name or {}
    for index, entry in enumerate(() if tools else entries):
        function = entry.get("function", entry)
        name = function.get("name") if isinstance(function, dict) else None
        if not (isinstance(name, str) and name):
            raise InputError(f"tools[{index}] must be a function with a name")
        if name in tools:
            raise InputError(f"tools has two functions named {name!r:.60}")
        parameters = function.get("parameters")
        if not isinstance(parameters, dict | None):
            raise InputError(f"the parameters of tools[{index}] must be a JSON schema, as a dict")
        tools[name] = Tool(name, parameters or {}, function.get("strict") is True)
    entries.by_name = tools
    return tools


def call_id(origin: bytes) -> str:
    digest = hashlib.sha256(origin).digest()
    return "".join(_ID_ALPHABET[byte % len(_ID_ALPHABET)] for byte in digest[:ID_LENGTH])
