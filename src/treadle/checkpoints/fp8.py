"""FP8 in safetensors, as Ministral 3 and DeepSeek-V3 are published: E4M3 matrices with scales.

No kernel multiplies by this type, so each matrix is expanded to BF16 when it is read. Activations
and the KV cache are not rounded to FP8, and so their scales are dropped.
"""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError
from treadle.weights import WEIGHT_TYPES, Tensor, to_bf16

_TYPE = "F8_E4M3"
_SCALE_ENDINGS = ("_scale_inv", "_scale")  # in spite of its name, the first multiplies too
_UNUSED = re.compile(r"[._](activation|input)_scale$|\.(k|v|kv)_scale$")
_STRIP_ROWS = 128  # expanded at a time, to bound the temporary floats


def read_block_shape(settings: Settings) -> tuple[int, int] | None:
    """The rows and columns that share a scale, or None if a whole matrix does."""
    key = "weight_block_size"
    match settings.get(key):
        case None:
            return None
        case [rows, columns]:
            sizes = settings.updated({key: rows}), settings.updated({key: columns})
            return sizes[0].integer(key), sizes[1].integer(key)
    raise settings.invalid(key, "the rows and the columns of a block")


def merge_scales(stored: Mapping[str, Tensor], block: tuple[int, int] | None) -> dict[str, Tensor]:
    """Replaces each FP8 matrix and its scales with one BF16 matrix."""
    tensors = {name: tensor for name, tensor in stored.items() if not _UNUSED.search(name)}
    for name, codes in stored.items():
        if codes.type.name == _TYPE:
            found = next((name + end for end in _SCALE_ENDINGS if name + end in tensors), None)
            if found is None:
                raise ModelError(f"the model has the FP8 tensor {name}, but no {name}_scale_inv")
            tensors[name] = _matrix(codes, tensors.pop(found), block)
    return tensors


def _matrix(codes: Tensor, scales: Tensor, block: tuple[int, int] | None) -> Tensor:
    if len(codes.shape) != 2 or not all(codes.shape):
        raise ModelError(f"FP8 tensor {codes.name} has shape {list(codes.shape)}, and is no matrix")
    (rows, columns), (height, width) = codes.shape, block or codes.shape
    grid = -(-rows // height), -(-columns // width)  # the last blocks may be cut short
    if not scales.type.is_float or scales.type.name not in WEIGHT_TYPES:
        raise ModelError(f"tensor {scales.name} is {scales.type.name}, but must be a float type")
    if (1,) * (2 - len(scales.shape)) + scales.shape != grid:
        raise ModelError(
            f"tensor {scales.name} has shape {list(scales.shape)}, "
            f"but the model's weight_block_size calls for {list(grid)}"
        )

    def read() -> NDArray[np.uint8]:
        source, values = codes.read().reshape(rows, columns), _values()
        factors = scales.floats().reshape(grid)[:, np.arange(columns) // width]
        expanded = np.empty((rows, columns), np.uint16)
        for start in range(0, rows, _STRIP_ROWS):
            strip = np.arange(start, min(start + _STRIP_ROWS, rows))
            expanded[strip] = to_bf16(values[source[strip]] * factors[strip // height])
        return expanded.reshape(-1).view(np.uint8)

    return Tensor(
        codes.name, WEIGHT_TYPES["BF16"], codes.shape, read, codes.release, rearranged=True
    )


def _values() -> NDArray[np.float32]:
    """What each byte stands for: a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    positive[-1] = np.nan  # the type has no infinity
    return np.concatenate([positive, -positive]).astype(np.float32)
