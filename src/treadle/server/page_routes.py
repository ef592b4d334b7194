"""The page's files, and the view of the engine that it draws."""

import json
from collections.abc import Callable
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

import treadle

_FOLDER = Path(__file__).with_name("page")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Even if a model's text did become markup, it could run nothing and reach no other host.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # modules of two versions must not meet after an upgrade
}


def routes(find_model: Callable[[str | None], treadle.Model]) -> APIRouter:
    """`/` and `/page/*` are the same for everyone. `/engine/view` is for holders of the API key."""
    router = APIRouter()
    # A client's name is only ever a key of this, never a path.
    files = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}

    @router.api_route("/page/{name}", methods=["GET", "HEAD"], include_in_schema=False)
    def page_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404, f"the page has no file {name!r}")
        path = files[name]
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    @router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    def page() -> Response:
        return page_file("index.html")

    @router.get("/engine/view")
    def engine_view(model: str | None = None) -> Response:
        """The page pool, the running requests and the latest steps, without any text."""
        body = json.dumps(find_model(model).view(), default=vars, separators=(",", ":"))
        return Response(body, headers={"Cache-Control": "no-store"}, media_type="application/json")

    return router
