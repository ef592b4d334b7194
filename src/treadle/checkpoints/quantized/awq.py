"""AWQ's GEMM layout.

A linear is stored as `qweight` [inputs, outputs / 8], `qzeros` [groups, outputs / 8] and `scales`
[groups, outputs]. Each 32-bit word holds the nibbles of eight outputs.

AWQ multiplies a matrix's inputs by scales, and divides the weights that come before it by them. In
an MLP without a gate an activation comes before it, so those scales are stored.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.quantized import blocks
from treadle.checkpoints.quantized.bits import Bytes, from_stream
from treadle.checkpoints.quantized.stored import FLOATS, Merge, StoredMatrix, stored_matrices
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import computed
from treadle.errors import ModelError
from treadle.weights import Tensor

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word keeps each of its outputs


def merger(settings: Settings) -> Merge:
    """Refuses a config that we do not implement."""
    for key in ("version", "format"):
        if (variant := settings.text(key, "gemm").lower()) != "gemm":
            raise ModelError(f"AWQ's {variant!r:.80} layout is not supported, only 'gemm'")
    if settings.text("backend", "").lower() == "llm-awq":
        raise ModelError("AWQ's 'llm-awq' layout is not supported, only 'gemm'")
    settings.require("bits", (4,))
    settings.require("w_bit", (4,))
    settings.require("zero_point", (True,))
    key = "q_group_size" if "q_group_size" in settings else "group_size"
    size = -1 if settings.get(key) == -1 else settings.integer(key, 128)

    def merge(tensors: dict[str, Tensor]) -> None:
        for stored in stored_matrices(tensors, ".qweight", "AWQ"):
            stored.put(".weight", _matrix(stored, size))

    return merge


def _matrix(stored: StoredMatrix, stated_size: int) -> Tensor:
    weights = stored.take_matrix(".qweight", ("I32",))
    zeros = stored.take_matrix(".qzeros", ("I32",))
    (inputs, words), groups = weights.shape, zeros.shape[0]
    size = stored.group_size(inputs, groups, [stated_size])
    scales = stored.take(".scales", FLOATS, (groups, 8 * words))
    if zeros.shape[1] != words:
        raise stored.misfit(zeros, f"I32 [{groups}, {words}]")
    if inputs % 2:
        raise stored.misfit(weights, "an even number of inputs")

    def to_streams(data: Bytes, rows: slice) -> Bytes:
        strip = data.view("<u4").reshape(-1, 2, words)[..., rows.start // 8 : rows.stop // 8]
        low, high = strip.copy().transpose(1, 2, 0).copy()
        # Whole words are paired, which makes the bytes of four outputs at once.
        even = low & 0x0F0F0F0F | (high & 0x0F0F0F0F) << 4
        odd = low >> 4 & 0x0F0F0F0F | high & 0xF0F0F0F0
        streams = np.empty((len(low), 8, inputs // 2), np.uint8)
        for output, nibble in enumerate(_NIBBLES):
            streams[:, output] = (odd if nibble % 2 else even) >> nibble // 2 * 8
        return streams.reshape(-1, inputs // 2)

    def zero_points() -> Bytes:
        return from_stream(zeros.read(), 4).reshape(-1, 8)[:, _NIBBLES].reshape(groups, -1).T

    codes = blocks.Codes(stored, weights, (8 * words, inputs), 4, size, None, to_streams)
    return blocks.with_zero_points(codes, lambda: scales.floats().T, zero_points)


def apply_activation_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Folds each layer's activation scales into its `down` matrix. The names are ours.

    A 4-bit matrix cannot take them in, so there they become the tensor `activation_factors`.
    """
    result = dict(tensors)
    for name, scales in tensors.items():
        layer, _, last = name.rpartition(".")
        down = tensors.get(f"{layer}.down")
        if last != "activation_scales" or down is None or scales.shape != down.shape[1:]:
            continue  # one that fits nothing is refused as unused
        del result[name]
        if np.all(scales.floats() == 1):  # as AutoAWQ leaves Falcon's
            continue
        factors = computed(scales, partial(_reciprocals, scales.name))
        if down.type.is_float:
            result[f"{layer}.down"] = computed(down, partial(_times, factors))
        else:
            result[f"{layer}.activation_factors"] = factors
    return result


def _reciprocals(name: str, scales: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.all(np.isfinite(scales) & (scales > 0)):
        raise ModelError(f"tensor {name} must hold positive numbers only")
    return np.reciprocal(scales)


def _times(factors: Tensor, matrix: NDArray[np.float32]) -> NDArray[np.float32]:
    return matrix * factors.floats()
