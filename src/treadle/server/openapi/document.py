"""Adds to FastAPI's document what it cannot read off the routes: bodies, replies and the key."""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import models_json_schema

from treadle.server.openapi import anthropic, native, ollama, openai, openai_responses
from treadle.server.openapi.shapes import REFERENCE, Named, ReplyShape, schema_of
from treadle.server.validation import RequestBody

REPLIES: dict[str, ReplyShape] = {
    route: reply
    for protocol in (anthropic, native, ollama, openai, openai_responses)
    for route, reply in protocol.REPLIES.items()
}
_ERROR = Named("Error", (openai.ERROR, anthropic.ERROR), "In the shape of the client's protocol.")
_JSON = "application/json"


def complete(
    document: dict[str, Any], bodies: Mapping[str, type[RequestBody]], *, needs_key: bool
) -> None:
    """Completes the document in place. `bodies` has the type of each POST's body, by its path."""
    kinds = [(kind, "validation") for kind in bodies.values()]
    schemas = models_json_schema(kinds, ref_template=REFERENCE)[1]["$defs"]  # type: ignore[arg-type]

    def response(description: str, shapes: Mapping[str, object]) -> dict[str, Any]:
        content = {kind: {"schema": schema_of(s, schemas)} for kind, s in shapes.items() if s}
        return {"description": description, "content": content}

    for path, operations in document["paths"].items():
        error = response("An error.", {_JSON: ollama.ERROR if path.startswith("/api/") else _ERROR})
        for method, operation in operations.items():
            responses = operation["responses"]
            responses.pop("422", None)  # FastAPI's own, which is sent as a 400
            responses |= {"4XX": error, "5XX": error}
            if path == "/health":
                responses["503"] = response("A model cannot generate.", {_JSON: native.UNHEALTHY})
            if reply := REPLIES.get(f"{method.upper()} {path}"):
                streams = {"text/event-stream": reply.event, "application/x-ndjson": reply.line}
                responses["200"] = response(_meaning(reply), {_JSON: reply.whole, **streams})
            if method == "post" and path in bodies:
                schema = {"$ref": REFERENCE.format(model=bodies[path].__name__)}
                operation["requestBody"] = {"content": {_JSON: {"schema": schema}}}
    key = {"type": "http", "scheme": "bearer"}
    document["components"] = {"schemas": schemas, "securitySchemes": {"key": key}}
    document["security"] = [{"key": []}] if needs_key else []


def _meaning(reply: ReplyShape) -> str:
    if reply.event:
        return "The reply. With `stream` it is events, and their schema is that of each one's data."
    if reply.line:
        return "Lines of JSON, each of which fits the schema. With `stream` false it is one object."
    return "The reply."
