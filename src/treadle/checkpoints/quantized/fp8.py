"""FP8, as Qwen3, DeepSeek and Ministral 3 are published: E4M3 matrices, each with its scales.

A scale serves a block of rows and columns, a row, or the whole matrix.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.quantized import blocks
from treadle.checkpoints.quantized.bits import e8m0_values
from treadle.checkpoints.quantized.stored import (
    FLOATS,
    Merge,
    Shape,
    StoredMatrix,
    drop_activation_scales,
    stored_matrices,
)
from treadle.checkpoints.settings import Settings
from treadle.weights import Tensor

Block = tuple[int, int]  # the rows and the columns that share a scale
TYPE = "F8_E4M3"
_POWERS_OF_TWO = ("F8_E8M0", "U8")


def merger(settings: Settings) -> Merge:
    """Refuses a config that we do not implement."""
    settings.require("fmt", ("e4m3",))
    stated = read_block(settings, "weight_block_size")

    def merge(tensors: dict[str, Tensor]) -> None:
        drop_activation_scales(tensors)
        for stored in stored_matrices(tensors, "", "FP8", TYPE):
            # In spite of its name, the second multiplies too.
            ending = "_scale" if stored.has("_scale") else "_scale_inv"
            stored.put("", matrix(stored, ending, stated))

    return merge


def read_block(settings: Settings, key: str) -> list[Block]:
    """The block that this key states, if it states one."""
    match settings.get(key):
        case None:
            return []
        case [rows, columns]:
            sizes = settings.updated({key: rows}), settings.updated({key: columns})
            return [(sizes[0].integer(key), sizes[1].integer(key))]
    raise settings.invalid(key, "the rows and the columns of a block")


def matrix(stored: StoredMatrix, ending: str, stated: Sequence[Block]) -> Tensor:
    """The FP8 matrix or stack of this name, whose scales have that ending."""
    weights = stored.take_matrix("", (TYPE,), stack=True)
    width, scales = take_scales(stored, ending, weights.shape, stated)
    return blocks.fp8(blocks.Codes(stored, weights, weights.shape, 8, width, "FP8"), scales)


def take_scales(
    stored: StoredMatrix, ending: str, shape: Shape, stated: Sequence[Block]
) -> tuple[int, Callable[[], NDArray[np.float32]]]:
    """The columns that share a scale, and what reads the scales of every row."""
    *stack, rows, columns = shape
    grids: dict[Shape, Block] = {}
    for height, width in (*stated, (rows, columns), (1, columns)):
        grid = -(-rows // height), -(-columns // width)  # the last blocks may be cut short
        grids.setdefault((*stack, *grid), (height, width))
    for short in ((), (1,)):
        grids.setdefault((*stack, *short), (rows, columns))
    grids.setdefault((*stack, rows), (1, columns))
    scales = stored.take(ending, FLOATS + _POWERS_OF_TWO, *grids)
    height, width = grids[scales.shape]

    def read() -> NDArray[np.float32]:
        is_power = scales.type.name in _POWERS_OF_TWO
        values = e8m0_values(scales.read()) if is_power else scales.floats()
        return values.reshape(*stack, -(-rows // height), -1).take(np.arange(rows) // height, -2)

    return width, read
