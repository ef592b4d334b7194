"""Turns what the user typed into files on this machine."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.local_paths import FOLDER_FILE_SUFFIXES, locate_file, locate_folder
from treadle.errors import InputError, ModelError
from treadle.weights import Progress

if TYPE_CHECKING:  # a local model imports nothing of the hub
    from treadle.checkpoints.hub import HubAddress
    from treadle.checkpoints.hub_download import Download
    from treadle.checkpoints.stored_model import StoredModel

# Called with a folder and the names of its files, of which only the small ones are there yet.
ConfigCheck = Callable[[Path, Collection[str]], object]

_T = TypeVar("_T")
_FILE_SUFFIXES = (".gguf", ".bin", *FOLDER_FILE_SUFFIXES)


def locate(
    source: str | os.PathLike[str],
    *,
    weights: bool = True,
    progress: Progress | None = None,
    check: Callable[[ModelFiles], object] | None = None,
    check_config: ConfigCheck | None = None,
    wants_mtp: Callable[[ModelFiles], bool] | None = None,
) -> ModelFiles:
    """Finds a folder, a GGUF file, a stored model or one on the hub, downloading if it must.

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


def locate_offline(source: str | os.PathLike[str]) -> ModelFiles:
    """Finds a model as `locate` does, but only if all of it is on this machine."""
    found = find(source)
    if isinstance(found, ModelFiles):
        return found

    from treadle.checkpoints import hub, stores

    model = hub.CachedModel(found, weights=True)
    if files := model.find() or model.find_offline():
        return files
    if namesake := stores.namesake(os.fspath(source)):
        return namesake.open()
    raise ModelError(f"{model.name} is not downloaded in full")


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

    from treadle.checkpoints import stores
    from treadle.checkpoints.hub_client import UnknownRepoError, UnreachableError, has_repo
    from treadle.checkpoints.hub_download import Download

    if namesake := stores.namesake(str(source)):
        if not has_repo(model.repo):
            return if_local(model.find_offline() or _open_instead(namesake, model.repo))
        program = stores.PROGRAMS[namesake.store]
        _warn(f"{model.repo} is the hub's model; {program}'s is {namesake.name!r}, and is here")
    try:
        return if_remote(Download(model, progress, check_config))
    except (UnknownRepoError, UnreachableError) as error:
        if isinstance(error, UnreachableError) and (files := model.find_offline()):
            return if_local(files)
        raise type(error)(f"{error}{stores.suggestion(model.name)}") from error.__cause__


def find(source: object, weights: bool = True) -> "ModelFiles | HubAddress":
    """The local files that a source names, or else its address on the hub. Nothing is fetched."""
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InputError(f"a model is given as a folder, a GGUF file or a hub id, not {source!r}")
    base, _, tag = text.partition(":")
    try:
        path, base_path = _absolute(text), _absolute(base)
        if isinstance(source, str) and tag.startswith("//"):
            from treadle.checkpoints import stores

            if stores.names_a_store(text):
                return stores.require(text).open()
        if path.is_file():
            return locate_file(path, weights)
        if path.is_dir():
            return locate_folder(path, None, weights)
        if base and tag and base_path.is_dir():
            return locate_folder(base_path, tag, weights)
        if path.exists():
            raise ModelError(f"{text} is neither a regular file nor a folder")
        if not isinstance(source, str):
            raise ModelError(f"there is no file or folder {text}")
        return _find_named(text, is_beside=("/" in base and base_path.parent.is_dir()))
    except OSError as cause:
        raise ModelError(f"cannot read {text}: {cause.strerror}") from cause


def _find_named(name: str, is_beside: bool) -> "ModelFiles | HubAddress":
    """Another program's model of this name, or else its address on the hub.

    `is_beside` says that the name, as a path, would lie in a folder that exists.
    """
    from treadle.checkpoints import hub, stores

    base, _, tag = name.partition(":")
    address, url = hub.parse_id(name), hub.parse_url(name)
    is_hub_id = bool(address and not url and "/" in base)
    is_plain_id = is_hub_id and not tag
    # LM Studio's qwen/qwen3-8b is quantised, and must not stand in for the hub's Qwen/Qwen3-8B.
    stored = stores.look_up(name, any_case=not is_plain_id)
    if stored and stored.store in stores.PROGRAMS:
        if address and not is_beside and stores.namesake(name):
            return address  # the hub has the first claim
        return _open_instead(stored, name) if is_plain_id else stored.open()
    if stored:  # the hub ignores case, and would fill a second folder
        repo = stored.key.partition(":")[0]
        address, url = (each and each._replace(repo=repo) for each in (address, url))
        if not (address or url):  # its tag is a file's name that no address can spell
            return stored.open()
    if url:
        return url
    if not address or (name.lower().endswith(_FILE_SUFFIXES) and not tag):
        raise ModelError(f"there is no file or folder {name}{stores.suggestion(name)}")
    if is_beside:
        raise ModelError(
            f"there is no file or folder {base} (it is not taken for a hub id, "
            f"since {_absolute(base).parent.name} is a folder here)"
        )
    if tag == "latest" and (stored or is_hub_id):
        return address._replace(tag=None)
    if tag and not (is_hub_id or stored):  # Ollama's form, which the hub would not know
        stores.require(name)
    return address


def _open_instead(stored: "StoredModel", hub_id: str) -> ModelFiles:
    """Opens another program's model that was named as the hub's are, and says so."""
    from treadle.checkpoints.stores import PROGRAMS

    if stored.name != hub_id:
        program = PROGRAMS[stored.store]
        _warn(f"using {program}'s {stored.name!r}; hf.co/{hub_id} would mean the hub's model")
    return stored.open()


def _warn(message: str) -> None:
    import logging

    logging.getLogger("treadle").warning("%s", message)


def _absolute(text: str) -> Path:
    # Links are not followed: in the hub's cache they lead to files that are named by their hashes.
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)
    return path.resolve() if path.name == ".." else path
