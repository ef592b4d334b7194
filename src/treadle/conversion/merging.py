"""Merges an adapter into a model as it is converted, a matrix at a time."""

from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.adapters import EMBEDDING, HEAD, matrix_of, read_updates
from treadle.architectures.loading import Checkpoint
from treadle.checkpoints import ModelFiles
from treadle.checkpoints.adapter_files import AdapterFiles
from treadle.checkpoints.transforms import computed
from treadle.errors import ModelError
from treadle.lora import WeightUpdate
from treadle.weights import Tensor


@dataclass(frozen=True, kw_only=True)
class AdaptedFiles(ModelFiles):
    """A model's files, and the adapter that a conversion merges into them."""

    adapter: AdapterFiles

    @staticmethod
    def of(files: ModelFiles, adapter: AdapterFiles) -> "AdaptedFiles":
        return AdaptedFiles(**{f.name: vars(files)[f.name] for f in fields(files)}, adapter=adapter)

    def merged(self, model: Checkpoint) -> Checkpoint:
        """The model with the adapter's updates. They untie a head if they change either end."""
        updates = read_updates(self.adapter, model, self)
        tensors, config = dict(model.tensors), model.config
        if config.tied_head and updates.keys() & {EMBEDDING, HEAD}:
            tensors[HEAD], config = replace(tensors[EMBEDDING]), replace(config, tied_head=False)
        for name, update in updates.items():
            matrix = matrix_of(model, name)
            assert matrix
            if not matrix.type.is_float:
                raise ModelError(f"cannot merge into {matrix.name}, which is {matrix.type.name}")
            tensors[name] = computed(matrix, partial(_merge, update, name == EMBEDDING))
            if update.bias is not None:
                tensors[f"{name}.bias"] = Tensor.of(update.bias, f"{name}.bias")
        return replace(model, config=config, tensors=tensors)


def _merge(
    update: WeightUpdate, is_table: bool, matrix: NDArray[np.float32]
) -> NDArray[np.float32]:
    return update.applied_to(matrix.T).T if is_table else update.applied_to(matrix)
