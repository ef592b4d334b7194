"""The safetensors container: a 64-bit length, a JSON header of that length, then the data."""

import json
import re
import reprlib
from pathlib import Path
from typing import Any

from treadle.checkpoints.mapped import MappedFile, TensorInfo
from treadle.errors import ModelError
from treadle.weights import WEIGHT_TYPES, Tensor, WeightType

MAX_HEADER_BYTES = 8 << 20  # room for some 60,000 tensors in one file
_MAX_HEADER_ITEMS = 1 << 19  # a matrix takes eight

_FLOATS = {name: kind for name, kind in WEIGHT_TYPES.items() if kind.is_float}
# Quantised matrices and unused buffers need more types than weights may have.
_TYPES = _FLOATS | {
    name: WeightType(name, 1, size)
    for size, names in {
        1: ("BOOL", "U8", "I8", "F8_E4M3", "F8_E8M0"),
        2: ("U16", "I16"),
        4: ("U32", "I32"),
        8: ("U64", "I64", "F64"),
    }.items()
    for name in names
}


def read_tensors(path: Path) -> list[Tensor]:
    """A file's tensors, mapped but not read. Nothing in the header is trusted."""
    file = MappedFile(path)
    data_start = 8 + int.from_bytes(file.data[:8], "little")
    if data_start > len(file.data):
        raise ModelError(
            f"{path} is cut off or is not a safetensors file: its header runs to byte "
            f"{data_start:,}, but the file has {len(file.data):,}"
        )
    if data_start - 8 > MAX_HEADER_BYTES:
        raise file.corrupt(
            f"its header has {data_start - 8:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
        )
    text = file.data[8:data_start]
    # Each item becomes a Python object, and millions of those take seconds.
    if (items := sum(map(text.count, b"[{,"))) > _MAX_HEADER_ITEMS:
        raise file.corrupt(f"its header has {items:,} items; the limit is {_MAX_HEADER_ITEMS:,}")
    try:
        header = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as cause:
        raise file.corrupt(f"its header is not valid JSON: {cause}") from cause
    if not isinstance(header, dict):
        raise file.corrupt("its header is not a JSON object")
    header.pop("__metadata__", None)
    return file.tensors(
        _tensor_info(file, name, entry, data_start) for name, entry in header.items()
    )


def is_from_mlx(path: Path) -> bool:
    """Whether a file's header names MLX as its writer."""
    if path.suffix != ".safetensors":
        return False
    data = MappedFile(path).data
    size = min(int.from_bytes(data[:8], "little"), MAX_HEADER_BYTES)
    return re.search(rb'"format": ?"mlx"', data[8 : 8 + size]) is not None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("a name appears twice")
    return result


def _tensor_info(file: MappedFile, name: str, entry: object, data_start: int) -> TensorInfo:
    if len(name) > 256 or not name.isprintable():
        raise file.corrupt(f"it has a tensor named {reprlib.repr(name)}")
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]}:
            sizes = (*shape, start, end)
            is_valid = len(shape) <= 8 and all(type(n) is int and 0 <= n < 2**64 for n in sizes)
        case _:
            is_valid = False
    if not is_valid:
        raise file.corrupt(f"tensor {name} lacks a valid dtype, shape or pair of offsets")
    if dtype not in _TYPES:
        raise ModelError(
            f"tensor {name} in {file.path} has type {reprlib.repr(dtype)}, which is not supported "
            f"(supported: {', '.join(_FLOATS)})"
        )
    place = TensorInfo(name, _TYPES[dtype], tuple(shape), data_start + start)
    if place.end != data_start + end:
        raise file.corrupt(
            f"tensor {name} of shape {shape} and type {dtype} needs "
            f"{place.end - place.start:,} bytes, but has {end - start:,}"
        )
    return place
