"""Formats and stores: where a model's files are, and what they hold. It knows no family."""

from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.sources import examine, locate

__all__ = ["ModelFiles", "examine", "locate"]
