"""bitsandbytes' NF4.

`weight` is flat, with the first code of each byte in its high nibble. `weight.absmax` has a scale
for each group. If those are nested, they are codes too, of `weight.nested_quant_map`, with scales
in `weight.nested_absmax`. The matrix's shape is in a tensor that holds JSON text.
"""

import json
import math
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.quantized import blocks
from treadle.checkpoints.quantized.bits import Bytes
from treadle.checkpoints.quantized.stored import FLOATS, Merge, StoredMatrix, stored_matrices
from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError
from treadle.weights import NF4_VALUES, Tensor

STATE = ".quant_state.bitsandbytes__nf4"
MAX_STATE_BYTES = 1024


def merger(settings: Settings) -> Merge:
    """Refuses a config that we do not implement."""
    for key in ("load_in_8bit", "_load_in_8bit"):
        if settings.flag(key, False):
            raise ModelError("bitsandbytes' 8-bit type, LLM.int8, is not supported, only NF4")
    key = "bnb_4bit_quant_type"
    settings.updated({key: settings.get(key, "fp4")}).require(key, ("nf4",))
    return _merge


def _merge(tensors: dict[str, Tensor]) -> None:
    for ending in (STATE, ".absmax"):  # by either, so that the lack of the other is named
        for stored in stored_matrices(tensors, ending, "bitsandbytes"):
            stored.put("", _matrix(stored))


def _matrix(stored: StoredMatrix) -> Tensor:
    state = _read_state(stored.take(STATE, ("U8",)))
    match state.get("shape"):
        case [int(rows), int(columns)] if rows > 0 < columns and columns % 2 == 0:
            count = rows * columns
        case _:
            raise state.invalid("shape", "the rows of a matrix, and an even number of columns")
    weights = stored.take("", ("U8", *FLOATS))  # for sharded training, it may pose as floats
    if 2 * weights.nbytes != count:
        raise stored.misfit(weights, f"{count // 2:,} bytes for [{rows}, {columns}]")
    size = state.integer("blocksize")
    levels, groups = stored.take(".quant_map", ("F32",), (16,)), math.ceil(count / size)
    if "nested_blocksize" in state:
        scales = _nested_scales(stored, state, groups)
    else:
        scales = stored.take(".absmax", FLOATS, (groups,)).floats

    def checked_scales() -> NDArray[np.float32]:
        if not np.array_equal(levels.floats(), NF4_VALUES):
            raise ModelError(f"tensor {levels.name} does not hold NF4's values")
        return scales()

    def to_streams(data: Bytes, strip: slice) -> Bytes:
        pairs = data.reshape(rows, -1)[strip]
        return pairs >> 4 | pairs * np.uint8(16)

    codes = blocks.Codes(stored, weights, (rows, columns), 4, size, "NF4", to_streams)
    return blocks.nf4(codes, checked_scales)


def _nested_scales(stored: StoredMatrix, state: Settings, groups: int) -> blocks.ByGroup:
    size = state.integer("nested_blocksize")
    codes = stored.take(".absmax", ("U8",), (groups,))
    levels = stored.take(".nested_quant_map", ("F32",), (256,))
    scales = stored.take(".nested_absmax", ("F32",), (math.ceil(groups / size),))

    def read() -> NDArray[np.float32]:
        offset = np.float32(state.number("nested_offset", zero=True))
        return levels.floats()[codes.read()] * scales.floats()[np.arange(groups) // size] + offset

    return read


def _read_state(tensor: Tensor) -> Settings:
    with suppress(ValueError, RecursionError):
        if isinstance(state := json.loads(tensor.read()[:MAX_STATE_BYTES].tobytes()), dict):
            return Settings(state, f"tensor {tensor.name}")
    raise ModelError(f"tensor {tensor.name} does not hold a JSON object")
