"""Treadle: a fast, exact and readable LLM inference engine."""

from treadle import ops
from treadle.backends import TokenLogprob
from treadle.config import ModelConfig
from treadle.conversion import convert
from treadle.engine.loading.describe import Description, describe
from treadle.engine.loading.load import DEFAULT_MODEL, load
from treadle.engine.managing.manager import Manager
from treadle.engine.model import Model
from treadle.engine.requests.options import GenerationOptions
from treadle.engine.results import Delta, Generation, Stats, Timings
from treadle.engine.session import Session
from treadle.engine.view import EngineView
from treadle.engine.vision.attaching import (
    ImageProcessor,
    VisionEncoder,
    load_image_processor,
    load_vision_encoder,
)
from treadle.errors import InputError, ModelError, QueueFullError, ResourceError, TreadleError
from treadle.extending import register_architecture
from treadle.scheduling import Scheduler
from treadle.text import Tokenizer, load_tokenizer
from treadle.text.pieces import ToolCallDelta

__all__ = [
    "DEFAULT_MODEL",
    "Delta",
    "Description",
    "EngineView",
    "Generation",
    "GenerationOptions",
    "ImageProcessor",
    "InputError",
    "Manager",
    "Model",
    "ModelConfig",
    "ModelError",
    "QueueFullError",
    "ResourceError",
    "Scheduler",
    "Session",
    "Stats",
    "Timings",
    "TokenLogprob",
    "Tokenizer",
    "ToolCallDelta",
    "TreadleError",
    "VisionEncoder",
    "convert",
    "describe",
    "load",
    "load_image_processor",
    "load_tokenizer",
    "load_vision_encoder",
    "ops",
    "register_architecture",
]
