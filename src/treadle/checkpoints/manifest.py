"""What an Ollama manifest adds to a model's weights: a template, presets and parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.checkpoints.settings import Settings

# Ollama's parameters that are our options of generation as they stand.
_SAME = {
    **{name: name for name in ("temperature", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Manifest:
    """A manifest's small layers, read. Texts are empty where it has none."""

    path: Path
    template: str = ""  # in Go's template language
    renderer: str = ""  # names a prompt format that is built into Ollama, and outranks `template`
    parser: str = ""  # names Ollama's reader of that format's replies
    system: str = ""
    messages: Sequence[Mapping[str, Any]] = ()  # which begin every conversation
    parameters: Mapping[str, Any] = field(default_factory=dict)  # by Ollama's names
    license: str = ""
    adapters: tuple[Path, ...] = ()

    @property
    def context(self) -> int | None:
        """`num_ctx`, if it sets a length."""
        length = self._settings.integer("num_ctx", 0, least=-1)
        return length if length > 0 else None

    def generation_options(self) -> dict[str, Any]:
        """The parameters that shape a reply, as our options."""
        settings = self._settings
        options = {ours: settings.get(key) for key, ours in _SAME.items() if key in settings}
        if "top_k" in settings:
            options["top_k"] = max(settings.integer("top_k", least=-1), 0)
        if (most := settings.integer("num_predict", -1, least=-2)) > 0:  # below, there is no limit
            options["max_new_tokens"] = most
        return options

    def with_presets(self, messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """A conversation after the preset messages. Its own system message replaces ours."""
        if messages and messages[0].get("role") in ("system", "developer"):
            return [messages[0], *self.messages, *messages[1:]]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.messages, *messages]

    @property
    def _settings(self) -> Settings:
        return Settings(self.parameters, f"the parameters of {self.path}")
