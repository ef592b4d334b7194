"""Models on the Hugging Face hub: their addresses, and their files in the hub's usual cache.

A repository's listing is saved beside its files. It tells a complete model from an interrupted
download, so a complete one opens without the network or the hub's slow imports. Only `pull` looks
for newer versions.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from treadle.checkpoints import layout, quantized
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.sentence_modules import MODULES, module_files
from treadle.errors import InputError, ModelError, ResourceError
from treadle.system.atomic import atomic_file
from treadle.system.textfiles import read_json

MAIN = "main"

_HOST = re.compile(r"(https?://)?(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)
_REPO = r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)"
_ID = re.compile(rf"{_REPO}(:(?P<tag>\w.*))?", re.ASCII)
_PAGE = re.compile(
    rf"{_REPO}/(?P<view>tree|blob|resolve|raw|commit)/(?P<revision>(refs/\w+/)?[^/]+)/?(?P<path>.*)",
    re.ASCII,
)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")  # it becomes a path in the cache
_NOT_MODELS = ("datasets/", "spaces/", "collections/", "papers/")
_SMALL_FILES = (
    *layout.CONFIG_FILES,
    "generation_config.json",
    *quantized.OWN_FILES,
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


class HubAddress(NamedTuple):
    repo: str
    tag: str | None = None  # chooses a GGUF model: by type, file or folder
    revision: str = MAIN


def parse_id(text: str) -> HubAddress | None:
    """Reads `owner/repo` or `owner/repo:Q4_K_M`. None for any other text."""
    found = _ID.fullmatch(text)
    return found and HubAddress(found["repo"], found["tag"])


def parse_url(text: str) -> HubAddress | None:
    """Reads Ollama's `hf.co/` form or a browser's address. None if the host is not the hub."""
    if not (host := _HOST.match(text)):
        return None
    rest = re.split(r"[?#]", text[host.end() :])[0].rstrip("/")
    if not rest.startswith(_NOT_MODELS):
        if address := parse_id(rest):
            return address._replace(tag=None) if address.tag == "latest" else address  # Ollama's
        page = _PAGE.fullmatch(rest)
        if page and _REVISION.fullmatch(revision := unquote(page["revision"])):
            path = unquote(page["path"])
            if page["view"] != "tree" and not path.lower().endswith(".gguf"):
                path = path.rpartition("/")[0]  # any other file stands for its folder
            return HubAddress(page["repo"], path or None, revision)
    raise ModelError(f"{text} is not the address of a model, such as hf.co/OWNER/REPO")


def cache_root() -> Path:
    """Hugging Face's cache folder. It need not exist."""
    from huggingface_hub.constants import HF_HUB_CACHE  # not needed to parse an address

    return Path(HF_HUB_CACHE).absolute()


class CachedModel:
    """A model's place in the cache, and which of its files are there.

    A `listing` is the names of all the files of one commit of the repository.
    """

    def __init__(self, address: HubAddress, weights: bool) -> None:
        """Without `weights`, only the model's tokenizer is wanted."""
        self.repo, self.tag, self.revision = address
        self.weights = weights
        self.name = f"{self.repo}:{self.tag}" if self.tag else self.repo
        self.cache = cache_root() / f"models--{self.repo.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        """The folder in which the cache links a commit's files under their own names."""
        return self.cache / "snapshots" / commit

    def gguf(self, listing: Collection[str]) -> list[str]:
        """The parts of the GGUF model that is meant, or none if it is a Hugging Face folder."""
        is_folder = layout.weight_entries(listing) or (
            not self.weights and layout.has_vocabulary(listing)
        )
        if is_folder and not self.tag:
            return []
        tag = self.tag or layout.default_gguf(listing)
        return layout.gguf_parts(layout.choose_gguf(listing, tag, self.repo))

    def announce_choice(self, listing: Collection[str]) -> None:
        """Says which GGUF model is meant, if there are several and no tag chose."""
        is_open = self.weights and not (self.tag or layout.weight_entries(listing))
        if is_open and (file := layout.default_gguf(listing)):
            import logging

            message = "%s has %d GGUF models: using %s, and %s:TYPE chooses another"
            count = len(layout.gguf_models(listing))
            logging.getLogger("treadle").warning(message, self.repo, count, file, self.repo)

    def small_files(self, listing: Collection[str]) -> list[str]:
        """A folder's config, tokenizer and templates, and any modules of sentence-transformers."""
        if self.gguf(listing):
            return []
        vocabulary = [name for name in layout.VOCABULARY_FILES if name in listing][:1]
        templates = [name for name in listing if name.startswith("additional_chat_templates/")]
        modules = module_files(listing) if self.weights else []
        return [name for name in _SMALL_FILES if name in listing] + vocabulary + templates + modules

    def needed(self, commit: str, listing: Collection[str]) -> list[str]:
        """The files to have, weights last. Shards are among them once their index is here."""
        if parts := self.gguf(listing):
            mmproj = layout.choose_mmproj(listing, parts[0])
            return [*filter(None, [mmproj]), *parts] if self.weights else parts[:1]
        names = self.small_files(listing)
        if self.weights:
            entries, folder = layout.weight_entries(listing), self.snapshot(commit)
            names += entries
            if entries[0].endswith(layout.INDEX_SUFFIX) and (folder / entries[0]).is_file():
                names += layout.weight_files(folder, listing)
        return names

    def missing(self, commit: str, listing: Collection[str]) -> list[str]:
        folder = self.snapshot(commit)
        return [name for name in self.needed(commit, listing) if not (folder / name).is_file()]

    def files_at(self, commit: str, listing: Collection[str]) -> ModelFiles | None:
        """The model at this commit, if all that is needed of it is here."""
        folder, parts = self.snapshot(commit), self.gguf(listing)
        if not self.missing(commit, listing):
            mmproj = layout.choose_mmproj(listing, parts[0]) if parts and self.weights else None
            paths = tuple(folder / part for part in parts)
            files = ModelFiles(self.name, folder, paths, folder / mmproj if mmproj else None)
            here = [name for name in listing if layout.is_mtp(name) and (folder / name).is_file()]
            mtp = layout.choose_mtp(here, parts[0]) if parts else None
            return replace(files, mtp=folder / mtp) if mtp else files
        if parts and not self.weights and (copy := self._header_copy(commit, parts[0])).is_file():
            return ModelFiles(self.name, copy.parent, (copy,))
        return None

    def find(self) -> ModelFiles | None:
        """The model, if a saved listing shows that all of it is here."""
        for record in _newest_first(self._records.glob("*.json")):
            with suppress(ModelError):
                listing = read_json(record, error=ModelError)
                if files := self.files_at(record.stem, listing):
                    self.announce_choice(listing)
                    return files
        return None

    def find_offline(self) -> ModelFiles | None:
        """The model as other programs, such as Transformers, may have downloaded it."""
        for commit in self._commits():
            with suppress(OSError, ModelError):
                listing = self._offline_listing(commit)
                is_model = self.gguf(listing) or layout.has_vocabulary(listing)
                if is_model and (files := self.files_at(commit, listing)):
                    self.announce_choice(listing)
                    signs = (
                        self._records / f"{commit}.json",
                        self.snapshot(commit) / MODULES,
                        self.cache / ".no_exist" / commit / MODULES,  # the hub's note of a 404
                    )
                    is_known = files.gguf or any(path.exists() for path in signs)
                    return replace(files, may_lack_modules=not is_known)
        return None

    def files_here(self) -> dict[str, Path]:
        """The files that any of the revision's commits has in the cache, by name."""
        folders = map(self.snapshot, reversed(self._commits()))
        paths = ((folder, path) for folder in folders for path in folder.rglob("*"))
        return {p.relative_to(folder).as_posix(): p for folder, p in paths if not p.is_dir()}

    def listed_sizes(self) -> dict[str, int | None]:
        """The newest listing that was saved, with each file's bytes if the hub gave them."""
        for record in _newest_first(self._records.glob("*.json")):
            with suppress(ModelError):
                return read_json(record, error=ModelError)
        return {}

    def save_listing(self, commit: str, sizes: Mapping[str, int | None]) -> None:
        with suppress(OSError, InputError, ResourceError):  # the whole model may be here already
            _save(self._records / f"{commit}.json", json.dumps(sizes).encode())
            (self.cache / "snapshots").mkdir(exist_ok=True)  # the hub's tools expect it

    def save_revision(self, commit: str) -> None:
        """Points the revision at a commit that is all here. Other programs find files by it."""
        if self.revision != commit and self.snapshot(commit).is_dir():
            with suppress(OSError, InputError, ResourceError):
                _save(self.cache / "refs" / self.revision, commit.encode())

    def save_header(self, commit: str, name: str, header: bytes) -> None:
        """Keeps the beginning of a GGUF file, when only its tokenizer was wanted."""
        _save(self._header_copy(commit, name), header)

    @property
    def _records(self) -> Path:
        own = self.cache / "treadle"
        return own if self.revision == MAIN else own / "revisions" / quote(self.revision, safe="")

    def _header_copy(self, commit: str, name: str) -> Path:
        return self._records / commit / name

    def _commits(self) -> list[str]:
        """The revision's commit, and then those at which the main branch may have been before."""
        refs, folder = {}, self.cache / "refs"
        for path in folder.rglob("*"):
            with suppress(OSError, ValueError):
                refs[path.relative_to(folder).as_posix()] = path.read_text().strip()
        commit = refs.get(self.revision) or self.revision
        if self.revision != MAIN:
            return [commit]
        others = {*refs.values(), *(p.stem for p in self.cache.glob("treadle/revisions/*/*.json"))}
        snapshots = _newest_first(self.cache.glob("snapshots/*"))
        return [commit, *(path.name for path in snapshots if path.name not in others)]

    def _offline_listing(self, commit: str) -> list[str]:
        """The saved listing without absent mmproj files, or else the files that are here."""
        folder, record = self.snapshot(commit), self._records / f"{commit}.json"
        here = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        if not record.exists():
            return here
        listing = read_json(record, error=ModelError)
        return [name for name in listing if name in here or not layout.is_mmproj(name)]


def _save(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path, len(data)) as file:
        file.write(data)


def _newest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: -path.stat().st_mtime)
