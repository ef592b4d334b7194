"""Every quantised type, restated exactly in one form, so that one kernel reads them all.

    weight = scale * factor * (code - offset) - minimum * min_factor

A block of weights shares a float16 scale and minimum, and a group within it an int8 factor of each.
The codes keep their number of bits. Each part lies in a plane of its own, in the weights' order, so
that loads are wide and aligned, which blocks of 18 or 210 bytes do not allow.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# The 16 values of the IQ4 types.
LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Those of a 4-bit float, times 16, which fills a byte as the others do.
FP4_LEVELS = (0, 8, 16, 24, 32, 48, 64, 96, 0, -8, -16, -24, -32, -48, -64, -96)


class Format(NamedTuple):
    """How a quantised type fills in the formula above. Sizes count weights."""

    low_bits: int
    high_bits: int
    block: int
    group: int  # has factors of its own if it is smaller than the block
    offset: int = 0
    has_minimum: bool = False
    zero_point: bool = False  # the minimum is in units of the scale
    levels: bool = False  # a code is an index into LEVELS
    fp4: bool = False  # or into FP4_LEVELS. The scale is then a bfloat16, for its range


class Planes(NamedTuple):
    """The parts of a matrix, each [rows, so many for a row]. Bits fill a byte from its low end."""

    low: Tensor  # uint8; or the weights themselves, for a float type
    high: Tensor | None = None
    scales: Tensor | None = None
    minimums: Tensor | None = None
    factors: Tensor | None = None
    min_factors: Tensor | None = None


class _Fields(NamedTuple):
    """The parts of a file's blocks, each [blocks, so many for a block]."""

    codes: Tensor
    scale: Tensor
    minimum: Tensor | None = None
    factors: Tensor | None = None
    min_factors: Tensor | None = None


def spread(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Unpacks fields of `bits` into bytes: the lowest of each of `run` bytes, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    runs = torch.unflatten(data, -1, (-1, 1, run))
    return ((runs >> shifts[:, None]) & (1 << bits) - 1).flatten(-3)


def _gather(fields: Tensor, bits: int) -> Tensor:
    """Packs the low `bits` of each byte tightly, which undoes `spread`."""
    first, *rest = torch.unflatten(fields & (1 << bits) - 1, -1, (-1, 8 // bits)).unbind(-1)
    for place, field in enumerate(rest, 1):
        first = first | field << place * bits
    return first


def _half(b: Tensor, at: int) -> Tensor:
    return b[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16)


def _five_bits(b: Tensor) -> Tensor:
    return spread(b[:, 4:], 4, 16) | spread(b[:, :4], 1) << 4


def _less_32(factors: Tensor) -> Tensor:
    return factors.to(torch.int8) - 32


def _q2_k(b: Tensor) -> _Fields:
    codes = spread(b[:, 16:80], 2, 32)
    return _Fields(codes, _half(b, 80), _half(b, 82), b[:, :16] & 15, b[:, :16] >> 4)


def _q3_k(b: Tensor) -> _Fields:
    codes = spread(b[:, 32:96], 2, 32) | spread(b[:, :32], 1, 32) << 2
    factors = spread(b[:, 96:104], 4, 8) | spread(b[:, 104:108], 2, 4) << 4
    return _Fields(codes, _half(b, 108), None, _less_32(factors))


def _q4_k(b: Tensor) -> _Fields:
    first, second, last = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    factors = torch.cat([first & 63, last & 15 | first >> 6 << 4], 1)
    min_factors = torch.cat([second & 63, last >> 4 | second >> 6 << 4], 1)
    return _Fields(spread(b[:, -128:], 4, 32), _half(b, 0), _half(b, 2), factors, min_factors)


def _q5_k(b: Tensor) -> _Fields:
    fields = _q4_k(b)
    return fields._replace(codes=fields.codes | spread(b[:, 16:48], 1, 32) << 4)


def _q6_k(b: Tensor) -> _Fields:
    codes = spread(b[:, :128], 4, 64) | spread(b[:, 128:192], 2, 32) << 4
    return _Fields(codes, _half(b, 208), None, b[:, 192:208].view(torch.int8))


def _iq4_xs(b: Tensor) -> _Fields:
    factors = spread(b[:, 4:8], 4) | spread(b[:, 2:4], 2) << 4
    return _Fields(spread(b[:, 8:], 4, 16), _half(b, 0), None, _less_32(factors))


def _q4_0(b: Tensor) -> _Fields:
    return _Fields(spread(b[:, 2:], 4, 16), _half(b, 0))


def _q4_1(b: Tensor) -> _Fields:
    return _Fields(spread(b[:, 4:], 4, 16), _half(b, 0), -_half(b, 2))


def _q5_0(b: Tensor) -> _Fields:
    return _Fields(_five_bits(b[:, 2:]), _half(b, 0))


def _q5_1(b: Tensor) -> _Fields:
    return _Fields(_five_bits(b[:, 4:]), _half(b, 0), -_half(b, 2))


def _q8_0(b: Tensor) -> _Fields:
    return _Fields(b[:, 2:] ^ 128, _half(b, 0))


def _mxfp4(b: Tensor) -> _Fields:
    power = (b[:, :1].to(torch.int16) << 7).view(torch.bfloat16)
    return _Fields(spread(b[:, 1:], 4, 16), power / 16)


def _awq(b: Tensor) -> _Fields:
    return _Fields(spread(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))


_TYPES: dict[str, tuple[Format, Callable[[Tensor], _Fields]]] = {
    "Q4_0": (Format(4, 0, 32, 32, offset=8), _q4_0),
    "Q4_1": (Format(4, 0, 32, 32, has_minimum=True), _q4_1),
    "Q5_0": (Format(4, 1, 32, 32, offset=16), _q5_0),
    "Q5_1": (Format(4, 1, 32, 32, has_minimum=True), _q5_1),
    "Q8_0": (Format(8, 0, 32, 32, offset=128), _q8_0),
    "IQ4_NL": (Format(4, 0, 32, 32, levels=True), _q4_0),
    "MXFP4": (Format(4, 0, 32, 32, levels=True, fp4=True), _mxfp4),
    "Q2_K": (Format(2, 0, 256, 16, has_minimum=True), _q2_k),
    "Q3_K": (Format(2, 1, 256, 16, offset=4), _q3_k),
    "Q4_K": (Format(4, 0, 256, 32, has_minimum=True), _q4_k),
    "Q5_K": (Format(4, 1, 256, 32, has_minimum=True), _q5_k),
    "Q6_K": (Format(4, 2, 256, 16, offset=32), _q6_k),
    "IQ4_XS": (Format(4, 0, 256, 32, levels=True), _iq4_xs),
    "AWQ32": (Format(4, 0, 32, 32, has_minimum=True, zero_point=True), _awq),
    "AWQ64": (Format(4, 0, 64, 64, has_minimum=True, zero_point=True), _awq),
    "AWQ128": (Format(4, 0, 128, 128, has_minimum=True, zero_point=True), _awq),
}
FORMATS = {name: form for name, (form, _) in _TYPES.items()}


def empty_planes(form: Format, rows: int, columns: int, device: torch.device) -> Planes:
    """Uninitialised planes for a matrix of this format and size."""

    def plane(wanted: object, width: int, dtype: torch.dtype) -> Tensor | None:
        return torch.empty(rows, width, dtype=dtype, device=device) if wanted else None

    grouped = form.group < form.block
    return Planes(
        torch.empty(rows, columns * form.low_bits // 8, dtype=torch.uint8, device=device),
        plane(form.high_bits, columns * form.high_bits // 8, torch.uint8),
        plane(True, columns // form.block, torch.bfloat16 if form.fp4 else torch.float16),
        plane(form.has_minimum, columns // form.block, torch.float16),
        plane(grouped, columns // form.group, torch.int8),
        plane(grouped and form.has_minimum, columns // form.group, torch.int8),
    )


def to_planes(type_name: str, blocks: Tensor) -> Planes:
    """From uint8 [blocks, bytes] as a file has them, planes with a row for each block."""
    form, parse = _TYPES[type_name]
    codes, *scales = parse(blocks)
    high = _gather(codes >> form.low_bits, form.high_bits) if form.high_bits else None
    return Planes(_gather(codes, form.low_bits), high, *scales)


def to_floats(form: Format, planes: Planes, levels: Tensor | None) -> Tensor:
    """Decodes planes, which may have any leading axes, into float32 weights."""
    low, high, scales, minimums, factors, min_factors = planes
    assert scales is not None
    codes = spread(low, form.low_bits)
    if high is not None:
        codes = codes | spread(high, form.high_bits) << form.low_bits

    def by_group(of_block: Tensor, of_group: Tensor | None) -> Tensor:
        each = of_block.float()[..., None]
        if of_group is not None:
            each = each * of_group.unflatten(-1, (-1, form.block // form.group))
        return each[..., None]

    weights = codes.float().sub_(form.offset) if levels is None else levels[codes.int()]
    weights = torch.unflatten(weights, -1, (-1, form.block // form.group, form.group))
    if minimums is not None and form.zero_point:
        weights -= by_group(minimums, None)
    weights *= by_group(scales, factors)
    if minimums is not None and not form.zero_point:
        weights -= by_group(minimums, min_factors)
    return weights.flatten(-3)
