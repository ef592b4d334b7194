"""Reads a batch job: JSON Lines, or a text file with a prompt on each line."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.cli.flags import PromptFlags, system_messages
from treadle.errors import InputError
from treadle.textfiles import read_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass
class Entry:
    line: int
    id: Any = None
    prompt: Any = None  # text, token ids or messages
    options: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def read_entries(path: Path, form: PromptFlags) -> list[Entry]:
    # Not `splitlines`, which also splits at characters that a JSON string may hold. Files that
    # were joined together may have a byte-order mark on any line.
    lines = (text.removeprefix("\ufeff") for text in read_text(path).split("\n"))
    numbered = [(number, text) for number, text in enumerate(lines, 1) if text.strip()]
    if not numbered:
        raise InputError(f"{path} holds no prompts")
    if numbered[0][1].strip() == "[" or _is_list_of_objects(numbered[0][1]):
        raise InputError(f"{path} is a JSON array: write one object on each line instead")
    if path.suffix.lower() in _JSON_SUFFIXES or _is_request(numbered[0][1]):
        return [_parse(number, text, form) for number, text in numbered]
    return [Entry(number, prompt=form.prompt(text)) for number, text in numbered]


def _is_list_of_objects(text: str) -> bool:
    value = _json_or_none(text)
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _is_request(text: str) -> bool:
    value = _json_or_none(text)
    return isinstance(value, dict) and ("prompt" in value or "messages" in value)


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _parse(number: int, text: str, form: PromptFlags) -> Entry:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        return Entry(number, error=f"not valid JSON at column {error.colno}: {error.msg}")
    except (ValueError, RecursionError):
        return Entry(number, error="JSON that is nested too deeply, or a number too long")
    if not isinstance(fields, dict):
        return Entry(number, error=f"a line must be a JSON object, not {type(fields).__name__}")

    entry = Entry(number, fields.pop("id", None))
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    nested = fields.pop("options", None)
    if (prompt is None) == (messages is None):
        entry.error = 'a line needs either "prompt" or "messages"'
    elif not isinstance(nested, dict | None):
        entry.error = '"options" must be an object'
    elif messages is None:
        entry.prompt = form.prompt(prompt) if isinstance(prompt, str) else prompt
    elif isinstance(messages, list) and messages and isinstance(messages[0], dict):
        has_system = messages[0].get("role") == "system"
        entry.prompt = messages if has_system else system_messages(form.system) + messages
    else:
        entry.error = '"messages" must be a list of objects with a role and content'
    if not entry.error:
        entry.options = fields | (nested or {})
    return entry
