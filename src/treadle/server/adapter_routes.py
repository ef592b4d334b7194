"""The routes that add and remove adapters. A client gives a name, and the operator the files."""

import asyncio
from pathlib import Path

from fastapi import Response
from pydantic import Field

import treadle
from treadle.server.admin_routes import model_card
from treadle.server.api import JsonApi, json_response
from treadle.server.api_error import ApiError, without_paths
from treadle.server.registry import ModelRegistry
from treadle.server.served_model import ServedModel
from treadle.server.settings import ServerSettings
from treadle.server.validation import RequestBody


class AdapterRequest(RequestBody):
    """Names an adapter. `model` is the one to add it to, by default the first."""

    name: str = Field(min_length=1, max_length=255)


def add_routes(app: JsonApi, models: ModelRegistry, settings: ServerSettings) -> None:
    changing = asyncio.Lock()  # so that two models cannot take one name

    def owner_of(name: str) -> ServedModel | None:
        return next((served for served in models if name in served.adapters), None)

    @app.post_json("/admin/adapters/add")
    async def add_adapter(body: AdapterRequest) -> Response:
        """Loads or reloads an adapter of --adapter-dir or --adapter. A 409 changes nothing."""
        name = body.name
        source = (await asyncio.to_thread(_offered, settings)).get(name)
        if source is None:
            raise _unknown(f"neither --adapter-dir nor --adapter has an adapter {name!r:.100}")
        async with changing:
            owner = owner_of(name)
            served = owner if owner and not body.model else models.pinned(body.model)
            if served is None:  # it would lose the adapter when it is unloaded
                raise ApiError("adapters can be added only to a model given with -m", param="model")
            if name in models.names or owner not in (None, served):
                raise ApiError(f"the name {name!r:.100} is taken", 409, param="name")
            try:
                await served.set_adapter(name, source)
            except treadle.TreadleError as error:
                raise ApiError(without_paths(str(error)), 409, code="adapter_failed") from None
        return json_response(model_card(await models.status(served.name), name))

    @app.post_json("/admin/adapters/remove")
    async def remove_adapter(body: AdapterRequest) -> Response:
        """Frees an adapter, once the replies that use it have ended."""
        async with changing:
            if (owner := owner_of(body.name)) is None:
                raise _unknown(f"no adapter {body.name!r:.100} is loaded")
            await owner.set_adapter(body.name, None)
        return json_response({"id": body.name, "object": "model", "deleted": True})


def _offered(settings: ServerSettings) -> dict[str, str]:
    """Sources by name. They come from a listing, so no text of a client's is part of a path."""
    found = {}
    if settings.adapter_dir is not None:
        for path in sorted(Path(settings.adapter_dir).expanduser().absolute().glob("[!.]*")):
            if path.suffix == ".gguf" or path.is_dir():
                found[path.name.removesuffix(".gguf")] = str(path)
    return found | settings.adapters


def _unknown(message: str) -> ApiError:
    return ApiError(message, 404, code="adapter_not_found", param="name")
