"""Failures, as each protocol spells them."""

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
_BAD_GRAMMAR = "the reply's grammar cannot be followed"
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
        # Agents shorten their history when they read these words.
        lead = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": f"{lead}{self}"}}

    def response(self, scope: Scope) -> Response:
        body = self.for_anthropic() if _speaks_anthropic(scope) else self.for_openai()
        return Response(json.dumps(body), self.status, self.headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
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
            return ApiError(str(error), code="context_length_exceeded")
        case treadle.InputError() | treadle.ModelError():  # such as a chat with no template
            return ApiError(str(error))
        case treadle.ResourceError():
            return ApiError(str(error), 503)
        case treadle.TreadleError():
            return ApiError(str(error), 500)
    _log.error("a request failed unexpectedly", exc_info=error)
    return ApiError("the server failed: its log has the cause", 500)


def failed_reply(message: str) -> ApiError:
    """Some grammars compile, and show their fault only when a reply reaches it."""
    return ApiError(message, 400 if message.startswith(_BAD_GRAMMAR) else 500)


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(
        f"{param} is not supported: {reason}", code="unsupported_parameter", param=param
    )


def _speaks_anthropic(scope: Scope) -> bool:
    path: str = scope["path"]
    return path.startswith("/v1/messages") or b"anthropic-version" in dict(scope["headers"])
