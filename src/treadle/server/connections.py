"""Closes connections whose clients have stopped, and keeps their number within the descriptors."""

import asyncio
import json
import logging
import math
import resource
import time
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from treadle.server.api_error import ApiError
from treadle.server.settings import MAX_CONNECTIONS, MAX_HEADER_BYTES

IDLE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they close first
ACCEPTED_AT_ONCE = 16  # asyncio opens this many in a turn of the loop, before any is counted
_OTHER_DESCRIPTORS = 512  # for models, their watchers, Ray, and connections not yet counted
_PROGRESS_BYTES = 2**14  # of a request, which earn its client more time
_READER_PATIENCE = 20  # a client may pause its reading this many times as long as its sending
_WARNING_SECONDS = 60
_log = logging.getLogger("treadle.server")


class ConnectionLimiter:
    """The limits on a server's connections. Making it raises the process's descriptor limit."""

    def __init__(self, client_seconds: float) -> None:
        self.client_seconds = client_seconds
        descriptors = _raise_descriptor_limit(MAX_CONNECTIONS + _OTHER_DESCRIPTORS)
        self.most = descriptors - min(_OTHER_DESCRIPTORS, descriptors // 2)
        # The connections that wait for their client, the longest wait first.
        self.waiting: dict[HttpConnection, asyncio.TimerHandle] = {}
        self._warned = -math.inf

    def warn(self, message: str) -> None:
        """Logs at most once a minute, since what befalls one connection befalls thousands."""
        if time.monotonic() - self._warned >= _WARNING_SECONDS:
            self._warned = time.monotonic()
            _log.warning("%s", message)

    def on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "socket" in context and isinstance(error := context.get("exception"), OSError):
            self.warn(f"cannot accept connections: {error.strerror}")
        else:
            loop.default_exception_handler(context)


class HttpConnection(HttpToolsProtocol):
    """A connection that times out in any state. Uvicorn's own times only the idle one."""

    def __init__(self, limiter: ConnectionLimiter, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limiter = limiter
        self._owed = 0  # requests that have come whole, less the responses that have ended
        self._is_idle = False
        self._progress = 0  # bytes since the wait began
        self._header_bytes = 0
        self._unsent = 0  # bytes, when the last wait ran out

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        limiter = self._limiter
        self._wait(limiter.client_seconds)
        if len(self.connections) > limiter.most:
            limiter.warn(f"{limiter.most} connections are open, so the longest silent are closed")
            full = ApiError(f"the server has {limiter.most} connections, which is its limit", 503)
            next(iter(limiter.waiting))._drop(full)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._progress += len(data)
        self._header_bytes += len(data)
        if self._owed <= 0 and (self._is_idle or self._progress >= _PROGRESS_BYTES):
            self._wait(self._limiter.client_seconds)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self._drop(ApiError(f"the headers are over {MAX_HEADER_BYTES:,} bytes", 431))

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        self._count(+1)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._count(-1)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._wait(self._limiter.client_seconds)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unsent = 0
        self._count(0)

    def _count(self, change: int) -> None:
        self._owed += change
        if self._owed > 0 and not self.flow.write_paused:
            self._stop_waiting()
        else:  # below zero, a refused request's body is still coming
            is_pending = self._owed or self.flow.write_paused
            self._wait(self._limiter.client_seconds if is_pending else IDLE_SECONDS)
            self._is_idle = not self._owed

    def _wait(self, seconds: float) -> None:
        self._stop_waiting()
        self._progress, self._is_idle = 0, False
        if self in self.connections:
            self._limiter.waiting[self] = self.loop.call_later(seconds, self._time_out)

    def _stop_waiting(self) -> None:
        if timer := self._limiter.waiting.pop(self, None):
            timer.cancel()

    def _time_out(self) -> None:
        seconds = self._limiter.client_seconds
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if self._unsent not in (0, before):
            self._wait(_READER_PATIENCE * seconds)
        else:
            self._drop(ApiError(f"the request stalled for {seconds:g} s (--client-seconds)", 408))

    def _drop(self, error: ApiError) -> None:
        """Closes it, and tells the client why unless that could pass for part of an answer."""
        self._stop_waiting()
        if not (self._owed or self._is_idle or self.transport.is_closing()):
            body = json.dumps(error.for_openai()).encode()
            head = b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
            self.transport.write(
                STATUS_LINE[error.status] + head + b"connection: close\r\n\r\n" + body
            )
        self.connections.discard(self)
        self.transport.abort()


def _raise_descriptor_limit(wanted: int) -> int:
    """Gives how many descriptors the process may then open. Many systems start at 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    possible = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft == resource.RLIM_INFINITY or soft >= possible:
        return possible
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (possible, hard))
        return possible
    return soft
