"""MXFP4 in safetensors, as gpt-oss is published: a layer's experts as `_blocks` and `_scales`.

A block is 32 weights of 4 bits and an exponent. Only the order of its nibbles differs from GGUF's.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.transforms import unstack
from treadle.errors import ModelError
from treadle.weights import WEIGHT_TYPES, Tensor

_BLOCK = np.dtype([("exponent", "u1"), ("nibbles", "V16")])
_LOW_NIBBLES = np.uint64(0x0F0F_0F0F_0F0F_0F0F)
_CHUNK_BLOCKS = 1 << 13  # rearranged at a time, to stay in the cache
_MAX_EXPERTS = 4096


def merge_blocks(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replaces `scope.name_blocks` and its scales with a matrix `scope.E.name.weight` an expert."""
    tensors = dict(stored)
    for module in (name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")):
        blocks, scales = tensors.pop(f"{module}_blocks"), tensors.pop(f"{module}_scales", None)
        if scales is None:
            raise ModelError(f"the model has the tensor {blocks.name}, but no {module}_scales")
        _check(blocks, scales)
        (scope, _, name), count = module.rpartition("."), blocks.shape[0]
        pairs = zip(unstack(blocks, count), unstack(scales, count), strict=True)
        tensors |= {f"{scope}.{e}.{name}.weight": _matrix(*pair) for e, pair in enumerate(pairs)}
    return tensors


def _check(blocks: Tensor, scales: Tensor) -> None:
    is_bytes = blocks.type.name == scales.type.name == "U8"
    fits = len(scales.shape) == 3 and blocks.shape == (*scales.shape, 16) and all(scales.shape)
    if not is_bytes or not fits or scales.shape[0] > _MAX_EXPERTS:
        found = " and ".join(f"{t.name} is {t.type.name} {list(t.shape)}" for t in (blocks, scales))
        raise ModelError(
            f"tensor {found}, but MXFP4 calls for U8 [experts, rows, blocks, 16] and "
            f"U8 [experts, rows, blocks], with at most {_MAX_EXPERTS:,} experts"
        )


def _matrix(blocks: Tensor, scales: Tensor) -> Tensor:
    def read() -> NDArray[np.uint8]:
        words = blocks.read().view("<u8").reshape(-1, 2)
        merged = np.empty(len(words), _BLOCK)
        merged["exponent"] = scales.read()
        for start in range(0, len(words), _CHUNK_BLOCKS):
            chunk = slice(start, start + _CHUNK_BLOCKS)
            merged["nibbles"][chunk] = _halves_together(words[chunk]).view("V16")
        return merged.view(np.uint8)

    def release() -> None:
        blocks.release()
        scales.release()

    shape = scales.shape[0], 32 * scales.shape[1]
    return Tensor(blocks.name, WEIGHT_TYPES["MXFP4"], shape, read, release, rearranged=True)


def _halves_together(words: NDArray[np.uint64]) -> NDArray[np.uint16]:
    """Byte i of a block holds weights 2i and 2i + 1, and comes to hold weights i and i + 16."""
    first, second = words[:, 0], words[:, 1]  # weights 0 to 15, and 16 to 31
    even = (first & _LOW_NIBBLES) | (second & _LOW_NIBBLES) << np.uint64(4)
    odd = (first >> np.uint64(4) & _LOW_NIBBLES) | (second & ~_LOW_NIBBLES)
    pairs: NDArray[np.uint16] = even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8
    return pairs
