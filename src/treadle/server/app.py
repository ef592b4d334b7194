"""Builds the ASGI app: the models, the stores, every protocol's routes and the middleware."""

from collections.abc import Set
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

import treadle
from treadle.server import adapter_routes, admin_routes, page_routes
from treadle.server.api import JsonApi
from treadle.server.api_error import ApiError, as_api_error
from treadle.server.handler import GenerationHandler
from treadle.server.metrics import ServerMetrics
from treadle.server.middleware import (
    AccessControlMiddleware,
    AccessLogMiddleware,
    BodyBudgetMiddleware,
)
from treadle.server.pooling_handler import PoolingHandler
from treadle.server.protocols import (
    anthropic,
    native,
    ollama,
    openai_chat,
    openai_completions,
    openai_responses,
    retrieval,
)
from treadle.server.registry import ModelRegistry
from treadle.server.settings import ServerSettings
from treadle.server.stores import ConversationStore, ResponseStore
from treadle.weights import Progress


def create_app(settings: ServerSettings, progress: Progress | None = None) -> FastAPI:
    """Loads the models at once. The app's lifespan watches their files, and closes them."""
    models = ModelRegistry(settings, progress)
    metrics = ServerMetrics(models)
    conversations = ConversationStore(settings.max_conversations, settings.conversation_seconds)
    responses = ResponseStore(int(settings.stored_responses_mib * 2**20))
    handler = GenerationHandler(models, conversations, metrics, settings)
    pooling = PoolingHandler(models, metrics, settings)

    app = JsonApi(settings, lifespan=lambda app: models.running())
    openai_chat.add_routes(app, handler)
    openai_completions.add_routes(app, handler)
    openai_responses.add_routes(app, handler, responses, conversations)
    anthropic.add_routes(app, handler)
    retrieval.add_routes(app, pooling)
    ollama.add_routes(app, models, handler, pooling)
    native.add_routes(app, handler, models)
    admin_routes.add_routes(app, models, metrics)
    adapter_routes.add_routes(app, models, settings)
    page_routes.add_routes(app, models)

    for kind in (treadle.TreadleError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, partial(_error_response, app.body_types.keys()))
    app.add_middleware(BodyBudgetMiddleware, settings=settings)
    app.add_middleware(AccessControlMiddleware, settings=settings)
    app.add_middleware(AccessLogMiddleware, metrics=metrics)
    # A replica on Ray answers the load balancer's questions from these.
    app.state.models, app.state.stores = models, (conversations, responses)
    return app


async def _error_response(paths: Set[str], request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        error = ApiError(f"{problem['loc'][-1]}: {problem['msg']}")
    elif isinstance(error, HTTPException) and error.detail == "Not Found":
        path = request.scope["path"]
        meant = paths & {f"/v1{path}", path.removeprefix("/v1")}  # a slip in a base URL
        hint = f"did you mean {min(meant)}?" if meant else "see /docs"
        error = ApiError(f"there is no route {path!r:.100}: {hint}", 404)
    return as_api_error(error).response(request.scope)
