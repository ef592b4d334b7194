"""A conversation, and the JSON file that it is saved as."""

import json
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

from treadle.cli.flags import system_messages
from treadle.errors import InputError
from treadle.options import checks
from treadle.system.atomic import atomic_file, write_error
from treadle.system.textfiles import read_json
from treadle.text.chat.messages import checked_messages

_VERSION = 1


@dataclass(frozen=True)
class ChatRecord:
    """What was said, to which model, and the options that `/set` has changed."""

    model: str
    messages: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # of a reply, and `context`

    @classmethod
    def read(cls, path: Path, usual_model: str) -> Self:
        """The conversation in a file, which need hold only its messages."""
        saved = read_json(path)
        try:
            if saved.get("version", _VERSION) != _VERSION:
                raise InputError(f"its version is {saved['version']!r:.40}, and not {_VERSION}")
            if not isinstance(options := saved.get("options") or {}, dict):
                raise checks.refuse("options", "an object", options)
            messages = (
                [] if saved.get("messages") == [] else checked_messages(saved.get("messages"), "")
            )
            return cls(checks.text("model", saved.get("model") or usual_model), messages, options)
        except InputError as error:
            raise InputError(f"{path} is not a conversation that can be opened: {error}") from None

    def write(self, path: Path) -> None:
        """Saves it for its owner's eyes only. A model's path is made to hold from any folder."""
        model = os.path.abspath(self.model) if os.path.exists(self.model) else self.model  # noqa: PTH100, PTH110
        saved = {"version": _VERSION, **asdict(self), "model": model}
        text = json.dumps(saved, ensure_ascii=False, indent=2) + "\n"
        write_privately(path, text.encode(errors="backslashreplace"))

    @property
    def system(self) -> str | None:
        has_one = self.messages and self.messages[0]["role"] == "system"
        return self.messages[0]["content"] if has_one else None

    def with_system(self, text: str | None) -> Self:
        rest = self.messages[self.system is not None :]
        return replace(self, messages=[*system_messages(text), *rest])

    def without(self, names: Collection[str]) -> Self:
        """The same, but for the options of these names."""
        return replace(self, options={k: v for k, v in self.options.items() if k not in names})


def data_folder() -> Path:
    """Where saved conversations and the input history lie."""
    base = os.environ.get("XDG_DATA_HOME", "")
    return checks.path("a folder", base if base.startswith("/") else "~/.local/share") / "treadle"


def saved_path(name: str) -> Path:
    """The file of a saved conversation. A name that ends in .json is a path."""
    if name.lower().endswith(".json"):
        return checks.path("the file", name)
    return data_folder() / "chats" / f"{quote(name, safe='', errors='replace')}.json"


def saved_names() -> list[str]:
    return sorted(unquote(path.stem) for path in (data_folder() / "chats").glob("*.json"))


def write_privately(path: Path, data: bytes) -> None:
    """Replaces a file as a whole, with one that only its owner can read."""
    if path.is_relative_to(data_folder()):
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as cause:
            raise write_error(path, cause) from cause
    with atomic_file(path, len(data)) as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(data)
