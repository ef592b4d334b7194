"""Takes a request to embed or to rerank through the engine, until its client leaves."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

import treadle
from treadle.server.api import cancel_on_disconnect, large_json_response
from treadle.server.api_error import ApiError, as_api_error
from treadle.server.metrics import ServerMetrics
from treadle.server.middleware import add_to_log
from treadle.server.registry import ModelRegistry
from treadle.server.settings import ServerSettings
from treadle.server.thread_pools import offload
from treadle.server.validation import RequestBody

_BYTES_PER_NUMBER = 20  # in JSON


class PoolingBody(RequestBody):
    """What a protocol supplies: a job for its body, and its own JSON for the result."""

    _load_seconds: float = 0.0

    @property
    def load_seconds(self) -> float:
        """For how long the request waited for its model."""
        return self._load_seconds

    def job(self, model: treadle.Model) -> Any:
        raise NotImplementedError

    def reply(
        self, model: str, values: NDArray[np.float32], tokens: int, truncated: set[int]
    ) -> dict[str, Any]:
        raise NotImplementedError


class PoolingHandler:
    """Admits the requests of `/v1/embeddings` and `/v1/rerank`. Each is one job for the engine."""

    def __init__(
        self, models: ModelRegistry, metrics: ServerMetrics, settings: ServerSettings
    ) -> None:
        self._models, self._metrics, self._most = models, metrics, settings.max_queue_size
        self._running = 0

    def respond(self, body: PoolingBody) -> Response:
        """The response to a request. Sending it runs the request."""
        return _DeferredResponse(partial(self._answer, body))

    async def _answer(self, body: PoolingBody, scope: Scope) -> Response:
        if self._running >= self._most:
            raise treadle.QueueFullError(
                f"{self._most} requests are waiting, which is max_queue_size"
            )
        arrived = time.monotonic()
        self._running += 1
        try:
            async with self._models.use(body.model, body.keep_alive) as lease:
                add_to_log(scope, model=lease.name)
                body._load_seconds = lease.load_seconds
                job = await offload(body.size, body.job, lease.model)
                try:
                    values = await job.arun()
                except treadle.TreadleError:
                    lease.version.is_suspect = True
                    raise
        finally:
            self._running -= 1
        self._metrics.count_pooled(lease.name, job.prompt_tokens, time.monotonic() - arrived)
        add_to_log(scope, texts=len(values), prompt=job.prompt_tokens)
        reply = partial(body.reply, lease.name, values, job.prompt_tokens, set(job.truncated))
        return await large_json_response(body.size + values.size * _BYTES_PER_NUMBER, reply)


class _DeferredResponse(Response):
    """Is made as it is sent, when there is a connection to watch."""

    def __init__(self, make: Callable[[Scope], Awaitable[Response]]) -> None:
        super().__init__()
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await cancel_on_disconnect(receive, self._make(scope))
        except asyncio.CancelledError:  # the time to drain has run out
            response = ApiError("the server is shutting down", 503).response(scope)
        except Exception as cause:
            response = as_api_error(cause).response(scope)
        await response(scope, receive, send)
