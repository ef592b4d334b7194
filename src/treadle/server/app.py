"""Puts the routes and the middleware together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

import treadle
from treadle.server import operations, page_routes
from treadle.server.access_log import AccessLog
from treadle.server.api import Api, Handler
from treadle.server.errors import ApiError, as_api_error
from treadle.server.guards import Guards
from treadle.server.hosting import Host
from treadle.server.intake import BodyBudget
from treadle.server.protocols import anthropic, chat, completions, conversations, plain, responses
from treadle.server.service import Service
from treadle.server.settings import ServerSettings, local_path
from treadle.server.watching import watch
from treadle.weights import Progress

_POSTS: dict[str, Handler] = {
    "/v1/chat/completions": chat.create_chat_completion,
    "/v1/completions": completions.create_completion,
    "/v1/responses": responses.create_response,
    "/v1/messages": anthropic.create_message,
    "/v1/messages/count_tokens": anthropic.count_message_tokens,
    "/v1/conversations": conversations.create_conversation,
    "/generate": plain.generate,
    "/tokenize": plain.tokenize,
    "/detokenize": plain.detokenize,
    "/admin/reload": operations.reload,
}


def create_app(settings: ServerSettings, progress: Progress | None = None) -> FastAPI:
    """Loads the models at once. Its lifespan watches their files, and closes them at the end."""
    for source in settings.sources if settings.watch else ():
        if local_path(source) is None:
            raise treadle.InputError(f"--watch needs a file or a folder, and {source} is neither")
    service = Service(settings, Host(settings, progress))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        stop = asyncio.Event()
        watchers = [asyncio.create_task(watch(s, stop)) for s in service.host if settings.watch]
        try:
            yield
        finally:
            stop.set()
            await asyncio.gather(*watchers, return_exceptions=True)
            for served in service.host:
                await served.close()

    app = Api(service, lifespan=lifespan)
    for path, handler in _POSTS.items():
        app.add_post(path, handler)
    app.include_router(conversations.routes(service))
    app.include_router(responses.routes(service))
    app.include_router(plain.routes(service))
    app.include_router(operations.routes(service))
    app.include_router(page_routes.routes(lambda name: service.host.find(name).current.model))
    for kind in (treadle.TreadleError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(BodyBudget, settings=settings)
    app.add_middleware(Guards, settings=settings)
    app.add_middleware(AccessLog, metrics=service.metrics)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        error = ApiError(f"{problem['loc'][-1]}: {problem['msg']}")
    elif isinstance(error, HTTPException) and error.detail == "Not Found":
        path = request.scope["path"]
        meant = _POSTS.keys() & {f"/v1{path}", path.removeprefix("/v1")}  # a slip in a base URL
        hint = f"did you mean {meant.pop()}?" if meant else "see /docs"
        error = ApiError(f"there is no route {path!r:.100}: {hint}", 404)
    return as_api_error(error).response(request.scope)
