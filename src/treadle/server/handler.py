"""Takes a request through the engine, and sends its replies whole or as a stream.

A protocol supplies the two ends: a `GenerationRequest`, and a `ResponseFormatter` that turns the
engine's deltas and results into its own JSON.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

import treadle
from treadle.server.api import large_json_response, wait_for_disconnect
from treadle.server.api_error import ApiError, as_api_error, failed_reply
from treadle.server.metrics import ServerMetrics
from treadle.server.middleware import add_to_log
from treadle.server.protocols.interface import GenerationRequest, ResponseFormatter
from treadle.server.registry import ModelRegistry
from treadle.server.served_model import LoadedModel
from treadle.server.settings import ServerSettings
from treadle.server.stores import ConversationStore, footprint
from treadle.server.thread_pools import offload, offload_if_large

# A write costs about a tenth of a millisecond, however many tokens are in it.
_PAUSE_PER_STREAM = 0.003  # seconds
_LONGEST_PAUSE = 0.04  # seconds: text still appears to flow
_SHUTDOWN_NOTICE_SECONDS = 0.05
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # asks nginx not to hold events back
]

# The engine's stream, once a request is queued. None if it was refused, or generates nothing.
_Queued = asyncio.Future["treadle.AsyncStream | None"]
_Finished = asyncio.Task[list[treadle.Generation]]


class GenerationHandler:
    """Admits the requests of every protocol, and runs each in a task of its own.

    The task goes at the engine's pace, so a client that reads slowly holds no page, model or
    conversation.
    """

    def __init__(
        self,
        models: ModelRegistry,
        conversations: ConversationStore,
        metrics: ServerMetrics,
        settings: ServerSettings,
    ) -> None:
        self._models, self._conversations, self._metrics = models, conversations, metrics
        self._settings = settings
        self._throttle = _WriteThrottle()
        self._tasks: set[_Finished] = set()  # the loop holds its tasks only weakly
        self._unqueued: set[_Queued] = set()  # waiting for a turn, a load or the tokenizer

    def respond(self, request: GenerationRequest, formatter: ResponseFormatter) -> Response:
        """The response to a request. Sending it runs the request, until its client leaves."""
        pinned = self._models.pinned(request.model)
        if adapter := pinned and pinned.adapter_named(request.model):
            request = replace(request, options={**request.options, "adapter": adapter})
        start = partial(self._start, request, formatter)
        keep_alive = self._settings.keep_alive_seconds
        return _GenerationResponse(start, request, formatter, keep_alive)

    def _start(
        self, request: GenerationRequest, formatter: ResponseFormatter, scope: Scope
    ) -> tuple[_Queued, _Finished]:
        most = self._settings.max_queue_size
        request.check_reply_count()
        if len(request.prompts) > most:
            raise ApiError(f"there are {len(request.prompts)} prompts, and the queue holds {most}")
        if request.conversation is not None and request.reply_count > 1:
            raise ApiError("a conversation has one history, so n must be 1", param="n")
        if len(self._unqueued) >= most:
            raise treadle.QueueFullError(f"{most} requests are waiting, which is max_queue_size")

        queued: _Queued = asyncio.get_running_loop().create_future()
        finished = asyncio.create_task(self._run(request, formatter, queued, scope))
        self._unqueued.add(queued)
        self._tasks.add(finished)
        queued.add_done_callback(self._unqueued.discard)
        finished.add_done_callback(partial(self._forget, queued))
        return queued, finished

    def _forget(self, queued: _Queued, finished: _Finished) -> None:
        self._tasks.discard(finished)
        if not finished.cancelled():
            finished.exception()  # or asyncio would log it, where the client has left
        if not queued.done():
            queued.set_result(None)

    async def _run(
        self,
        request: GenerationRequest,
        formatter: ResponseFormatter,
        queued: _Queued,
        scope: Scope,
    ) -> list[treadle.Generation]:
        """Waits for the request's turn in any conversation, generates, and records the turn."""
        arrived, name = time.time(), request.conversation
        whole = request  # with any history
        async with nullcontext() if name is None else self._conversations.turn(name) as history:
            if history:
                messages = [*history.messages, *request.messages]
                whole = replace(request, messages=messages, size=request.size + history.size)
            async with self._models.use(request.model, request.keep_alive) as lease:
                add_to_log(scope, model=lease.name)
                model, formatter.load_seconds = lease.model, lease.load_seconds
                await offload_if_large(whole.size, whole.check_size, model.config.context)
                if whole.for_model:
                    whole = await offload(whole.size, whole.for_model, model)
                    if adapter := request.options.get("adapter"):
                        whole = replace(whole, options=whole.options | {"adapter": adapter})
                await formatter.prepare(request.options.get("adapter", lease.name), model, whole)
                if not whole.generates:
                    return []
                results = await self._generate(lease.name, lease.version, whole, queued, arrived)
            if history:
                added = request.with_reply(results[0])
                history.extend(added, await offload_if_large(request.size, footprint, added))
        return results

    async def _generate(
        self,
        name: str,
        loaded: LoadedModel,
        request: GenerationRequest,
        queued: _Queued,
        arrived: float,
    ) -> list[treadle.Generation]:
        stream = await loaded.manager.open_stream(
            await offload_if_large(request.size, request.engine_prompts),
            streaming=request.stream,
            in_thread=partial(offload, request.size),
            wake=self._throttle.wake_soon,
            record_timestamps=True,
            **request.options,
        )
        if not queued.done():
            queued.set_result(stream)
        try:
            results = await stream.results()
        except asyncio.CancelledError:
            stream.cancel()
            self._metrics.count_replies(name, await stream.results(), arrived)
            raise
        self._metrics.count_replies(name, results, arrived)
        if message := next((out.error for out in results if out.error), None):
            error = failed_reply(message)
            loaded.is_suspect |= error.status == 500
            raise error
        return results


class _GenerationResponse(Response):
    """Sends a request's replies while it listens for the client's leaving.

    The status waits until the request is queued, so that a bad one still gets its 4xx.
    """

    def __init__(
        self,
        start: Callable[[Scope], tuple[_Queued, _Finished]],
        request: GenerationRequest,
        formatter: ResponseFormatter,
        keep_alive_seconds: float,
    ) -> None:
        super().__init__()
        self._start, self._request, self._formatter = start, request, formatter
        self._keep_alive_seconds = keep_alive_seconds
        self._has_begun = self._is_sending = False
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queued, finished = self._start(scope)
        sending = asyncio.create_task(self._send_replies(queued, finished, scope, receive, send))
        leaving = asyncio.create_task(wait_for_disconnect(receive))
        try:
            while not (sending.done() or leaving.done()):
                await asyncio.wait(
                    (sending, leaving),
                    timeout=await self._keep_alive(send) if self._request.stream else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
            if sending.done():
                sending.result()
            else:
                sending.cancel()
                add_to_log(scope, finish="cancelled")
            if finished.cancel():  # the request ends only when the engine has let go of it
                await asyncio.wait([finished])
        except asyncio.CancelledError:  # the time to drain has run out
            if sending.cancel():
                error = ApiError("the server is shutting down", 503)
                notice = asyncio.create_task(self._send_error(error, scope, receive, send))
                await asyncio.wait([notice], timeout=_SHUTDOWN_NOTICE_SECONDS)
                notice.cancel()
        finally:
            for task in (sending, leaving, finished):
                task.cancel()

    async def _send_replies(
        self, queued: _Queued, finished: _Finished, scope: Scope, receive: Receive, send: Send
    ) -> None:
        formatter = self._formatter
        try:
            if self._request.stream:
                await self._stream(await queued, finished, send)
            else:
                results = await asyncio.shield(finished)
                size = formatter.estimated_bytes(results)
                response = await large_json_response(size, partial(formatter.response, results))
                await response(scope, receive, send)
        except OSError:  # how some ASGI servers say that the client has left
            add_to_log(scope, finish="cancelled")
        except Exception as cause:
            await self._send_error(as_api_error(cause), scope, receive, send)
        else:
            _log_results(scope, finished.result(), self._request.samples)

    async def _stream(
        self, stream: "treadle.AsyncStream | None", finished: _Finished, send: Send
    ) -> None:
        formatter = self._formatter
        if stream is None:
            finished.result()  # raises whatever kept it out of the queue
        text, unfinished = await self._format([], formatter.stream_start), self._request.reply_count
        while stream and unfinished:
            if text:
                await self._send(send, text)
            deltas = await stream.read()
            ended = [delta.result for _, delta in deltas if delta.result]
            if not ended:
                text = self._format_deltas(deltas)
            elif any(out.error for out in ended):
                break  # `finished` raises it
            else:
                text = await self._format(ended, self._format_deltas, deltas)
                unfinished -= len(ended)
        results = await asyncio.shield(finished)
        text += await self._format(results, formatter.stream_end, results)
        await self._send(send, text, is_last=True)

    def _format_deltas(self, deltas: list[tuple[int, treadle.Delta]]) -> str:
        return "".join(starmap(self._formatter.stream_delta, deltas))

    async def _format(
        self, results: list[treadle.Generation], make_events: Callable[..., str], *arguments: Any
    ) -> str:
        """Makes events that may repeat the request or whole replies, and so may be large."""
        self._is_sending = True  # a keep-alive would take a sequence number out of order
        size = self._formatter.estimated_bytes(results)
        text = await offload_if_large(size, make_events, *arguments)
        self._is_sending = bool(text)  # until `_send` has sent it
        return text

    async def _keep_alive(self, send: Send) -> float:
        """Sends a keep-alive if one is due, and gives the seconds until the next may be."""
        seconds = self._keep_alive_seconds
        if (left := self._last_sent + seconds - time.monotonic()) > 0:
            return left
        if not self._is_sending:
            await self._send(send, self._formatter.keep_alive())
        return seconds

    async def _send_error(
        self, error: ApiError, scope: Scope, receive: Receive, send: Send
    ) -> None:
        add_to_log(scope, finish="error")
        if self._has_begun:
            await self._send(send, self._formatter.stream_error(error), is_last=True)
        else:
            await error.response(scope)(scope, receive, send)

    async def _send(self, send: Send, text: str, *, is_last: bool = False) -> None:
        self._is_sending = True
        if not self._has_begun:
            self._has_begun = True
            headers = [(b"content-type", self._formatter.stream_media_type), *_STREAM_HEADERS]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
        self._is_sending, self._last_sent = is_last, time.monotonic()


class _WriteThrottle:
    """Spaces out the writes of many streams, which would otherwise take a core from the kernels.

    It delays nothing where a step of the engine takes longer than its pause.
    """

    def __init__(self) -> None:
        self._due: set[asyncio.Event] = set()
        self._earliest = 0.0

    def wake_soon(self, reader: asyncio.Event) -> None:
        if not self._due:
            asyncio.get_running_loop().call_at(self._earliest, self._wake_all)
        self._due.add(reader)

    def _wake_all(self) -> None:
        pause = min(len(self._due) * _PAUSE_PER_STREAM, _LONGEST_PAUSE)
        self._earliest = asyncio.get_running_loop().time() + pause
        while self._due:
            self._due.pop().set()


def _log_results(scope: Scope, results: list[treadle.Generation], samples: int) -> None:
    if results:
        add_to_log(
            scope,
            finish=",".join(sorted({out.finish_reason for out in results})),
            prompt=sum(out.prompt_tokens for out in results[::samples]),
            cached=sum(out.cached_tokens for out in results[::samples]),
            output=sum(len(out.token_ids) for out in results),
            first_token=f"{results[0].timings.time_to_first_token:.3f}s",
        )
