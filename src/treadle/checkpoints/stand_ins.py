"""Stand-ins for weight files on the hub: their true headers and sizes, with holes for the weights.

A hole takes no room and reads as zeros. So the very code that opens a model can refuse or describe
one that has not been downloaded.
"""

import io
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from treadle.checkpoints import gguf_file, rope, safetensors_file
from treadle.checkpoints.hub_client import RemoteFile
from treadle.errors import ModelError, ResourceError

_FIRST_BYTES = 1 << 18  # of a GGUF file. The range doubles until it holds the header
_ZIP_END_BYTES = 1 << 20  # holds the directory of some 10,000 tensors
_ZIP_HEADER_BYTES = 1 << 10  # at most, before a record's data


class Outline(NamedTuple):
    name: str
    size: int
    pieces: dict[int, bytes]  # by offset


def outline(file: RemoteFile) -> Outline | None:
    """All of a file that opening it reads. None for PyTorch's format from before version 1.6."""
    if file.name.lower().endswith(".gguf"):
        pieces = _gguf_pieces(file)
    elif file.name.endswith(".safetensors"):
        size = int.from_bytes(file.read(0, 8), "little")
        # A header past the limit is refused unread, and a Git LFS pointer is known by its start.
        pieces = {0: file.read(0, 8 + size if size <= safetensors_file.MAX_HEADER_BYTES else 64)}
    else:
        pieces = _torch_pieces(file)
    return Outline(file.name, file.size, pieces) if pieces else None


def gguf_header(file: RemoteFile) -> bytes:
    """Just enough of a GGUF file to hold its metadata."""
    data, header = _read_gguf_header(file)
    return data[: header.size]


@contextmanager
def folder_of(outlines: Iterable[Outline], source: Path, linked: Iterable[str]) -> Iterator[Path]:
    """A temporary folder with the stand-ins, and with links to the `linked` files of `source`."""
    with tempfile.TemporaryDirectory(prefix="treadle-headers-") as temporary:
        folder = Path(temporary)
        try:
            for name in linked:
                _with_parents(folder / name).symlink_to(source / name)
            for name, size, pieces in outlines:
                with _with_parents(folder / name).open("wb") as file:
                    file.truncate(size)
                    for offset, data in pieces.items():
                        file.seek(offset)
                        file.write(data)
        except OSError as cause:
            raise ResourceError(
                f"cannot write a model's headers in {folder.parent} ({cause.strerror}): set TMPDIR"
            ) from cause
        yield folder


@contextmanager
def renamed(folder: Path, repo: str) -> Iterator[None]:
    """Errors name the repository, and not a folder that the user never chose."""
    try:
        yield
    except ModelError as error:
        raise ModelError(str(error).replace(str(folder), repo)) from error


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _read_gguf_header(file: RemoteFile) -> tuple[bytes, gguf_file.Header]:
    data = b""
    while True:
        data += file.read(len(data), max(2 * len(data), _FIRST_BYTES))
        try:
            return data, gguf_file.read_header(Path(file.repo, file.name), data)
        except gguf_file.CutOffError as error:
            if error.needed > min(file.size, gguf_file.MAX_HEADER_BYTES):
                raise ModelError(
                    f"{file.repo}/{file.name} is cut off or corrupt: its header runs to byte "
                    f"{error.needed:,}, but the file has {file.size:,} and the limit is "
                    f"{gguf_file.MAX_HEADER_BYTES:,}"
                ) from error


def _gguf_pieces(file: RemoteFile) -> dict[int, bytes]:
    data, header = _read_gguf_header(file)
    pieces = {0: data}
    vectors = [each for each in header.descriptors if each.name in rope.TENSORS]  # are settings
    for place in gguf_file.placements(replace(header, descriptors=vectors)):
        if place.end <= min(file.size, place.start + _FIRST_BYTES):  # any other is refused unread
            pieces[place.start] = file.read(place.start, place.end)
    return pieces


def _torch_pieces(file: RemoteFile) -> dict[int, bytes]:
    """A zip file, with its directory at the end and each tensor's data under `data/`."""
    start = max(file.size - _ZIP_END_BYTES, 0)
    pieces = {start: file.read(start, file.size)}
    try:
        records = zipfile.ZipFile(io.BytesIO(pieces[start])).infolist()
    except zipfile.BadZipFile:
        return {}
    for record in records:
        if record.header_offset < 0 and "/data/" not in record.filename:
            at = max(start + record.header_offset, 0)  # offsets count from the piece's start
            pieces[at] = file.read(at, at + _ZIP_HEADER_BYTES + record.compress_size)
    return pieces
