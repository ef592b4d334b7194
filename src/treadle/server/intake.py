"""Receives bodies, within a limit for each and one for all that are in progress."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.server.errors import ApiError
from treadle.server.lanes import SMALL_BYTES
from treadle.server.settings import MAX_BODIES, ServerSettings

_T = TypeVar("_T")


class BodyBudget:
    """ASGI middleware. What is made of a body stays in memory until its request ends."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._most = app, MAX_BODIES * settings.max_body_bytes
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        own = 0

        async def counting() -> Message:
            nonlocal own
            message = await receive()
            size = len(message.get("body", b""))
            own, self._held = own + size, self._held + size
            if size and own > SMALL_BYTES and self._held > self._most:
                raise ApiError(f"the requests in progress fill their {self._most:,} bytes", 429)
            return message

        try:
            await self._app(scope, counting, send)
        finally:
            self._held -= own


async def receive_body(request: Request, limit: int) -> bytearray:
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


async def departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def unless_left(receive: Receive, work: Awaitable[_T]) -> _T:
    """Cancels the work if the client leaves."""
    working, leaving = asyncio.ensure_future(work), asyncio.create_task(departure(receive))
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if leaving.done():
            raise ApiError("the client left", 499)
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
