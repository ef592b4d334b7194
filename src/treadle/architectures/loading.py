"""Opens a model's files as its family declares them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle import architectures, checkpoints
from treadle.checkpoints import ModelFiles
from treadle.checkpoints.families import revision
from treadle.checkpoints.from_folder import read_settings
from treadle.graph import Trace

__all__ = ["Checkpoint", "check_config", "open_checkpoint", "revision"]


@dataclass(frozen=True)
class Checkpoint(checkpoints.Checkpoint):
    def trace(self) -> Trace:
        return architectures.trace(self.config, self.tensors)


def open_checkpoint(
    files: ModelFiles,
    *,
    architecture: str | None = None,
    rope_scaling: Mapping[str, Any] | None = None,
    context: int | None = None,
) -> Checkpoint:
    opened = checkpoints.open_checkpoint(
        files, architecture=architecture, rope_scaling=rope_scaling, context=context
    )
    return Checkpoint(opened.config, opened.tensors, opened.generation)


def check_config(folder: Path, listing: Collection[str]) -> None:
    read_settings(folder, listing)
