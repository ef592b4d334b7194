"""The FastAPI app's base: routes that read their JSON bodies within the server's limits."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, get_type_hints

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from treadle.server.api_error import ApiError
from treadle.server.json_text import to_json, to_json_in_pieces
from treadle.server.middleware import api_keys
from treadle.server.openapi import viewer
from treadle.server.settings import ServerSettings
from treadle.server.thread_pools import SMALL_BYTES, mark_arrival, offload, offload_if_large
from treadle.server.validation import RequestBody, parse_body

_T = TypeVar("_T")
_Route = Callable[[Any], Awaitable[Response]]


class JsonApi(FastAPI):
    """FastAPI, but with `post_json`: its own parser has no limits, and runs on the event loop."""

    def __init__(self, settings: ServerSettings, **options: Any) -> None:
        super().__init__(title="Treadle", version="1", docs_url=None, redoc_url=None, **options)
        viewer.add_routes(self)
        self._settings = settings
        self.body_types: dict[str, type[RequestBody]] = {}  # by path

    def post_json(self, path: str) -> Callable[[_Route], None]:
        """Decorates a route whose one parameter, `body`, is annotated with a `RequestBody`."""

        def add(route: _Route) -> None:
            kind = self.body_types[path] = get_type_hints(route)["body"]

            async def respond(data: bytearray, owner: bytes) -> Response:
                return await route(await offload_if_large(len(data), parse_body, data, kind, owner))

            async def endpoint(request: Request) -> Response:
                data = await read_body(request, self._settings.max_body_bytes)
                mark_arrival()
                work = respond(data, self.owner_of(request))
                is_small = len(data) <= SMALL_BYTES
                return await (work if is_small else cancel_on_disconnect(request.receive, work))

            self.post(path, name=route.__name__, description=route.__doc__)(endpoint)

        return add

    def owner_of(self, request: Request) -> bytes:
        """Hashes a request's API key. A server without a key takes any, and tells them apart."""
        key = b"" if self._settings.api_key else next(filter(None, api_keys(request.scope)), b"")
        return hashlib.sha256(key).digest()

    def openapi(self) -> dict[str, Any]:
        from treadle.server.openapi.document import complete

        document = super().openapi()  # FastAPI keeps it
        if "security" not in document:
            complete(document, self.body_types, needs_key=bool(self._settings.api_key))
        return document


def json_response(data: object, status: int = 200) -> Response:
    return Response(to_json(data), status, media_type="application/json")


async def large_json_response(size: int, make: Callable[[], object]) -> Response:
    """Builds and encodes data of about `size` bytes, in a thread if that is many."""
    if size <= SMALL_BYTES:
        return json_response(make())
    text = await offload(size, lambda: to_json_in_pieces(make()))
    return Response(text, media_type="application/json")


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def cancel_on_disconnect(receive: Receive, work: Awaitable[_T]) -> _T:
    working = asyncio.ensure_future(work)
    leaving = asyncio.create_task(wait_for_disconnect(receive))
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if leaving.done():
            raise ApiError("the client left", 499)
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def read_body(request: Request, limit: int) -> bytearray:
    too_large = ApiError(f"the body is over the limit of {limit:,} bytes (--max-body-mib)", 413)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError("the client left before its body was whole", 499) from None
    return data
