"""The tensors of a converted file: their names, types and row order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints import Checkpoint
from treadle.checkpoints.families import find_family
from treadle.checkpoints.transforms import Stack, gather_rows
from treadle.config import ModelConfig
from treadle.conversion import rope_keys
from treadle.conversion.encoding import Export
from treadle.conversion.recipes import Recipe
from treadle.weights import WEIGHT_TYPES, Tensor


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
