"""Keeps what `load(quantize=...)` converts, so that only the first start pays for it."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.gguf_file import read_tensors
from treadle.conversion.atomic import write_error
from treadle.conversion.converter import convert_files, source_paths
from treadle.conversion.recipes import find_recipe
from treadle.errors import ModelError
from treadle.weights import Progress

# Raise this with any change to the bytes that a conversion writes.
QUANTIZER_VERSION = 1


def cached_conversion(
    files: ModelFiles, recipe: str, *, threads: int | None = None, progress: Progress | None = None
) -> ModelFiles:
    """The model as a GGUF file in the user's cache folder, converted now if it is not there.

    Read the tokenizer from `files`: one that GGUF cannot describe is left out of the copy.
    """
    chosen = find_recipe(recipe)
    label = re.sub(r"[^\w.-]+", "-", files.name, flags=re.ASCII)[-64:].lstrip(".-")
    origin = files.gguf[0] if files.gguf else files.folder
    folder = cache_folder() / "quantized" / f"{label}-{_digest(str(origin.resolve()))}"
    path = folder / f"{chosen.name}-{_digest((QUANTIZER_VERSION, _identity(files)))}.gguf"
    if found := _open_whole(files, path):
        return found
    with _locked(folder / f"{chosen.name}.lock"):
        if found := _open_whole(files, path):  # another process has written it meanwhile
            return found
        for outdated in folder.glob(f"{chosen.name}-*.gguf"):
            outdated.unlink(missing_ok=True)
        convert_files(
            files, path, chosen, threads=threads, progress=progress, needs_vocabulary=False
        )
    return replace(files, folder=folder, gguf=(path,))


def cache_folder() -> Path:
    if chosen := os.environ.get("TREADLE_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "treadle"


def _identity(files: ModelFiles) -> list[tuple[str, int, int, int]]:
    """Changes whenever a source file does. Hashing the weights would outlast loading them."""
    try:
        stats = {path.name: path.stat() for path in source_paths(files)}
    except OSError as cause:
        raise ModelError(f"cannot read {cause.filename}: {cause.strerror}") from cause
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _open_whole(source: ModelFiles, path: Path) -> ModelFiles | None:
    """None for an absent or cut-off file. The load that follows reuses the parsed header."""
    files = replace(source, folder=path.parent, gguf=(path,))
    try:
        read_tensors(files.gguf, files.header)
    except ModelError:
        return None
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
