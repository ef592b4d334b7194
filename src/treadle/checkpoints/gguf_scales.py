"""GGUF's NVFP4 and FP8 matrices, whose overall scales are tensors of their own.

`NAME.scale` has a number for `NAME.weight`, or one for each of its experts. Here that number moves
into every block, so that a matrix stands alone like any other.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treadle.errors import ModelError
from treadle.weights import WEIGHT_TYPES, Tensor, WeightType

# A byte for each weight. Only files hold it: in memory it is FP8.
F8_E4M3 = WeightType("F8_E4M3", 32, 32, gguf_id=43)

_WITH_SCALE = {"NVFP4": WEIGHT_TYPES["NVFP4_SCALED"], "F8_E4M3": WEIGHT_TYPES["FP8"]}
# These serve to round activations and the cache to 4- or 8-bit floats, which we never do.
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")


def fold_scales(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """A file's tensors, with the scales of its NVFP4 and FP8 matrices inside them."""
    matrices = [tensor for tensor in stored.values() if tensor.type.name in _WITH_SCALE]
    if not matrices:
        return stored
    tensors = {name: each for name, each in stored.items() if not name.endswith(_ACTIVATION_SCALES)}
    for matrix in matrices:
        scale = tensors.pop(matrix.name.removesuffix(".weight") + ".scale", None)
        if scale or matrix.type is F8_E4M3:
            tensors[matrix.name] = _scaled(matrix, scale or Tensor.of(np.ones(1)))
    return tensors


def _scaled(matrix: Tensor, scale: Tensor) -> Tensor:
    if not scale.type.is_float or scale.shape not in ((1,), matrix.shape[:-2]):
        raise ModelError(
            f"tensor {scale.name} is {scale.type.name} {list(scale.shape)}, but {matrix.name} "
            "calls for one float, or one for each expert"
        )
    kind = _WITH_SCALE[matrix.type.name]

    def read() -> NDArray[np.uint8]:
        stored = matrix.read().reshape(math.prod(scale.shape), -1, matrix.type.block_bytes)
        if matrix.type is F8_E4M3 and any((part & 0x7F).max() == 0x7F for part in stored):
            raise ModelError(f"tensor {matrix.name} holds a NaN")
        if not np.isfinite(factors := scale.floats()).all():
            raise ModelError(f"tensor {scale.name} holds a scale that is not finite")
        blocks = np.empty((*stored.shape[:2], kind.block_bytes), np.uint8)
        blocks[..., :4] = factors.view(np.uint8).reshape(-1, 1, 4)
        blocks[..., 4:] = stored
        return blocks.reshape(-1)

    return replace(matrix, type=kind, read=read, rearranged=True, label=matrix.type.name)
