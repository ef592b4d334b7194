"""The whole server inside a Ray Serve replica. Requests reach it as calls, not on a port."""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

from starlette.types import Message, Scope

import treadle
from treadle.cluster.connection import confine_replica
from treadle.cluster.workers import Workers
from treadle.server import ServerSettings, create_app
from treadle.server.errors import ApiError

_KEPT_LINES = 10_000  # of the log, between two calls of `news`


class Replica:
    async def __init__(self, settings: ServerSettings, workers: Workers) -> None:  # type: ignore[misc]
        confine_replica()
        self._lifespan, self._log = AsyncExitStack(), _KeptLog()
        self._answers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
        logger = logging.getLogger("treadle.server")
        logger.setLevel(logging.INFO)
        logger.addHandler(self._log)
        settings = replace(settings, load_options=workers.settle_in(settings.load_options))
        try:
            self._app: Any = create_app(settings)
        except treadle.TreadleError as error:
            raise treadle.ModelError(f"the replica on {socket.gethostname()}: {error}") from None
        await self._lifespan.enter_async_context(self._app.router.lifespan_context(self._app))

    async def __del__(self) -> None:  # Ray Serve awaits it
        await self._lifespan.aclose()

    async def check_health(self) -> None:
        """Ray Serve calls it, and replaces the replica after three failures in a row."""
        if fault := self._app.service.health.glance():
            raise treadle.TreadleError(fault)

    async def news(self) -> tuple[str | None, list[tuple[int, str]]]:
        """What `/health` finds wrong, and the levels and lines of the log since the last call."""
        lines = self._log.lines
        return self._app.service.health.glance(), [lines.popleft() for _ in range(len(lines))]

    async def holds(self, name: str) -> bool:
        """A conversation, a stored response, or one of its items."""
        try:
            self._app.service.conversations.find(name)
        except ApiError:
            return bool(self._app.service.responses.holds(name))
        return True

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """Gives ASGI messages, in lists that grow when calls lag. The first is empty: a receipt."""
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


class _KeptLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[tuple[int, str]] = deque(maxlen=_KEPT_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.levelno, self.format(record)))
