"""compressed-tensors, which LLM Compressor writes and vLLM reads.

A matrix is `weight_packed` if its codes are packed, and otherwise `weight`, as int8 or FP8. Beside
it are `weight_scale` and, by its kind, `weight_shape`, `weight_zero_point`, `weight_g_idx` and
`weight_global_scale`. A module that the config's `ignore` lists has a float `weight` only.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.quantized import blocks, fp8
from treadle.checkpoints.quantized.activation_order import sorted_by_group
from treadle.checkpoints.quantized.bits import Bytes, from_stream
from treadle.checkpoints.quantized.stored import (
    FLOATS,
    Merge,
    StoredMatrix,
    drop_activation_scales,
    integers,
    stored_matrices,
)
from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError
from treadle.weights import Tensor

_METHOD = "compressed-tensors"
_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)


@dataclass
class _Schemes:
    """What the config's groups allow between them."""

    group_sizes: list[int] = field(default_factory=list)  # -1 is a whole row
    blocks: list[fp8.Block] = field(default_factory=list)
    may_be_symmetric: bool = False  # an integer matrix


def merger(settings: Settings) -> Merge:
    """Refuses a config that we do not implement."""
    settings.section("sparsity_config").require("format", ("dense",))
    _refuse_online_transforms(settings.section("transform_config").section("config_groups"))
    schemes = _read_schemes(settings)

    def merge(tensors: dict[str, Tensor]) -> None:
        drop_activation_scales(tensors)
        for stored in stored_matrices(tensors, "", _METHOD, "I8"):
            if stored.name.endswith(".weight"):
                stored.put("", _int8(stored, schemes))
        for stored in stored_matrices(tensors, "_packed", _METHOD, "I32"):
            stored.put("", _packed_integers(stored, schemes))
        for stored in stored_matrices(tensors, "_packed", _METHOD):
            stored.put("", _fp4(stored))
        for stored in stored_matrices(tensors, "", _METHOD, fp8.TYPE):
            if not stored.name.endswith("_zero_point"):
                tensors.pop(f"{stored.name}_zero_point", None)  # early versions wrote zeros
                stored.put("", fp8.matrix(stored, "_scale", schemes.blocks))

    return merge


def _read_schemes(settings: Settings) -> _Schemes:
    schemes, groups = _Schemes(), settings.section("config_groups")
    for group in map(groups.section, groups.values):
        if "weights" not in group:  # it rounds activations only
            continue
        for level in (settings, group):
            level.require("format", _FORMATS)
        weights = group.section("weights")
        weights.require("type", ("int", "float"))
        weights.require("num_bits", (4, 8))
        weights.require("strategy", ("tensor", "channel", "group", "block", "tensor_group"))
        if weights.text("type", "int") == "float":
            weights.require("symmetric", (True,))
        else:
            schemes.may_be_symmetric |= weights.flag("symmetric", True)
        size = -1 if weights.get("group_size", -1) == -1 else weights.integer("group_size")
        schemes.group_sizes.append(size)
        schemes.blocks += fp8.read_block(weights, "block_structure")
        schemes.blocks += [(1, size)] * (size > 0)
    schemes.group_sizes = schemes.group_sizes or [-1]
    return schemes


def _refuse_online_transforms(groups: Settings) -> None:
    """Rotations that were folded into the weights need nothing from us. Others would."""
    for group in map(groups.section, groups.values):
        places = group.get("apply", [])
        for place in places if isinstance(places, list) else [places]:
            own = group.updated({"apply": place}).section("apply")
            own.require("location", ("weight_input", "weight_output"))


def _packed_integers(stored: StoredMatrix, schemes: _Schemes) -> Tensor:
    weights = stored.take_matrix("_packed", ("I32",))
    rows, words = weights.shape
    shape = tuple(integers(stored.take("_shape", ("I64", "I32"), (2,))).tolist())
    if shape not in ((rows, 8 * words), (rows, 4 * words)):
        raise stored.misfit(weights, f"{list(shape)} codes of 4 or 8 bits, in whole words")
    bits = 32 * words // shape[1]
    return _integers(stored, schemes, weights, shape, bits, None)


def _int8(stored: StoredMatrix, schemes: _Schemes) -> Tensor:
    weights = stored.take_matrix("", ("I8",))

    def unsigned(data: Bytes, rows: slice) -> Bytes:
        return data.reshape(weights.shape)[rows] ^ 0x80

    return _integers(stored, schemes, weights, weights.shape, 8, unsigned)


def _integers(
    stored: StoredMatrix,
    schemes: _Schemes,
    weights: Tensor,
    shape: tuple[int, ...],
    bits: int,
    to_streams: Callable[[Bytes, slice], Bytes] | None,
) -> Tensor:
    """Codes and zero points are signed. Packing adds half of their range to both."""
    rows, columns = shape
    scales = stored.take("_scale", FLOATS)
    is_whole = scales.shape in ((), (1,), (1, 1))
    if not is_whole and (len(scales.shape) != 2 or scales.shape[0] != rows or 0 in scales.shape):
        raise stored.misfit(scales, f"[{rows}, groups]")
    groups = 1 if is_whole else scales.shape[1]
    size = stored.group_size(columns, groups, schemes.group_sizes)
    codes = blocks.Codes(stored, weights, shape, bits, size, f"INT{bits}", to_streams)
    codes = sorted_by_group(codes, "_g_idx")
    if schemes.may_be_symmetric and not stored.has("_zero_point"):
        return blocks.with_zero_points(codes, scales.floats)

    packed_shape = -(-rows * bits // 32), groups  # along the rows
    zeros = stored.take("_zero_point", ("I32", "I8"))
    if zeros.shape != (wanted := packed_shape if zeros.type.name == "I32" else scales.shape):
        raise stored.misfit(zeros, f"{zeros.type.name} {list(wanted)}")

    def zero_points() -> NDArray[Any]:
        if zeros.type.name == "I32":
            return from_stream(integers(zeros).T.copy().view(np.uint8), bits)[:, :rows].T
        found: NDArray[Any] = integers(zeros).astype(np.int16) + 2 ** (bits - 1)
        if found.min() < 0 or found.max() >= 2**bits:
            raise ModelError(f"tensor {zeros.name} holds a zero point of more than {bits} bits")
        return found

    return blocks.with_zero_points(codes, scales.floats, zero_points)


def _fp4(stored: StoredMatrix) -> Tensor:
    weights = stored.take_matrix("_packed", ("U8",))
    scales = stored.take_matrix("_scale", (fp8.TYPE, "U8"))
    shape, is_mx = (weights.shape[0], 2 * weights.shape[1]), scales.type.name == "U8"
    size = stored.group_size(shape[1], scales.shape[1], [32 if is_mx else 16])
    if scales.shape[0] != shape[0]:
        raise stored.misfit(scales, f"[{shape[0]}, groups]")
    codes = blocks.Codes(stored, weights, shape, 4, size, "MXFP4" if is_mx else "NVFP4")
    if is_mx:
        return blocks.mxfp4(codes, scales)
    divisor = stored.take("_global_scale", FLOATS, (1,), ())

    def factor() -> NDArray[np.float32]:
        with np.errstate(divide="ignore"):
            return np.reciprocal(divisor.floats().reshape(1))

    return blocks.nvfp4(codes, scales, factor)
