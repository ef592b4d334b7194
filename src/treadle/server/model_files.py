"""Tells whether a model's files have changed, and whether their writer has finished."""

import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle import ModelError
from treadle.server.settings import local_path
from treadle.system.textfiles import read_json

_WEIGHTS = (".safetensors", ".gguf", ".pth", ".bin")
_SUFFIXES = (".safetensors", ".gguf", ".pth", ".json", ".model", ".jinja", ".tiktoken")
_DRAFT_ENDS = (".tmp", ".part", ".partial", ".incomplete")
_SLICES = 32  # of a file: the zeros that pad a vocabulary are far less than one
_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")


class _FileStamp(NamedTuple):
    inodes: tuple[int, int]  # the folder's and the file's: a new folder is a new model
    size: int
    modified: int
    changed: int  # ctime shows a write that kept mtime, but also moves with `entry`
    entry: tuple[int, ...]  # links, mode and owners


Signature = dict[Path, _FileStamp]


class UnsettledError(ModelError):
    """A model's files are still being written, and may load once their writer has closed them."""


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def signature(source: str) -> Signature:
    """Stamps each of a model's files. It is empty for a hub id or a missing model."""
    found: Signature = {}
    with suppress(OSError):
        for file in _files(local[0]) if (local := local_path(source)) else ():
            s = file.stat()
            inodes = file.parent.stat().st_ino, s.st_ino
            entry = s.st_nlink, s.st_mode, s.st_uid, s.st_gid
            found[file] = _FileStamp(inodes, s.st_size, s.st_mtime_ns, s.st_ctime_ns, entry)
    return found


def writer_of(files: Iterable[Path]) -> int | None:
    """The id of a process that is writing the weights. Only Linux tells, and only of our user."""
    weights = [file.resolve() for file in files if file.suffix in _WEIGHTS]
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    opened = link.readlink()
                    # Tools such as rsync write under a longer name, and rename at the end.
                    if link.lstat().st_mode & stat.S_IWUSR and any(
                        file.parent == opened.parent
                        and (file == opened or _is_draft_of(opened.name, file.name))
                        for file in weights
                    ):
                        return int(process.name)
    return None


def check_finished(files: Signature) -> None:
    """Refuses weights that would load, though their writer has not got to the end."""
    for file in files:
        if file.suffix in _WEIGHTS and _has_blank_slice(file):
            raise ModelError(f"{file} is unfinished: a long stretch of it is all zeros")
    if writer_of(files):
        raise UnsettledError("its weights are still being written")


def check_all_replaced(files: Signature, before: Signature) -> None:
    """Nothing in a shard says which model it is of, so a new model must bring all of them anew."""
    for shards in _sets_of_shards(files):
        alike = [s for s in shards if s in before and files[s][:3] == before[s][:3]]
        unwritten = [s for s in alike if files[s] == before[s] or files[s].entry != before[s].entry]
        for kept in (alike, unwritten):
            if 0 < len(kept) < len(shards):
                raise ModelError(
                    f"only {len(shards) - len(kept)} of its {len(shards)} shards have been "
                    f"replaced, and {kept[0].name} has not: replace the rest, or touch them all "
                    "if they are one model"
                )


def weight_sizes(files: Signature) -> dict[Path, int]:
    return {file: stamp.size for file, stamp in files.items() if file.suffix in _WEIGHTS}


def _sets_of_shards(files: Signature) -> list[list[Path]]:
    """Groups shards by the index that lists them, or else by names that differ only in numbers."""
    sets: dict[str, list[Path]] = {}
    for index in (file for file in files if file.name.endswith(".index.json")):
        if isinstance(names := read_json(index, error=ModelError).get("weight_map"), dict):
            listed = set(map(str, names.values()))
            sets[index.name] = [file for file in files if file.name in listed]
    if not sets:
        for file in (file for file in files if file.suffix in _WEIGHTS):
            numbers = _PART if file.suffix == ".gguf" else r"\d+"
            sets.setdefault(re.sub(numbers, "", file.name), []).append(file)
    return [sorted(shards) for shards in sets.values()]


def _is_draft_of(name: str, weights: str) -> bool:
    return name.startswith(f".{weights}.") or name in (weights + end for end in _DRAFT_ENDS)


def _has_blank_slice(path: Path) -> bool:
    """A writer that makes a file at its full length, and then stops, leaves a stretch of zeros."""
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
