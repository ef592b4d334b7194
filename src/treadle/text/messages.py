"""Checks OpenAI-style messages and reduces them to the plain data that a template may see."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from treadle.errors import InputError
from treadle.text.checks import checked_text

ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_DEEPEST = 64  # levels of nesting


def checked_messages(messages: Any, template: str) -> list[dict[str, Any]]:
    """Copies of the messages, each with its content as one string and without null fields."""
    if not isinstance(messages, list | tuple):
        raise InputError(f"messages must be a list, not {type(messages).__name__}")
    if not messages:
        raise InputError("messages is empty: a chat needs at least one")
    return [_message(message, f"messages[{i}]", template) for i, message in enumerate(messages)]


def checked_tools(tools: Any) -> list[dict[str, Any]] | None:
    if tools is None:
        return None
    schemas = plain_data(tools, "tools")
    if not isinstance(schemas, list | tuple) or not all(isinstance(s, dict) for s in schemas):
        raise InputError("tools must be a list of dicts, each one tool's JSON schema")
    return list(schemas)


def plain_data(value: Any, where: str, depth: int = 0) -> Any:
    """A copy in JSON's types. A template is a stranger's code, and could call other objects."""
    if depth > _DEEPEST:
        raise InputError(f"{where} is nested more than {_DEEPEST} levels deep")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(checked_text(value, f"text in {where}"))
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, list | tuple):
        items = [plain_data(item, where, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    fields = _fields(value)
    if fields is None:
        raise InputError(f"{where} holds a {type(value).__name__}, which is not JSON data")
    return {
        plain_data(key, where, depth + 1): plain_data(item, where, depth + 1)
        for key, item in fields.items()
    }


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a dict, a dataclass, or a Pydantic model such as the OpenAI client's."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value.model_dump()) if callable(getattr(value, "model_dump", None)) else None


def _message(value: Any, where: str, template: str) -> dict[str, Any]:
    fields = _fields(value)
    if fields is None:
        raise InputError(
            f"{where} must be a dict with role and content, not {type(value).__name__}"
        )
    fields = {key: item for key, item in fields.items() if item is not None}
    if "content" in fields:
        fields["content"] = _content(fields["content"], f"{where}.content")
    message: dict[str, Any] = plain_data(fields, where)

    role = message.get("role")
    in_template = isinstance(role, str) and role.isidentifier() and _is_quoted(role, template)
    if role not in ROLES and not in_template:
        raise InputError(f"{where}.role must be one of {', '.join(ROLES)}, not {role!r:.40}")
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list | tuple) or not all(isinstance(call, dict) for call in calls):
        raise InputError(f"{where}.tool_calls must be a list of dicts")
    reasoning = next((message[key] for key in _REASONING_FIELDS if key in message), None)
    if "content" not in message and not calls and reasoning is None:
        raise InputError(f"{where} has no content")
    if reasoning is not None:  # under both the names that templates read
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _is_quoted(word: str, template: str) -> bool:
    return f"'{word}'" in template or f'"{word}"' in template


def _content(content: Any, where: str) -> str:
    """Text parts are joined, since most templates take only a string."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InputError(
            f"{where} must be a string or a list of parts, not {type(content).__name__}"
        )
    texts = []
    for i, value in enumerate(content):
        part = _fields(value) or {}
        if part.get("type") in _IMAGE_PARTS:
            raise InputError(f"{where}[{i}] is an image, and images are not supported")
        if part.get("type") != "text":
            raise InputError(f'{where}[{i}] must be a part like {{"type": "text", "text": "..."}}')
        texts.append(checked_text(part.get("text"), f"{where}[{i}].text"))
    return "".join(texts)
