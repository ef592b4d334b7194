"""Fits an adapter to a model, through the tensor rows of its family.

A row's transform is made for whole matrices. Run on matrices of row and column numbers, it shows
where each row of `up` and each column of `down` belongs, so no family needs code for adapters.
"""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.loading import Checkpoint
from treadle.architectures.rewrites import Rewrites, read_rewrites
from treadle.architectures.tensor_rows import Reordered, RotaryPairs, TensorRow, Transform
from treadle.checkpoints.adapter_files import AdapterFiles, StoredFactors
from treadle.checkpoints.contents import Format
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.transforms import concatenated
from treadle.errors import ModelError
from treadle.lora import WeightUpdate
from treadle.weights import Tensor

EMBEDDING, HEAD = "embedding", "head"


class _Selection(NamedTuple):
    """The rows and columns of a stored matrix that one of ours has."""

    rows: NDArray[np.intp]
    columns: NDArray[np.intp]


def read_updates(
    files: AdapterFiles, model: Checkpoint, base: ModelFiles
) -> dict[str, WeightUpdate]:
    """An adapter's updates by our names, for a model that was opened from `base`.

    `HEAD` and `EMBEDDING` are apart even where the model ties them.
    """
    if files.architecture not in (None, *model.family.gguf_names):
        raise _wrong_base(files, f"it is for {files.architecture:.40}, not {model.family.gguf}")
    rewrites = read_rewrites(base, model.family)
    updates = _low_rank(files, model, "gguf" if base.gguf else "hf", rewrites)
    _check_layers(files, model, updates)
    if rescaled := sorted(model.rescaled & updates.keys()):
        raise ModelError(
            f"the adapter {files.name} updates {model.tensors[rescaled[0]].name}, a float matrix "
            "that has AWQ's activation scales: use the original model as the base"
        )
    for name, whole in _saved(files, model, model.config.tied_head or rewrites.untied).items():
        own = updates.get(name)
        updates[name] = whole._replace(down=own.applied_to(whole.down)) if own else whole
    if not updates:
        raise ModelError(f"the adapter {files.name} has no tensors for the language model")
    files.file.check()
    return updates


def matrix_of(model: Checkpoint, name: str) -> Tensor | None:
    """The matrix that an update of this name acts on."""
    return model.tensors.get(EMBEDDING if name == HEAD and model.config.tied_head else name)


def _low_rank(
    files: AdapterFiles, model: Checkpoint, format: Format, rewrites: Rewrites
) -> dict[str, WeightUpdate]:
    table, config, updates = model.family.table, model.config, {}

    @cache  # the layers are mostly alike
    def selections(row: str, shape: tuple[int, int]) -> list[_Selection]:
        return _selections(
            table.rows[row], shape, config, files.format, format, bool(rewrites.paired)
        )

    for stored, factors in files.factors.items():
        [name] = table.rename({stored: factors.up}, files.format)
        update, row = _read(factors), table.row(name)
        if row is None and update.up is not None and not update.up.any():
            continue  # as in a vision tower that was targeted, but never trained
        if row is None:
            raise _wrong_base(files, f"the language model has no tensor {stored}")
        if rewrites.paired is None and _is_latent_pairs(row.transform(format)):
            raise ModelError(
                f"the adapter {files.name} updates {stored}, whose rows an earlier Treadle may "
                "have reordered in this file: convert the model again from its original"
            )
        transform = row.transform(files.format)
        parts = transform.parts(name, config) if transform else [name]
        try:
            found = selections(row.name, update.shape)
        except ModelError as error:
            raise _wrong_base(files, f"its update of {stored} does not fit: {error}") from None
        for part, (rows, columns) in zip(parts, found, strict=True):
            assert update.up is not None
            scale = update.scale * rewrites.scales.get(part, 1)
            own = WeightUpdate(update.down[:, columns], update.up[rows], scale)
            _check_shape(files, model, part, stored, own.shape)
            updates[part] = own
    return updates


def _read(factors: StoredFactors) -> WeightUpdate:
    down, up = _finite(factors.down), _finite(factors.up)
    return WeightUpdate(down.T if factors.is_down_transposed else down, up, factors.scale)


def _finite(tensor: Tensor) -> NDArray[np.float32]:
    values = tensor.floats()
    if not np.isfinite(values).all():
        raise ModelError(f"tensor {tensor.name} holds a NaN or an infinity")
    return values


def _selections(
    row: TensorRow,
    shape: tuple[int, int],
    config: Any,
    source: Format,
    target: Format,
    paired: bool,
) -> list[_Selection]:
    """For each part of a row's tensor, where it lies in the stored [outputs, inputs]."""
    transform, kept = row.transform(source), row.transform(target)
    # llama.cpp's converter leaves latent attention's rows as trained, in models and adapters alike.
    transform = None if _is_latent_pairs(transform) else transform
    kept = None if _is_latent_pairs(kept) and not paired else kept
    # A model may run its file's order of features as it is. An adapter from the other format must
    # then be put in that order.
    reorder = kept if isinstance(kept, Reordered) and not isinstance(transform, Reordered) else None
    if transform is None and reorder is None:
        return [_Selection(np.arange(shape[0]), np.arange(shape[1]))]

    def moved(numbers: NDArray[np.floating]) -> list[NDArray[np.intp]]:
        parts = (transform or Transform()).read(Tensor.of(numbers, "the update"), config)
        if reorder:
            parts = reorder.read(concatenated(reorder.write(parts, _unordered(config))), config)
        return [part.floats().astype(np.intp) for part in parts]

    def select(is_transposed: bool) -> list[_Selection]:
        grids = np.indices(shape, np.float32)
        found = []
        for rows, columns in zip(*map(moved, grids.mT if is_transposed else grids), strict=True):
            if rows.ndim != 2 or (rows != rows[:, :1]).any() or (columns != columns[:1]).any():
                raise ModelError("the model does not use that tensor as a plain matrix")
            found.append(_Selection(rows[:, 0].copy(), columns[0].copy()))
        return found

    try:
        return select(False)
    except ModelError as error:  # the model may store [inputs, outputs], which adapters never do
        try:
            return select(True)
        except ModelError:
            raise error from None


def _is_latent_pairs(transform: Transform | None) -> bool:
    return isinstance(transform, RotaryPairs) and transform.last


def _unordered(config: Any) -> Any:
    """The config of the same model, with its features in Hugging Face's order."""
    config = replace(config, rope=replace(config.rope, interleaved=False))
    if hybrid := config.hybrid:
        config = replace(config, hybrid=replace(hybrid, heads=replace(hybrid.heads, tiled=False)))
    return config


def _saved(files: AdapterFiles, model: Checkpoint, is_tied: bool) -> dict[str, WeightUpdate]:
    """The whole embedding and head that an adapter brings, unless they are the model's own."""
    tensors, updates = model.family.table.rename(files.saved, files.format), {}
    bias = tensors.pop(f"{HEAD}.bias", None) or model.tensors.get(f"{HEAD}.bias")
    if bias and bias.shape != (model.config.vocab_size,):
        raise _wrong_base(files, f"tensor {bias.name} has shape {list(bias.shape)}")
    table = tensors.get(EMBEDDING)
    if table and is_tied and not any(m in table.name for m in files.own_copies):
        tensors.setdefault(HEAD, table)
    for name, tensor in tensors.items():
        if name not in (EMBEDDING, HEAD):
            raise ModelError(
                f"the adapter {files.name} replaces {tensor.name}, but only the embedding and the "
                "head can be replaced: merge it with PEFT's merge_and_unload()"
            )
        shape = tensor.shape[::-1] if name == EMBEDDING else tensor.shape
        base = _check_shape(files, model, name, tensor.name, shape)
        values = _finite(tensor)
        if name == HEAD and bias:
            updates[name] = WeightUpdate(values, bias=_finite(bias))
        elif not (base.type.is_float and np.array_equal(values, base.floats())):
            updates[name] = WeightUpdate(values.T if name == EMBEDDING else values)
    return updates


def _check_shape(
    files: AdapterFiles, model: Checkpoint, name: str, stored: str, shape: tuple[int, ...]
) -> Tensor:
    """Gives the matrix that an update of this shape, [outputs, inputs], acts on."""
    if (matrix := matrix_of(model, name)) is None:
        raise _wrong_base(files, f"the model has no tensor {stored}")
    shape = shape[::-1] if name == EMBEDDING else shape
    if shape != matrix.shape:
        raise _wrong_base(
            files, f"it makes {stored} {list(shape)}, but the model's is {list(matrix.shape)}"
        )
    return matrix


def _check_layers(files: AdapterFiles, model: Checkpoint, updates: dict[str, WeightUpdate]) -> None:
    """Refuses an adapter for a model of the same width, but with fewer layers."""
    table, predictor = model.family.table, model.predictor_tensors
    rows = {row.name for name in updates if (row := table.row(name))}
    last = f"layers.{model.config.num_layers - 1}."
    if not files.covers_all_layers or any(name.startswith(last) for name in updates):
        return
    for name, tensor in model.tensors.items():
        is_left_out = name not in updates and name not in predictor and len(tensor.shape) == 2
        if is_left_out and (row := table.row(name)) and row.name in rows:
            raise _wrong_base(files, f"it targets every layer, but has nothing for {tensor.name}")


def _wrong_base(files: AdapterFiles, reason: str) -> ModelError:
    return ModelError(f"the adapter {files.name} was not made for this model: {reason}")
