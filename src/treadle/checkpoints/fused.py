"""Matrices that a format stores as one, and that an architecture takes apart."""

from collections.abc import Mapping, Sequence

import numpy as np

from treadle.checkpoints.family import Exports, Tensors, add_once
from treadle.checkpoints.transforms import Stack, check_rows, gather_rows, joined, split_rows
from treadle.config import ModelConfig
from treadle.weights import Tensor

_QKV = ("query", "key", "value")


def split(tensors: Tensors, whole: str, rows: Mapping[str, int], groups: int = 1) -> Tensors:
    """Cuts each layer's `whole`, and its bias, into parts with these names and numbers of rows.

    With several `groups`, the rows come as that many runs, each with its share of every part.
    """
    result = dict(tensors)
    for name in tensors:
        if place := _place(name, whole):
            tensor, sizes = result.pop(name), list(rows.values())
            if groups > 1:
                check_rows(tensor, sum(sizes))
                runs = np.arange(sum(sizes)).reshape(groups, -1)
                shares = np.split(runs, np.cumsum(sizes[:-1]) // groups, axis=1)
                tensor = gather_rows(tensor, np.concatenate([share.ravel() for share in shares]))
            for part, piece in zip(rows, split_rows(tensor, sizes), strict=True):
                add_once(result, part.join(place), piece)
    return result


def join(tensors: Exports, whole: str, parts: Sequence[str]) -> Exports:
    """The opposite of `split`, with one group."""
    single = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
    result: dict[str, Tensor | Stack] = dict(tensors)
    for name in tensors:
        if place := _place(name, parts[0]):
            names = [part.join(place) for part in parts]
            if all(name in single for name in names):  # only some may have biases
                result[whole.join(place)] = joined([single[name] for name in names])
                for name in names:
                    del result[name]
    return result


def split_qkv(tensors: Tensors, config: ModelConfig, groups: int = 1) -> Tensors:
    heads = (config.num_heads, config.num_kv_heads, config.num_kv_heads)
    rows = {name: count * config.head_dim for name, count in zip(_QKV, heads, strict=True)}
    return split(tensors, "qkv", rows, groups)


def split_grouped_qkv(tensors: Tensors, config: ModelConfig) -> Tensors:
    """For each KV head, its queries, its key and its value."""
    return split_qkv(tensors, config, config.num_kv_heads)


def join_qkv(tensors: Exports, _: ModelConfig) -> Exports:
    return join(tensors, "qkv", _QKV)


def _place(name: str, role: str) -> tuple[str, str] | None:
    """What comes before and after `role`, if this is a layer's tensor for it."""
    match name.split("."):
        case ["layers", layer, found] if found == role:
            return f"layers.{layer}.", ""
        case ["layers", layer, found, "bias"] if found == role:
            return f"layers.{layer}.", ".bias"
    return None
