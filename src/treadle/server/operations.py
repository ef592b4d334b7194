"""The routes for those who run the server: models, health, metrics and reloading."""

from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from treadle.server.api import json_response
from treadle.server.bodies import Body
from treadle.server.errors import ApiError, without_paths
from treadle.server.hosting import Served
from treadle.server.service import Service


class ReloadBody(Body):
    pass


async def reload(service: Service, body: ReloadBody) -> dict[str, Any]:
    """Loads a model's own source again, checks it and swaps it in. On a 409 the old one stays."""
    served = service.host.find(body.model)
    try:
        await served.reload()
    except ApiError as error:  # the log has it whole
        message = str(error)
        if served.name != served.source:  # a relative path looks like any other words
            message = message.replace(served.source, PurePath(served.source).name)
        raise ApiError(without_paths(message), error.status, code=error.code) from None
    return _card(served)


def routes(service: Service) -> APIRouter:
    router, host, checks = APIRouter(), service.host, service.health

    @router.get("/v1/models")
    async def list_models() -> Response:
        cards = [_card(served) for served in host]
        paging = {"has_more": False, "first_id": host.names[0], "last_id": host.names[-1]}
        return json_response({"object": "list", "data": cards, **paging})

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(_card(host.find(name)))

    @router.head("/health", include_in_schema=False)
    @router.get("/health", responses={503: {"description": "A model cannot generate."}})
    async def health(deep: bool = False) -> Response:
        """Answers at once. With `deep`, every model generates a token first."""
        if problem := (await checks.deep() if deep else checks.glance()):
            return json_response({"status": "error", "error": problem}, 503)
        return json_response({"status": "ok"})

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return router


def _card(served: Served) -> dict[str, Any]:
    """OpenAI's fields, and then Anthropic's."""
    version = served.current
    context = version.model.config.context
    return {
        "id": served.name,
        "object": "model",
        "created": version.created,
        "owned_by": "treadle",
        "max_model_len": context,
        "version": version.number,
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(version.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
    }
