"""Each quantised type's `Format`, and how its blocks, uint8 [blocks, bytes], become fields."""

from collections.abc import Callable

import torch
from torch import Tensor

from treadle.backends.torch.kernels import codebooks
from treadle.backends.torch.kernels.planes import Fields, Format, floats_at, spread


def _five_bits(b: Tensor) -> Tensor:
    return spread(b[:, 4:], 4, 16) | spread(b[:, :4], 1) << 4


def _less_32(factors: Tensor) -> Tensor:
    return factors.to(torch.int8) - 32


def _q2_k(b: Tensor) -> Fields:
    codes = spread(b[:, 16:80], 2, 32)
    return Fields(codes, floats_at(b, 80), floats_at(b, 82), b[:, :16] & 15, b[:, :16] >> 4)


def _q3_k(b: Tensor) -> Fields:
    codes = spread(b[:, 32:96], 2, 32) | spread(b[:, :32], 1, 32) << 2
    factors = spread(b[:, 96:104], 4, 8) | spread(b[:, 104:108], 2, 4) << 4
    return Fields(codes, floats_at(b, 108), None, _less_32(factors))


def _q4_k(b: Tensor) -> Fields:
    first, second, last = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    factors = torch.cat([first & 63, last & 15 | first >> 6 << 4], 1)
    min_factors = torch.cat([second & 63, last >> 4 | second >> 6 << 4], 1)
    return Fields(
        spread(b[:, -128:], 4, 32), floats_at(b, 0), floats_at(b, 2), factors, min_factors
    )


def _q5_k(b: Tensor) -> Fields:
    fields = _q4_k(b)
    return fields._replace(codes=fields.codes | spread(b[:, 16:48], 1, 32) << 4)


def _q6_k(b: Tensor) -> Fields:
    codes = spread(b[:, :128], 4, 64) | spread(b[:, 128:192], 2, 32) << 4
    return Fields(codes, floats_at(b, 208), None, b[:, 192:208].view(torch.int8))


def _iq4_xs(b: Tensor) -> Fields:
    factors = spread(b[:, 4:8], 4) | spread(b[:, 2:4], 2) << 4
    return Fields(spread(b[:, 8:], 4, 16), floats_at(b, 0), None, _less_32(factors))


def _q4_0(b: Tensor) -> Fields:
    return Fields(spread(b[:, 2:], 4, 16), floats_at(b, 0))


def _q4_1(b: Tensor) -> Fields:
    return Fields(spread(b[:, 4:], 4, 16), floats_at(b, 0), -floats_at(b, 2))


def _q5_0(b: Tensor) -> Fields:
    return Fields(_five_bits(b[:, 2:]), floats_at(b, 0))


def _q5_1(b: Tensor) -> Fields:
    return Fields(_five_bits(b[:, 4:]), floats_at(b, 0), -floats_at(b, 2))


def _q8_0(b: Tensor) -> Fields:
    return Fields(b[:, 2:] ^ 128, floats_at(b, 0))


def _mxfp4(b: Tensor) -> Fields:
    power = (b[:, :1].to(torch.int16) << 7).view(torch.bfloat16)
    return Fields(spread(b[:, 1:], 4, 16), power)


def _awq(b: Tensor) -> Fields:
    return Fields(spread(b[:, 4:], 4, 16), floats_at(b, 0), floats_at(b, 2))


def _awq16(b: Tensor) -> Fields:
    scales = torch.cat([floats_at(b, 0), floats_at(b, 2)], 1)
    return Fields(spread(b[:, 4:20], 4, 16), scales, b[:, 20:])


def _in_order(bits: int) -> Callable[[Tensor], Fields]:
    """A scale, and then each code above the last."""
    return lambda b: Fields(spread(b[:, 2:], bits), floats_at(b, 0))


def _tq2_0(b: Tensor) -> Fields:
    return Fields(spread(b[:, :64], 2, 32), floats_at(b, 64))


def _nvfp4(b: Tensor) -> Fields:
    """GGUF's block, after any factor of its own. A scale has no sign, and byte 127 is zero."""
    scales = b[:, -36:-32]
    factor = floats_at(b, 0, torch.float32) if b.shape[1] > 36 else torch.ones_like(b[:, :1])
    return Fields(spread(b[:, -32:], 4, 8), factor, None, (scales & 127).where(scales != 127, 0))


def _nf4(b: Tensor) -> Fields:
    return Fields(spread(b[:, 4:], 4, 16), floats_at(b, 0, torch.float32))


def _fp8(b: Tensor) -> Fields:
    return Fields(b[:, 4:], floats_at(b, 0, torch.float32))


def _int8(b: Tensor) -> Fields:
    return Fields(b[:, 4:], floats_at(b, 0), floats_at(b, 2))


def _affine(low: int, high: int, block: int) -> tuple[Format, Callable[[Tensor], Fields]]:
    def parse(b: Tensor) -> Fields:
        end = 4 + block * low // 8
        codes = spread(b[:, 4:end], low, 4 * low)
        if high:
            codes = codes | spread(b[:, end:], high, 8 if high == 2 else 1) << low
        return Fields(codes, floats_at(b, 0), -floats_at(b, 2))

    return Format(low, high, block, block, has_minimum=True), parse


def _grid(high: int, group: int, run: int, step: float, signed_run: int = 1) -> Format:
    return Format(
        8,
        high,
        256,
        group,
        0,
        step,
        codes="codebook",
        factors="odd",
        run=run,
        signed_run=signed_run,
    )


_NVFP4 = Format(4, 0, 64, 16, step=1 / 16, codes="fp4", scales="float32", factors="e4m3")
TYPES: dict[str, tuple[Format, Callable[[Tensor], Fields]]] = {
    "Q1_0": (Format(1, 0, 128, 128, offset=0.5, step=2), _in_order(1)),
    "Q2_0": (Format(2, 0, 64, 64, offset=1), _in_order(2)),
    "Q4_0": (Format(4, 0, 32, 32, offset=8), _q4_0),
    "Q4_1": (Format(4, 0, 32, 32, has_minimum=True), _q4_1),
    "Q5_0": (Format(4, 1, 32, 32, offset=16), _q5_0),
    "Q5_1": (Format(4, 1, 32, 32, has_minimum=True), _q5_1),
    "Q8_0": (Format(8, 0, 32, 32, offset=128), _q8_0),
    "Q2_K": (Format(2, 0, 256, 16, has_minimum=True, factors="int8"), _q2_k),
    "Q3_K": (Format(2, 1, 256, 16, offset=4, factors="int8"), _q3_k),
    "Q4_K": (Format(4, 0, 256, 32, has_minimum=True, factors="int8"), _q4_k),
    "Q5_K": (Format(4, 1, 256, 32, has_minimum=True, factors="int8"), _q5_k),
    "Q6_K": (Format(4, 2, 256, 16, offset=32, factors="int8"), _q6_k),
    "IQ1_S": (_grid(4, 32, 8, 1, signed_run=0), codebooks.iq1_s),
    "IQ1_M": (_grid(4, 16, 8, 1, signed_run=0), codebooks.iq1_m),
    "IQ2_XXS": (_grid(0, 32, 8, 1 / 8), codebooks.iq2_xxs),
    "IQ2_XS": (_grid(1, 16, 8, 1 / 8), codebooks.iq2_xs),
    "IQ2_S": (_grid(2, 16, 8, 1 / 8), codebooks.iq2_s),
    "IQ3_XXS": (_grid(0, 32, 4, 1 / 4), codebooks.iq3_xxs),
    "IQ3_S": (_grid(1, 32, 4, 1), codebooks.iq3_s),
    "IQ4_NL": (Format(4, 0, 32, 32, codes="levels"), _q4_0),
    "IQ4_XS": (Format(4, 0, 256, 32, codes="levels", factors="int8"), _iq4_xs),
    "TQ1_0": (Format(8, 4, 256, 32, codes="codebook", run=8, signed_run=8), codebooks.tq1_0),
    "TQ2_0": (Format(2, 0, 256, 32, offset=1), _tq2_0),
    "MXFP4": (Format(4, 0, 32, 32, step=1 / 16, codes="fp4", scales="bfloat16"), _mxfp4),
    "NVFP4": (_NVFP4, _nvfp4),
    "NVFP4_SCALED": (_NVFP4, _nvfp4),
    "NF4": (Format(4, 0, 64, 64, codes="codebook", scales="float32"), _nf4),
    "FP8": (Format(8, 0, 32, 32, codes="e4m3", scales="float32"), _fp8),
    "INT8": (Format(8, 0, 32, 32, has_minimum=True, zero_point=True), _int8),
    "AWQ16": (Format(4, 0, 16, 16, has_minimum=True, zero_point=True), _awq16),
    "AWQ32": (Format(4, 0, 32, 32, has_minimum=True, zero_point=True), _awq),
    "AWQ64": (Format(4, 0, 64, 64, has_minimum=True, zero_point=True), _awq),
    "AWQ128": (Format(4, 0, 128, 128, has_minimum=True, zero_point=True), _awq),
    "AFFINE2": _affine(2, 0, 64),
    "AFFINE2_32": _affine(2, 0, 32),
    "AFFINE3": _affine(2, 1, 64),
    "AFFINE3_32": _affine(2, 1, 32),
    "AFFINE4": _affine(4, 0, 64),
    "AFFINE6": _affine(4, 2, 32),
    "AFFINE8": _affine(8, 0, 32),
}
FORMATS = {name: form for name, (form, _) in TYPES.items()}
