"""What a caller can demand of a reply: `response_format` and `tool_choice`, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from treadle.errors import InputError
from treadle.text import limits
from treadle.text.prompts.messages import digest_of, is_model_class, plain_data

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_FORMATS = "text, json_object, json_schema, regex, choice or grammar"


@dataclass(frozen=True)
class ResponseFormat:
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a schema, a pattern, a list of strings, or GBNF or Lark

    @cached_property
    def digest(self) -> bytes:
        return digest_of([self.kind, self.value])


class ToolChoice(NamedTuple):
    mode: str = "auto"  # or "none", or "required"
    name: str | None = None  # the tool that is required, if only one will do


def read_response_format(given: object) -> ResponseFormat | None:
    """None for free text."""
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


def read_tool_choice(given: object) -> ToolChoice:
    if isinstance(given, str) and given in ("auto", "none", "required"):
        return ToolChoice(given)
    if isinstance(given, Mapping) and given.get("type") == "function":
        function = given.get("function", given)
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            return ToolChoice("required", function["name"])
    raise InputError(
        'tool_choice must be "auto", "none", "required" or {"type": "function", "function": '
        f'{{"name": ...}}}}, not {given!r:.60}'
    )
