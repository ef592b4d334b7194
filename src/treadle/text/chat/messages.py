"""Checks OpenAI-style messages and reduces them to the plain data that a template may see."""

import base64
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from treadle.errors import InputError
from treadle.text import limits
from treadle.text.checks import checked_text, fields_of, plain_data

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_FIELDS = ("image", "path", "url", "image_url")  # where such a part holds its image
_NO_SPACES = dict.fromkeys(map(ord, " \t\n\r\f\v"))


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


def _message(value: Any, where: str, template: str) -> dict[str, Any]:
    fields = fields_of(value)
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
    reasoning = next((message[key] for key in REASONING_FIELDS if key in message), None)
    if "content" not in message and not calls and reasoning is None:
        raise InputError(f"{where} has no content")
    if not calls:
        message.setdefault("content", "")  # of a reply that was cut short while it thought
    if reasoning is not None:  # under both the names that templates read
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def media_refusal(part: Mapping[Any, Any]) -> str | None:
    """What to say after the name of a part that holds audio or a video. None for any other."""
    if part.get("type") in ("video", "video_url", "input_video"):
        return "is a video, and videos are not supported"
    if part.get("type") in ("audio", "audio_url", "input_audio", "output_audio"):
        return "is audio, and audio is not supported"
    return None


def is_quoted(word: str, template: str) -> bool:
    """Whether a template has this word as a string literal."""
    return f"'{word}'" in template or f'"{word}"' in template


def _content(content: Any, where: str, template: str) -> str | list[dict[str, str]]:
    """Checks a message's content. Text parts are joined, and an image leaves only its type."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InputError(
            f"{where} must be a string or a list of parts, not {type(content).__name__}"
        )
    parts: list[dict[str, str]] = []
    for i, value in enumerate(content):
        part = fields_of(value) or {}
        if part.get("type") in _IMAGE_PARTS:
            if "image" not in template:
                raise InputError(f"{where}[{i}] is an image, but the chat template takes only text")
            parts.append({"type": "image"})
        elif part.get("type") == "text":
            text = checked_text(part.get("text"), f"{where}[{i}].text")
            parts.append({"type": "text", "text": text})
        elif refusal := media_refusal(part):
            raise InputError(f"{where}[{i}] {refusal}")
        else:
            raise InputError(f'{where}[{i}] must be a part like {{"type": "text", "text": "..."}}')
    return joined_parts(parts)


def joined_parts(parts: list[dict[str, str]]) -> str | list[dict[str, str]]:
    """Joins neighbouring text parts. Content with no image becomes one string."""
    if all("text" in part for part in parts):
        return "".join(part["text"] for part in parts)
    joined: list[dict[str, str]] = []
    for is_text, run in groupby(parts, lambda part: "text" in part):
        same = list(run)
        joined += [{"type": "text", "text": "".join(p["text"] for p in same)}] if is_text else same
    return joined


def as_parts(message: Message) -> Message:
    """A message whose content is a list of parts, even if it is only text."""
    if not isinstance(text := message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def with_thinking_part(message: Message) -> Message:
    """A message whose content begins with its reasoning, if it has any."""
    if not (message["role"] == "assistant" and message.get("reasoning_content")):
        return message
    thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thinking, *as_parts(message).get("content", ())]}


def _parts(message: Any) -> list[Mapping[Any, Any]]:
    content = (fields_of(message) or {}).get("content")
    return [fields_of(part) or {} for part in content] if isinstance(content, list | tuple) else []


def _image_of(part: Mapping[Any, Any], where: str) -> object:
    """The image that a part holds, or None for a part that only marks a place."""
    fields = {key: value for key, value in part.items() if value is not None}
    if fields == {"type": "image"}:
        return None
    key = next((key for key in _IMAGE_FIELDS if key in fields), None)
    if key is None:
        raise InputError(f'{where} must hold its image under "image" or "image_url"')
    image = fields[key]
    if key.endswith("url"):
        return _data_of((fields_of(image) or {"url": image}).get("url"), where)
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
        fields = fields_of(messages[i]) or {}
        if fields.get("role") == "user":
            content = fields.get("content")
            if not isinstance(content, list | tuple):
                content = [] if content is None else [{"type": "text", "text": content}]
            parts = [{"type": "image"}] * count + list(content)
            return [*messages[:i], {**fields, "content": parts}, *messages[i + 1 :]]
    raise InputError("images were given, but the messages have no user message to put them in")
