"""Checks OpenAI-style messages and reduces them to the plain data that a template may see."""

import base64
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from treadle.errors import InputError
from treadle.text import limits
from treadle.text.checks import checked_text, one_line

ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_FIELDS = ("image", "path", "url", "image_url")  # where such a part holds its image
_DEEPEST = 64  # levels of nesting
_LONGEST_INTEGER = 4096  # bits: Python prints few more
_NO_SPACES = dict.fromkeys(map(ord, " \t\n\r\f\v"))


class CheckedTools(list[dict[str, Any]]):
    """Many prompts can share these, and none checks or reads them again."""

    by_name: Any = None  # what `read_tools` made of them


def checked_messages(messages: Any, template: str) -> list[dict[str, Any]]:
    """Copies of the messages, without null fields. Content is one string, unless it has images."""
    if not isinstance(messages, list | tuple):
        example = '[{"role": "user", "content": "Hello"}]'
        raise InputError(f"messages must be a list like {example}, not {type(messages).__name__}")
    if not messages:
        raise InputError("messages is empty: a chat needs at least one")
    limits.check_count("messages", len(messages), limits.MOST_MESSAGES)
    return [_message(message, f"messages[{i}]", template) for i, message in enumerate(messages)]


def gather_images(messages: Any, images: Sequence[object]) -> tuple[Any, list[object]]:
    """The messages for the template, and all their images in order.

    Image parts that hold no image take theirs from `images`. If there are no image parts at all,
    `images` go before the text of the last user message.
    """
    if not isinstance(messages, list | tuple):
        return messages, list(images)  # `checked_messages` says what is wrong with them
    limits.check_count("messages", len(messages), limits.MOST_MESSAGES)
    found = [
        _image_of(part, f"messages[{i}].content[{j}]")
        for i, message in enumerate(messages)
        for j, part in enumerate(_parts(message))
        if part.get("type") in _IMAGE_PARTS
    ]
    if not found:
        return _with_image_parts(messages, len(images)) if images else messages, list(images)
    empty = sum(image is None for image in found)
    if empty != len(images):
        raise InputError(
            f"the messages have {empty} image parts without an image of their own, "
            f"but images has {len(images)}"
        )
    spare = iter(images)
    return messages, [next(spare) if image is None else image for image in found]


def checked_tools(tools: Any) -> CheckedTools | None:
    if tools is None or isinstance(tools, CheckedTools):
        return tools
    if isinstance(tools, list | tuple):
        limits.check_count("tools", len(tools), limits.MOST_TOOLS)
        tools = [_tool_of(tool) if is_model_class(tool) else tool for tool in tools]
    limits.check_size(tools, "tools")
    schemas = plain_data(tools, "tools")
    if not isinstance(schemas, list) or not all(isinstance(s, dict) for s in schemas):
        raise InputError("tools must be a list of dicts, each one tool's JSON schema")
    return CheckedTools(schemas)


def is_model_class(value: object) -> bool:
    """A Pydantic class, which stands for its JSON schema."""
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def digest_of(data: Any) -> bytes:
    """Of plain data, in which the order of keys counts."""
    return hashlib.sha256(repr(data).encode()).digest()


def plain_data(value: Any, where: str, depth: int = 0) -> Any:
    """A copy in JSON's types. A template is a stranger's code, and could call other objects."""
    if depth > _DEEPEST:
        raise InputError(f"{where} is nested more than {_DEEPEST} levels deep")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(checked_text(value, f"text in {where}"))
    if isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER:
        raise InputError(f"{where} holds an integer of more than {_LONGEST_INTEGER} bits")
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, list | tuple):
        items = [plain_data(item, where, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    fields = _schema_of(value) if is_model_class(value) else _fields(value)
    if fields is None:
        raise InputError(f"{where} holds a {type(value).__name__}, which is not JSON data")
    return {
        plain_data(key, where, depth + 1): plain_data(item, where, depth + 1)
        for key, item in fields.items()
    }


def _tool_of(model: Any) -> dict[str, Any]:
    schema = _schema_of(model)
    description = {"description": schema.pop("description")} if "description" in schema else {}
    function = {"name": model.__name__, **description, "parameters": schema}
    return {"type": "function", "function": function}


def _schema_of(model: Any) -> dict[str, Any]:
    from pydantic import PydanticUserError
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def set_schema(self, schema: Any) -> dict[str, Any]:
            """No grammar can keep items apart, and Pydantic drops those that repeat."""
            return {k: v for k, v in super().set_schema(schema).items() if k != "uniqueItems"}

        frozenset_schema = set_schema

        def model_schema(self, schema: Any) -> dict[str, Any]:
            """Fields that the class would ignore are a waste of tokens."""
            made = super().model_schema(schema)
            if "properties" in made:
                made.setdefault("additionalProperties", False)
            return made

    try:
        return dict(model.model_json_schema(schema_generator=Generator))
    except PydanticUserError as error:
        raise InputError(f"{model.__name__} has no JSON schema: {one_line(error)}") from error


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
        fields["content"] = _content(fields["content"], f"{where}.content", template)
    message: dict[str, Any] = plain_data(fields, where)

    role = message.get("role")
    in_template = isinstance(role, str) and role.isidentifier() and is_quoted(role, template)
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


def is_quoted(word: str, template: str) -> bool:
    return f"'{word}'" in template or f'"{word}"' in template


def _content(content: Any, where: str, template: str) -> str | list[dict[str, str]]:
    """Text parts are joined, since most templates take only a string. Images leave only a mark."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InputError(
            f"{where} must be a string or a list of parts, not {type(content).__name__}"
        )
    parts: list[dict[str, str]] = []
    for i, value in enumerate(content):
        part = _fields(value) or {}
        if part.get("type") in _IMAGE_PARTS:
            if "image" not in template:
                raise InputError(f"{where}[{i}] is an image, but the chat template takes only text")
            parts.append({"type": "image"})
        elif part.get("type") == "text":
            text = checked_text(part.get("text"), f"{where}[{i}].text")
            parts.append({"type": "text", "text": text})
        elif part.get("type") in ("video", "video_url"):
            raise InputError(f"{where}[{i}] is a video, and videos are not supported")
        else:
            raise InputError(f'{where}[{i}] must be a part like {{"type": "text", "text": "..."}}')
    return joined_parts(parts)


def joined_parts(parts: list[dict[str, str]]) -> str | list[dict[str, str]]:
    if all("text" in part for part in parts):
        return "".join(part["text"] for part in parts)
    joined: list[dict[str, str]] = []
    for is_text, run in groupby(parts, lambda part: "text" in part):
        same = list(run)
        joined += [{"type": "text", "text": "".join(p["text"] for p in same)}] if is_text else same
    return joined


def _parts(message: Any) -> list[Mapping[Any, Any]]:
    content = (_fields(message) or {}).get("content")
    return [_fields(part) or {} for part in content] if isinstance(content, list | tuple) else []


def _image_of(part: Mapping[Any, Any], where: str) -> object:
    """None for a part that only marks a place."""
    fields = {key: value for key, value in part.items() if value is not None}
    if fields == {"type": "image"}:
        return None
    key = next((key for key in _IMAGE_FIELDS if key in fields), None)
    if key is None:
        raise InputError(f'{where} must hold its image under "image" or "image_url"')
    image = fields[key]
    if key.endswith("url"):
        return _data_of((_fields(image) or {"url": image}).get("url"), where)
    return _data_of(image, where) if isinstance(image, str) and image[:5] == "data:" else image


def _data_of(url: object, where: str) -> bytes:
    header, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise InputError(
            f"{where} must hold a URL like data:image/png;base64,..., since no other is ever "
            f"fetched, not {url!r:.60}"
        )
    try:
        return base64.b64decode(data.translate(_NO_SPACES), validate=True)
    except ValueError as error:
        raise InputError(f"the data URL in {where} is not valid base64: {error}") from error


def _with_image_parts(messages: Sequence[Any], count: int) -> list[Any]:
    for i in reversed(range(len(messages))):
        fields = _fields(messages[i]) or {}
        if fields.get("role") == "user":
            content = fields.get("content")
            if not isinstance(content, list | tuple):
                content = [] if content is None else [{"type": "text", "text": content}]
            parts = [{"type": "image"}] * count + list(content)
            return [*messages[:i], {**fields, "content": parts}, *messages[i + 1 :]]
    raise InputError("images were given, but the messages have no user message to put them in")
