"""One form that restates every quantised type exactly, so that one kernel reads them all.

    weight = step * scale * factor * (number - offset) - minimum * min_factor

A block of weights shares a scale and a minimum, and a group within it a factor of each. A number is
a code itself, or what the code stands for. Each part lies in a plane of its own, in the weights'
order, so that loads are wide and aligned, which blocks of 18 or 210 bytes do not allow.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

# The 16 values of the IQ4 types.
LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Those of a 4-bit float, times 16, which fills a byte as the others do.
FP4_LEVELS = (0, 8, 16, 24, 32, 48, 64, 96, 0, -8, -16, -24, -32, -48, -64, -96)


class Format(NamedTuple):
    """How a quantised type fills in the formula above. Sizes count weights."""

    low_bits: int  # of a code
    high_bits: int
    block: int
    group: int
    offset: float = 0
    step: float = 1
    has_minimum: bool = False
    zero_point: bool = False  # the minimum is in units of the scale
    # A code is a number, an index into LEVELS, FP4_LEVELS or a codebook, or an 8-bit float.
    codes: Literal["integer", "levels", "fp4", "codebook", "e4m3"] = "integer"
    scales: Literal["float16", "bfloat16", "float32"] = "float16"
    # An "odd" factor is 2n + 1, and takes 4 bits. The others take a byte.
    factors: Literal["none", "int8", "odd", "e4m3"] = "none"
    run: int = 1  # the weights that one code of a codebook stands for
    signed_run: int = 0  # those that share a sign bit, if there are any


class Planes(NamedTuple):
    """The parts of a matrix, each [rows, so many for a row]. Bits fill a byte from its low end."""

    low: Tensor  # uint8; or the weights themselves, for a float type
    high: Tensor | None = None
    scales: Tensor | None = None
    minimums: Tensor | None = None
    factors: Tensor | None = None
    min_factors: Tensor | None = None
    signs: Tensor | None = None
    codebook: Tensor | None = None  # float32 [codes, run]. All rows share it

    @property
    def by_row(self) -> tuple[Tensor | None, ...]:
        return self[:-1]


class Fields(NamedTuple):
    """The parts of a file's blocks, each [blocks, so many for a block]. Nothing is packed."""

    codes: Tensor
    scale: Tensor
    minimum: Tensor | None = None
    factors: Tensor | None = None
    min_factors: Tensor | None = None
    signs: Tensor | None = None


def spread(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Unpacks fields of `bits` into bytes: the lowest of each of `run` bytes, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    runs = torch.unflatten(data, -1, (-1, 1, run))
    return ((runs >> shifts[:, None]) & (1 << bits) - 1).flatten(-3)


def _gather(fields: Tensor, bits: int) -> Tensor:
    """Packs the low `bits` of each field tightly into bytes, which undoes `spread`."""
    low = (fields & (1 << bits) - 1).to(torch.uint8)
    first, *rest = torch.unflatten(low, -1, (-1, 8 // bits)).unbind(-1)
    for place, field in enumerate(rest, 1):
        first = first | field << place * bits
    return first


def floats_at(blocks: Tensor, start: int, dtype: torch.dtype = torch.float16) -> Tensor:
    """The float that each block has at this byte."""
    own = blocks[:, start : start + dtype.itemsize]
    return own.clone(memory_format=torch.contiguous_format).view(dtype)


def empty_planes(form: Format, rows: int, columns: int, device: torch.device) -> Planes:
    """Uninitialised planes for a matrix of this format and size."""

    def plane(wanted: object, width: int, dtype: torch.dtype = torch.uint8) -> Tensor | None:
        return torch.empty(rows, width, dtype=dtype, device=device) if wanted else None

    codes, blocks, groups = columns // form.run, columns // form.block, columns // form.group
    factor_type = torch.int8 if form.factors == "int8" else torch.uint8
    # A wider zero point for every 16 weights would take a fifth more than their file.
    minimum_type = torch.uint8 if form.zero_point and form.block == 16 else torch.float16
    return Planes(
        torch.empty(rows, codes * form.low_bits // 8, dtype=torch.uint8, device=device),
        plane(form.high_bits, codes * form.high_bits // 8),
        plane(True, blocks, getattr(torch, form.scales)),
        plane(form.has_minimum, blocks, minimum_type),
        plane(form.factors != "none", groups // (1 + (form.factors == "odd")), factor_type),
        plane(form.factors != "none" and form.has_minimum, groups, factor_type),
        plane(form.signed_run, columns // max(form.signed_run, 1) // 8),
    )


def to_planes(form: Format, fields: Fields) -> Planes:
    """Planes with a row for each block."""
    codes, scale, minimum, factors, min_factors, signs = fields
    high = _gather(codes >> form.low_bits, form.high_bits) if form.high_bits else None
    if factors is not None and form.factors == "odd":
        factors = _gather(factors, 4)
    signs = None if signs is None else _gather(signs, 1)
    return Planes(_gather(codes, form.low_bits), high, scale, minimum, factors, min_factors, signs)


def to_floats(form: Format, planes: Planes) -> Tensor:
    """Decodes planes, which may have any leading axes, into float32 weights."""
    scales, minimums, factors = planes.scales, planes.minimums, planes.factors
    assert scales is not None
    if factors is not None and form.factors == "odd":
        factors = 2 * spread(factors, 4) + 1
    elif factors is not None and form.factors == "e4m3":
        factors = _e4m3(factors).nan_to_num(480)  # as the next code after 448 would be

    def by_group(of_block: Tensor, of_group: Tensor | None) -> Tensor:
        each = of_block.float()[..., None]
        if of_group is not None:
            each = each * of_group.unflatten(-1, (-1, form.block // form.group))
        return each[..., None]

    numbers = _numbers(form, planes)
    weights = torch.unflatten(numbers, -1, (-1, form.block // form.group, form.group))
    if minimums is not None and form.zero_point:
        weights -= by_group(minimums, None)
    weights *= by_group(scales, factors) * form.step
    if minimums is not None and not form.zero_point:
        weights -= by_group(minimums, planes.min_factors)
    return weights.flatten(-3)


def _numbers(form: Format, planes: Planes) -> Tensor:
    if form.codes == "e4m3":
        return _e4m3(planes.low)
    codes = spread(planes.low, form.low_bits)
    if planes.codebook is not None:
        codes = codes.int()
    if planes.high is not None:
        codes = codes | spread(planes.high, form.high_bits).to(codes.dtype) << form.low_bits
    if planes.codebook is None:
        return codes.float().sub_(form.offset)
    numbers = planes.codebook[codes].flatten(-2)
    if planes.signs is None:
        return numbers
    runs = torch.unflatten(numbers, -1, (-1, form.signed_run))
    return torch.where(spread(planes.signs, 1).bool()[..., None], -runs, runs).flatten(-2)


def _e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()
