"""Treadle: a fast, exact and readable LLM inference engine.

A name is imported when it is first used, so a program pays only for what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_HOMES = {
    "backends": ["TokenLogprob"],
    "config": ["ModelConfig"],
    "conversion": ["convert"],
    "engine.async_stream": ["AsyncStream"],
    "engine.catalogue.local_model": ["LocalModel", "find_local_model", "local_models"],
    "engine.catalogue.pulling": ["pull"],
    "engine.catalogue.removal": ["remove_model"],
    "engine.loading.describe": ["Description", "describe"],
    "engine.loading.load": ["DEFAULT_MODEL", "load"],
    "engine.loading.memory_plan": ["MemoryPlan", "available_memory", "plan_memory"],
    "engine.manager": ["Manager"],
    "engine.model": ["Model"],
    "options.generation": ["GenerationOptions"],
    "engine.results": ["Delta", "Generation", "Stats", "TextToken", "Timings"],
    "engine.session": ["Session"],
    "engine.view": ["EngineView"],
    "engine.vision_encoder": ["VisionEncoder", "load_image_processor", "load_vision_encoder"],
    "errors": ["InputError", "ModelError", "QueueFullError", "ResourceError", "TreadleError"],
    "extending": ["register_architecture"],
    "images.processor": ["ImageProcessor"],
    "scheduling": ["Scheduler"],
    "text": ["Tokenizer", "load_tokenizer"],
    "text.tools": ["ToolCallDelta"],
}
_SUBMODULES = ["architectures", "backends", "graph", "ops", "scheduling", "server", "weights"]

__all__ = [
    "DEFAULT_MODEL",
    "AsyncStream",
    "Delta",
    "Description",
    "EngineView",
    "Generation",
    "GenerationOptions",
    "ImageProcessor",
    "InputError",
    "LocalModel",
    "Manager",
    "MemoryPlan",
    "Model",
    "ModelConfig",
    "ModelError",
    "QueueFullError",
    "ResourceError",
    "Scheduler",
    "Session",
    "Stats",
    "TextToken",
    "Timings",
    "TokenLogprob",
    "Tokenizer",
    "ToolCallDelta",
    "TreadleError",
    "VisionEncoder",
    "available_memory",
    "convert",
    "describe",
    "find_local_model",
    "load",
    "load_image_processor",
    "load_tokenizer",
    "load_vision_encoder",
    "local_models",
    "ops",
    "plan_memory",
    "pull",
    "register_architecture",
    "remove_model",
]

if TYPE_CHECKING:
    from treadle import architectures as architectures
    from treadle import backends as backends
    from treadle import graph as graph
    from treadle import ops as ops
    from treadle import scheduling as scheduling
    from treadle import server as server
    from treadle import weights as weights
    from treadle.backends import TokenLogprob
    from treadle.config import ModelConfig
    from treadle.conversion import convert
    from treadle.engine.async_stream import AsyncStream
    from treadle.engine.catalogue.local_model import LocalModel, find_local_model, local_models
    from treadle.engine.catalogue.pulling import pull
    from treadle.engine.catalogue.removal import remove_model
    from treadle.engine.loading.describe import Description, describe
    from treadle.engine.loading.load import DEFAULT_MODEL, load
    from treadle.engine.loading.memory_plan import MemoryPlan, available_memory, plan_memory
    from treadle.engine.manager import Manager
    from treadle.engine.model import Model
    from treadle.engine.results import Delta, Generation, Stats, TextToken, Timings
    from treadle.engine.session import Session
    from treadle.engine.view import EngineView
    from treadle.engine.vision_encoder import (
        VisionEncoder,
        load_image_processor,
        load_vision_encoder,
    )
    from treadle.errors import InputError, ModelError, QueueFullError, ResourceError, TreadleError
    from treadle.extending import register_architecture
    from treadle.images.processor import ImageProcessor
    from treadle.options.generation import GenerationOptions
    from treadle.scheduling import Scheduler
    from treadle.text import Tokenizer, load_tokenizer
    from treadle.text.tools import ToolCallDelta
else:

    def __getattr__(name):
        if name in _SUBMODULES:
            return import_module(f"treadle.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"treadle.{home}"), name))
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")

    def __dir__():
        return sorted({*__all__, *_SUBMODULES})
