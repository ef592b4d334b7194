"""The GGUF container: metadata and tensors, from one file or its parts.

Every count and length is checked before it is used, so a corrupt header costs little.
"""

import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.checkpoints.gguf_scales import F8_E4M3, fold_scales
from treadle.checkpoints.mapped import MappedFile, TensorInfo, by_name
from treadle.checkpoints.ollama_gguf import SEQUENTIAL_MXFP4, usual_mxfp4
from treadle.errors import ModelError
from treadle.weights import WEIGHT_TYPES, Tensor

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16  # keys, and tensors, in one file
MAX_STRINGS = 1_500_000  # in all arrays together; the largest vocabularies need under a million
# Tensors that hold settings, and so are read when a file is opened.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_TENSOR_TYPES = {
    kind.gguf_id: kind
    for kind in (*WEIGHT_TYPES.values(), F8_E4M3, SEQUENTIAL_MXFP4)
    if kind.gguf_id is not None
}
# Unknown to the gguf package.
_RETIRED_TYPES = {
    5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8",
    36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8",
}  # fmt: skip
_NUMBER_FORMATS = {
    0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?",
    10: "<Q", 11: "<q", 12: "<d",
}  # fmt: skip
_STRING, _ARRAY = 8, 9
_WINDOW_BYTES = 1 << 17  # strings are split this much at a time, which stays in the cache


class CutOffError(ModelError):
    """A header runs past the bytes that there are, or past the limit."""

    needed = 0  # bytes, at least


class _Descriptor(NamedTuple):
    """A tensor's entry in the header, not yet checked."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # bytes from the start of the data


@dataclass(frozen=True, eq=False, repr=False)
class GgufHeader:
    """All that comes before the tensors' data."""

    file: MappedFile  # kept, so that the tensors are this header's even if the path is replaced
    metadata: Mapping[str, Any]
    descriptors: list[_Descriptor]
    size: int  # bytes, before padding


def read_metadata(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    """A file's keys, whatever its tensors are. Arrays are NumPy arrays or lists of strings."""
    return read_header(Path(path)).metadata


def read_header(path: Path, data: bytes | None = None) -> GgufHeader:
    """Parses a file's header. `data` stands in for the start of one that is not on this machine."""
    file = MappedFile(path, data)
    header = _Parser(file).header()
    if data is None:
        file.held.check()  # what a truncation took meanwhile was read as zeros
    return header


def read_tensors(parts: Sequence[Path], first: GgufHeader) -> dict[str, Tensor]:
    """The tensors of a model by their names in the file. `first` is the header of `parts[0]`."""
    tensors: list[Tensor] = []
    for index, path in enumerate(parts):
        header = read_header(path) if index else first
        number = _count(header, "split.no", 0)
        count = _count(header, "split.count", 1) or 1  # a merged file says zero
        if (number, count) != (index, len(parts)):
            raise ModelError(
                f"{path} says that it is part {number + 1} of {count}, but its name makes it part "
                f"{index + 1} of {len(parts)}: parts are named NAME-00001-of-{count:05}.gguf"
            )
        if index == 0:
            expected = _count(header, "split.tensors.count", None)
        tensors += header.file.tensors(tensor_infos(header))
    if expected is not None and expected != len(tensors):
        raise ModelError(
            f"{parts[0]} says that the model has {expected} tensors, "
            f"but its parts hold {len(tensors)}"
        )
    tensors = [usual_mxfp4(each) if each.type is SEQUENTIAL_MXFP4 else each for each in tensors]
    return fold_scales(by_name(tensors, parts[0]))


def _count(header: GgufHeader, key: str, default: int | None) -> Any:
    value = header.metadata.get(key, default)
    if value is not None and (type(value) is not int or value < 0):
        raise header.file.corrupt(f"{key} is not a whole number")
    return value


def tensor_infos(header: GgufHeader) -> Iterator[TensorInfo]:
    """The type, shape and place of each tensor that a header describes, once checked."""
    file, alignment = header.file, _count(header, "general.alignment", 32)
    if alignment.bit_count() != 1:
        raise file.corrupt(f"its alignment, {alignment}, is not a power of two")
    data_start = header.size + -header.size % alignment
    for name, shape, type_id, offset in header.descriptors:
        if (kind := _TENSOR_TYPES.get(type_id)) is None:
            raise _unsupported(f"tensor {name} in {file.path}", type_id)
        if shape == (0,) and name in ROPE_TENSORS:  # Ollama's way of saying that there is none
            continue
        if 0 in shape:
            raise file.corrupt(f"tensor {name} has the empty shape {list(shape)}")
        if shape[-1] % kind.block_size:
            raise file.corrupt(
                f"tensor {name} has rows of {shape[-1]}, "
                f"but {kind.name} comes in blocks of {kind.block_size}"
            )
        if offset % alignment:
            raise file.corrupt(f"tensor {name} has offset {offset:,}, no multiple of {alignment}")
        yield TensorInfo(name, kind, shape, data_start + offset)


def _unsupported(tensor: str, type_id: int) -> ModelError:
    from gguf import GGMLQuantizationType

    names = {kind.value: kind.name for kind in GGMLQuantizationType} | _RETIRED_TYPES
    supported = dict.fromkeys(kind.name for kind in _TENSOR_TYPES.values())
    return ModelError(
        f"{tensor} has type {names.get(type_id, f'number {type_id}')}, which is not supported "
        f"(supported: {', '.join(supported)})"
    )


class _Parser:
    """Reads a header from its start, and refuses to pass the file's end or the limits."""

    def __init__(self, file: MappedFile) -> None:
        self._file = file
        self._position = 0
        self._limit = min(len(file.data), MAX_HEADER_BYTES)
        self._strings_left = MAX_STRINGS

    def header(self) -> GgufHeader:
        self._check_version()
        tensor_count, key_count = self._number("<Q"), self._number("<Q")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._file.corrupt(
                f"it declares {tensor_count:,} tensors and {key_count:,} keys, "
                f"and the limit for each is {MAX_ENTRIES:,}"
            )
        metadata = {}
        for _ in range(key_count):
            key = self._name()
            if key in metadata:
                raise self._file.corrupt(f"key {key} appears twice")
            metadata[key] = self._value(key)
        descriptors = [self._descriptor() for _ in range(tensor_count)]
        self._file.release(0, self._position)
        return GgufHeader(self._file, metadata, descriptors, self._position)

    def _check_version(self) -> None:
        path, magic = self._file.path, self._file.data[:4]
        if magic != MAGIC:
            raise ModelError(f"{path} is not a GGUF file: it starts with {magic!r}")
        self._position = len(MAGIC)
        version = self._number("<I")
        if version and not version & 0xFFFF:
            raise ModelError(f"{path} is a big-endian GGUF file, which is not supported")
        if version not in (2, 3):
            raise ModelError(f"{path} is GGUF version {version}; versions 2 and 3 are supported")

    def _descriptor(self) -> _Descriptor:
        name, rank = self._name(), self._number("<I")
        if not 1 <= rank <= 4:
            raise self._file.corrupt(f"tensor {name} has {rank:,} dimensions, not 1 to 4")
        *sizes, type_id, offset = struct.unpack(f"<{rank}QIQ", self._take(8 * rank + 12))
        return _Descriptor(name, tuple(reversed(sizes)), type_id, offset)

    def _value(self, key: str) -> Any:
        type_id, count = self._number("<I"), None
        if type_id == _ARRAY:
            type_id, count = self._number("<I"), self._number("<Q")
        if type_id == _STRING:
            return self._string() if count is None else self._string_array(key, count)
        code = _NUMBER_FORMATS.get(type_id)
        if code is None:
            raise self._file.corrupt(f"key {key} holds values of unsupported type {type_id}")
        if count is None:
            return self._number(code)
        return np.frombuffer(self._take(count * struct.calcsize(code)), code)

    def _name(self) -> str:
        start = self._position
        size = self._number("<Q")
        # Names are quoted in messages, which must stay one short line.
        name = self._take(size).decode("utf-8", "replace") if size <= 256 else ""
        if not (name and name.isprintable()):
            raise self._file.corrupt(f"there is no readable name at byte {start:,}")
        return name

    def _string_array(self, key: str, count: int) -> list[str]:
        self._strings_left -= count
        if self._strings_left < 0:
            raise self._file.corrupt(
                f"key {key} declares {count:,} strings, and the limit is {MAX_STRINGS:,} in all"
            )
        strings: list[str] = []
        while left := count - len(strings):
            end = min(self._position + min(16 * left, _WINDOW_BYTES), self._limit)
            run, size = _split_strings(self._file.data[self._position : end], left)
            self._position += size
            strings += run or [self._string() for _ in range(min(left, 4096))]
        return strings

    def _string(self) -> str:
        start = self._position + 8
        self._position = start + int.from_bytes(self._file.data[start - 8 : start], "little")
        if self._position > self._limit:
            raise self._overrun(self._position)
        return self._file.data[start : self._position].decode("utf-8", "replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(code, self._take(struct.calcsize(code)))[0]

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._limit:
            raise self._overrun(self._position)
        return self._file.data[start : self._position]

    def _overrun(self, end: int) -> ModelError:
        size = len(self._file.data)
        bound = f"the file has {size:,}" if end > size else f"the limit is {MAX_HEADER_BYTES:,}"
        error = CutOffError(
            f"{self._file.path} is cut off or corrupt: its header runs to byte {end:,}, but {bound}"
        )
        error.needed = end
        return error


def _split_strings(window: bytes, most: int) -> tuple[list[str], int]:
    """The strings that begin `window` and their size in bytes, or none if it holds odd ones.

    Walking a vocabulary in Python would delay the first token. So this guesses that a string starts
    wherever a small 64-bit length comes before a non-zero byte, and then checks the guess.
    """
    if len(window) < 1024:
        return [], 0
    data = np.frombuffer(window, np.uint8).copy()
    numbers = np.ndarray(len(window) - 8, "<u8", window, strides=(1,))  # one at every byte
    starts = np.flatnonzero((numbers < 1 << 16) & (data[8:] != 0))[:most]
    ends = starts + 8 + numbers[starts].astype(np.int64)
    if len(ends) and ends[-1] > len(window):
        starts, ends = starts[:-1], ends[:-1]
    if not len(starts) or starts[0] != 0 or not np.array_equal(starts[1:], ends[:-1]):
        return [], 0
    # With the lengths blanked, zeros part the strings, unless those hold zeros themselves.
    size = int(ends[-1])
    data[starts] = data[starts + 1] = 0
    kept = data[:size] != 0
    if np.count_nonzero(kept) != size - 8 * len(starts):
        return [], 0
    kept[starts[1:]] = True  # one zero of the eight: splitting at a single character is faster
    return data[:size][kept].tobytes().decode("utf-8", "replace").split("\0"), size
