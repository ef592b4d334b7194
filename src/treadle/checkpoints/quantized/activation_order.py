"""Activation order, or `desc_act`: a `g_idx` tensor gives each input's group, in no order.

Blocks need whole groups, so the columns are sorted by group. The matrix records that as its
`input_order`, and a product gathers its inputs to match.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.quantized.blocks import Codes
from treadle.checkpoints.quantized.stored import integers
from treadle.checkpoints.transforms import gather_rows
from treadle.errors import ModelError
from treadle.weights import Tensor

_EXPERT_DOWN = re.compile(r"(.*\.experts\.[0-9]+)\.down")


def sorted_by_group(codes: Codes, ending: str) -> Codes:
    """The codes in the order of their groups, if they have a tensor with this ending."""
    if not codes.stored.has(ending):
        return codes
    inputs = codes.shape[-1]
    g_idx = codes.stored.take(ending, ("I32", "I64"), (inputs,))

    def read() -> NDArray[np.uint8]:
        # Checked only now, since it is zeros in a model that has yet to be downloaded.
        groups = integers(g_idx)
        is_unset = np.all(groups == -1)
        if not (is_unset or np.array_equal(np.sort(groups), np.arange(inputs) // codes.group)):
            raise ModelError(f"tensor {g_idx.name} must give each group {codes.group} inputs")
        return codes.tensor.read()

    groups = integers(g_idx)
    order = None if np.all(groups[:-1] <= groups[1:]) else np.argsort(groups, kind="stable")
    return replace(codes, tensor=replace(codes.tensor, read=read), input_order=order)


def sort_hidden_features(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Has each expert make its features in the order that its `down` takes. The names are ours."""
    result = dict(tensors)
    for name, down in tensors.items():
        if down.input_order is None or not (expert := _EXPERT_DOWN.fullmatch(name)):
            continue
        result[name] = replace(down, input_order=None)
        for key in (f"{expert[1]}.{part}" for part in ("gate", "up", "gate.bias", "up.bias")):
            if key in tensors and tensors[key].shape[:1] == down.shape[1:]:  # or it is refused
                result[key] = gather_rows(tensors[key], down.input_order)
    return result
