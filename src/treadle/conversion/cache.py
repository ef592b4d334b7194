"""Keeps what a load converts, so that only the first start pays for it."""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from treadle.checkpoints import families
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.gguf_file import read_tensors
from treadle.checkpoints.mapped import MappedFile, Placement
from treadle.conversion.atomic import atomic_file, write_error
from treadle.conversion.converter import convert_files, source_paths
from treadle.conversion.recipes import find_recipe
from treadle.errors import ModelError
from treadle.weights import Progress, Tensor

# Raise this with any change to the bytes that a conversion writes.
QUANTIZER_VERSION = 2

_T = TypeVar("_T")


def cached_conversion(
    files: ModelFiles, recipe: str, *, threads: int | None = None, progress: Progress | None = None
) -> ModelFiles:
    """The model as a GGUF file in the user's cache folder, converted now if it is not there.

    Read the tokenizer from `files`: one that GGUF cannot describe is left out of the copy.
    """
    chosen = find_recipe(recipe)

    def write(path: Path) -> None:
        convert_files(
            files, path, chosen, threads=threads, progress=progress, needs_vocabulary=False
        )

    return _cached(files, chosen.name, ".gguf", partial(_open_gguf, files), write)


def cached_rearrangement(
    files: ModelFiles, tensors: Mapping[str, Tensor], progress: Progress | None = None
) -> dict[str, Tensor]:
    """The same tensors, all in mapped files. Those that are rearranged get one in the cache."""
    places, size = {}, 0
    for key, tensor in sorted(tensors.items()):
        if tensor.rearranged:
            places[key] = Placement(tensor.name, tensor.type, tensor.shape, size)
            size = places[key].end + -places[key].end % 64
    if not places:
        return dict(tensors)

    def write(path: Path) -> None:
        with atomic_file(path, size) as file:
            for key, place in places.items():
                file.seek(place.start)
                file.write(tensors[key].read().data)
                tensors[key].release()
                if progress:
                    progress("load", place.end + -place.end % 64, size)

    def read(path: Path) -> dict[str, Tensor]:
        return dict(zip(places, MappedFile(path).tensors(places.values()), strict=True))

    return {**tensors, **_cached(files, "rearranged", ".bin", read, write)}


def _cached(
    files: ModelFiles,
    kind: str,
    suffix: str,
    read: Callable[[Path], _T],
    write: Callable[[Path], None],
) -> _T:
    """Reads an entry, after writing it if `read` finds it absent or cut off."""
    label = re.sub(r"[^\w.-]+", "-", files.name, flags=re.ASCII)[-64:].lstrip(".-")
    origin = files.gguf[0] if files.gguf else files.folder
    folder = cache_folder() / "quantized" / f"{label}-{_digest(str(origin.resolve()))}"
    version = (QUANTIZER_VERSION, families.revision(files), source_identity(files))
    path = folder / f"{kind}-{_digest(version)}{suffix}"
    with suppress(ModelError):
        return read(path)
    with _locked(folder / f"{kind}.lock"):
        with suppress(ModelError):  # another process may have written it meanwhile
            return read(path)
        for outdated in folder.glob(f"{kind}-*{suffix}"):
            outdated.unlink(missing_ok=True)
        write(path)
        return read(path)


def forget(origin: Path) -> None:
    """Removes what was made from a GGUF file or a folder that is about to go."""
    for folder in (cache_folder() / "quantized").glob(f"*-{_digest(str(origin.resolve()))}"):
        shutil.rmtree(folder, ignore_errors=True)


def cache_folder() -> Path:
    if chosen := os.environ.get("TREADLE_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "treadle"


def source_identity(files: ModelFiles) -> list[tuple[str, int, int, int]]:
    """Changes whenever a source file does. Hashing the weights would outlast loading them."""
    try:
        stats = {path.name: path.stat() for path in source_paths(files)}
    except OSError as cause:
        raise ModelError(f"cannot read {cause.filename}: {cause.strerror}") from cause
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _open_gguf(source: ModelFiles, path: Path) -> ModelFiles:
    """Checks that the file is whole. The load that follows reuses the parsed header."""
    files = replace(source, folder=path.parent, gguf=(path,))
    read_tensors(files.gguf, files.header)
    return files


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Makes a second process wait for the first one's result."""
    try:
        # The copies are as private as their sources may be.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.open("a") as lock:
            with suppress(OSError):  # without locks, work is repeated but still atomic
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as cause:
        error = write_error(path.parent, cause)
        raise type(error)(f"{error} (TREADLE_CACHE chooses another folder)") from cause
