"""Blocks as floats, for the few matrices that must be transposed or converted."""

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.quantized.bits import Bytes, e4m3_values, from_plane
from treadle.weights import NF4_VALUES, WEIGHT_TYPES, Tensor, to_bf16

_Floats = NDArray[np.float32]
_STRIP_BLOCKS = 1 << 14  # are decoded at a time, to bound the temporary floats


def decode(tensor: Tensor) -> _Floats:
    """The values of a tensor of any type, with its columns in the order of their inputs."""
    if tensor.type.is_float:
        return tensor.floats()
    blocks = tensor.read().reshape(-1, tensor.type.block_bytes)
    values = _decode_blocks(blocks, tensor.type.name).reshape(tensor.shape)
    return values if tensor.input_order is None else values[..., np.argsort(tensor.input_order)]


def fp8_as_bf16(tensor: Tensor) -> Tensor:
    """An FP8 tensor as one that a recipe can quantise. Any other is given back as it is."""
    if tensor.type.name != "FP8":
        return tensor

    def read() -> Bytes:
        blocks = tensor.read().reshape(-1, tensor.type.block_bytes)
        wide = np.empty((len(blocks), tensor.type.block_size), "<u2")
        for start in range(0, len(blocks), _STRIP_BLOCKS):
            strip = slice(start, start + _STRIP_BLOCKS)
            wide[strip] = to_bf16(_decode_blocks(blocks[strip], "FP8"))
        return wide.reshape(-1).view(np.uint8)

    kind = WEIGHT_TYPES["BF16"]
    return Tensor(tensor.name, kind, tensor.shape, read, tensor.release, rearranged=True)


def _decode_blocks(blocks: Bytes, kind: str) -> _Floats:
    values: _Floats
    head, body = blocks[:, :4].copy(), blocks[:, 4:]
    if kind in ("Q1_0", "Q2_0"):  # the gguf package has no decoder for these
        bits = 1 if kind == "Q1_0" else 2
        numbers = from_plane(blocks[:, 2:], bits, 1) * np.float32(2 // bits) - 1
        values = head.view("<f2")[:, :1] * numbers
    elif WEIGHT_TYPES[kind].gguf_id is not None:
        import gguf

        values = np.asarray(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]), np.float32)
    elif kind == "FP8":
        values = head.view("<f4") * e4m3_values()[body]
    elif kind == "NF4":
        values = head.view("<f4") * NF4_VALUES[from_plane(body, 4, 16)]
    elif kind == "AWQ16":
        centred = from_plane(body[:, :16], 4, 16) - body[:, 16:].astype(np.float32).repeat(16, 1)
        values = head.view("<f2").repeat(16, 1) * centred
    elif kind == "NVFP4_SCALED":
        values = head.view("<f4") * _decode_blocks(body.copy(), "NVFP4")
    else:
        scale, second = head.view("<f2").astype(np.float32).T[..., None]
        codes = _codes(body, body.shape[1] * 8 // WEIGHT_TYPES[kind].block_size)
        values = scale * codes + second if kind.startswith("AFFINE") else scale * (codes - second)
    return values


def _codes(body: Bytes, bits: int) -> Bytes:
    if bits == 6:
        return np.asarray(from_plane(body[:, :16], 4, 16) | from_plane(body[:, 16:], 2, 8) << 4)
    if bits == 3:
        low, high = np.hsplit(body, [body.shape[1] * 2 // 3])
        return np.asarray(from_plane(low, 2, 8) | from_plane(high, 1, 1) << 2)
    return from_plane(body, bits, 4 * bits)
