"""Lays a matrix's codes and scales out as the blocks of a weight type. No code changes.

Each function gives a tensor that reads nothing until it is read itself. Scales, zero points and
minimums are given as functions, whose results broadcast to [rows, groups].
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.quantized import bits
from treadle.checkpoints.quantized.bits import Bytes
from treadle.checkpoints.quantized.stored import Shape, StoredMatrix
from treadle.errors import ModelError
from treadle.weights import NF4_VALUES, WEIGHT_TYPES, Tensor

ByGroup = Callable[[], NDArray[Any]]

_STRIP_ROWS = 256  # are rearranged at a time, to stay in the cache
# By bits, the types with a scale and a minimum, those with larger blocks first.
_AFFINE_TYPES = {
    2: ("AFFINE2", "AFFINE2_32"),
    3: ("AFFINE3", "AFFINE3_32"),
    4: ("AFFINE4", "Q4_1"),
    5: ("Q5_1",),
    6: ("AFFINE6",),
    8: ("AFFINE8",),
}


@dataclass(frozen=True, eq=False, repr=False)
class Codes:
    """A matrix's codes as its format stores them. In a stack, rows count through all matrices."""

    stored: StoredMatrix
    tensor: Tensor
    shape: Shape
    bits: int
    group: int  # the columns that share a scale
    label: str | None
    # Makes streams of some rows from the tensor's bytes, unless it holds one row after another.
    to_streams: Callable[[Bytes, slice], Bytes] | None = None
    input_order: NDArray[np.intp] | None = None

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def strips(self) -> Iterator[tuple[slice, Bytes]]:
        """A few rows at a time, each row as a stream whose groups are contiguous."""
        data = self.tensor.read()
        for start in range(0, self.rows, _STRIP_ROWS):
            rows = slice(start, min(start + _STRIP_ROWS, self.rows))
            if self.to_streams:
                streams = self.to_streams(data, rows)
            else:
                streams = data.reshape(self.rows, -1)[rows]
            if self.input_order is not None:
                codes = bits.from_stream(streams, self.bits).take(self.input_order, axis=1)
                streams = bits.to_plane(codes, self.bits, 1)
            yield rows, streams

    def largest_block(self, *types: str) -> str | None:
        """The first of these types whose blocks make up both a group and a row."""
        common = math.gcd(self.group, self.shape[-1])
        return next((name for name in types if common % WEIGHT_TYPES[name].block_size == 0), None)


def with_zero_points(codes: Codes, scales: ByGroup, zeros: ByGroup | None = None) -> Tensor:
    """scale * (code - zero), in 4 or 8 bits. Without `zeros`, the middle code is zero."""

    def zero_points() -> NDArray[Any]:
        return zeros() if zeros else np.array(2 ** (codes.bits - 1))

    def values(numbers: Bytes) -> NDArray[np.float32]:
        centred = numbers.astype(np.float32) - _repeated(codes, zero_points(), 1)
        return np.asarray(centred * _repeated(codes, scales(), 1), np.float32)

    if codes.bits == 4:
        kind = codes.largest_block("AWQ128", "AWQ64", "AWQ32" if zeros else "Q4_0")
        if kind is None and codes.group % 16 == 0 and codes.shape[-1] % 32 == 0:
            return _groups_of_16(codes, scales, zero_points)
    else:
        kind = codes.largest_block("INT8" if zeros else "Q8_0")
    if kind is None:
        return _expanded(codes, values)
    if kind == "Q8_0":
        return _blocks(codes, kind, _heads(codes, kind, "<f2", scales), lambda s: [s ^ 0x80])
    heads = _heads(codes, kind, "<f2", scales, *([] if kind == "Q4_0" else [zero_points]))
    return _blocks(codes, kind, heads, lambda streams: _planes(streams, codes.bits))


def _groups_of_16(codes: Codes, scales: ByGroup, zeros: ByGroup) -> Tensor:
    def tails() -> Bytes:
        return np.ascontiguousarray(_repeated(codes, zeros(), 16), np.uint8)

    heads = _heads(codes, "AWQ16", "<f2", scales, each=16)
    return _blocks(codes, "AWQ16", heads, lambda streams: _planes(streams, 4), tails)


def with_minimums(codes: Codes, scales: ByGroup, minimums: ByGroup) -> Tensor:
    """scale * code + minimum."""
    kind = codes.largest_block(*_AFFINE_TYPES[codes.bits])
    assert kind, "every group size that has minimums is a multiple of 32"
    heads = _heads(codes, kind, "<f2", scales, minimums)
    return _blocks(codes, kind, heads, lambda streams: _planes(streams, codes.bits))


def fp8(codes: Codes, scales: ByGroup) -> Tensor:
    """scale * E4M3. The last group of a row may be cut short."""

    def checked(numbers: Bytes) -> Bytes:
        if (numbers & 0x7F).max() == 0x7F:
            raise ModelError(f"tensor {codes.tensor.name} holds a NaN")
        return numbers

    def values(numbers: Bytes) -> NDArray[np.float32]:
        return np.asarray(
            bits.e4m3_values()[checked(numbers)] * _repeated(codes, scales(), 1), np.float32
        )

    if codes.largest_block("FP8") is None:
        return _expanded(codes, values)
    return _blocks(codes, "FP8", _heads(codes, "FP8", "<f4", scales), lambda s: [checked(s)])


def nf4(codes: Codes, scales: ByGroup) -> Tensor:
    """scale * NF4. Groups run on from one row into the next."""

    def values(numbers: Bytes) -> NDArray[np.float32]:
        factors = scales()[np.arange(numbers.size) // codes.group].reshape(numbers.shape)
        return np.asarray(NF4_VALUES[numbers] * factors, np.float32)

    def by_block() -> NDArray[Any]:
        return scales()[np.arange(0, math.prod(codes.shape), 64) // codes.group]

    if codes.largest_block("NF4") is None:
        return _expanded(codes, values)
    heads = _heads(replace(codes, group=64), "NF4", "<f4", by_block)
    return _blocks(codes, "NF4", heads, lambda streams: _planes(streams, 4))


def mxfp4(codes: Codes, exponents: Tensor) -> Tensor:
    """4-bit floats, and a power of two for each 32."""

    def heads() -> Bytes:
        if (found := exponents.read()).max() == 0xFF:
            raise ModelError(f"tensor {exponents.name} holds a NaN")
        return found

    return _blocks(codes, "MXFP4", heads, lambda streams: _planes(streams, 4))


def nvfp4(codes: Codes, scales: Tensor, factor: ByGroup) -> Tensor:
    """4-bit floats, an E4M3 scale for each 16, and a factor for the whole matrix."""
    if codes.shape[-1] % 64:
        raise ModelError(
            f"{codes.stored.name} has {codes.shape[-1]} inputs, but NVFP4 needs a multiple of 64"
        )
    factors = _heads(replace(codes, group=codes.shape[-1]), "NVFP4_SCALED", "<f4", factor)

    def heads() -> Bytes:
        if (found := scales.read()).max() >= 0x7F:
            raise ModelError(f"tensor {scales.name} holds a NaN or a negative scale")
        return np.hstack([factors().reshape(-1, 4), found.reshape(-1, 4)])

    return _blocks(codes, "NVFP4_SCALED", heads, lambda streams: [bits.nibble_plane(streams, 8)])


def _planes(streams: Bytes, width: int) -> list[Bytes]:
    """The codes of each block, in the one or two planes that its type has."""
    if width in (4, 8):
        return [bits.nibble_plane(streams) if width == 4 else streams]
    codes = bits.from_stream(streams, width)
    if width == 6:
        return [bits.to_plane(codes, 4, 16), bits.to_plane(codes >> 4, 2, 8)]
    if width == 5:
        return [np.packbits(codes >> 4, 1, "little"), bits.to_plane(codes, 4, 16)]
    high = [np.packbits(codes >> 2, 1, "little")] if width == 3 else []
    return [bits.to_plane(codes, 2, 8), *high]


def _repeated(codes: Codes, by_group: NDArray[Any], block: int) -> NDArray[Any]:
    """A group's number for each of its blocks: [rows, blocks]."""
    columns = codes.shape[-1]
    rows = by_group.reshape(codes.rows, -1) if by_group.size > 1 else by_group.reshape(1, 1)
    groups = np.broadcast_to(rows, (codes.rows, -(-columns // codes.group)))
    return groups[:, np.arange(0, columns, block) // codes.group]


def _heads(
    codes: Codes, kind: str, dtype: str, *fields: ByGroup, each: int | None = None
) -> Callable[[], Bytes]:
    """Makes the floats that begin each block: one of every field, or one for `each` columns."""

    def read() -> Bytes:
        with np.errstate(over="ignore", invalid="ignore"):
            floats = [field().astype(dtype) for field in fields]
        if not all(np.isfinite(field).all() for field in floats):
            raise ModelError(
                f"{codes.stored.name} has a scale that is not finite in {np.dtype(dtype).name}"
            )
        size = each or WEIGHT_TYPES[kind].block_size
        heads = np.stack([_repeated(codes, field, size) for field in floats], -1)
        return heads.reshape(-1).view(np.uint8)

    return read


def _blocks(
    codes: Codes,
    kind: str,
    heads: Callable[[], Bytes],
    planes: Callable[[Bytes], list[Bytes]],
    tails: Callable[[], Bytes] | None = None,
) -> Tensor:
    """Each block has its share of the heads, then of each plane, and then of any tails."""
    size, nbytes = WEIGHT_TYPES[kind].block_size, WEIGHT_TYPES[kind].block_bytes

    def read() -> Bytes:
        blocks = np.empty((codes.rows, codes.shape[-1] // size, nbytes), np.uint8)
        all_heads = heads().reshape(codes.rows, -1)
        all_tails = [tails()] if tails else []
        for rows, streams in codes.strips():
            strip, start = blocks[rows], 0
            for part in (all_heads[rows], *planes(streams), *(each[rows] for each in all_tails)):
                width = part.shape[1] // strip.shape[1]
                whole = f"V{width}"  # as one item, which NumPy copies several times faster
                strip[..., start : start + width].view(whole)[..., 0] = part.view(whole)
                start += width
        return blocks.reshape(-1)

    return _tensor(codes, kind, read)


def _expanded(codes: Codes, values: Callable[[Bytes], NDArray[np.float32]]) -> Tensor:
    """As float32, for groups that no type's blocks make up."""

    def read() -> Bytes:
        numbers = [bits.from_stream(streams, codes.bits) for _, streams in codes.strips()]
        floats = values(np.vstack(numbers))
        if codes.input_order is not None:
            floats = floats.take(np.argsort(codes.input_order), axis=1)
        if not np.isfinite(floats).all():
            raise ModelError(f"{codes.stored.name} has a scale that is not finite")
        return floats.reshape(-1).view(np.uint8)

    label = f"{codes.label or codes.stored.method} as F32"
    return replace(_tensor(codes, "F32", read), input_order=None, label=label)


def _tensor(codes: Codes, kind: str, read: Callable[[], Bytes]) -> Tensor:
    return Tensor(
        codes.tensor.name,
        WEIGHT_TYPES[kind],
        codes.shape,
        read,
        codes.stored.release,
        rearranged=True,
        input_order=codes.input_order,
        label=codes.label,
    )
