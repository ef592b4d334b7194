"""A model's files, which somebody may be rewriting."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle import ModelError, ResourceError
from treadle.conversion.cache import forget
from treadle.server.settings import local_path

Signature = dict[Path, tuple[int, ...]]
_WEIGHTS = (".safetensors", ".gguf", ".pth", ".bin")
_SUFFIXES = (".safetensors", ".gguf", ".pth", ".json", ".model", ".jinja", ".tiktoken")
_SLICES = 32  # of a file: the zeros that pad a vocabulary are far less than one
_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")


class UnsettledError(ModelError):
    """The same files may be fine once their writer has closed them."""


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def signature(source: str) -> Signature:
    """Changes whenever one of the files does. It is empty for a hub id or a missing model."""
    found: Signature = {}
    with suppress(OSError):
        for file in _files(local[0]) if (local := local_path(source)) else ():
            status = file.stat()
            found[file] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return found


def writer_of(files: Iterable[Path]) -> int | None:
    """A process that has any weights open for writing. Only Linux tells, and only of our user's."""
    weights = {os.path.realpath(file) for file in files if file.suffix in _WEIGHTS}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    if (
                        os.fspath(link.readlink()) in weights
                        and link.lstat().st_mode & stat.S_IWUSR
                    ):
                        return int(process.name)
    return None


@contextmanager
def private_copy(source: str) -> Iterator[str]:
    """A source that nobody else writes. Loading maps the files, so it too needs them to stay."""
    local = local_path(source)
    if local is None:
        yield source  # the hub's cache never rewrites a file
        return
    (path, tag), before = local, signature(source)
    with _temporary_folder() as temporary:
        original = folder_of(path)
        folder = Path(temporary, original.name)
        folder.mkdir(exist_ok=True)
        for file in before:
            copy = folder / file.relative_to(original)
            copy.parent.mkdir(exist_ok=True)
            shutil.copy2(file, copy)
            if file.suffix in _WEIGHTS and _has_blank_slice(copy):
                raise ModelError(f"{file} is unfinished: a long stretch of it is all zeros")
        if writer_of(before) or signature(source) != before:
            raise UnsettledError(f"{path.name} is still being written")
        try:
            yield f"{folder / path.relative_to(original)}{tag}"
        except ModelError as error:
            raise ModelError(str(error).replace(os.fspath(folder), os.fspath(original))) from None
        finally:
            for origin in (folder, *folder.glob("*")):  # `quantize` would leave one file a load
                forget(origin)


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="treadle-")
    except OSError as cause:
        raise ResourceError(
            "a watched or reloaded model is loaded from a copy: set TMPDIR to a writable folder"
        ) from cause


def _has_blank_slice(path: Path) -> bool:
    """As when a writer made the file at its full length, and then stopped."""
    size = path.stat().st_size // _SLICES
    with path.open("rb") as file:

        def is_blank(start: int) -> bool:
            file.seek(start)
            chunks = (file.read(min(2**16, size - done)) for done in range(0, size, 2**16))
            return all(chunk.count(0) == len(chunk) for chunk in chunks)

        return size > 0 and any(is_blank(number * size) for number in range(_SLICES))


def _files(path: Path) -> list[Path]:
    """A file of a Hugging Face folder stands for the folder, and a GGUF file for all its parts."""
    folder = folder_of(path)
    beside = [file for file in folder.iterdir() if file.is_file()]
    if path == folder or (path.suffix != ".gguf" and _is_of_folder(path)):
        templates = folder.glob("additional_chat_templates/*.jinja")
        return [*filter(_is_of_folder, beside), *templates]
    stem = _PART.sub("", path.name)
    return [
        file
        for file in beside
        if _PART.sub("", file.name) == stem
        or (file.suffix == ".gguf" and "mmproj" in file.name.lower())
    ]


def _is_of_folder(file: Path) -> bool:
    return file.suffix in _SUFFIXES or file.name.startswith("pytorch_model")
