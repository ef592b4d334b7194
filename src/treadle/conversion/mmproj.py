"""Writes a model's vision tower as an mmproj file, beside its converted language model."""

import filecmp
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from treadle.architectures.old_tower import trace_tower
from treadle.checkpoints import ModelFiles, layout, vision
from treadle.checkpoints.gguf_file import read_metadata
from treadle.config.vision import CHANNELS, VisionConfig
from treadle.conversion.encoding import Export
from treadle.conversion.recipes import RECIPES
from treadle.errors import InputError, ModelError
from treadle.system.atomic import Destination
from treadle.weights import WEIGHT_TYPES, Tensor

_OWNER_KEY = "clip.treadle.model_file"  # tells an earlier conversion's file from a stranger's
_GGUF_FAMILIES = ("qwen35", "qwen35moe")
_F32 = WEIGHT_TYPES["F32"]


def plan_mmproj(files: ModelFiles, output: Path, threads: int) -> Callable[[], None] | None:
    """What writes the file for `output`, if the model has a tower. Faults are raised at once."""
    tower = vision.find_tower(files)
    path = output.with_name(layout.own_mmproj(output.name))
    if tower is None:
        return None
    destination = partial(files.snapshot.derived_file, path)
    if files.gguf:
        is_its_own = files.metadata.get("general.architecture") in _GGUF_FAMILIES
        if not is_its_own or (path.is_file() and filecmp.cmp(tower, path, shallow=False)):
            return None
        _check_replaceable(path, output)
        return partial(_copy, tower, destination)

    from treadle.conversion.writer import write_gguf

    config = vision.read_vision_config(tower)
    tensors = vision.read_vision_tensors(tower, config)
    if not tensors:
        return None
    trace_tower(config, tensors)  # refuses a missing, unused or misshapen tensor
    exports = _exports(tensors, config)
    _check_replaceable(path, output)
    metadata = _metadata(config) | {
        "general.name": files.name,
        "general.file_type": RECIPES[tensors["merger_up"].type.name.lower()].file_type,
        _OWNER_KEY: output.name,
    }
    return partial(write_gguf, destination, metadata, exports, threads, None)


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


def _exports(tensors: Mapping[str, Tensor], config: VisionConfig) -> list[Export]:
    """Nothing is rounded, whatever the recipe: a tower is small, and runs once for an image."""
    p = config.patching
    if p.frames != len(vision.MMPROJ_FRAMES):
        raise ModelError(f"an mmproj file needs a temporal_patch_size of 2, not {p.frames}")
    shape = config.hidden_size, CHANNELS, p.patch_size, p.patch_size
    frames = tensors["patches"].floats().reshape(*shape[:2], p.frames, -1)
    exports = [
        Export(name, (Tensor.of(frames[:, :, frame].reshape(shape[0], -1), name),), shape, _F32)
        for frame, name in enumerate(vision.MMPROJ_FRAMES)
    ]
    for name in sorted(tensors.keys() - {"patches"}):
        tensor = tensors[name]
        kind = _F32 if len(tensor.shape) == 1 or name == "positions" else tensor.type
        exports.append(Export(vision.mmproj_name(name), (tensor,), tensor.shape, kind))
    return exports


def _metadata(config: VisionConfig) -> dict[str, Any]:
    p = config.patching
    tower = {
        **{key: getattr(config, field) for field, key in vision.MMPROJ_SIZES.items()},
        "attention.layer_norm_epsilon": config.norm_eps,
        "image_size": config.table_side * p.patch_size,
        "patch_size": p.patch_size,
        "spatial_merge_size": p.merge_size,
        "image_mean": np.array(p.mean, np.float32),
        "image_std": np.array(p.std, np.float32),
        "image_min_pixels": p.min_pixels,
        "image_max_pixels": p.max_pixels,
        "is_deepstack_layers": [False] * config.num_layers,
    }
    return {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": vision.PROJECTOR,
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in tower.items()},
    }
