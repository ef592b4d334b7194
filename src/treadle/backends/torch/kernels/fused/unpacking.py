"""Unpacks a tile of the planes that `planes` describes, in registers."""

import triton
import triton.language as tl

from treadle.backends.torch.kernels.planes import FP4_LEVELS, LEVELS

_LOW_LEVELS, _HIGH_LEVELS, _LOW_FP4, _HIGH_FP4 = (
    tl.constexpr(int.from_bytes(bytes(level + 128 for level in half), "little", signed=True))
    for half in (LEVELS[:8], LEVELS[8:], FP4_LEVELS[:8], FP4_LEVELS[8:])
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
def _fractions(
    planes: tl.tuple, FORM: tl.constexpr, rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """1 + code / 2**bits.

    A code is put straight into a float's mantissa, since converting an integer is far slower.
    """
    LOW: tl.constexpr = FORM.low_bits
    HIGH: tl.constexpr = FORM.high_bits
    if FORM.codes != "integer":
        codes = _fields(planes.low, rows, first, LOW, 0, COLUMNS, BLOCK)
        if FORM.codes == "fp4":
            eight = tl.where(codes < 8, _LOW_FP4, _HIGH_FP4)
        else:
            eight = tl.where(codes < 8, _LOW_LEVELS, _HIGH_LEVELS)
        mantissas = ((eight >> ((codes & 7) * 8).to(tl.int64)).to(tl.uint32) & 255) << 15
    else:
        mantissas = _fields(planes.low, rows, first, LOW, 23 - HIGH - LOW, COLUMNS, BLOCK)
    bits = mantissas | 0x3F800000
    if HIGH > 0:
        bits |= _fields(planes.high, rows, first, HIGH, 23 - HIGH, COLUMNS, BLOCK)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _e4m3(codes: tl.tensor) -> tl.tensor:
    """By way of float16, since cards before Ada have no FP8. Its exponent's bias is 8 more."""
    halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16)
    return halves.to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _narrow_fields(
    plane: tl.tensor, rows: tl.tensor, first: tl.tensor, BITS: tl.constexpr, EACH: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Fields that each serve EACH columns. A tile may have less than a word of them."""
    bit = (first // EACH + tl.arange(0, BLOCK // EACH))[None, :] * BITS
    WIDTH: tl.constexpr = COLUMNS // EACH * BITS // 8
    held = tl.load(plane + rows[:, None] * WIDTH + bit // 8, bit < 8 * WIDTH, 0)
    return held.to(tl.int32) >> bit % 8 & (1 << BITS) - 1


@triton.jit
def _looked_up(
    planes: tl.tuple, FORM: tl.constexpr, rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The codebook's numbers, with their signs. It is small enough to stay in the cache."""
    RUN: tl.constexpr = FORM.run
    codes = _narrow_fields(planes.low, rows, first, FORM.low_bits, RUN, COLUMNS, BLOCK)
    if FORM.high_bits > 0:
        high = _narrow_fields(planes.high, rows, first, FORM.high_bits, RUN, COLUMNS, BLOCK)
        codes |= high << FORM.low_bits
    found = tl.load(planes.codebook + codes[:, :, None] * RUN + tl.arange(0, RUN)[None, None, :])
    if FORM.signed_run > 0:
        signs = _narrow_fields(planes.signs, rows, first, 1, FORM.signed_run, COLUMNS, BLOCK)
        runs = found.reshape(rows.shape[0], BLOCK // FORM.signed_run, FORM.signed_run)
        signed = tl.where(signs[:, :, None] != 0, -runs, runs)
    else:
        signed = found
    return signed


@triton.jit
def numbers(
    planes: tl.tuple, FORM: tl.constexpr, rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A float for each weight, as [rows, groups, group], which `lines` turn into the weight."""
    if FORM.codes == "codebook":
        floats = _looked_up(planes, FORM, rows, first, COLUMNS, BLOCK)
    elif FORM.codes == "e4m3":
        floats = _e4m3(_fields(planes.low, rows, first, 8, 0, COLUMNS, BLOCK))
    else:
        floats = _fractions(planes, FORM, rows, first, COLUMNS, BLOCK)
    return floats.reshape(rows.shape[0], BLOCK // FORM.group, FORM.group)


@triton.jit
def _by_group(
    plane: tl.tensor, factors: "tl.tensor | None", FORM: tl.constexpr, rows: tl.tensor,
    first: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if FORM.group == FORM.block:
        values = _load(plane, rows, first, FORM.group, COLUMNS, BLOCK).to(tl.float32)
    else:
        block = (first + tl.arange(0, BLOCK // 32) * 32)[None, :] // FORM.block
        BLOCKS: tl.constexpr = COLUMNS // FORM.block
        values = tl.load(plane + rows[:, None] * BLOCKS + block, block < BLOCKS, 0).to(tl.float32)
        if FORM.group == 16:
            values = tl.interleave(values, values)
        if FORM.factors == "odd":
            values *= 2 * _narrow_fields(factors, rows, first, 4, FORM.group, COLUMNS, BLOCK) + 1
        elif FORM.factors == "e4m3":
            values *= _e4m3(_load(factors, rows, first, FORM.group, COLUMNS, BLOCK).to(tl.uint32))
        elif FORM.factors == "int8":
            values *= _load(factors, rows, first, FORM.group, COLUMNS, BLOCK).to(tl.float32)
    return values


@triton.jit
def lines(
    planes: tl.tuple, FORM: tl.constexpr, rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A slope and a base, [rows, groups], such that a weight is slope * number + base."""
    WHOLE: tl.constexpr = FORM.codes == "integer"
    AS_IS: tl.constexpr = FORM.codes == "codebook" or FORM.codes == "e4m3"  # and not a fraction
    SPAN: tl.constexpr = 1 if AS_IS else 1 << (FORM.low_bits + FORM.high_bits if WHOLE else 8)
    ZERO: tl.constexpr = 0 if AS_IS else SPAN + (FORM.offset if WHOLE else 128)
    scale = _by_group(planes.scales, planes.factors, FORM, rows, first, COLUMNS, BLOCK)
    base = scale * (-ZERO * FORM.step)
    if FORM.has_minimum:
        minimum = _by_group(planes.minimums, planes.min_factors, FORM, rows, first, COLUMNS, BLOCK)
        base -= minimum * scale if FORM.zero_point else minimum
    return scale * (SPAN * FORM.step), base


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
        grouped = numbers(planes, FORM, rows, first, COLUMNS, BLOCK)
        tile = (grouped * slope[:, :, None] + base[:, :, None]).reshape(rows.shape[0], BLOCK)
    return tile
