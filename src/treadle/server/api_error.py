"""Turns any failure into an HTTP status, and a body in the shape of the client's protocol."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

import treadle

_log = logging.getLogger("treadle.server")
_TOO_LONG = re.compile(r"the context is \d+")
_FOLDERS = re.compile(
    r"""
    (?<![^\s'"`(\[=]) (?:~\w*|\.\.?)? /(?=\S)  # the start of a path
    (?: [^/\n'"]{1,255}  # a folder, whose name may have spaces
        (?<![\s:]) (?<!\ [.~]) (?<!\ \.\.) /  # unless this slash begins another path
    )*
    """,
    re.VERBOSE,
)
_BAD_GRAMMAR = "the reply's grammar cannot be followed"
_CHANGED_FILE = "load the model again"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(treadle.TreadleError):
    """An error that a client may see, with its HTTP status."""

    def __init__(
        self, message: str, status: int = 400, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers: Mapping[str, str] = _HEADERS.get(status, {})

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def for_ollama(self) -> dict[str, Any]:
        # Its clients know a missing model by these words.
        return {
            "error": f"model not found: {self}" if self.code == "model_not_found" else str(self)
        }

    def response(self, scope: Scope) -> Response:
        if _speaks_ollama(scope):
            body = self.for_ollama()
        else:
            body = self.for_anthropic() if _speaks_anthropic(scope) else self.for_openai()
        return Response(json.dumps(body), self.status, self.headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    """Chooses an error's status, and logs what the client must not be told."""
    match error:
        case ApiError():
            return error
        case HTTPException():
            routed = ApiError(error.detail, error.status_code)
            routed.headers = error.headers or {}
            return routed
        case treadle.QueueFullError():
            return ApiError(str(error), 429, code="queue_full")
        case treadle.InputError() if _TOO_LONG.search(str(error)):
            # Clients shorten their history when they read the words at either end.
            message = f"prompt is too long: {error}. It exceeds the context window"
            return ApiError(message, code="context_length_exceeded")
        case treadle.InputError():
            return ApiError(str(error))
        case treadle.ModelError() if _CHANGED_FILE in str(error):
            return _server_error(str(error), 503)
        case treadle.ModelError():  # such as a chat with no template
            return _server_error(str(error), 400)
        case treadle.ResourceError():
            return _server_error(str(error), 503)
        case treadle.TreadleError():
            return _server_error(str(error), 500)
    _log.error("a request failed unexpectedly", exc_info=error)
    return ApiError("the server failed: its log has the cause", 500)


def failed_reply(message: str) -> ApiError:
    """A reply that failed is a 500, unless it reached a fault in the client's own grammar."""
    return ApiError(message) if message.startswith(_BAD_GRAMMAR) else _server_error(message, 500)


def unsupported(param: str, reason: str, unless: str = "") -> ApiError:
    message = f"{param} is not supported{unless}: {reason}"
    return ApiError(message, code="unsupported_parameter", param=param)


def without_paths(message: str) -> str:
    """Cuts each path in a message to its last name, so that clients learn no folders."""
    return _FOLDERS.sub("", message)


def _server_error(message: str, status: int) -> ApiError:
    if (shown := without_paths(message)) != message:
        _log.warning("%s", message)
    return ApiError(shown, status)


def _speaks_ollama(scope: Scope) -> bool:
    path: str = scope["path"]  # with any prefix that the app is mounted under
    return path.removeprefix(scope.get("root_path", "")).startswith("/api/")


def _speaks_anthropic(scope: Scope) -> bool:
    path: str = scope["path"]
    return path.startswith("/v1/messages") or b"anthropic-version" in dict(scope["headers"])
