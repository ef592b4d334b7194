"""Writes a model's vision tower as an mmproj file, beside its converted language model."""

import filecmp
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from treadle.architectures.loading import family_of, open_checkpoint
from treadle.architectures.towers import tower_for
from treadle.architectures.vision import VisionTower, find_tower
from treadle.checkpoints import ModelFiles, layout
from treadle.checkpoints.gguf_file import read_metadata
from treadle.checkpoints.quantized.decoding import decode
from treadle.conversion.encoding import Export
from treadle.conversion.recipes import RECIPES
from treadle.conversion.sources import convertible
from treadle.errors import InputError, ModelError
from treadle.system.atomic import Destination
from treadle.text.tokenizer import read_tokenizer
from treadle.weights import WEIGHT_TYPES, Tensor

_OWNER_KEY = "clip.treadle.model_file"  # tells an earlier conversion's file from a stranger's


def plan_mmproj(files: ModelFiles, output: Path, threads: int) -> Callable[[], None] | None:
    """What writes the file for `output`, if the model has a tower. Faults are raised at once.

    Nothing is rounded, whatever the recipe: a tower is small, and runs once for an image.
    """
    source = find_tower(files)
    if source is None or (kind := tower_for(family_of(files), files.mmproj)) is None:
        return None
    path = output.with_name(layout.own_mmproj(output.name))
    destination = partial(files.snapshot.derived_file, path)
    if files.gguf and source != files.gguf[0]:  # a tower inside the model's file is written anew
        if path.is_file() and filecmp.cmp(source, path, shallow=False):
            return None
        _check_replaceable(path, output)
        return partial(_copy, source, destination)

    from treadle.conversion.writer import write_gguf

    tower = kind.read(source)
    if not (tensors := tower.read_tensors(source)):
        return None
    tensors = convertible(files.name, tensors)
    _, tables = tower.trace(tensors)
    exports, matrices = [], []
    for name, tensor in (tower.to_gguf(tensors) | _token_rows(files, tower)).items():
        # llama.cpp wants all but the matrices of products in F32.
        is_matrix = len(tensor.shape) == 2 and tensor not in tables.values()
        stored = tensor.type if is_matrix else WEIGHT_TYPES["F32"]
        exports.append(Export(name, (tensor,), tensor.shape, stored))
        matrices += [tensor] * is_matrix
    _check_replaceable(path, output)
    largest = max(matrices, key=lambda matrix: matrix.nbytes)
    metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.name": files.name,
        "general.file_type": RECIPES.get(largest.type.name.lower(), RECIPES["f16"]).file_type,
        _OWNER_KEY: output.name,
        **{f"clip.{key}": value for key, value in tower.mmproj_keys().items()},
    }
    return partial(write_gguf, destination, metadata, exports, threads, None)


def _token_rows(files: ModelFiles, tower: VisionTower) -> dict[str, Tensor]:
    """The language model's embeddings that llama.cpp takes from an mmproj file."""
    rows = {}
    for name, token in tower.token_rows.items():
        table = open_checkpoint(files).tensors["embedding"]
        at = read_tokenizer(files).token_to_id(token)
        if at is None or at >= table.shape[0]:
            raise ModelError(f"{files.name} has no token {token}, which its mmproj file needs")
        rows[name] = Tensor.of(decode(table.rows(at, at + 1))[0], name)
    return rows


def _check_replaceable(path: Path, output: Path) -> None:
    if not path.exists():
        return
    with suppress(ModelError):
        if path.is_file() and read_metadata(path).get(_OWNER_KEY) == output.name:
            return
    raise InputError(
        f"the vision tower would replace {path}, which no conversion to {output.name} wrote: "
        "move it, or choose another output"
    )


def _copy(source: Path, destination: Destination) -> None:
    with destination(source.stat().st_size) as file, source.open("rb") as original:
        shutil.copyfileobj(original, file)
