"""Ollama's store, which is only ever read: manifests/HOST/NAMESPACE/MODEL/TAG, and blobs/."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.manifest import Manifest
from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError
from treadle.system.textfiles import read_bytes

# Where Ollama's Linux installer, and distributions' packages, have its service keep models.
SERVICE_STORES = (
    Path("/usr/share/ollama/.ollama/models"),
    Path("/var/lib/ollama/.ollama/models"),
    Path("/var/lib/ollama"),
)
_HOST, _NAMESPACE = "registry.ollama.ai", "library"
_PART = r"\w[\w.-]{0,79}"
# [[HOST/]NAMESPACE/]MODEL:TAG. Any other file among the manifests is none.
_NAME = re.compile(rf"((\w[\w.:-]{{0,349}}/)?\w[\w-]{{0,79}}/)?{_PART}:{_PART}", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MEDIA_TYPE = "application/vnd.ollama.image."


@dataclass(frozen=True)
class OllamaModel:
    """A name in a store. Whatever reads its manifest raises ModelError if that is damaged."""

    path: Path  # of the manifest

    @property
    def name(self) -> str:
        """As `ollama list` gives it."""
        host, namespace, model, tag = self.path.parts[-4:]
        if host.lower() != _HOST:
            return f"{host}/{namespace}/{model}:{tag}"
        return f"{model}:{tag}" if namespace.lower() == _NAMESPACE else f"{namespace}/{model}:{tag}"

    @property
    def store(self) -> Path:
        return self.path.parents[4]

    @property
    def digest(self) -> str:
        """The manifest's SHA-256, which is the model's id in Ollama too."""
        return hashlib.sha256(self._bytes).hexdigest()

    @property
    def size(self) -> int:
        """The bytes of all its blobs, as the manifest states them."""
        sizes = (layer.get("size") for layer in (*self._layers, self._document.section("config")))
        return sum(size for size in sizes if isinstance(size, int))

    def files(self) -> ModelFiles:
        """Its weights and all that goes with them, or the reason that it cannot run here."""
        stated = self._document.section("config")
        config = self._object(self._blob(stated)) if stated.get("digest") else Settings({}, "")
        if host := config.get("remote_host"):
            raise ModelError(f"{self.name} runs at {host}: Ollama's store has no weights for it")
        if (kind := config.get("model_format") or "gguf") != "gguf":
            raise ModelError(
                f"Ollama holds {self.name} as {kind}, and only its GGUF models are supported"
            )
        weights, projectors = self._blobs("model"), self._blobs("projector")
        if len(weights) != 1:
            raise ModelError(f"{self.name} has {len(weights)} files of weights, and must have one")
        parameters, adapters = self._blobs("params"), self._blobs("adapter")
        if len(adapters) > 1:
            raise ModelError(f"{self.name} has {len(adapters)} adapters, and only one is supported")
        manifest = Manifest(
            path=self.path,
            template=self._text("template") or self._text("prompt"),
            renderer=config.text("renderer", ""),
            parser=config.text("parser", ""),
            system=self._text("system"),
            messages=self._messages(),
            parameters=self._object(parameters[-1]).values if parameters else {},
            license=self._text("license"),
            adapter=adapters[0] if adapters else None,
        )
        mmproj = projectors[0] if projectors else None
        return ModelFiles(self.name, weights[0].parent, (weights[0],), mmproj, manifest=manifest)

    @cached_property
    def _bytes(self) -> bytes:
        return read_bytes(self.path, error=ModelError)

    @cached_property
    def _document(self) -> Settings:
        return Settings(_json(self._bytes, self.path, dict), str(self.path))

    @cached_property
    def _layers(self) -> list[Settings]:
        layers = self._document.get("layers", [])
        if not isinstance(layers, list) or not all(isinstance(each, dict) for each in layers):
            raise self._document.invalid("layers", "a list of objects")
        return [Settings(layer, f"a layer of {self.path}") for layer in layers]

    def _blobs(self, kind: str) -> list[Path]:
        wanted = _MEDIA_TYPE + kind
        return [self._blob(layer) for layer in self._layers if layer.get("mediaType") == wanted]

    def _blob(self, layer: Settings) -> Path:
        if not (digest := _DIGEST.fullmatch(layer.text("digest"))):
            raise layer.invalid("digest", "a SHA-256 digest")
        path = self.store / "blobs" / f"sha256-{digest[1]}"
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            raise ModelError(
                f"{self.name} is incomplete: there is no {path}. Pull or create it again in Ollama"
            ) from None
        except OSError as cause:
            raise ModelError(f"cannot read {path}: {cause.strerror}") from cause
        if size != layer.get("size", size):
            raise ModelError(
                f"{self.name} is damaged: {path} has {size:,} bytes, and its manifest says "
                f"{layer.get('size')}. Pull or create it again in Ollama"
            )
        return path

    def _text(self, kind: str) -> str:
        """The last such layer, byte for byte: a template's line ends are part of the prompt."""
        blobs = self._blobs(kind)
        return read_bytes(blobs[-1], error=ModelError).decode(errors="replace") if blobs else ""

    def _object(self, blob: Path) -> Settings:
        return Settings(_json(read_bytes(blob, error=ModelError), blob, dict), str(blob))

    def _messages(self) -> list[dict[str, str]]:
        origin = f"the preset messages of {self.name}"
        messages = _json(self._text("messages") or "[]", origin, list)
        each = (Settings(m if isinstance(m, dict) else {}, origin) for m in messages)
        return [{"role": m.text("role").lower(), "content": m.text("content", "")} for m in each]


def stores() -> list[Path]:
    """`OLLAMA_MODELS` if it is set, as for Ollama. Otherwise the user's, and then the service's."""
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(chosen)).absolute()]  # noqa: PTH111 (Path's can raise)
    return [Path(os.path.expanduser("~/.ollama/models")), *SERVICE_STORES]  # noqa: PTH111


def models() -> list[OllamaModel]:
    """Every name that the stores hold, once. No manifest is read."""
    found: dict[str, OllamaModel] = {}
    for model in _all_models():
        found.setdefault(model.name.lower(), model)
    return list(found.values())


def _all_models() -> Iterator[OllamaModel]:
    for store in stores():
        root = store / "manifests"
        # Unlike Path's, these tests take a folder that we may not enter for an absent one.
        for path in sorted(root.glob("*/*/*/*")) if os.path.isdir(root) else ():  # noqa: PTH112
            model = OllamaModel(path)
            if _NAME.fullmatch(model.name) and os.path.isfile(path):  # noqa: PTH113
                yield model


def _json(text: str | bytes, origin: object, kind: type) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise ModelError(f"{origin} is not valid JSON: {cause}") from cause
    if not isinstance(value, kind):
        raise ModelError(f"{origin} must hold a JSON {'object' if kind is dict else 'list'}")
    return value
