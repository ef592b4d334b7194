"""The ASGI app that clients reach. It passes each request to a replica, or to all of them."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from treadle.cluster import summaries
from treadle.cluster.links import Link, ReplicaLostError
from treadle.cluster.routing import Router, prefixes_of
from treadle.server import ServerSettings
from treadle.server.errors import ApiError
from treadle.server.guards import Guards
from treadle.server.intake import BodyBudget, departure
from treadle.server.json_text import parse_json
from treadle.server.lanes import unless_small

_KEPT_PATH = re.compile(r"/v1/(?:conversations|responses)/([^/]+)")


class _Client:
    """The way back to whoever made a request."""

    def __init__(self, scope: Scope, send: Send, settings: ServerSettings) -> None:
        self.scope, self._send, self._settings = scope, send, settings
        self.has_begun = False

    async def give(self, response: Response) -> None:
        await Guards(response, self._settings)(self.scope, _never, self._send)  # for CORS headers

    async def relay(self, link: Link, body: bytes) -> None:
        async with aclosing(link.respond(self.scope, body)) as messages:
            async for message in messages:
                if not self.has_begun:
                    message["headers"] = [*message["headers"], (b"x-replica", b"%d" % link.number)]
                self.has_begun = True
                await self._send(message)

    async def fail(self, error: ApiError) -> None:
        response = error.response(self.scope)
        if not self.has_begun:
            await self.give(response)
            return
        # Only a stream is sent in parts, and every protocol's clients raise at this event.
        event = b"event: error\ndata: %s\n\n" % bytes(response.body)
        await self._send({"type": "http.response.body", "body": event})


class Front:
    def __init__(self, settings: ServerSettings, handles: Sequence[Any]) -> None:
        self._settings = settings
        self._links = [Link(number, handle) for number, handle in enumerate(handles)]
        self._router = Router(len(handles))
        self._guards = Guards(_admit, settings)
        self._budget = BodyBudget(self._serve, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        else:
            await self._budget(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = _Client(scope, send, self._settings)
        # A replica words, logs and counts a refusal as usual. Here it only must cost nothing.
        await self._guards(trial := dict(scope), receive, _discard)
        is_admitted = "admitted" in trial
        try:
            body = await self._read(Request(scope, receive)) if is_admitted else b""
        except ClientDisconnect:
            return
        except ApiError as error:
            await client.fail(error)
            return
        working = asyncio.create_task(self._answer(client, body, is_admitted))
        leaving = asyncio.create_task(departure(receive))
        try:
            await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
        except asyncio.CancelledError:  # the time to drain has run out
            working.cancel()
            await client.fail(ApiError("the server is shutting down", 503))
        finally:
            working.cancel()
            leaving.cancel()

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        watchers = [asyncio.create_task(link.watch()) for link in self._links]
        await send({"type": "lifespan.startup.complete"})
        await receive()
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*(link.poll() for link in self._up()))  # the log's last lines
        await send({"type": "lifespan.shutdown.complete"})

    async def _read(self, request: Request) -> bytes:
        """Of a body that is too large, only enough for a replica to refuse it."""
        limit, data = self._settings.max_body_bytes, bytearray()
        if int(request.headers.get("content-length", 0)) <= limit:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    break
        return bytes(data)

    async def _answer(self, client: _Client, body: bytes, is_admitted: bool) -> None:
        try:
            if is_admitted and (response := await self._from_all(client.scope, body)):
                await client.give(response)
            else:
                await self._from_one(client, body, is_admitted)
        except ApiError as error:
            await client.fail(error)

    async def _from_all(self, scope: Scope, body: bytes) -> Response | None:
        async def ask() -> summaries.Answers:
            links = self._up()
            wholes = await asyncio.gather(*(link.whole(scope, body) for link in links))
            return {link.number: w for link, w in zip(links, wholes, strict=True) if w}

        match scope["method"], scope["path"]:
            case "GET" | "HEAD", "/health" if not scope["query_string"]:
                return summaries.health([link.fault for link in self._up()], len(self._links))
            case "GET" | "HEAD", "/health":
                return summaries.deep_health(await ask(), len(self._links))
            case "GET", "/metrics":
                return summaries.metrics(await ask(), len(self._links))
            case "POST", "/admin/reload":
                return summaries.worst(await ask())
        return None

    async def _from_one(self, client: _Client, body: bytes, is_admitted: bool) -> None:
        scope = client.scope
        kept, prefixes = await unless_small(len(body), _clues, scope["path"], body)
        for _ in self._links:
            link = await self._holder(kept) if kept and is_admitted else None
            link = link or self._choose(scope, prefixes)
            self._router.load[link.number] += 1
            try:
                await client.relay(link, body)
                return
            except ReplicaLostError:
                if client.has_begun:  # otherwise another may take it
                    raise ApiError(f"replica {link.number} died while it answered", 503) from None
            finally:
                self._router.load[link.number] -= 1
        raise summaries.no_replica()

    async def _holder(self, name: str) -> Link | None:
        links = self._up()
        held = await asyncio.gather(*(link.holds(name) for link in links))
        if any(held):
            return links[held.index(True)]
        if len(self._up()) < len(self._links):
            raise ApiError(f"{name!r:.80} may be on a replica that does not answer", 503)
        return None

    def _choose(self, scope: Scope, prefixes: list[int]) -> Link:
        if not (links := self._up()):
            raise summaries.no_replica()
        # If all have a fault, one says what it is, or answers with another of its models.
        links = [link for link in links if not link.fault] or links
        if scope["method"] != "POST":  # the page's view must not flit between engines
            return links[0]
        return self._links[self._router.choose(prefixes, [link.number for link in links])]

    def _up(self) -> list[Link]:
        return [link for link in self._links if link.is_up]


def _clues(path: str, body: bytes) -> tuple[str | None, list[int]]:
    """The id of anything kept that a request names, and the prefixes of its prompt."""
    try:
        fields = parse_json(body or b"{}", "the body")
    except ApiError:  # whatever is wrong with it, a replica says
        fields = {}
    fields = fields if isinstance(fields, dict) else {}
    in_path = _KEPT_PATH.match(path)
    return in_path[1] if in_path else _kept_id(fields), prefixes_of(fields)


def _kept_id(request: dict[str, Any]) -> str | None:
    """One is enough: the turns that follow go where the first is, so all are kept together."""
    items = request.get("input") or request.get("items")
    references = (
        item
        for item in (items if isinstance(items, list) else ())
        if isinstance(item, dict)
        and item.get("type") in ("item_reference", None)
        and "role" not in item
    )
    named = request.get("conversation") or request.get("previous_response_id")
    named = named or next(references, None)
    named = named.get("id") if isinstance(named, dict) else named
    return named if isinstance(named, str) else None


async def _admit(scope: Scope, receive: Receive, send: Send) -> None:
    scope["admitted"] = True


async def _discard(message: Message) -> None:
    pass


async def _never() -> Message:
    return await asyncio.Future[Message]()
