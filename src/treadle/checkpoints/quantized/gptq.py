"""GPTQ, as AutoGPTQ and GPTQModel write it.

A linear is `qweight` [inputs * bits / 32, outputs], `qzeros` [groups, outputs * bits / 32],
`scales` [groups, outputs] and `g_idx` [inputs]. Codes fill each 32-bit word from its low end.
"""

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from treadle.checkpoints.quantized import blocks
from treadle.checkpoints.quantized.activation_order import sorted_by_group
from treadle.checkpoints.quantized.bits import Bytes, from_stream
from treadle.checkpoints.quantized.stored import FLOATS, Merge, StoredMatrix, stored_matrices
from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError
from treadle.weights import Tensor

LABEL = "GPTQ"
_BITS = (4, 8)


class _Zeros(Enum):
    """How zero points are stored. The first format subtracts one, in either of two ways."""

    PLAIN = auto()
    WRAPPING = auto()  # 0 becomes the largest code
    BORROWING = auto()  # and also takes one from the next in its word, as GPTQModel has it


def merger(settings: Settings) -> Merge:
    """Refuses a config that we do not implement."""
    for key in ("checkpoint_format", "format"):
        settings.require(key, ("gptq", "gptq_v2"))
    settings.require("is_marlin_format", (False,))
    settings.require("pack_dtype", ("int32",))
    for key in ("adapter", "rotation"):
        settings.require(key, ())
    dynamic = settings.section("dynamic")
    overrides = [dynamic.section(k) for k, v in dynamic.values.items() if isinstance(v, Mapping)]
    sizes = [_group_size(settings)] + [_group_size(o) for o in overrides if "group_size" in o]
    for each in (settings, *overrides):
        each.require("bits", _BITS)
    stored_zeros = _zero_convention(settings)
    is_symmetric = settings.flag("sym", False) and all(o.flag("sym", True) for o in overrides)

    def merge(tensors: dict[str, Tensor]) -> None:
        for stored in stored_matrices(tensors, ".qweight", LABEL):
            stored.put(".weight", _matrix(stored, sizes, stored_zeros, is_symmetric))

    return merge


def _group_size(settings: Settings) -> int:
    return -1 if settings.get("group_size") == -1 else settings.integer("group_size", 128)


def _zero_convention(settings: Settings) -> _Zeros:
    if "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format")):
        return _Zeros.PLAIN
    is_gptqmodel = "pack_dtype" in settings or "gptqmodel" in str(settings.get("meta"))
    return _Zeros.BORROWING if is_gptqmodel else _Zeros.WRAPPING


def _matrix(stored: StoredMatrix, sizes: list[int], form: _Zeros, is_symmetric: bool) -> Tensor:
    weights = stored.take_matrix(".qweight", ("I32",))
    scales = stored.take_matrix(".scales", FLOATS)
    (words, outputs), groups = weights.shape, scales.shape[0]
    if scales.shape[1] != outputs:
        raise stored.misfit(scales, f"[groups, {outputs}]")
    zeros = stored.take(".qzeros", ("I32",), *((groups, outputs * n // 32) for n in _BITS))
    bits, rest = divmod(32 * zeros.shape[1], outputs)
    if rest:
        raise stored.misfit(zeros, f"a zero point for each of {outputs} outputs")
    inputs = 32 * words // bits
    size = stored.group_size(inputs, groups, sizes)

    def to_streams(data: Bytes, rows: slice) -> Bytes:
        return data.view("<u4").reshape(weights.shape)[:, rows].copy().T.copy().view(np.uint8)

    def zero_points() -> Bytes:
        packed = zeros.read().view("<u4")
        if form is _Zeros.BORROWING:
            packed = packed + np.uint32(0x1111_1111 if bits == 4 else 0x0101_0101)
        found = from_stream(packed.view(np.uint8), bits).reshape(groups, outputs).T
        return found + np.uint8(1) & np.uint8(2**bits - 1) if form is _Zeros.WRAPPING else found

    def read_symmetric() -> Bytes:
        if np.any(zero_points() != 128):
            raise ModelError(f"sym is true in the config, but {zeros.name} is not symmetric")
        return weights.read()

    # Without zero points, eight bits fit a smaller and faster type.
    has_zeros = bits == 4 or not is_symmetric
    source = weights if has_zeros else replace(weights, read=read_symmetric)
    label = f"{LABEL}-{bits}bit"
    codes = blocks.Codes(stored, source, (outputs, inputs), bits, size, label, to_streams)
    return blocks.with_zero_points(
        sorted_by_group(codes, ".g_idx"),
        lambda: scales.floats().T,
        zero_points if has_zeros else None,
    )
