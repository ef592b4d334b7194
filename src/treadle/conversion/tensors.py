"""The tensors of a converted file: their names, types and row order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints import Checkpoint
from treadle.checkpoints.families import find_family, is_built_in
from treadle.checkpoints.transforms import Stack, computed, gather_rows
from treadle.config import ModelConfig
from treadle.conversion import rope_keys
from treadle.conversion.encoding import Export
from treadle.conversion.recipes import Recipe
from treadle.weights import WEIGHT_TYPES, Tensor


def with_usual_scores(checkpoint: Checkpoint) -> Checkpoint:
    """The same model, with any unusual scale of attention scores multiplied into the queries."""
    config, tensors = checkpoint.config, dict(checkpoint.tensors)
    block = replace(config.block, scale_by_head_dim=True, scale_by_depth=False)
    if block == config.block or not is_built_in(config.architecture):
        return checkpoint
    for name, tensor in checkpoint.tensors.items():
        if name.removesuffix(".bias").endswith(".query"):
            scale = 1 if config.block.scale_by_head_dim else config.head_dim**0.5
            depth = _place(name)[0] + 1 if config.block.scale_by_depth else 1
            tensors[name] = computed(tensor, partial(np.multiply, scale / depth))
    return replace(checkpoint, config=replace(config, block=block), tensors=tensors)


def plan_exports(checkpoint: Checkpoint, recipe: Recipe) -> list[Export]:
    """In the order of the layers, whatever order the source had."""
    config, tensors = checkpoint.config, dict(checkpoint.tensors)
    family = find_family(config.architecture)
    if family.gguf.interleaved_rope and not config.rope.interleaved:
        for name, tensor in checkpoint.tensors.items():
            if name.removesuffix(".bias").endswith((".query", ".key")):
                tensors[name] = gather_rows(tensor, _paired_rows(tensor.shape[0], config))
    outgoing = family.export(tensors, config)
    exports = [
        _vector(name, values) for name, values in rope_keys.tensors(family, config.rope).items()
    ]
    for name in sorted(outgoing, key=_place):
        source = outgoing[name]
        kind = recipe.type_of(name, source.shape, config)
        if name.rpartition(".")[2] in family.unquantized:
            kind = WEIGHT_TYPES["F32"]
        parts = source.parts if isinstance(source, Stack) else (source,)
        exports.append(Export(family.gguf.stored_name(name), parts, source.shape, kind))
    return exports


def _place(name: str) -> tuple[int, str]:
    return (int(name.split(".")[1]) if name.startswith("layers.") else -1), name


def _paired_rows(rows: int, config: ModelConfig) -> NDArray[np.intp]:
    """Makes neighbours of the features that rotate together, which lay in a head's two halves."""
    dims = config.rope.dims
    head = np.arange(config.head_dim)
    head[:dims] = np.arange(dims).reshape(2, -1).T.ravel()
    return np.arange(rows, dtype=np.intp).reshape(-1, config.head_dim)[:, head].ravel()


def _vector(name: str, values: Sequence[float]) -> Export:
    tensor = Tensor.of(np.array(values), name)
    return Export(name, (tensor,), tensor.shape, tensor.type)
