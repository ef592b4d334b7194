"""The models that are on this machine, and what can be told of each without loading it."""

import hashlib
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.checkpoints import ModelFiles, stores
from treadle.checkpoints.contents import read_contents
from treadle.checkpoints.manifest import Manifest
from treadle.checkpoints.ollama_store import OllamaModel
from treadle.checkpoints.sources import locate_offline
from treadle.checkpoints.stored_model import StoredModel
from treadle.engine.catalogue.facts import HeaderFacts, header_facts
from treadle.engine.catalogue.text_facts import TextFacts, text_facts
from treadle.errors import TreadleError
from treadle.options import checks

_LONGEST_ARRAY = 512  # of those in `metadata`: one value for each layer, but not for each token


@dataclass(frozen=True, kw_only=True)
class LocalModel(HeaderFacts):
    """A model on this machine. Its methods read its files, and raise ModelError if they cannot."""

    name: str
    source: str  # for `load`. That of a stored model is never taken for a path or downloaded
    store: str  # huggingface, ollama or lmstudio, and empty for a path
    size: int  # bytes on disk
    modified: float  # seconds since 1970
    digest: str  # a SHA-256 that changes when its files do, though it is not of their contents

    @staticmethod
    def of(source: str | os.PathLike[str]) -> "LocalModel":
        """The model that `load` would open, which must be on this machine. It may be a path."""
        files, text = locate_offline(source), os.fspath(source)
        with suppress(TreadleError):
            if (stored := stores.look_up(files.name)) and stored.open().paths() == files.paths():
                return local_model(stored)
        unstored = StoredModel("", files.name, text, lambda: files, ())
        return replace(local_model(unstored), source=text)

    def metadata(self) -> dict[str, Any]:
        """Its GGUF keys as JSON values, without long arrays. A folder gets the main ones."""
        if stated := self._files().metadata:
            # These are paths on the machine that quantised it.
            hidden = ("quantize.imatrix.file", "quantize.imatrix.dataset")
            values = {key: _as_json(value) for key, value in stated.items() if key not in hidden}
        else:
            settings, prefix = read_contents(self._files()).settings, self.architecture
            values = {"general.architecture": prefix} | {
                f"{prefix}.{key}": value
                for key, value in {
                    "context_length": self.context,
                    "embedding_length": settings.get("hidden_size"),
                    "block_count": settings.get("num_hidden_layers"),
                    "attention.head_count": settings.get("num_attention_heads"),
                    "attention.head_count_kv": settings.get("num_key_value_heads"),
                    "vocab_size": self.vocab_size,
                }.items()
                if value
            }
        return {"general.parameter_count": self.parameters} | values

    def capabilities(self) -> tuple[str, ...]:
        """In Ollama's words: completion, embedding, vision, tools, thinking and insert."""
        generates = "generate" in self.tasks
        has = {"completion": generates, "embedding": "embed" in self.tasks}
        own = (name for name, is_so in (has | {"vision": self.has_vision}).items() if is_so)
        return (*own, *(self._text().capabilities if generates else ()))

    def defaults(self) -> dict[str, Any]:
        """Its `template`, `system` message, `license` and sampling `options`, or empty values."""
        files = self._files()
        if own := files.manifest:
            return {
                "template": own.template or str(files.metadata.get("tokenizer.chat_template", "")),
                "system": own.system,
                "license": own.license,
                "options": dict(own.parameters),
            }
        options = read_contents(files).sampling()
        return {"template": self._text().template, "system": "", "license": "", "options": options}

    def _files(self) -> ModelFiles:
        return locate_offline(self.source)

    def _text(self) -> TextFacts:
        return text_facts(self.source, self.digest, self.vocab_size)


def local_models() -> list[LocalModel]:
    """The models in Hugging Face's cache, Ollama's store and LM Studio's folders, newest first."""
    return sorted(map(local_model, stores.stored_models()), key=lambda model: -model.modified)


def find_local_model(name: str) -> LocalModel:
    """The stored model of this name, which is never taken for a path and starts no download."""
    if not isinstance(name, str):
        raise checks.refuse("name", "text", name)
    return local_model(stores.require(name))


def local_model(stored: StoredModel) -> LocalModel:
    """Describes a stored model. One that is broken has a `problem`."""
    try:
        files = stored.open()
        state = _state(files.paths(), files.manifest)
        facts = header_facts(stored.source, state["digest"], files)
    except (TreadleError, OSError) as error:
        state, facts = _state(stored.paths, None), HeaderFacts(problem=str(error))
    return LocalModel(
        name=stored.name, source=stored.source, store=stored.store, **state, **asdict(facts)
    )


def _state(paths: Iterable[Path], manifest: Manifest | None) -> dict[str, Any]:
    """The size, time and digest of these files. For Ollama they are its manifest's."""
    stamps = {}
    for path in paths:
        with suppress(OSError):
            stamps[path.name] = (status := path.stat()).st_size, status.st_mtime
    digest = hashlib.sha256(manifest.path.read_bytes() if manifest else ascii(stamps).encode())
    times = [manifest.path.stat().st_mtime] if manifest else [time for _, time in stamps.values()]
    size = OllamaModel(manifest.path).size if manifest else sum(n for n, _ in stamps.values())
    return {"size": size, "modified": max(times, default=0.0), "digest": digest.hexdigest()}


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | list):
        items = np.asarray(value).tolist() if len(value) <= _LONGEST_ARRAY else None
        return items and [*map(_as_json, items)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
