"""The routes for those who run the server: models, health, metrics and reloading."""

from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

from fastapi import Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from treadle.server.api import JsonApi, json_response
from treadle.server.api_error import ApiError, without_paths
from treadle.server.metrics import ServerMetrics
from treadle.server.registry import ModelRegistry, ServedModel
from treadle.server.validation import RequestBody


class ReloadRequest(RequestBody):
    """The body of `/admin/reload`, whose only parameter is `model`."""


def add_routes(app: JsonApi, models: ModelRegistry, metrics: ServerMetrics) -> None:
    @app.post_json("/admin/reload")
    async def reload(body: ReloadRequest) -> Response:
        """Loads a model's source again, checks it and swaps it in. On a 409 the old one stays."""
        served = models.find(body.model)
        try:
            await served.reload()
        except ApiError as error:  # the log has it whole
            message = str(error)
            if served.name != served.source:  # a relative path looks like any other words
                message = message.replace(served.source, PurePath(served.source).name)
            raise ApiError(without_paths(message), error.status, code=error.code) from None
        return json_response(model_card(served))

    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = [model_card(served) for served in models]
        cards += (model_card(served, name) for served in models for name in served.adapters)
        paging = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response({"object": "list", "data": cards, **paging})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(model_card(models.find(name), name))

    @app.head("/health", include_in_schema=False)
    @app.get("/health", responses={503: {"description": "A model cannot generate."}})
    async def health(deep: bool = False) -> Response:
        """Answers at once. With `deep`, every model generates a token first."""
        if problem := (await models.probe() if deep else models.known_fault()):
            return json_response({"status": "error", "error": problem}, 503)
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """The metrics, in Prometheus's text format."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)


def model_card(served: ServedModel, name: str = "") -> dict[str, Any]:
    """Describes a model, or its adapter of this name, in OpenAI's fields and then Anthropic's."""
    name = name if name in served.adapters else served.name
    version = served.current
    context = version.model.config.context
    return {
        "id": name,
        **({} if name == served.name else {"parent": served.name}),
        "object": "model",
        "created": version.created,
        "owned_by": "treadle",
        "max_model_len": context,
        "version": version.number,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(version.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
    }
