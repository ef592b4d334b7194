"""The page's files, and the Markdown and the view of the engine that it draws."""

import json
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response

from treadle.server.api import read_body
from treadle.server.markdown_worker import MAX_TEXT_BYTES, MarkdownWorker
from treadle.server.registry import ModelRegistry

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


def add_routes(app: FastAPI, models: ModelRegistry) -> None:
    """`/` and `/page/*` are the same for everyone. The other routes need the API key."""
    # A client's name is only ever a key of this, never a path.
    files = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}
    worker = MarkdownWorker()

    @app.api_route("/page/{name}", methods=["GET", "HEAD"], include_in_schema=False)
    def page_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404, f"the page has no file {name!r}")
        path = files[name]
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    def page() -> Response:
        return page_file("index.html")

    @app.post("/markdown", include_in_schema=False)
    async def markdown(request: Request) -> Response:
        text = (await read_body(request, MAX_TEXT_BYTES)).decode(errors="replace")
        return Response(await worker.parse(text), media_type="application/json")

    @app.get("/engine/view")
    def engine_view(model: str | None = None) -> Response:
        """The page pool, the running requests and the latest steps, without any text."""
        view = models.find(model).current.model.view()
        body = json.dumps(view, default=vars, separators=(",", ":"))
        return Response(body, headers={"Cache-Control": "no-store"}, media_type="application/json")
