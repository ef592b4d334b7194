"""Random blocks of every quantised type, and their values by decoders that are not Treadle's."""

import gguf
import numpy as np

from treadle.weights import NF4_VALUES, WEIGHT_TYPES

# Where a block keeps its f16 numbers, if not in its first two bytes alone.
_HALVES = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K", "AWQ16"), (0, 2)),
    **dict.fromkeys((name for name in WEIGHT_TYPES if name.startswith("AFFINE")), (0, 2)),
    **dict.fromkeys(("MXFP4", "NVFP4", "IQ1_M"), ()),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}


def random_blocks(name, count, fill=None, scale=0.01):
    """uint8 [count, bytes], with moderate scales. With `fill`, every byte of quants is that one."""
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (count, WEIGHT_TYPES[name].block_bytes), np.uint8)
    if fill is not None:
        blocks[:] = fill

    def put(at, values, dtype):
        blocks[:, at : at + np.dtype(dtype).itemsize] = values.astype(dtype)[:, None].view(np.uint8)

    def scales():
        return random.standard_normal(count) * scale

    if name in ("NF4", "NVFP4_SCALED", "FP8"):
        put(0, scales() * (1 if name == "NF4" else 0.01), "<f4")
    else:
        for at in _HALVES.get(name, (0,)):
            put(at, scales(), "<f2")
    if name == "AWQ16":
        blocks[:, 20:] = random.integers(0, 16, (count, 2))
    elif name.startswith(("AWQ", "INT8")):
        put(2, random.integers(0, 256 if name == "INT8" else 17, count), "<f2")
    elif name == "MXFP4":  # a power of two
        put(0, random.integers(117, 124, count), "u1")
    elif name == "NVFP4":
        blocks[:, :4] &= 0x1F
    elif name == "FP8":  # no NaN
        blocks[:, 4:][blocks[:, 4:] & 0x7F == 0x7F] -= 1
    elif name == "IQ1_M":  # the top nibble of its f16
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x10
    return blocks


def block_values(name, blocks):
    """float32 [count, weights]: the gguf package's, or by the layouts in `WEIGHT_TYPES`."""
    if name == "NVFP4_SCALED":
        return _number(blocks, 0, "<f4") * block_values("NVFP4", blocks[:, 4:].copy())
    if name == "NF4":
        return _number(blocks, 0, "<f4") * NF4_VALUES[_fields(blocks[:, 4:], 4, 16)]
    if name == "FP8":
        return _number(blocks, 0, "<f4") * e4m3(blocks[:, 4:])
    if name == "AWQ16":
        halves = _fields(blocks[:, 4:20], 4, 16).reshape(-1, 2, 16) - blocks[:, 20:, None]
        return np.hstack([_number(blocks, 2 * i, "<f2") * halves[:, i] for i in range(2)])
    scale = _number(blocks, 0, "<f2")
    if name == "Q1_0":
        return scale * (2 * _fields(blocks[:, 2:], 1, 1) - 1)
    if name == "Q2_0":
        return scale * (_fields(blocks[:, 2:], 2, 1) - 1)
    if WEIGHT_TYPES[name].gguf_id is not None:
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    bits = 4 if name.startswith("AWQ") else 8 if name == "INT8" else int(name[len("AFFINE")])
    low = 1 << bits.bit_length() - 1
    end = 4 + WEIGHT_TYPES[name].block_size * low // 8
    q = _fields(blocks[:, 4:end], low, 4 * low)
    if high := bits - low:
        q |= _fields(blocks[:, end:], high, 1 if high == 1 else 8) << low
    second = _number(blocks, 2, "<f2")
    return scale * q + second if name.startswith("AFFINE") else scale * (q - second)


def e4m3(codes):
    exponent, mantissa = (codes >> 3 & 15).astype(int), codes & 7
    size = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    return np.where(codes & 0x80, -size, size).astype(np.float32)


def _number(blocks, at, dtype):
    return blocks[:, at : at + np.dtype(dtype).itemsize].copy().view(dtype).astype(np.float32)


def _fields(data, width, run):
    """The lowest `width` bits of `run` bytes come first, and then their next."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    fields = data.reshape(len(data), -1, 1, run) >> shifts & (1 << width) - 1
    return fields.reshape(len(data), -1).astype(np.int16)
