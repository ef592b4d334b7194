"""The file layout of saved sessions and cache entries: a JSON header, then raw bytes.

8 bytes of magic, then little-endian u32s: the format version, the header's size, and the CRC-32 of
the header. The header lists the size and CRC-32 of each of the parts that follow it.
"""

import json
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

_PREFIX = struct.Struct("<8sIII")
# The header's key for the bytes, per token, of a prediction layer's cache. They end the first part.
PREDICTOR_BYTES = "predictor_token_bytes"


class DamagedError(Exception):
    """A file is not a sound record. The message says what is wrong with it."""


def write_record(
    file: BinaryIO,
    magic: bytes,
    version: int,
    header: Mapping[str, Any],
    parts: Sequence[NDArray[np.uint8]],
) -> None:
    """Writes a header and its parts, with their checksums."""
    listing = [[part.size, zlib.crc32(part.data)] for part in parts]
    text = json.dumps({**header, "parts": listing}).encode()
    file.write(_PREFIX.pack(magic, version, len(text), zlib.crc32(text)) + text)
    for part in parts:
        file.write(part.data)


def read_header(file: BinaryIO, magic: bytes, newest: int) -> dict[str, Any]:
    """The checked header of a file of this kind, in any version up to `newest`."""
    prefix = file.read(_PREFIX.size)
    if len(prefix) < _PREFIX.size or not prefix.startswith(magic):
        raise DamagedError("it is some other kind of file")
    _, version, size, checksum = _PREFIX.unpack(prefix)
    if not 1 <= version <= newest:
        raise DamagedError(
            f"its format is version {version}, and this release reads up to {newest}"
        )
    text = _read_checked(file, size, checksum)
    try:
        header = json.loads(text.tobytes())
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise DamagedError("its header is not a JSON object")
    return header


def read_parts(
    file: BinaryIO, header: Mapping[str, Any], sizes: Sequence[int]
) -> list[NDArray[np.uint8]]:
    """The parts that follow the header, which must have the sizes that the caller expects."""
    try:
        listed = [(int(size), int(checksum)) for size, checksum in header["parts"]]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise DamagedError("its header lists no parts") from None
    if [size for size, _ in listed] != list(sizes):
        raise DamagedError("its parts have the wrong sizes")
    return [_read_checked(file, *part) for part in listed]


def read_caches(
    file: BinaryIO, header: Mapping[str, Any], sizes: Sequence[int], tokens: int, wanted: int
) -> list[NDArray[np.uint8]]:
    """The parts, whether or not their writer and this reader have a prediction layer.

    The first of `sizes` includes `wanted` bytes of that layer's cache for each of `tokens`. It only
    makes drafts, so zeros will do where the file has none.
    """
    saved = header.get(PREDICTOR_BYTES, 0)
    if type(saved) is not int or saved < 0:
        raise DamagedError("its parts have the wrong sizes")
    own = sizes[0] - tokens * wanted
    parts = read_parts(file, header, [own + tokens * saved, *sizes[1:]])
    if saved != wanted:
        parts[0] = np.pad(parts[0][:own], (0, tokens * wanted))
    return parts


def _read_checked(file: BinaryIO, size: int, checksum: int) -> NDArray[np.uint8]:
    start = file.tell()
    if size > file.seek(0, 2) - start:
        raise DamagedError("it is cut off")
    file.seek(start)
    data = file.read(size)
    if zlib.crc32(data) != checksum:
        raise DamagedError("its checksum is wrong")
    return np.frombuffer(data, np.uint8)
