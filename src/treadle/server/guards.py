"""Who may reach the server: hosts, web origins and the API key."""

import hashlib
import hmac
import ipaddress
from socket import gethostname
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.server.errors import ApiError
from treadle.server.settings import ServerSettings

_DOCKER_HOST = "host.docker.internal"


class Guards:
    """ASGI middleware. A request that passes reaches the app untouched."""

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
            and not self._is_near(scope, name)
        ):
            return (
                "reloading and the engine's view need --api-key where others can reach the server"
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
        """No web page can have another's address for its name."""
        is_address = not self._is_local and _address(name) is not None
        return is_address or name in self._hosts or is_loopback(name)

    def _is_near(self, scope: Scope, name: str) -> bool:
        """A container's port or a proxy can make any client seem to be on loopback."""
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


def owner_of(scope: Scope, settings: ServerSettings) -> bytes:
    """Stands for a request's API key. A server without one takes any, and tells them apart."""
    key = b"" if settings.api_key else next(filter(None, _offered_keys(scope)), b"")
    return hashlib.sha256(key).digest()


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _host_name(host: str) -> str:
    """Without its port or brackets."""
    try:
        return urlsplit(f"//{host}").hostname or host
    except ValueError:
        return host


def _is_open(path: str) -> bool:
    return path in ("/", "/health") or path.startswith("/page/")


def _is_for_operators(path: str) -> bool:
    """Wherever the app is mounted."""
    return "/admin/reload" in path or "/engine/view" in path


def _has_key(scope: Scope, key: bytes) -> bool:
    return any(hmac.compare_digest(each, key) for each in _offered_keys(scope))


def _offered_keys(scope: Scope) -> tuple[bytes, bytes]:
    headers: dict[bytes, bytes] = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
