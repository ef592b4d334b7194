"""Formats and stores: where a model's files are, and what they hold. It knows no family."""

from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.sources import examine, locate

__all__ = ["ModelFiles", "examine", "locate"]


def __getattr__(name):  # TEMPORARY
    if name not in ("Checkpoint", "open_checkpoint"):
        raise AttributeError(name)
    return vars(__import__("importlib").import_module("treadle.architectures.loading"))[name]
