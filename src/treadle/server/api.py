"""Routes whose bodies we read ourselves, within the limits, and still describe in OpenAPI."""

from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from treadle.server.bodies import Body, parse_body
from treadle.server.guards import owner_of
from treadle.server.intake import receive_body, unless_left
from treadle.server.json_text import to_json, to_json_in_pieces
from treadle.server.lanes import SMALL_BYTES, note_arrival, on_thread, unless_small
from treadle.server.service import Service

Handler = Callable[[Service, Any], Awaitable[Any]]
_SCHEMAS = "#/components/schemas/"
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {"type": {"type": "string"}, "message": {"type": "string"}},
        }
    },
}
_FAILURE = {
    "description": "An error, in the shape of the route's protocol.",
    "content": {"application/json": {"schema": _ERROR}},
}


class Api(FastAPI):
    def __init__(self, service: Service, **options: Any) -> None:
        failures: dict[int | str, Any] = {"4XX": _FAILURE, "5XX": _FAILURE}
        super().__init__(
            title="Treadle", version="1", redoc_url=None, responses=failures, **options
        )
        self.service = service
        self._bodies: list[type[Body]] = []

    def add_post(self, path: str, handler: Handler) -> None:
        """The handler's `body` is annotated with its kind. It gives a response, or JSON data."""
        kind: type[Body] = get_type_hints(handler)["body"]
        self._bodies.append(kind)

        async def endpoint(request: Request) -> Response:
            settings = self.service.settings
            data = await receive_body(request, settings.max_body_bytes)
            note_arrival()
            work = respond(data, owner_of(request.scope, settings))
            is_small = len(data) <= SMALL_BYTES
            return await (work if is_small else unless_left(request.receive, work))

        async def respond(data: bytearray, owner: bytes) -> Response:
            body = await unless_small(len(data), parse_body, data, kind, owner)
            result = await handler(self.service, body)
            return result if isinstance(result, Response) else json_response(result)

        content = {"application/json": {"schema": {"$ref": _SCHEMAS + kind.__name__}}}
        events: dict[str, Any] = {"content": {"text/event-stream": {}}}
        self.post(
            path,
            name=handler.__name__,
            description=handler.__doc__,
            responses={200: events if "stream" in kind.model_fields else {}},
            openapi_extra={"requestBody": {"content": content}},
        )(endpoint)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        components = document.setdefault("components", {})
        if "securitySchemes" not in components:
            _, schemas = models_json_schema(
                [(kind, "validation") for kind in self._bodies], ref_template=_SCHEMAS + "{model}"
            )
            components.setdefault("schemas", {}).update(schemas["$defs"])
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"key": []}] if self.service.settings.api_key else []
        return document


def json_response(data: object, status: int = 200) -> Response:
    return Response(to_json(data), status, media_type="application/json")


async def sized_response(size: int, make: Callable[[], object]) -> Response:
    """Of JSON data that may be megabytes. `size` is about its bytes."""
    if size <= SMALL_BYTES:
        return json_response(make())
    text = await on_thread(size, lambda: to_json_in_pieces(make()))
    return Response(text, media_type="application/json")
