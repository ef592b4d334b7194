"""What every request passes through: the access log, access control and the budget for bodies."""

import hmac
import ipaddress
import logging
import secrets
import time
from socket import gethostname
from urllib.parse import quote, urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.server.api_error import ApiError
from treadle.server.metrics import ServerMetrics
from treadle.server.settings import MAX_BODIES, ServerSettings
from treadle.server.thread_pools import SMALL_BYTES

_DOCKER_HOST = "host.docker.internal"
_log = logging.getLogger("treadle.server")
_CLIENT_LEFT = 499  # as in nginx
# Polled, and so logged only when they fail.
_ROUTINE = ("/health", "/metrics", "/engine/view", "/page/", "/markdown", "/v1/models")
_FOR_OPERATORS = ("/admin/reload", "/admin/adapters", "/engine/view", "/api/pull")


class AccessLogMiddleware:
    """Logs one line for each request, never with its text, and counts it in the metrics."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), _CLIENT_LEFT
        request_id = f"req_{secrets.token_hex(8)}".encode()
        facts = scope["treadle.log"] = {"id": request_id.decode()}

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                names = [(b"x-request-id", request_id), (b"request-id", request_id)]
                message["headers"] = [*message.get("headers", ()), *names]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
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
                " ".join(f"{name}={value}" for name, value in facts.items()),
            )


def add_to_log(scope: Scope, **facts: object) -> None:
    """Adds `name=value` pairs to the request's line in the access log."""
    scope["treadle.log"].update(facts)


class AccessControlMiddleware:
    """Checks a request's Host header, web origin and API key, and answers CORS preflights."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._key = settings.api_key.strip().encode() if settings.api_key else None
        self._origins = {origin.lower().rstrip("/") for origin in settings.allowed_origins}
        self._hosts = {_host_name(host) for host in settings.allowed_hosts}
        self._is_local = is_loopback(settings.host)
        # A web page can point its own name at this server, and only the Host header gives it
        # away. Beyond loopback, where names are many, a key keeps such a page out instead.
        self._checks_host = "*" not in self._hosts and bool(
            self._hosts or self._is_local or not self._key
        )
        if not self._is_local:
            self._hosts |= {_DOCKER_HOST, _host_name(settings.host), _host_name(gethostname())}
        self._inner: ASGIApp = self._check_key
        if self._origins:  # before the key, which a preflight does not carry
            self._inner = CORSMiddleware(
                self._check_key,
                allow_origins=sorted(self._origins),
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "X-Request-Id"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif refusal := self._refusal(scope):
            await ApiError(refusal, 403).response(scope)(scope, receive, send)
        else:
            await self._inner(scope, receive, send)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        name = _host_name(host)
        if self._checks_host and not self._is_our_name(name):
            return f"the host {name!r:.100} is not allowed: see --allow-host"
        if (
            self._key is None
            and _is_for_operators(scope["path"])
            and not self._is_from_this_machine(scope, name)
        ):
            return (
                "pulling, reloading and the engine's view need --api-key "
                "where others can reach the server"
            )
        if "*" in self._origins or origin in (*self._origins, f"http://{host}", f"https://{host}"):
            return None
        if origin:
            return f"the web origin {origin!r:.100} is not allowed: see --allow-origin"
        # Images and links carry no Origin. A link to the page is harmless.
        if headers.get("sec-fetch-site") in ("cross-site", "same-site") and scope["path"] != "/":
            return "requests from other web sites are not allowed: see --allow-origin"
        return None

    def _is_our_name(self, name: str) -> bool:
        """An IP address is safe, since no web page can point one at this server."""
        is_address = not self._is_local and _address(name) is not None
        return is_address or name in self._hosts or is_loopback(name)

    def _is_from_this_machine(self, scope: Scope, name: str) -> bool:
        """The peer alone cannot tell: a container's port or a proxy makes any client seem local."""
        peer = _address((scope.get("client") or [""])[0])
        return self._is_local and is_loopback(name) and (peer is None or peer.is_loopback)

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._key is None or _is_open(scope["path"]) or _has_key(scope, self._key):
            await self._app(scope, receive, send)
            return
        message = "the API key is missing or wrong: send it as a Bearer token or in X-Api-Key"
        await ApiError(message, 401, code="invalid_api_key").response(scope)(scope, receive, send)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower().rstrip(".") == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _host_name(host: str) -> str:
    """Strips the port, and an IPv6 address's brackets."""
    try:
        return urlsplit(f"//{host}").hostname or host
    except ValueError:
        return host


def _is_open(path: str) -> bool:
    return path in ("/", "/docs", "/health") or path.startswith(("/page/", "/docs/"))


def _is_for_operators(path: str) -> bool:
    """Matches inside the path, since another program may mount the app under a prefix."""
    return any(each in path for each in _FOR_OPERATORS)


def _has_key(scope: Scope, key: bytes) -> bool:
    return any(hmac.compare_digest(each, key) for each in api_keys(scope))


def api_keys(scope: Scope) -> tuple[bytes, bytes]:
    """The request's Bearer token and its X-Api-Key, either of which may be empty."""
    headers: dict[bytes, bytes] = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")


class BodyBudgetMiddleware:
    """Limits the bytes of all bodies in progress. Each counts until its request ends."""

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
