"""Swagger UI at `/docs`, from installed files. They need no key, and the document does."""

from importlib.resources import files

from fastapi import FastAPI, HTTPException, Response

_OURS = "treadle.server.openapi"
# By name: the package that has a file, its folder there, and its media type.
_FILES = {
    "viewer.html": (_OURS, "", "text/html"),
    "viewer.js": (_OURS, "", "text/javascript"),
    "swagger-ui-bundle.js": ("fastapi_offline", "static", "text/javascript"),
    "swagger-ui.css": ("fastapi_offline", "static", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def add_routes(app: FastAPI) -> None:
    @app.get("/docs/{name}", include_in_schema=False)
    def viewer_file(name: str) -> Response:
        if name not in _FILES:
            raise HTTPException(404)
        package, folder, media_type = _FILES[name]
        data = (files(package) / folder / name).read_bytes()
        return Response(data, headers=_HEADERS, media_type=media_type)

    @app.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
    def viewer() -> Response:
        return viewer_file("viewer.html")
