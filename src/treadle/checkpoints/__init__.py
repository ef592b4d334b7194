"""Model files in, one config and named weights out."""

from collections.abc import Mapping
from typing import Any

from treadle.checkpoints.checkpoint import Checkpoint
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.from_folder import open_folder
from treadle.checkpoints.from_gguf import open_gguf
from treadle.checkpoints.sources import examine, locate

__all__ = ["Checkpoint", "ModelFiles", "examine", "locate", "open_checkpoint"]


def open_checkpoint(
    files: ModelFiles,
    *,
    architecture: str | None = None,
    rope_scaling: Mapping[str, Any] | None = None,
    context: int | None = None,
) -> Checkpoint:
    """Maps a model's weights and checks its config. The weights are read only when asked for.

    `architecture` is what the caller expects. `rope_scaling`, in Hugging Face's spelling, replaces
    the model's own, and makes the context the length that it reaches. `context` is the length
    that the caller asks for, by which LongRoPE chooses its factors.
    """
    if files.gguf:
        return open_gguf(files, architecture, rope_scaling, context)
    return open_folder(files, architecture, rope_scaling, context)
