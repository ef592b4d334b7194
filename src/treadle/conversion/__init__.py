"""Turns a float checkpoint into a GGUF file, quantised by a recipe."""

from treadle.checkpoints.layout import own_mmproj
from treadle.conversion.cache import cached_conversion, cached_rearrangement
from treadle.conversion.converter import convert
from treadle.conversion.recipes import RECIPES

__all__ = ["RECIPES", "cached_conversion", "cached_rearrangement", "convert", "own_mmproj"]
