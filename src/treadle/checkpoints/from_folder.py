"""Opens a folder: Hugging Face's with a config.json, or Meta's with a params.json."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from treadle.checkpoints import awq, checkpoint, layout, meta, rope, safetensors_file
from treadle.checkpoints.families import find_family
from treadle.checkpoints.family import Dialect, Family
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.mapped import by_name
from treadle.checkpoints.settings import Settings
from treadle.config import Rope
from treadle.errors import ModelError
from treadle.weights import Tensor

_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def open_folder(
    files: ModelFiles,
    architecture: str | None,
    rope_scaling: Mapping[str, Any] | None,
    context: int | None,
) -> checkpoint.Checkpoint:
    folder = files.folder
    listing = layout.list_folder(folder)
    paths = [folder / name for name in layout.weight_files(folder, listing)]
    if not paths:
        raise ModelError(f"{folder} needs a config.json and safetensors or PyTorch weights")
    family, dialect, settings, group_size = read_settings(folder, listing, architecture)
    stored = read_weight_files(paths)
    if group_size is not None:
        stored = awq.merge_linears(stored, group_size)
    tensors = checkpoint.rename(stored, dialect) | checkpoint.rename(files.replacements, dialect)
    tensors = awq.apply_activation_scales(tensors)
    _settle_head(tensors, dialect, settings)

    generation = Settings({}, "")
    if "generation_config.json" in listing:
        generation = Settings.read(folder / "generation_config.json")
    config = checkpoint.build_config(
        family.name,
        dialect,
        settings,
        tensors,
        read_rope=partial(_read_rope, dialect, settings),
        rope_scaling=rope_scaling,
        wanted_context=context,
        eos_token_ids=checkpoint.token_ids(settings, "eos_token_id")
        + checkpoint.token_ids(generation, "eos_token_id"),
    )
    options = checkpoint.sampling_options(generation, {name: name for name in _SAMPLING_OPTIONS})
    if not generation.flag("do_sample", True):
        options["temperature"] = 0.0
    return checkpoint.Checkpoint(config, dialect.adapt(tensors, config), options)


def read_settings(
    folder: Path, listing: Collection[str], architecture: str | None = None
) -> tuple[Family, Dialect, Settings, int | None]:
    """What the config alone says, and AWQ's group size last. The weights need not be there."""
    paths = [folder / name for name in layout.weight_files(folder, listing)]
    is_meta = "params.json" in listing and (
        "config.json" not in listing or paths[0].name.startswith("consolidated")
    )
    if is_meta:
        meta.refuse_shards(paths)
        found, settings = "llama", Settings.read(folder / "params.json")
    else:
        settings = Settings.read(folder / "config.json")
        found = settings.text("model_type")
    family = find_family(found, architecture)
    dialect = meta.DIALECT if is_meta else family.folder
    prepared = checkpoint.prepare(dialect, settings)
    return family, dialect, prepared, _awq_group_size(folder, settings)


def read_weight_files(paths: Sequence[Path]) -> dict[str, Tensor]:
    """The tensors of one folder's safetensors or PyTorch files, by their names there."""
    tensors: list[Tensor] = []
    for path in paths:
        if path.suffix == ".safetensors":
            tensors += safetensors_file.read_tensors(path)
        else:
            from treadle.checkpoints import torch_file

            tensors += torch_file.read_tensors(path)
    return by_name(tensors, paths[0].parent) if paths else {}


def _awq_group_size(folder: Path, settings: Settings) -> int | None:
    if "quantization_config" in settings:
        return awq.read_group_size(settings.section("quantization_config"))
    if (early_config := folder / "quant_config.json").is_file():
        return awq.read_group_size(Settings.read(early_config), method="awq")
    return None


def _settle_head(tensors: dict[str, Tensor], dialect: Dialect, settings: Settings) -> None:
    """Leaves a head only where it is a matrix of its own."""
    key = dialect.keys.get("tied_head")
    tied = key is not None and settings.flag(key, dialect.defaults["tied_head"])
    if "head" not in tensors:
        if not tied:
            raise ModelError(
                f"the model has no tensor {dialect.stored_name('head')}, "
                "and its config does not tie the head to the embedding"
            )
    elif tied and "embedding" not in tensors:
        tensors["embedding"] = tensors.pop("head")
    # As in Transformers, a stored head that differs from the embedding outranks the config.
    elif tied and _look_equal(tensors["head"], tensors["embedding"]):
        del tensors["head"]


def _look_equal(first: Tensor, second: Tensor) -> bool:
    """Compares 64 spans from end to end, since reading both matrices would delay every start."""
    if (first.type, first.shape) != (second.type, second.shape):
        return False
    a, b, span = first.read(), second.read(), 1 << 14
    starts = np.linspace(0, max(len(a) - span, 0), 64).astype(np.int64)
    return all(np.array_equal(a[at : at + span], b[at : at + span]) for at in starts)


def _read_rope(dialect: Dialect, settings: Settings, head_dim: int, trained: int) -> Rope:
    """Transformers 5 keeps everything in `rope_parameters`; before, most was at the top level."""
    scaling = settings.section("rope_scaling")
    if not scaling.values:
        scaling = settings.section("rope_parameters")
    if rope.ORIGINAL_CONTEXT in settings:
        original = {rope.ORIGINAL_CONTEXT: settings.integer(rope.ORIGINAL_CONTEXT)}
        scaling = replace(scaling, values={**scaling.values, **original})

    def inner_or_outer(key: str, default: float) -> float:
        return scaling.number(key, settings.number(key, default))

    theta = inner_or_outer("rope_theta", rope.DEFAULT_THETA)
    dims = int(head_dim * inner_or_outer("partial_rotary_factor", 1))
    return rope.scale(checkpoint.plain_rope(dialect, theta, dims, head_dim), scaling, trained)[0]
