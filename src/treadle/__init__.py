"""Treadle: a fast, exact and readable LLM inference engine."""

from treadle.backends import TokenLogprob
from treadle.config import ModelConfig
from treadle.conversion import convert
from treadle.engine.describing import Description, describe
from treadle.engine.loading import DEFAULT_MODEL, load
from treadle.engine.model import Model
from treadle.engine.options import GenerationOptions
from treadle.engine.results import Delta, Generation, Stats, Timings
from treadle.errors import InputError, ModelError, ResourceError, TreadleError
from treadle.text import Tokenizer, load_tokenizer

__all__ = [
    "DEFAULT_MODEL",
    "Delta",
    "Description",
    "Generation",
    "GenerationOptions",
    "InputError",
    "Model",
    "ModelConfig",
    "ModelError",
    "ResourceError",
    "Stats",
    "Timings",
    "TokenLogprob",
    "Tokenizer",
    "TreadleError",
    "convert",
    "describe",
    "load",
    "load_tokenizer",
]
