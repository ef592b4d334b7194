"""Runs the app on uvicorn until a signal, and then lets its requests finish."""

import asyncio
import gc
import logging
import math
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from treadle import InputError
from treadle.server.allocator import share_one_heap
from treadle.server.app import create_app
from treadle.server.connections import (
    ACCEPTED_AT_ONCE,
    IDLE_SECONDS,
    ConnectionLimiter,
    HttpConnection,
)
from treadle.server.middleware import is_loopback
from treadle.server.settings import ServerSettings

_log = logging.getLogger("treadle.server")
# The loop waits this long for the GIL after each system call, while a thread prepares a large
# request. Python's own is 0.005.
_SWITCH_SECONDS = 0.0002
_BACKLOG = 2048  # connections that the system holds until they are accepted


def serve(
    settings: ServerSettings, make_app: Callable[[ServerSettings], ASGIApp] = create_app
) -> None:
    """Serves from the main thread, and logs the address once the port takes connections."""
    share_one_heap()
    sys.setswitchinterval(_SWITCH_SECONDS)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S")
    _log.setLevel(logging.INFO)
    # Ends the process in order during the load, and when uvicorn raises it again after draining.
    signal.signal(signal.SIGTERM, _exit)
    with _bind(settings.host, settings.port) as listener:  # first, as a load may take minutes
        connections = ConnectionLimiter(settings.client_seconds)
        config = uvicorn.Config(
            make_app(settings),
            http=partial(HttpConnection, connections),  # type: ignore[arg-type]
            backlog=ACCEPTED_AT_ONCE,
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.drain_seconds),
        )
        with _port_errors(settings.host, settings.port):
            listener.listen(_BACKLOG)  # a server that was loading too may have come first
        if not (settings.api_key or is_loopback(settings.host)):
            _log.warning("there is no --api-key, so anyone who can reach this port can use it")
        gc.freeze()  # a full collection would otherwise walk every import, while streams wait
        _UvicornServer(config, connections).run([listener])


class _UvicornServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, connections: ConnectionLimiter) -> None:
        super().__init__(config)
        self._connections = connections

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(self._connections.on_loop_error)
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio set it to ACCEPTED_AT_ONCE
            host, port = listener.getsockname()[:2]
            _log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Draining %d requests", len(self.server_state.tasks))
        await super().shutdown(sockets)


def _exit(*signal_and_frame: object) -> None:
    raise SystemExit(0)


def _bind(host: str, port: int) -> socket.socket:
    with _port_errors(host, port), ExitStack() as on_failure:
        # IPv4 first, so that `localhost` is 127.0.0.1.
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        )
        listener = on_failure.enter_context(socket.socket(family, kind, protocol))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        on_failure.pop_all()
    return listener


@contextmanager
def _port_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host} port {port}: {reason}") from None
