"""MLX's quantised layers: `weight`, in 32-bit words, with `scales` and, if affine, `biases`.

A layer's experts are one stack. `mlx_layout` gives them, and MLX's other tensors, the usual names.
"""

from collections.abc import Mapping

import numpy as np

from treadle.checkpoints.quantized import blocks
from treadle.checkpoints.quantized.bits import e8m0_values
from treadle.checkpoints.quantized.stored import FLOATS, Merge, StoredMatrix, stored_matrices
from treadle.checkpoints.settings import Settings
from treadle.weights import Tensor

_BITS = (2, 3, 4, 5, 6, 8)
_FLOAT_MODES = {"mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}  # bits and group size


def is_stated(config: Settings) -> bool:
    """Whether a model's config is that of a quantised MLX model."""
    found = config.get("quantization")
    return isinstance(found, Mapping) and "bits" in found


def merger(settings: Settings) -> Merge:
    """Refuses a config that we do not implement. A module's own settings are under its name."""
    overrides = {
        name: settings.section(name)
        for name, value in settings.values.items()
        if isinstance(value, Mapping)
    }
    for each in (settings, *overrides.values()):
        each.require("mode", ("affine", *_FLOAT_MODES))
        each.require("bits", _BITS)
        each.require("group_size", (16, 32, 64, 128))
        each.require("global_scale", (False,))

    def merge(tensors: dict[str, Tensor]) -> None:
        for stored in stored_matrices(tensors, ".weight", "MLX", "U32"):
            stored.put(".weight", _matrix(stored, overrides.get(stored.name, settings)))

    return merge


def _matrix(stored: StoredMatrix, settings: Settings) -> Tensor:
    weights = stored.take_matrix(".weight", ("U32",), stack=True)
    mode = settings.text("mode", "affine")
    scales = stored.take(".scales", FLOATS if mode == "affine" else ("U8",))
    *rows, words = weights.shape
    if scales.shape[:-1] != tuple(rows) or not scales.shape[-1]:
        raise stored.misfit(scales, f"{[*rows, 'groups']}".replace("'", ""))
    bits, size = _FLOAT_MODES.get(mode) or (None, settings.integer("group_size", 64))
    columns = scales.shape[-1] * size
    found, rest = divmod(32 * words, columns)
    if rest or found not in ((bits,) if bits else _BITS) or (mode == "affine" and size < 32):
        raise stored.misfit(weights, f"{scales.shape[-1]} groups of {size} {mode} codes a row")
    label = f"MLX-{found}bit" if mode == "affine" else mode.upper()
    codes = blocks.Codes(stored, weights, (*rows, columns), found, size, label)
    if mode == "mxfp4":
        return blocks.mxfp4(codes, scales)
    if mode == "nvfp4":
        return blocks.nvfp4(codes, scales, lambda: np.ones(1))
    if mode == "mxfp8":
        return blocks.fp8(codes, lambda: e8m0_values(scales.read()))
    biases = stored.take(".biases", FLOATS, scales.shape)
    return blocks.with_minimums(codes, scales.floats, biases.floats)
