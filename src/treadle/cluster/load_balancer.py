"""The ASGI app that clients reach. It passes each request to a replica, or to all of them."""

import asyncio
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from treadle.cluster.replica import BufferedResponse, ReplicaClient, ReplicaLostError
from treadle.cluster.routing import PrefixRouter, prefixes_of
from treadle.server import ServerSettings
from treadle.server.api import wait_for_disconnect
from treadle.server.api_error import ApiError
from treadle.server.json_text import parse_json
from treadle.server.middleware import AccessControlMiddleware, BodyBudgetMiddleware
from treadle.server.thread_pools import offload_if_large

_STORED_PATH = re.compile(r"/v1/(?:conversations|responses)/([^/]+)")
_Responses = Mapping[int, BufferedResponse]  # by replica, without those that are down


class _Responder:
    """Sends one request's response: our own, a replica's as it streams, or an error."""

    def __init__(self, scope: Scope, send: Send, settings: ServerSettings) -> None:
        self.scope, self._send, self._settings = scope, send, settings
        self.has_begun = False

    async def send(self, response: Response) -> None:
        with_cors = AccessControlMiddleware(response, self._settings)
        await with_cors(self.scope, _never, self._send)

    async def relay(self, replica: ReplicaClient, body: bytes) -> None:
        async with aclosing(replica.respond(self.scope, body)) as messages:
            async for message in messages:
                if not self.has_begun:
                    header = b"x-replica", b"%d" % replica.number
                    message["headers"] = [*message["headers"], header]
                self.has_begun = True
                await self._send(message)

    async def fail(self, error: ApiError) -> None:
        response = error.response(self.scope)
        if not self.has_begun:
            await self.send(response)
            return
        # Only a stream is sent in parts, and every protocol's clients raise at this event.
        event = b"event: error\ndata: %s\n\n" % bytes(response.body)
        await self._send({"type": "http.response.body", "body": event})


class LoadBalancer:
    """Routes requests among replicas, and merges their health and metrics."""

    def __init__(self, settings: ServerSettings, handles: Sequence[Any]) -> None:
        self._settings = settings
        self.replicas = [ReplicaClient(number, handle) for number, handle in enumerate(handles)]
        self._router = PrefixRouter(len(handles))
        self._access_control = AccessControlMiddleware(_admit, settings)
        self._budget = BodyBudgetMiddleware(self._serve, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        else:
            await self._budget(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        responder = _Responder(scope, send, self._settings)
        # Access is checked here only so that a refused body is not read. A replica then refuses.
        await self._access_control(trial := dict(scope), receive, _discard)
        is_admitted = "admitted" in trial
        try:
            body = await self._read(Request(scope, receive)) if is_admitted else b""
        except ClientDisconnect:
            return
        except ApiError as error:
            await responder.fail(error)
            return
        working = asyncio.create_task(self._answer(responder, body, is_admitted))
        leaving = asyncio.create_task(wait_for_disconnect(receive))
        try:
            await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
        except asyncio.CancelledError:  # the time to drain has run out
            working.cancel()
            await responder.fail(ApiError("the server is shutting down", 503))
        finally:
            working.cancel()
            leaving.cancel()

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        watchers = [asyncio.create_task(replica.watch()) for replica in self.replicas]
        await send({"type": "lifespan.startup.complete"})
        await receive()
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*(replica.poll() for replica in self._up()))  # the log's last lines
        await send({"type": "lifespan.shutdown.complete"})

    async def _read(self, request: Request) -> bytes:
        """Reads the body or, if it is too large, only enough for a replica to refuse it."""
        limit, data = self._settings.max_body_bytes, bytearray()
        if int(request.headers.get("content-length", 0)) <= limit:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    break
        return bytes(data)

    async def _answer(self, responder: _Responder, body: bytes, is_admitted: bool) -> None:
        try:
            if is_admitted and (response := await self._from_all(responder.scope, body)):
                await responder.send(response)
            else:
                await self._from_one(responder, body, is_admitted)
        except ApiError as error:
            await responder.fail(error)

    async def _from_all(self, scope: Scope, body: bytes) -> Response | None:
        """The merged response for a route that concerns every replica, or None for any other."""

        async def ask() -> _Responses:
            replicas = self._up()
            responses = await asyncio.gather(*(replica.fetch(scope, body) for replica in replicas))
            return {each.number: got for each, got in zip(replicas, responses, strict=True) if got}

        match scope["method"], scope["path"]:
            case "GET" | "HEAD", "/health" if not scope["query_string"]:
                return _health([replica.fault for replica in self._up()], len(self.replicas))
            case "GET" | "HEAD", "/health":
                return _deep_health(await ask(), len(self.replicas))
            case "GET", "/metrics":
                return _metrics(await ask(), len(self.replicas))
            case "POST", "/admin/reload" | "/admin/adapters/add" | "/admin/adapters/remove":
                return _worst(await ask())
        return None

    async def _from_one(self, responder: _Responder, body: bytes, is_admitted: bool) -> None:
        """Relays a request to one replica, and to another if that dies before it answers."""
        scope = responder.scope
        stored, prefixes = await offload_if_large(len(body), _routing_keys, scope["path"], body)
        for _ in self.replicas:
            replica = await self._holder(stored) if stored and is_admitted else None
            replica = replica or self._choose(scope, prefixes)
            self._router.load[replica.number] += 1
            try:
                await responder.relay(replica, body)
                return
            except ReplicaLostError:
                if responder.has_begun:  # otherwise another may take it
                    raise ApiError(
                        f"replica {replica.number} died while it answered", 503
                    ) from None
            finally:
                self._router.load[replica.number] -= 1
        raise _no_replica()

    async def _holder(self, name: str) -> ReplicaClient | None:
        """The replica that stores the conversation, response or item with this id."""
        replicas = self._up()
        held = await asyncio.gather(*(replica.holds(name) for replica in replicas))
        if any(held):
            return replicas[held.index(True)]
        if len(self._up()) < len(self.replicas):
            raise ApiError(f"{name!r:.80} may be on a replica that does not answer", 503)
        return None

    def _choose(self, scope: Scope, prefixes: list[int]) -> ReplicaClient:
        if not (replicas := self._up()):
            raise _no_replica()
        # If all have a fault, one says what it is, or answers with another of its models.
        replicas = [replica for replica in replicas if not replica.fault] or replicas
        if scope["method"] != "POST":  # the page's view must not flit between engines
            return replicas[0]
        return self.replicas[self._router.choose(prefixes, [each.number for each in replicas])]

    def _up(self) -> list[ReplicaClient]:
        return [replica for replica in self.replicas if replica.is_up]


def _routing_keys(path: str, body: bytes) -> tuple[str | None, list[int]]:
    """The id of anything stored that a request names, and the prefixes of its prompt."""
    try:
        fields = parse_json(body or b"{}", "the body")
    except ApiError:  # whatever is wrong with it, a replica says
        fields = {}
    fields = fields if isinstance(fields, dict) else {}
    in_path = _STORED_PATH.match(path)
    return in_path[1] if in_path else _stored_id(fields), prefixes_of(fields)


def _stored_id(request: dict[str, Any]) -> str | None:
    """The first stored id that a request names. One is enough, as later turns go where it is."""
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


def _no_replica() -> ApiError:
    return ApiError("no replica answers: Ray starts new ones when it has room", 503)


def _health(faults: Sequence[str | None], total: int) -> Response:
    """Healthy while any replica is, or an outer proxy would drop them all for one's fault.

    `faults` has an entry for each replica that answers.
    """
    counts = {"replicas": total, "ready": faults.count(None)}
    if counts["ready"]:
        return JSONResponse({"status": "ok", **counts})
    error = faults[0] if faults else str(_no_replica())
    return JSONResponse({"status": "error", "error": error, **counts}, 503)


def _deep_health(answers: _Responses, total: int) -> Response:
    ready = [None for answer in answers.values() if answer.status == 200]
    return _worst(answers) if answers and not ready else _health(ready, total)


def _worst(answers: _Responses) -> Response:
    """The response with the highest status."""
    if not answers:
        raise _no_replica()
    status, body = max(answers.values(), key=lambda answer: answer.status)
    return Response(body, status, media_type="application/json")


def _metrics(answers: _Responses, total: int) -> Response:
    return Response(generate_latest(_MergedMetrics(answers, total)), media_type=CONTENT_TYPE_LATEST)


class _MergedMetrics:
    """Every series of every replica, with a label that says whose it is."""

    def __init__(self, answers: _Responses, replicas: int) -> None:
        self._texts = {n: each.body.decode() for n, each in answers.items() if each.status == 200}
        self._replicas = replicas

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("treadle_replica_up", "Whether it answers.", labels=["replica"])
        for number in range(self._replicas):
            up.add_metric([str(number)], number in self._texts)
        yield up
        merged: dict[str, Metric] = {}
        for number, text in self._texts.items():
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    sample.labels["replica"] = str(number)
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        yield from merged.values()
