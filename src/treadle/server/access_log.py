"""One log line for each request, and never its text."""

import logging
import secrets
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.server.metrics import Metrics

_log = logging.getLogger("treadle.server")
_CLIENT_LEFT = 499  # as in nginx
_ROUTINE = ("/health", "/metrics", "/engine/view", "/page/")  # logged only when they fail


class AccessLog:
    """ASGI middleware. A route adds to the line through `note`."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), _CLIENT_LEFT
        request_id = f"req_{secrets.token_hex(8)}".encode()
        notes = scope["treadle.notes"] = {"id": request_id.decode()}

        async def noting(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                names = [(b"x-request-id", request_id), (b"request-id", request_id)]
                message["headers"] = [*message.get("headers", ()), *names]
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            self._metrics.count_response(getattr(scope.get("route"), "path", "other"), status)
            is_routine = status == 200 and scope["path"].startswith(_ROUTINE)
            _log.log(
                logging.DEBUG if is_routine else logging.INFO,
                "%s %s %d %.3fs %s",
                scope["method"],
                quote(scope["path"][:200], errors="replace"),
                status,
                time.perf_counter() - started,
                " ".join(f"{name}={value}" for name, value in notes.items()),
            )


def note(scope: Scope, **facts: object) -> None:
    scope["treadle.notes"].update(facts)
