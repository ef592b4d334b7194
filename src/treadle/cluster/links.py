"""The front's end of a replica: calls that cannot hang, its health and its log."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, NamedTuple, TypeVar

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.types import Message, Scope

_log = logging.getLogger("treadle.server")
_T = TypeVar("_T")
_POLL_SECONDS = 0.5
_SILENT_SECONDS = 10  # after which a replica gets no new requests
# What a request is, without what belongs to this process.
_TRAVELS = (
    *("type", "asgi", "http_version", "method", "scheme", "path", "raw_path"),
    *("query_string", "root_path", "headers", "client", "server"),
)


class ReplicaLostError(Exception):
    pass


class Whole(NamedTuple):
    status: int
    body: bytes


class Link:
    def __init__(self, number: int, handle: Any) -> None:
        self.number, self._handle = number, handle
        self.fault: str | None = None  # why it cannot generate, as of the last poll
        self._down = asyncio.Event()

    @property
    def is_up(self) -> bool:
        return not self._down.is_set()

    async def watch(self) -> None:
        while True:
            await self.poll()
            await asyncio.sleep(_POLL_SECONDS)

    async def poll(self) -> None:
        """Copies the replica's log to ours, and learns whether it answers and can generate."""
        call = self._handle.news.remote()
        try:
            fault, lines = await asyncio.wait_for(call, _SILENT_SECONDS)
        except (TimeoutError, RayError, RayServeException):
            call.cancel()
            self._lose()
            return
        if not self.is_up:
            _log.info("replica %d is back", self.number)
            self._down.clear()
        if fault and not self.fault:
            _log.warning("replica %d gets no new requests: %s", self.number, fault)
        self.fault = fault
        for level, line in lines:
            _log.log(level, "replica %d: %s", self.number, line)

    async def holds(self, name: str) -> bool:
        try:
            return bool(await self._unless_lost(self._handle.holds.remote(name)))
        except ReplicaLostError:
            return False

    async def respond(self, scope: Scope, body: bytes) -> AsyncGenerator[Message]:
        """Closing this early cancels the request."""
        request = {key: scope[key] for key in _TRAVELS if key in scope}
        call = self._handle.options(stream=True).respond.remote(request, body)
        has_ended = False
        try:
            await self._unless_lost(anext(call))
            async for messages in call:
                for message in messages:
                    has_ended = message["type"] == "http.response.body" and not message.get(
                        "more_body"
                    )
                    yield message
        except (RayError, RayServeException) as error:
            self._lose()
            raise ReplicaLostError from error
        finally:
            if not has_ended:
                call.cancel()

    async def whole(self, scope: Scope, body: bytes) -> Whole | None:
        try:
            start, *parts = [message async for message in self.respond(scope, body)]
        except ReplicaLostError:
            return None
        return Whole(start["status"], b"".join(part.get("body", b"") for part in parts))

    async def _unless_lost(self, call: Awaitable[_T]) -> _T:
        """Ray would hold a call until a dead replica is replaced, which may be never."""
        result, down = asyncio.ensure_future(call), asyncio.ensure_future(self._down.wait())
        try:
            await asyncio.wait((result, down), return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise ReplicaLostError
            return result.result()
        except (RayError, RayServeException) as error:
            self._lose()
            raise ReplicaLostError from error
        finally:
            result.cancel()
            down.cancel()

    def _lose(self) -> None:
        if self.is_up:
            _log.warning("replica %d does not answer", self.number)
            self._down.set()
