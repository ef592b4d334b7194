"""A vision tower's settings and mapped weights, opened together so that they are one model's."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from treadle.checkpoints.held import HeldFile, hold
from treadle.checkpoints.snapshot import Snapshot
from treadle.checkpoints.vision import read_vision_config, read_vision_tensors, tower_paths
from treadle.config.vision import VisionConfig
from treadle.weights import Tensor


class Tower(NamedTuple):
    path: Path
    config: VisionConfig
    tensors: dict[str, Tensor]
    files: list[HeldFile]

    @staticmethod
    def open(path: Path) -> "Tower":
        with Snapshot(path.name, partial(tower_paths, path)).reading():
            config = read_vision_config(path)
            tensors = read_vision_tensors(path, config)
            return Tower(path, config, tensors, [hold(file) for file in tower_paths(path)])

    def check(self) -> None:
        for file in self.files:
            file.check()
