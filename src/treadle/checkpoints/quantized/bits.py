"""Moves codes of a few bits between layouts, along the last axis.

Packers write a stream: each code follows the last, from the low end of each byte. The kernels read
planes, in which the codes of one byte lie far apart: see `WEIGHT_TYPES`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[Any]  # uint8, which NumPy's stubs lose in every shift by an int

_LOW_NIBBLES = np.uint64(0x0F0F_0F0F_0F0F_0F0F)


def from_stream(stream: Bytes, bits: int) -> Bytes:
    """A byte for each code."""
    if 8 % bits == 0:
        return from_plane(stream, bits, 1)
    eights = np.zeros((stream.size // bits, 8), np.uint8)  # eight codes fill whole bytes
    eights[:, :bits] = stream.reshape(-1, bits)
    words, spread = eights.view("<u8"), np.zeros((len(eights), 1), "<u8")
    for i in range(8):
        spread |= (words >> np.uint64(i * bits) & np.uint64(2**bits - 1)) << np.uint64(8 * i)
    return spread.view(np.uint8).reshape(*stream.shape[:-1], -1)


def to_plane(codes: Bytes, bits: int, run: int) -> Bytes:
    """The low `bits` of `run` codes go to as many bytes, the next codes' above them, and so on."""
    fields = (codes & 2**bits - 1).reshape(*codes.shape[:-1], -1, 8 // bits, run)
    plane = fields[..., 0, :].copy()
    for place in range(1, 8 // bits):
        plane |= fields[..., place, :] << place * bits
    flat: Bytes = plane.reshape(*codes.shape[:-1], -1)
    return flat


def from_plane(plane: Bytes, bits: int, run: int) -> Bytes:
    """The opposite of `to_plane`."""
    runs = plane.reshape(*plane.shape[:-1], -1, run)
    fields = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, -2).reshape(*plane.shape[:-1], -1)


def nibble_plane(stream: Bytes, run: int = 16) -> Bytes:
    """`to_plane` for a stream of 4 bits, with a `run` of 16 or 8, a whole word at a time."""
    words = np.ascontiguousarray(stream).view(f"<u{run // 2}").reshape(-1, 2)
    first, second, low = words[:, 0], words[:, 1], _LOW_NIBBLES.astype(words.dtype)
    even = (first & low) | (second & low) << 4
    odd = (first >> 4 & low) | (second & ~low)
    pairs = even.view(np.uint8) | odd.view(np.uint8).astype("<u2") << 8
    plane: Bytes = pairs.view(np.uint8).reshape(stream.shape)
    return plane


def e4m3_values() -> NDArray[np.float32]:
    """What each FP8 byte stands for: a sign, 4 bits of exponent with a bias of 7, 3 of mantissa."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    positive[-1] = np.nan  # the type has no infinity
    return np.concatenate([positive, -positive]).astype(np.float32)


def e8m0_values(exponents: Bytes) -> NDArray[np.float32]:
    """The powers of two that scale the MX types. Byte 255, which is NaN, gives infinity."""
    with np.errstate(over="ignore"):
        powers: NDArray[np.float32] = np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)
    return powers
