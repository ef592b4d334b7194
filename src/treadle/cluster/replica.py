"""The whole server inside a Ray Serve replica, and the load balancer's client for one.

Requests reach a replica as Ray's calls, not on a port.
"""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.types import Message, Scope

import treadle
from treadle.cluster import connection, serve_port
from treadle.cluster.workers import WorkerPlan
from treadle.server import ServerSettings, create_app

_KEPT_LINES = 10_000  # of the log, between two calls of `status`
_log = logging.getLogger("treadle.server")
_T = TypeVar("_T")
_POLL_SECONDS = 0.5
_SILENT_SECONDS = 10  # after which a replica gets no new requests
# The keys of an ASGI scope that describe the request, and not this process.
_SCOPE_KEYS = (
    *("type", "asgi", "http_version", "method", "scheme", "path", "raw_path"),
    *("query_string", "root_path", "headers", "client", "server"),
)


class Replica:
    """The Ray Serve deployment: one server with its own models."""

    async def __init__(self, settings: ServerSettings, workers: WorkerPlan) -> None:  # type: ignore[misc]
        self._lifespan, self._log = AsyncExitStack(), _LogBuffer()
        self._answers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
        logger = logging.getLogger("treadle.server")
        logger.setLevel(logging.INFO)
        logger.addHandler(self._log)
        settings = replace(settings, load_options=workers.prepare_worker(settings.load_options))
        try:
            self._app: Any = create_app(settings)
        except treadle.TreadleError as error:
            raise treadle.ModelError(f"the replica on {socket.gethostname()}: {error}") from None
        await self._lifespan.enter_async_context(self._app.router.lifespan_context(self._app))
        # Ray Serve opens its port between this constructor and the first health check.
        self._until_checked = ExitStack()
        if connection.is_node_on_loopback():
            self._until_checked.enter_context(serve_port.sealed())

    async def __del__(self) -> None:  # Ray Serve awaits it
        await self._lifespan.aclose()

    async def check_health(self) -> None:
        """Raises if the engine has died. After three failures, Ray Serve replaces the replica."""
        self._until_checked.close()
        if fault := self._app.state.models.known_fault():
            raise treadle.TreadleError(fault)

    async def status(self) -> tuple[str | None, list[tuple[int, str]]]:
        """What `/health` finds wrong, and the levels and lines of the log since the last call."""
        lines = self._log.lines
        return self._app.state.models.known_fault(), [lines.popleft() for _ in range(len(lines))]

    async def holds(self, name: str) -> bool:
        """Whether it stores a conversation, a response or an item with this id."""
        return any(store.holds(name) for store in self._app.state.stores)

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """Runs a request, and yields its ASGI messages in lists. An empty first is a receipt."""
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        unread, has_left = [{"type": "http.request", "body": body}], asyncio.Event()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await has_left.wait()
            return {"type": "http.disconnect"}

        async def answer() -> None:
            try:
                with suppress(Exception):  # Starlette raises it again after it is logged and sent
                    await self._app(scope, receive, sent.put)
            finally:
                sent.put_nowait(None)

        self._answers.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._answers.discard)
        try:
            yield []
            while True:
                ready = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
                yield [message for message in ready if message]
                if ready[-1] is None:
                    return
        finally:
            has_left.set()  # a cancelled call is a client that has left


class _LogBuffer(logging.Handler):
    """Keeps the server's log until the load balancer collects it."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[tuple[int, str]] = deque(maxlen=_KEPT_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.levelno, self.format(record)))


class ReplicaLostError(Exception):
    """A replica died or fell silent during a call."""


class BufferedResponse(NamedTuple):
    """A replica's whole response."""

    status: int
    body: bytes


class ReplicaClient:
    """Calls one replica without ever hanging, and tracks its health and its log."""

    def __init__(self, number: int, handle: Any) -> None:
        self.number, self._handle = number, handle
        self.fault: str | None = None  # why it cannot generate, as of the last poll
        self._down = asyncio.Event()

    @property
    def is_up(self) -> bool:
        """Whether the replica answered the last call or poll."""
        return not self._down.is_set()

    async def watch(self) -> None:
        """Polls the replica until cancelled."""
        while True:
            await self.poll()
            await asyncio.sleep(_POLL_SECONDS)

    async def poll(self) -> None:
        """Copies the replica's log to ours, and learns whether it answers and can generate."""
        call = self._handle.status.remote()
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
        """Whether the replica answers, and stores something with this id."""
        try:
            return bool(await self._unless_lost(self._handle.holds.remote(name)))
        except ReplicaLostError:
            return False

    async def respond(self, scope: Scope, body: bytes) -> AsyncGenerator[Message]:
        """Streams the ASGI messages of a response. Closing it early cancels the request."""
        request = {key: scope[key] for key in _SCOPE_KEYS if key in scope}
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

    async def fetch(self, scope: Scope, body: bytes) -> BufferedResponse | None:
        """A request's whole response, or None if the replica is lost."""
        try:
            start, *parts = [message async for message in self.respond(scope, body)]
        except ReplicaLostError:
            return None
        return BufferedResponse(start["status"], b"".join(part.get("body", b"") for part in parts))

    async def _unless_lost(self, call: Awaitable[_T]) -> _T:
        """Awaits a call, or raises if the replica goes down: Ray would wait for a new one."""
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
