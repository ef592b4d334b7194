"""Keeps what a load converts, so that only the first start pays for it."""

import fcntl
import hashlib
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from treadle.architectures.loading import revision
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.gguf_file import read_tensors
from treadle.checkpoints.held import HeldFile
from treadle.checkpoints.mapped import MappedFile, TensorInfo
from treadle.conversion.converter import convert_files
from treadle.conversion.recipes import find_recipe
from treadle.errors import ModelError, ResourceError
from treadle.system.atomic import Destination, write_error
from treadle.weights import Progress, Tensor

# Raise this with any change to the weights that a conversion writes. Batch jobs then start anew.
QUANTIZER_VERSION = 2
_METADATA_VERSION = 3  # raise this with any other change to what a conversion writes

_T = TypeVar("_T")
_DESCRIPTORS = Path("/dev/fd")  # the only path to a file without a name
_ADVICE = "TREADLE_CACHE chooses another folder"


def cached_conversion(
    files: ModelFiles, recipe: str, *, threads: int | None = None, progress: Progress | None = None
) -> ModelFiles:
    """The model as a GGUF file in the user's cache folder, converted now if it is not there.

    Read the tokenizer from `files`: one that GGUF cannot describe is left out of the copy.
    """
    chosen = find_recipe(recipe)

    def write(destination: Destination) -> None:
        convert_files(
            files, destination, chosen, threads=threads, progress=progress, needs_vocabulary=False
        )

    return _cached(files, chosen.name, ".gguf", partial(_open_gguf, files), write)


def cached_rearrangement(
    files: ModelFiles, tensors: Mapping[str, Tensor], progress: Progress | None = None
) -> tuple[dict[str, Tensor], list[HeldFile]]:
    """Makes every tensor mappable, by writing those that are `rearranged` to a file in the cache.

    Returns the tensors, and that file if there is one.
    """
    places, size = {}, 0
    for key, tensor in sorted(tensors.items()):
        if tensor.rearranged:
            places[key] = TensorInfo(tensor.name, tensor.type, tensor.shape, size)
            size = places[key].end + -places[key].end % 64
    if not places:
        return dict(tensors), []

    def write(destination: Destination) -> None:
        with destination(size) as file:
            for key, place in places.items():
                file.seek(place.start)
                file.write(tensors[key].read().data)
                tensors[key].release()
                if progress:
                    progress("load", place.end + -place.end % 64, size)

    def read(path: Path) -> tuple[dict[str, Tensor], list[HeldFile]]:
        file = MappedFile(path)
        mapped = {
            key: replace(tensors[key], read=own.read, release=own.release, rearranged=False)
            for key, own in zip(places, file.tensors(places.values()), strict=True)
        }
        return {**tensors, **mapped}, [file.held]

    # The file has no header, so it serves only a load that expects the same tensors in it.
    layout = [(key, place.type.name, place.shape) for key, place in places.items()]
    return _cached(files, "rearranged", ".bin", read, write, layout)


def _cached(
    files: ModelFiles,
    kind: str,
    suffix: str,
    read: Callable[[Path], _T],
    write: Callable[[Destination], None],
    *details: object,
) -> _T:
    """Reads an entry, after writing it if `read` finds it absent or cut off.

    `details` are whatever else the entry's bytes depend on.
    """
    if files.replacements or files.is_temporary:  # no later load could use it
        return _uncached(read, write)
    label = re.sub(r"[^\w.-]+", "-", files.name, flags=re.ASCII)[-64:].lstrip(".-")
    origin = files.gguf[0] if files.gguf else files.folder
    folder = cache_folder() / "quantized" / f"{label}-{_digest(str(origin.resolve()))}"
    snapshot = files.snapshot
    version = (QUANTIZER_VERSION, _METADATA_VERSION, revision(files), files.identity(), *details)
    path = folder / f"{kind}-{_digest(version)}{suffix}"
    with suppress(ModelError):
        return read(path)
    try:
        with _locked(folder / f"{kind}.lock"):
            with suppress(ModelError):  # another process may have written it meanwhile
                return read(path)
            for outdated in folder.glob(f"{kind}-*{suffix}"):
                outdated.unlink(missing_ok=True)
            write(partial(snapshot.derived_file, path))
            return read(path)
    except (OSError, ResourceError) as cause:
        error = write_error(folder, cause) if isinstance(cause, OSError) else cause
        if isinstance(error, ResourceError):
            raise ResourceError(f"{error} ({_ADVICE})") from cause
        warnings.warn(f"{error}, so every load converts the model again ({_ADVICE})", stacklevel=2)
    return _uncached(read, write)


def conversions_of(origin: Path) -> list[Path]:
    """The cache's folders for a Hugging Face folder, or for the first part of a GGUF model."""
    return sorted((cache_folder() / "quantized").glob(f"*-{_digest(str(origin.resolve()))}"))


def _uncached(read: Callable[[Path], _T], write: Callable[[Destination], None]) -> _T:
    """Writes and reads a file without a name, which lasts as long as `read` keeps it mapped."""
    try:
        with _temporary_file() as file:
            write(lambda _: nullcontext(file))
            file.flush()
            return read(_DESCRIPTORS / str(file.fileno()))
    except OSError as cause:
        raise ResourceError(
            f"cannot write a temporary copy of the model: {cause.strerror} ({_ADVICE})"
        ) from cause


def _temporary_file() -> BinaryIO:
    with suppress(OSError):
        return tempfile.TemporaryFile(dir=cache_folder())
    try:
        return tempfile.TemporaryFile()
    except OSError:  # the whole file system is read-only
        if not hasattr(os, "memfd_create"):
            raise
        return os.fdopen(os.memfd_create("treadle"), "w+b")


def cache_folder() -> Path:
    """The user's folder for conversions and digests. It need not exist."""
    if chosen := os.environ.get("TREADLE_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path's raises for a user without one)
    base = base if base.is_absolute() else (home if home.is_absolute() else Path("/")) / ".cache"
    return base / "treadle"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _open_gguf(source: ModelFiles, path: Path) -> ModelFiles:
    """Opens an entry, and checks that it is whole. The load reuses the parsed header."""
    is_temporary = path.parent == _DESCRIPTORS
    files = ModelFiles(
        source.name, path.parent, (path,), source.mmproj, is_temporary=is_temporary, mtp=source.mtp
    )
    read_tensors(files.gguf, files.header)
    return files


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Makes a second process wait for the first one's result."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # as private as a source may be
    # A lock may be writable where its folder is not.
    tempfile.TemporaryFile(dir=path.parent).close()
    with path.open("a") as lock:
        with suppress(OSError):  # without locks, work is repeated but still atomic
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
