"""Models on the Hugging Face hub, kept in its usual cache.

A repository's listing is saved beside its files. It tells a complete model from an interrupted
download, so a complete one opens without the network or the hub's slow imports.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import constants

from treadle.atomic import atomic_file
from treadle.checkpoints import layout
from treadle.checkpoints.files import ModelFiles
from treadle.errors import InputError, ModelError, ResourceError
from treadle.textfiles import read_json
from treadle.weights import Progress

_SMALL_FILES = (
    *layout.CONFIG_FILES,
    "generation_config.json",
    "quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def fetch(repo: str, tag: str | None, *, weights: bool, progress: Progress | None) -> ModelFiles:
    """Downloads what the cache lacks. A cached model is not checked for newer versions."""
    request = _Request(repo, tag, weights)
    for record in sorted(request.records.glob("*.json"), key=_age):
        with suppress(ModelError):
            listing = read_json(record, error=ModelError)
            if files := request.find_cached(record.stem, listing):
                return files

    from treadle.checkpoints.hub_client import UnreachableError

    try:
        return _download(request, progress)
    except UnreachableError:
        if files := _cached_by_others(request):
            return files
        raise


@dataclass(frozen=True)
class _Request:
    repo: str
    tag: str | None
    weights: bool

    @property
    def cache(self) -> Path:
        return Path(constants.HF_HUB_CACHE).absolute() / f"models--{self.repo.replace('/', '--')}"

    @property
    def records(self) -> Path:
        return self.cache / "treadle"

    def snapshot(self, commit: str) -> Path:
        return self.cache / "snapshots" / commit

    def header_copy(self, commit: str, name: str) -> Path:
        """Where the beginning of a GGUF file is kept, when only its tokenizer was wanted."""
        return self.records / commit / name

    def gguf(self, listing: Collection[str]) -> list[str]:
        """The parts of the GGUF model that is meant, or none if it is a Hugging Face folder."""
        is_folder = layout.weight_entries(listing) or (
            not self.weights and layout.has_vocabulary(listing)
        )
        if is_folder and not self.tag:
            return []
        return layout.gguf_parts(layout.choose_gguf(listing, self.tag, self.repo))

    def needed(self, commit: str, listing: Collection[str]) -> list[str]:
        """The files to have, weights last. Shards are among them once their index is here."""
        if parts := self.gguf(listing):
            mmproj = layout.choose_mmproj(listing, parts[0])
            return [*filter(None, [mmproj]), *parts] if self.weights else parts[:1]
        vocabulary = [name for name in layout.VOCABULARY_FILES if name in listing][:1]
        templates = [name for name in listing if name.startswith("additional_chat_templates/")]
        names = [name for name in _SMALL_FILES if name in listing] + vocabulary + templates
        if self.weights:
            entries, folder = layout.weight_entries(listing), self.snapshot(commit)
            names += entries
            if entries[0].endswith(layout.INDEX_SUFFIX) and (folder / entries[0]).is_file():
                names += layout.weight_files(folder, listing)
        return names

    def missing(self, commit: str, listing: Collection[str]) -> list[str]:
        folder = self.snapshot(commit)
        return [name for name in self.needed(commit, listing) if not (folder / name).is_file()]

    def find_cached(self, commit: str, listing: Collection[str]) -> ModelFiles | None:
        name = f"{self.repo}:{self.tag}" if self.tag else self.repo
        folder, parts = self.snapshot(commit), self.gguf(listing)
        if not self.missing(commit, listing):
            mmproj = layout.choose_mmproj(listing, parts[0]) if parts and self.weights else None
            paths = tuple(folder / part for part in parts)
            return ModelFiles(name, folder, paths, folder / mmproj if mmproj else None)
        if parts and not self.weights and (copy := self.header_copy(commit, parts[0])).is_file():
            return ModelFiles(name, copy.parent, (copy,))
        return None


def _download(request: _Request, progress: Progress | None) -> ModelFiles:
    from treadle.checkpoints import hub_client

    with hub_client.explained(request.repo):
        commit, sizes = hub_client.list_files(request.repo)
        sizes = {name: size for name, size in sizes.items() if _stays_inside(name)}
        parts, missing = request.gguf(sizes), request.missing(commit, sizes)
        if absent := [name for name in missing if name not in sizes]:
            raise ModelError(f"{request.repo} lacks {absent[0]}, which is a part of the model")
        hub_client.remove_abandoned(request.cache)
        with suppress(OSError, InputError, ResourceError):  # the whole model may be here already
            _save(request.records / f"{commit}.json", json.dumps(sizes).encode())
            # Files are fetched by commit, so that they agree. Other programs look for this name.
            _save(request.cache / "refs" / "main", commit.encode())

        if missing and parts and not request.weights:
            header = hub_client.download_gguf_header(request.repo, commit, parts[0], progress)
            _save(request.header_copy(commit, parts[0]), header)
        else:
            # An index comes first and uncounted, since the total depends on what it lists.
            indexes = {name: sizes[name] for name in missing if name.endswith(layout.INDEX_SUFFIX)}
            hub_client.download(request.repo, commit, indexes, None)
            wanted = {name: sizes[name] for name in request.missing(commit, sizes)}
            hub_client.download(request.repo, commit, wanted, progress)
    files = request.find_cached(commit, sizes)
    if files is None:
        raise ModelError(f"files of {request.repo} are missing from {request.cache}: try again")
    return files


def _save(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path, len(data)) as file:
        file.write(data)


def _cached_by_others(request: _Request) -> ModelFiles | None:
    """A model that Transformers, say, downloaded. With no listing, its own files must do."""
    with suppress(OSError, ModelError):
        commit = (request.cache / "refs" / "main").read_text().strip()
        folder = request.snapshot(commit)
        listing = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        is_ours = (request.records / f"{commit}.json").exists()
        if not is_ours and (request.gguf(listing) or layout.has_vocabulary(listing)):
            return request.find_cached(commit, listing)
    return None


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and not any(part.startswith(".") for part in path.parts)


def _age(path: Path) -> float:
    return -path.stat().st_mtime
