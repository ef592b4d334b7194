"""Ollama's API, under `/api/`."""

from treadle.server.api import JsonApi
from treadle.server.handler import GenerationHandler
from treadle.server.pooling_handler import PoolingHandler
from treadle.server.protocols.ollama import chat, embed, generate, listing, managing
from treadle.server.registry import ModelRegistry


def add_routes(
    app: JsonApi, models: ModelRegistry, handler: GenerationHandler, pooling: PoolingHandler
) -> None:
    chat.add_routes(app, models, handler)
    generate.add_routes(app, models, handler)
    embed.add_routes(app, models, pooling)
    listing.add_routes(app, models)
    managing.add_routes(app)
