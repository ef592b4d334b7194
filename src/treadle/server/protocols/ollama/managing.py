"""Ollama's routes that change its store: `/api/pull`, and the refusals of the others."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

import treadle
from treadle.server.api import JsonApi, cancel_on_disconnect, json_response
from treadle.server.api_error import ApiError, as_api_error
from treadle.server.protocols.ollama.bodies import ModelName, NamingBody
from treadle.server.protocols.ollama.replies import NDJSON, line

MAX_PULLS = 4  # at once
_REPORT_SECONDS = 0.25
_READ_ONLY = "Ollama's store is only read"
_CREATE = f"{_READ_ONLY}: create the model with Ollama itself, or serve a file with -m"
_NOT_OFFERED = {
    "POST /api/create": _CREATE,
    "POST /api/blobs/{digest}": _CREATE,
    "POST /api/copy": f"{_READ_ONLY}: give a model another name with --name",
    "POST /api/push": "the server uploads nothing",
    "DELETE /api/delete": "no request deletes a model: use `treadle rm`, or Ollama itself",
}


class OllamaPullRequest(NamingBody):
    model: ModelName
    stream: bool = True


def add_routes(app: JsonApi) -> None:
    # Downloads have threads of their own, so that no request's tokenising waits for one.
    threads, free = ThreadPoolExecutor(MAX_PULLS, "treadle-pull"), threading.Semaphore(MAX_PULLS)

    @app.post_json("/api/pull")
    async def ollama_pull(body: OllamaPullRequest) -> Response:
        """Downloads or updates a model from the Hugging Face hub."""
        return _PullResponse(body, threads, free)

    for route, reason in _NOT_OFFERED.items():
        method, path = route.split()
        app.add_route(path, partial(_refuse, reason), [method], include_in_schema=False)


async def _refuse(reason: str, request: object) -> Response:
    raise ApiError(f"this route is not offered, as {reason}", 501)


class _PullResponse(Response):
    """Sending it runs the download. That stops when the client leaves, and the next resumes it."""

    def __init__(
        self, body: OllamaPullRequest, threads: ThreadPoolExecutor, free: threading.Semaphore
    ) -> None:
        super().__init__()
        self._body, self._threads, self._free = body, threads, free
        self._status: dict[str, Any] = {"status": "pulling manifest"}
        self._has_begun = self._has_ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await cancel_on_disconnect(receive, self._follow(send))
            error = None
        except asyncio.CancelledError:  # the time to drain has run out
            error = ApiError("the server is shutting down", 503)
        except Exception as cause:
            error = as_api_error(cause)
        finally:
            self._has_ended = True
        last = error.for_ollama() if error else {"status": "success"}
        if self._has_begun or (self._body.stream and not error):
            await self._send(send, last, is_last=True)
        else:
            await (error.response(scope) if error else json_response(last))(scope, receive, send)

    async def _follow(self, send: Send) -> None:
        if not self._free.acquire(blocking=False):
            raise ApiError(f"{MAX_PULLS} models are being pulled, which is the limit", 429)
        work = self._threads.submit(treadle.pull, self._body.model, self._report)
        work.add_done_callback(lambda _: self._free.release())
        pulling = asyncio.wrap_future(work)
        try:
            while not pulling.done():
                await asyncio.wait([pulling], timeout=_REPORT_SECONDS)
                if self._body.stream and not (pulling.done() and pulling.exception()):
                    await self._send(send, self._status)
            pulling.result()
        finally:
            pulling.cancel()

    def _report(self, stage: str, done: int, total: int) -> None:
        """Runs on the download's thread. All the files are one layer, known by the model's name."""
        if self._has_ended:
            raise ApiError("the client left", 499)
        name = self._body.model
        counts = {"total": total, "completed": done}
        self._status = {"status": f"pulling {name}", "digest": name, **counts}

    async def _send(self, send: Send, status: dict[str, Any], *, is_last: bool = False) -> None:
        if not self._has_begun:
            self._has_begun = True
            headers = [(b"content-type", NDJSON.encode()), (b"x-accel-buffering", b"no")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        data = line(status).encode()
        await send({"type": "http.response.body", "body": data, "more_body": not is_last})
