"""Checks the `response_format` that a caller demands of a reply."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from treadle.errors import InputError
from treadle.text import limits
from treadle.text.checks import digest_of, is_model_class, plain_data

_FORMATS = "text, json_object, json_schema, regex, choice or grammar"


@dataclass(frozen=True)
class ResponseFormat:
    """What an answer must fit: a JSON schema, a regex, one of some strings, or a grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a schema, a pattern, a list of strings, or GBNF or Lark

    @cached_property
    def digest(self) -> bytes:
        """A hash of all that bears on its grammar."""
        return digest_of([self.kind, self.value])


def read_response_format(given: object) -> ResponseFormat | None:
    """Parses OpenAI's `response_format`, or a Pydantic class. Free text gives None."""
    if is_model_class(given):
        given = {"type": "json_schema", "schema": given}
    limits.check_size(given, "response_format")
    fields = plain_data(given, "response_format")
    kind = fields.get("type") if isinstance(fields, dict) else None
    if kind == "text":
        return None
    if kind == "json_object":
        if isinstance(schema := fields.get("schema") or {"type": "object"}, dict):
            return ResponseFormat("json", schema)
        raise InputError("response_format.schema must be a JSON schema, as a dict")
    if kind == "json_schema":
        holder = fields.get("json_schema", fields)  # the Responses API has no inner object
        schema = holder.get("schema") if isinstance(holder, dict) else None
        if isinstance(schema, dict):
            return ResponseFormat("json", schema)
        raise InputError("response_format.json_schema.schema must be a JSON schema, as a dict")
    if kind == "regex":
        if isinstance(fields.get("pattern"), str):
            limits.check_regex(fields["pattern"])
            return ResponseFormat("regex", fields["pattern"])
        raise InputError("response_format.pattern must be a string")
    if kind == "grammar":
        if isinstance(grammar := fields.get("grammar"), str):
            limits.check_grammar(grammar)
            return ResponseFormat("grammar", grammar)
        raise InputError("response_format.grammar must be a string, in GBNF or Lark")
    if kind == "choice":
        choices = fields.get("choices")
        is_list = isinstance(choices, list | tuple) and len(choices) > 0
        if is_list and all(isinstance(choice, str) and choice for choice in choices):
            return ResponseFormat("choice", list(choices))
        raise InputError("response_format.choices must be a list of strings, none of them empty")
    raise InputError(
        f"response_format must be a Pydantic class or a dict whose type is {_FORMATS}, "
        f"not {given!r:.60}"
    )
