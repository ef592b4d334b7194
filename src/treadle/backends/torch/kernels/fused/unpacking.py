"""Reads tiles of a matrix's planes into registers. `formats` describes the planes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.torch.kernels.formats import LEVELS
from treadle.backends.torch.kernels.fused.tiling import OPTIONS, padded, tiles
from treadle.backends.torch.kernels.matrices import Matrix

_LOW_LEVELS, _HIGH_LEVELS = (
    tl.constexpr(int.from_bytes(bytes(level + 128 for level in half), "little", signed=True))
    for half in (LEVELS[:8], LEVELS[8:])
)


@triton.jit
def _load(
    plane: tl.tensor, rows: tl.tensor, first: tl.tensor, EACH: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The elements for BLOCK columns from `first`, where an element serves EACH columns."""
    at = first // EACH + tl.arange(0, max(BLOCK // EACH, 1))
    if EACH > 1:
        # A thread takes the same 32 weights from every plane, so none need pass between threads.
        at = tl.max_contiguous(at, max(32 // EACH, 1))
    where = plane + rows[:, None] * (COLUMNS // EACH) + at[None, :]
    if COLUMNS // BLOCK * BLOCK == COLUMNS:
        tile = tl.load(where)
    else:
        tile = tl.load(where, at[None, :] < COLUMNS // EACH, 0)
    return tile


@triton.jit
def _fields(
    plane: tl.tensor, rows: tl.tensor, first: tl.tensor, BITS: tl.constexpr, TO: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each weight's bits from a plane, moved up to bit TO."""
    words = plane.to(tl.pointer_type(tl.uint32))
    fields = _load(words, rows, first, 32 // BITS, COLUMNS, BLOCK)
    for halving in tl.static_range(5):
        if 16 >> halving >= BITS:
            fields = tl.interleave(fields, fields >> (16 >> halving))
    return fields << TO & ((1 << BITS) - 1) << TO


@triton.jit
def fractions(
    planes: tl.tuple, FORM: tl.constexpr, rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """1 + code / 2**bits, as [rows, groups, group].

    A code is put straight into a float's mantissa, since converting an integer is far slower.
    """
    LOW: tl.constexpr = FORM.low_bits
    HIGH: tl.constexpr = FORM.high_bits
    if FORM.levels:
        codes = _fields(planes.low, rows, first, LOW, 0, COLUMNS, BLOCK)
        eight = tl.where(codes < 8, _LOW_LEVELS, _HIGH_LEVELS)
        mantissas = ((eight >> ((codes & 7) * 8).to(tl.int64)).to(tl.uint32) & 255) << 15
    else:
        mantissas = _fields(planes.low, rows, first, LOW, 23 - HIGH - LOW, COLUMNS, BLOCK)
    bits = mantissas | 0x3F800000
    if HIGH > 0:
        bits |= _fields(planes.high, rows, first, HIGH, 23 - HIGH, COLUMNS, BLOCK)
    floats = bits.to(tl.float32, bitcast=True)
    return floats.reshape(rows.shape[0], BLOCK // FORM.group, FORM.group)


@triton.jit
def _by_group(
    plane: tl.tensor, factors: "tl.tensor | None", FORM: tl.constexpr, rows: tl.tensor,
    first: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if factors is None:
        values = _load(plane, rows, first, FORM.group, COLUMNS, BLOCK).to(tl.float32)
    else:
        block = (first + tl.arange(0, BLOCK // 32) * 32)[None, :] // FORM.block
        BLOCKS: tl.constexpr = COLUMNS // FORM.block
        values = tl.load(plane + rows[:, None] * BLOCKS + block, block < BLOCKS, 0).to(tl.float32)
        if FORM.group == 16:
            values = tl.interleave(values, values)
        values *= _load(factors, rows, first, FORM.group, COLUMNS, BLOCK).to(tl.float32)
    return values


@triton.jit
def lines(
    planes: tl.tuple, FORM: tl.constexpr, rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A slope and a base, [rows, groups], such that a weight is slope * fraction + base."""
    SPAN: tl.constexpr = 256 if FORM.levels else 1 << (FORM.low_bits + FORM.high_bits)
    OFFSET: tl.constexpr = 128 if FORM.levels else FORM.offset
    scale = _by_group(planes.scales, planes.factors, FORM, rows, first, COLUMNS, BLOCK)
    base = scale * -(SPAN + OFFSET)
    if FORM.has_minimum:
        minimum = _by_group(planes.minimums, planes.min_factors, FORM, rows, first, COLUMNS, BLOCK)
        base -= minimum * scale if FORM.zero_point else minimum
    return scale * SPAN, base


@triton.jit
def weights(
    planes: tl.tuple, FORM: tl.constexpr, rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, BLOCK], with zeros beyond the last column. The rows are int64, and must all exist."""
    if FORM is None:
        tile = _load(planes.low, rows, first, 1, COLUMNS, BLOCK)
    else:
        slope, base = lines(planes, FORM, rows, first, COLUMNS, BLOCK)
        grouped = fractions(planes, FORM, rows, first, COLUMNS, BLOCK)
        tile = (grouped * slope[:, :, None] + base[:, :, None]).reshape(rows.shape[0], BLOCK)
    return tile


@triton.jit
def embed_kernel(
    planes: tl.tuple, FORM: tl.constexpr, indices: tl.tensor, out: tl.tensor, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.program_id(1) * BLOCK
    index = tl.minimum(tl.maximum(tl.load(indices + row), 0), ROWS - 1).to(tl.int64)
    column = first + tl.arange(0, BLOCK)[None, :]
    tile = weights(planes, FORM, index, first, COLUMNS, BLOCK)
    tl.store(out + row[:, None] * COLUMNS + column, tile, column < COLUMNS)


def embed(table: Matrix, indices: Tensor) -> Tensor:
    out = torch.empty(len(indices), table.columns, dtype=table.dtype, device=indices.device)
    block = padded(table.columns, most=2048)
    embed_kernel[len(indices), tiles(table.columns, block)](
        table.planes, table.format, indices.contiguous(), out, table.rows, table.columns, block,
        num_warps=2, **OPTIONS,
    )  # fmt: skip
    return out
