"""Reads a batch job: JSON Lines, or a text file with a prompt on each line."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.cli.flags import PromptFlags, system_messages
from treadle.errors import InputError
from treadle.textfiles import decode_text, is_damaged, read_bytes

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_REQUEST = re.compile(r"""\s*\{.*["'](prompt|messages)["']\s*:""")  # well formed or not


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
    content = decode_text(read_bytes(path), path, keep_damaged=True)
    lines = (text.removeprefix("\ufeff") for text in content.split("\n"))
    numbered = [(number, text) for number, text in enumerate(lines, 1) if text.strip()]
    if not numbered:
        raise InputError(f"{path} holds no prompts")
    if numbered[0][1].strip() == "[" or _is_list_of_objects(numbered[0][1]):
        raise InputError(f"{path} is a JSON array: write one object on each line instead")
    requests = [bool(_REQUEST.match(text)) for _, text in numbered]
    is_json = path.suffix.lower() in _JSON_SUFFIXES or requests[0]
    is_json = is_json or 2 * sum(requests) >= len(requests)
    return [_entry(number, text, form, is_json) for number, text in numbered]


def _entry(number: int, text: str, form: PromptFlags, is_json: bool) -> Entry:
    entry = _parse(number, text, form) if is_json else Entry(number, prompt=form.prompt(text))
    if is_damaged(text):
        return Entry(number, entry.id, error="the line is not valid text: save it as UTF-8")
    return entry


def _is_list_of_objects(text: str) -> bool:
    value = _json_or_none(text)
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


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
    try:
        json.dumps(entry.id, allow_nan=False)
    except (ValueError, RecursionError):
        return Entry(number, error='"id" holds NaN or an infinite number, which JSON does not have')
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
