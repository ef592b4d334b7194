"""Finds and reads a model's vision tower."""

from treadle.checkpoints.vision.config import (
    MMPROJ_SIZES,
    PROJECTOR,
    find_tower,
    read_vision_config,
)
from treadle.checkpoints.vision.tensors import (
    MMPROJ_FRAMES,
    mmproj_name,
    read_vision_tensors,
    tower_paths,
)

__all__ = [
    "MMPROJ_FRAMES",
    "MMPROJ_SIZES",
    "PROJECTOR",
    "find_tower",
    "mmproj_name",
    "read_vision_config",
    "read_vision_tensors",
    "tower_paths",
]
