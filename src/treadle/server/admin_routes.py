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
from treadle.server.registry import ModelRegistry, ModelStatus
from treadle.server.validation import RequestBody


class ReloadRequest(RequestBody):
    """The body of `/admin/reload`, whose only parameter is `model`."""


def add_routes(app: JsonApi, models: ModelRegistry, metrics: ServerMetrics) -> None:
    @app.post_json("/admin/reload")
    async def reload(body: ReloadRequest) -> Response:
        """Loads a model's source again, checks it and swaps it in. On a 409 the old one stays."""
        status = await models.status(body.model)
        try:
            await models.reload(body.model)
        except ApiError as error:  # the log has it whole
            message = str(error)
            if status.is_pinned and status.name != status.source:  # a relative path
                message = message.replace(status.source, PurePath(status.source).name)
            raise ApiError(without_paths(message), error.status, code=error.code) from None
        return json_response(model_card(await models.status(body.model)))

    @app.get("/v1/models")
    async def list_models() -> Response:
        statuses = await models.statuses()
        cards = [model_card(status) for status in statuses]
        cards += (model_card(status, name) for status in statuses for name in _adapters(status))
        ids = [card["id"] for card in cards] or [None]
        paging = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
        return json_response({"object": "list", "data": cards, **paging})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(model_card(await models.status(name), name))

    @app.head("/health", include_in_schema=False)
    @app.get("/health", responses={503: {"description": "A model cannot generate."}})
    async def health(deep: bool = False) -> Response:
        """Answers at once. With `deep`, every loaded model generates a token first."""
        if problem := (await models.probe() if deep else models.known_fault()):
            return json_response({"status": "error", "error": problem}, 503)
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """The metrics, in Prometheus's text format."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)


def model_card(status: ModelStatus, name: str = "") -> dict[str, Any]:
    """Describes a model, or its adapter of this name, in OpenAI's fields and then Anthropic's."""
    name = name if name in _adapters(status) else status.name
    version, local = status.served and status.served.current, status.local
    context = version.model.config.context if version else None
    created = version.created if version else int(local.modified if local else 0)
    return {
        "id": name,
        **({} if name == status.name else {"parent": status.name}),
        "object": "model",
        "created": created,
        "owned_by": "treadle",
        "max_model_len": context,
        "version": version.number if version else 0,
        "state": status.state,
        "tasks": version.model.tasks if version else local.tasks if local else (),
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
    }


def _adapters(status: ModelStatus) -> list[str]:
    return list(status.served.adapters) if status.served else []
