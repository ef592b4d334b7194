"""A vision tower's settings, from a multimodal checkpoint or an mmproj GGUF file."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.checkpoints import gguf_file
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.vision.tensors import MMPROJ_FRAMES
from treadle.config.vision import CHANNELS, Patching, VisionConfig
from treadle.errors import ModelError

PROJECTOR = "qwen3vl_merger"
# The fields of a VisionConfig that an mmproj file holds as they are, under "clip.vision.".
MMPROJ_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_layers": "block_count",
    "num_heads": "attention.head_count",
    "output_size": "projection_dim",
}
_MODEL_TYPES = ("qwen3_5", "qwen3_5_moe")
_NORM_EPS = 1e-6

# What Qwen3.5 is published with, for files that say nothing of their processor.
_PUBLISHED = {
    "image_mean": [0.5] * CHANNELS,
    "image_std": [0.5] * CHANNELS,
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
}
# What Transformers assumes where a processor's config leaves a key out.
_ASSUMED = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "size": {"shortest_edge": 56**2, "longest_edge": 28**2 * 1280},
}


def find_tower(files: ModelFiles) -> Path | None:
    """The mmproj file or the folder that holds a model's tower, if it has one."""
    if files.gguf:
        is_mmproj = files.metadata.get("general.architecture") == "clip"
        return files.gguf[0] if is_mmproj else files.mmproj
    if (files.folder / "config.json").is_file():
        config = Settings.read(files.folder / "config.json")
        if config.get("model_type") in _MODEL_TYPES and "vision_config" in config:
            return files.folder
    return None


def read_vision_config(tower: Path) -> VisionConfig:
    config = _folder_config(tower) if tower.is_dir() else _mmproj_config(tower)
    if config.hidden_size % (4 * config.num_heads):
        raise ModelError(
            f"the vision tower in {tower} has {config.hidden_size} features for "
            f"{config.num_heads} heads, but a head's size must be a multiple of 4"
        )
    return config


def _folder_config(folder: Path) -> VisionConfig:
    tower = Settings.read(folder / "config.json").section("vision_config")
    tower.require("hidden_act", ("gelu_pytorch_tanh", "gelu_new"))
    tower.require("in_channels", (CHANNELS,))
    tower.require("deepstack_visual_indexes", ())
    for rope in (tower, tower.section("rope_parameters")):
        rope.require("rope_type", ("axial", "default"))
        rope.require("rope_theta", (10_000,))
    return VisionConfig(
        patching=_folder_patching(tower, _processor_settings(folder)),
        hidden_size=tower.integer("hidden_size", 1152),
        intermediate_size=tower.integer("intermediate_size", 4304),
        num_layers=tower.integer("depth", 27),
        num_heads=tower.integer("num_heads", 16),
        output_size=tower.integer("out_hidden_size", 3584),
        table_side=math.isqrt(tower.integer("num_position_embeddings", 2304)),
        norm_eps=_NORM_EPS,
    )


def _processor_settings(folder: Path) -> Settings:
    """Transformers 5 nests them in the whole processor's file. Before, they had their own."""
    whole, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    if whole.is_file() and "image_processor" in (settings := Settings.read(whole)):
        return settings.section("image_processor")
    return Settings.read(own) if own.is_file() else Settings(_PUBLISHED, "the defaults")


def _folder_patching(tower: Settings, processor: Settings) -> Patching:
    given = {key: value for key, value in processor.values.items() if value is not None}
    processor = replace(processor, values=_ASSUMED | given)
    size = processor.section("size")
    least = "shortest_edge" if "shortest_edge" in size else "min_pixels"
    most = "longest_edge" if "longest_edge" in size else "max_pixels"
    patching = Patching(
        patch_size=tower.integer("patch_size", 16),
        merge_size=tower.integer("spatial_merge_size", 2),
        frames=tower.integer("temporal_patch_size", 2),
        mean=_per_channel(processor, "image_mean"),
        std=_per_channel(processor, "image_std", above=0),
        min_pixels=processor.integer("min_pixels")
        if "min_pixels" in given
        else size.integer(least),
        max_pixels=processor.integer("max_pixels") if "max_pixels" in given else size.integer(most),
    )
    required = {
        "patch_size": patching.patch_size,
        "merge_size": patching.merge_size,
        "temporal_patch_size": patching.frames,
        "do_resize": True,
        "resample": 3,  # bicubic
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
    }
    for key, value in required.items():
        processor.require(key, (value,))
    return patching


def _per_channel(settings: Settings, key: str, above: float = -1e30) -> tuple[float, ...]:
    given = settings.get(key)
    values = given if isinstance(given, list) else [given] * CHANNELS
    are_numbers = all(type(value) in (int, float) and above < value < 1e30 for value in values)
    if len(values) != CHANNELS or not are_numbers:
        raise settings.invalid(key, f"{CHANNELS} {'positive ' if above == 0 else ''}numbers")
    return tuple(np.array(values, np.float32).tolist())


def _mmproj_config(path: Path) -> VisionConfig:
    metadata = gguf_file.read_metadata(path)
    if metadata.get("general.architecture") != "clip":
        raise ModelError(f"{path} is not an mmproj file: its architecture is not 'clip'")
    values = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in metadata.items()}
    clip = Settings(values, str(path), "clip.")
    tower = replace(clip, prefix="clip.vision.")
    holder = tower if "projector_type" in tower else clip  # the former, if it has audio too
    if holder.text("projector_type") != PROJECTOR:
        raise holder.invalid("projector_type", f"{PROJECTOR!r}, as it is for Qwen3.5")
    clip.require("use_gelu", (True,))
    clip.require("use_silu", (False,))
    tower.require("is_deepstack_layers", (False,))
    published = Settings(_PUBLISHED, "the defaults").section("size")
    patching = Patching(
        patch_size=tower.integer("patch_size"),
        merge_size=tower.integer("spatial_merge_size", 2),
        frames=len(MMPROJ_FRAMES),
        mean=_per_channel(tower, "image_mean"),
        std=_per_channel(tower, "image_std", above=0),
        min_pixels=tower.integer("image_min_pixels", published.integer("shortest_edge")),
        max_pixels=tower.integer("image_max_pixels", published.integer("longest_edge")),
    )
    return VisionConfig(
        patching=patching,
        table_side=tower.integer("image_size") // patching.patch_size,
        norm_eps=tower.number("attention.layer_norm_epsilon", _NORM_EPS),
        **{field: tower.integer(key) for field, key in MMPROJ_SIZES.items()},
    )
