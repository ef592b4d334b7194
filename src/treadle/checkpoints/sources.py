"""Turns what the user typed into files on this machine."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from treadle.checkpoints import layout
from treadle.checkpoints.files import ModelFiles
from treadle.errors import InputError, ModelError
from treadle.weights import Progress

if TYPE_CHECKING:  # a local model imports nothing of the hub
    from treadle.checkpoints.hub import HubAddress
    from treadle.checkpoints.hub_download import Download

# Called with a folder and the names of its files, of which only the small ones are there yet.
ConfigCheck = Callable[[Path, Collection[str]], object]

_T = TypeVar("_T")
_FOLDER_FILE_SUFFIXES = (".safetensors", ".pth", ".json", ".model")
_FILE_SUFFIXES = (".gguf", ".bin", *_FOLDER_FILE_SUFFIXES)


def locate(
    source: str | os.PathLike[str],
    *,
    weights: bool = True,
    progress: Progress | None = None,
    check: Callable[[ModelFiles], object] | None = None,
    check_config: ConfigCheck | None = None,
    wants_mtp: Callable[[ModelFiles], bool] | None = None,
) -> ModelFiles:
    """Finds a folder, a GGUF file, or a model on the hub by id or URL, downloading if it must.

    Without `weights`, only a tokenizer has to be there, and nothing more is downloaded. Before any
    weights are, `check` may refuse stand-ins for the files, in which the weights are zeros. Before
    even their headers are, `check_config` may refuse a folder by its config. After them,
    `wants_mtp` says whether to download a prediction layer that lies beside the model.
    """

    def download(download: "Download") -> ModelFiles:
        files = download.finish(check)
        return download.add_mtp(files, wants_mtp) if wants_mtp else files

    return _open(source, weights, progress, check_config, lambda files: files, download)


def examine(
    source: str | os.PathLike[str],
    look: Callable[[ModelFiles], _T],
    progress: Progress | None = None,
    *,
    check_config: ConfigCheck | None = None,
) -> _T:
    """What `look` makes of a model's files, or of stand-ins if they are only on the hub."""
    return _open(source, True, progress, check_config, look, lambda d: d.examine(look))


def _open(
    source: object,
    weights: bool,
    progress: Progress | None,
    check_config: ConfigCheck | None,
    if_local: Callable[[ModelFiles], _T],
    if_remote: Callable[["Download"], _T],
) -> _T:
    """Tries the disk, the hub's cache and the hub, and last what other programs have cached."""
    found = find(source, weights)
    if isinstance(found, ModelFiles):
        return if_local(found)

    from treadle.checkpoints.hub import CachedModel

    model = CachedModel(found, weights)
    if files := model.find():
        return if_local(files)

    from treadle.checkpoints.hub_client import UnreachableError
    from treadle.checkpoints.hub_download import Download

    try:
        return if_remote(Download(model, progress, check_config))
    except UnreachableError:
        if files := model.find_offline():
            return if_local(files)
        raise


def find(source: object, weights: bool = True) -> "ModelFiles | HubAddress":
    """The local files that a source names, or else its address on the hub. Nothing is fetched."""
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InputError(f"a model is given as a folder, a GGUF file or a hub id, not {source!r}")
    base, _, tag = text.partition(":")
    try:
        path, base_path = _absolute(text), _absolute(base)
        if path.is_file():
            return _locate_file(path, weights)
        if path.is_dir():
            return _locate_folder(path, None, weights)

        from treadle.checkpoints import hub

        if isinstance(source, str) and not base_path.is_dir() and (address := hub.parse_url(text)):
            return address
        if base and tag and base_path.is_dir():
            return _locate_folder(base_path, tag, weights)
        if path.exists():
            raise ModelError(f"{text} is neither a regular file nor a folder")
        names_file = text.lower().endswith(_FILE_SUFFIXES) and not tag
        if not isinstance(source, str) or names_file or not (address := hub.parse_id(text)):
            raise ModelError(f"there is no file or folder {text}")
        if "/" in base and base_path.parent.is_dir():
            raise ModelError(
                f"there is no file or folder {base} (it is not taken for a hub id, "
                f"since {base_path.parent.name} is a folder here)"
            )
    except OSError as cause:
        raise ModelError(f"cannot read {text}: {cause.strerror}") from cause
    return address


def _absolute(text: str) -> Path:
    # Links are not followed: in the hub's cache they lead to files that are named by their hashes.
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)
    return path.resolve() if path.name == ".." else path


def _locate_folder(folder: Path, tag: str | None, weights: bool) -> ModelFiles:
    names = layout.list_folder(folder)
    if tag is None:
        if layout.weight_entries(names):
            return ModelFiles(folder.name, folder)
        models = layout.gguf_models(names)
        if not weights and len(models) != 1 and layout.has_vocabulary(names):
            return ModelFiles(folder.name, folder)
        if not weights and not models:
            raise ModelError(f"{folder} has no tokenizer.json, tokenizer.model or GGUF file")
    return _locate_gguf(folder / layout.choose_gguf(names, tag, str(folder)), weights)


def _locate_file(path: Path, weights: bool) -> ModelFiles:
    """One of a Hugging Face folder's own files stands for the folder. Any other must be GGUF."""
    folder = path.parent
    if path.suffix not in (".bin", *_FOLDER_FILE_SUFFIXES):
        return _locate_gguf(path, weights)
    names = layout.list_folder(folder)
    if not weights and path.name in layout.VOCABULARY_FILES:
        return ModelFiles(folder.name, folder)
    entries = layout.weight_entries(names)
    if entries and path.name in (
        *layout.CONFIG_FILES,
        *entries,
        *layout.weight_files(folder, names),
    ):
        return ModelFiles(folder.name, folder)
    if path.suffix == ".bin" and not path.name.startswith("pytorch_model"):
        return _locate_gguf(path, weights)
    raise ModelError(
        f"{path} is not a whole model: give a GGUF file, or a folder with a config.json and weights"
    )


def _locate_gguf(path: Path, weights: bool) -> ModelFiles:
    folder = path.parent
    parts = tuple(folder / name for name in layout.gguf_parts(path.name))
    for number, part in enumerate(parts if weights else parts[:1], start=1):
        if not part.is_file():
            raise ModelError(f"part {number} of {len(parts)} is missing: there is no {part}")
    names = layout.list_folder(folder)
    mmproj, mtp = (
        folder / name if (name := choose(names, path.name)) else None
        for choose in (layout.choose_mmproj, layout.choose_mtp)
    )
    return ModelFiles(layout.gguf_stem(path.name), folder, parts, mmproj, mtp=mtp)
