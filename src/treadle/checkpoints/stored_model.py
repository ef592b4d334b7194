"""A model that one of this machine's stores holds under a name."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from treadle.checkpoints.files import ModelFiles


@dataclass(frozen=True)
class StoredModel:
    """Making one reads no model's file, so it may turn out to be broken."""

    store: str  # huggingface, ollama or lmstudio
    name: str  # as its users know it
    key: str  # names it within its store, whatever else comes or goes
    open: Callable[[], ModelFiles]  # never downloads
    paths: tuple[Path, ...]  # what there is of it, in case it does not open
    aliases: tuple[str, ...] = ()

    @property
    def source(self) -> str:
        """A spelling that can mean nothing else, neither a path nor a download."""
        return f"{self.store}://{self.key}"
