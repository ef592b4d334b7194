"""The tensors of a converted file: their names, types and row order."""

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints import Checkpoint, names
from treadle.config import ModelConfig
from treadle.conversion.encoding import Export
from treadle.conversion.recipes import Recipe
from treadle.weights import WEIGHT_TYPES, Tensor


def plan_exports(checkpoint: Checkpoint, recipe: Recipe) -> list[Export]:
    """In the order of the layers, whatever order the source had."""
    config = checkpoint.config
    dialect = names.GGUF[config.architecture]
    pair_up = dialect.interleaved_rope and not config.rope.interleaved
    exports = [_rope_divisors(config.rope.divisors)] if config.rope.divisors else []
    for name in sorted(checkpoint.tensors, key=_place):
        tensor = checkpoint.tensors[name]
        rotates = name.removesuffix(".bias").endswith((".query", ".key"))
        order = _paired_rows(tensor.shape[0], config) if pair_up and rotates else None
        kind = recipe.type_of(name, tensor.shape, config)
        exports.append(Export(dialect.stored_name(name), tensor, kind, order))
    return exports


def _place(name: str) -> tuple[int, str]:
    return (int(name.split(".")[1]) if name.startswith("layers.") else -1), name


def _paired_rows(rows: int, config: ModelConfig) -> NDArray[np.intp]:
    """Makes neighbours of the features that rotate together, which lay in a head's two halves."""
    dims = config.rope.dims
    head = np.arange(config.head_dim)
    head[:dims] = np.arange(dims).reshape(2, -1).T.ravel()
    return np.arange(rows, dtype=np.intp).reshape(-1, config.head_dim)[:, head].ravel()


def _rope_divisors(divisors: tuple[float, ...]) -> Export:
    """Every kind of RoPE scaling is stored as Llama 3's is: a divisor for each frequency."""
    data, kind = np.array(divisors, "<f4").view(np.uint8), WEIGHT_TYPES["F32"]
    tensor = Tensor("rope_freqs.weight", kind, (len(divisors),), lambda: data)
    return Export(tensor.name, tensor, kind)
