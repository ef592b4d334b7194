"""What an Ollama manifest adds to a model's weights: a template, presets and parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.checkpoints.settings import Settings

# Ollama's parameters that are our options of generation as they stand.
_SAME = {
    **{name: name for name in ("temperature", "min_p", "seed")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_last_n": "penalty_window",
}
# What Ollama samples with where a manifest is silent, and so what its author tried it with.
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "penalty_window": 64}
# Samplers that we lack, each with the value that turns it off.
_LACKING = {"typical_p": 1, "tfs_z": 1, "mirostat": 0}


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
    adapter: Path | None = None  # a LoRA that is part of the model

    @property
    def context(self) -> int | None:
        """`num_ctx`, if it sets a length."""
        length = self._settings.integer("num_ctx", 0, least=-1)
        return length if length > 0 else None

    def generation_options(self) -> dict[str, Any]:
        """The parameters that shape a reply, as our options."""
        settings = self._settings
        options = {ours: settings.get(key) for key, ours in _SAME.items() if key in settings}
        stops = settings.get("stop", [])
        if not isinstance(stops, list) or not all(isinstance(text, str) for text in stops):
            raise settings.invalid("stop", "a list of strings")
        options["stop"] = [text for text in stops if text]
        if "top_k" in settings:
            options["top_k"] = max(settings.integer("top_k", least=-1), 0)
        if "top_p" in settings:  # at zero, only the best token is left
            share = settings.number("top_p", zero=True)
            options |= {"top_p": min(share, 1)} if share else {"top_k": 1}
        if "repeat_penalty" in settings:
            options["repetition_penalty"] = settings.number("repeat_penalty", zero=True) or 1
        if (most := settings.integer("num_predict", -1, least=-2)) > 0:  # below, there is no limit
            options["max_new_tokens"] = most
        return options

    def unhonoured(self) -> list[str]:
        """The parameters that would change a reply, and that we have no option for."""
        return [key for key, off in _LACKING.items() if self._settings.get(key, off) != off]

    def with_presets(self, messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """A conversation after the preset messages. Its own system message replaces ours."""
        if messages and messages[0].get("role") in ("system", "developer"):
            return [messages[0], *self.messages, *messages[1:]]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.messages, *messages]

    @property
    def _settings(self) -> Settings:
        return Settings(self.parameters, f"the parameters of {self.path}")
