"""Sends an exchange's replies to a client, whole or as server-sent events, while it listens."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from itertools import starmap

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

import treadle
from treadle.server.access_log import note
from treadle.server.api import sized_response
from treadle.server.asks import Ask
from treadle.server.errors import ApiError, as_api_error
from treadle.server.exchanges import Exchange
from treadle.server.intake import departure
from treadle.server.lanes import unless_small
from treadle.server.service import Service
from treadle.server.writer import Writer

_LAST_WORDS_SECONDS = 0.05
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # asks nginx not to hold events back
]


class Answer(Response):
    """The status waits until the request is queued, so that a bad one still gets its 4xx."""

    def __init__(self, service: Service, ask: Ask, writer: Writer) -> None:
        super().__init__()
        self._service, self._ask, self._writer = service, ask, writer
        self._has_begun = self._is_sending = False
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._service, self._ask, self._writer.prepare)
        working = asyncio.create_task(self._answer(exchange, scope, receive, send))
        leaving = asyncio.create_task(departure(receive))
        try:
            while not (working.done() or leaving.done()):
                await asyncio.wait(
                    (working, leaving),
                    timeout=await self._keep_alive(send) if self._ask.stream else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
            if working.done():
                working.result()
            else:
                note(scope, finish="cancelled")
        except asyncio.CancelledError:  # the time to drain has run out
            exchange.abandon(ApiError("the server is shutting down", 503))
            await asyncio.wait([working], timeout=_LAST_WORDS_SECONDS)
        finally:
            exchange.abandon()
            working.cancel()
            leaving.cancel()
            note(scope, model=exchange.served.name)

    async def _answer(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._ask.stream:
                await self._stream(exchange, send)
            else:
                results = await exchange.finish()
                whole = partial(self._writer.whole, results)
                response = await sized_response(self._writer.size(results), whole)
                await response(scope, receive, send)
        except OSError:  # how some ASGI servers say that the client has left
            note(scope, finish="cancelled")
        except Exception as cause:
            error = as_api_error(cause)
            note(scope, finish="error")
            if self._has_begun:
                await self._send(send, self._writer.fail(error), more=False)
            else:
                await error.response(scope)(scope, receive, send)
        else:
            _note_results(scope, exchange.results, self._ask.samples)

    async def _stream(self, exchange: Exchange, send: Send) -> None:
        deltas, writer = await exchange.take(), self._writer
        text = await self._spelled([], writer.begin)
        while deltas is not None:
            if ended := [delta.result for _, delta in deltas if delta.result]:
                text += await self._spelled(ended, self._write, deltas)
            else:
                text += self._write(deltas)
            if text:
                await self._send(send, text)
            text, deltas = "", await exchange.take()
        text += await self._spelled(exchange.results, writer.end, exchange.results)
        await self._send(send, text, more=False)

    def _write(self, deltas: list[tuple[int, treadle.Delta]]) -> str:
        """There are several when the reader lags."""
        return "".join(starmap(self._writer.write, deltas))

    async def _spelled(
        self, results: list[treadle.Generation], write: Callable[..., str], *arguments: object
    ) -> str:
        """Events that may repeat the request or whole replies. No keep-alive comes between."""
        self._is_sending = True
        text = await unless_small(self._writer.size(results), write, *arguments)
        self._is_sending = False
        return text

    async def _keep_alive(self, send: Send) -> float:
        """Sends one if it is due, and gives the seconds until the next may be."""
        seconds = self._service.settings.keep_alive_seconds
        if (left := self._last_sent + seconds - time.monotonic()) > 0:
            return left
        if not self._is_sending:
            await self._send(send, self._writer.keep_alive())
        return seconds

    async def _send(self, send: Send, text: str, *, more: bool = True) -> None:
        self._is_sending = True
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        self._is_sending, self._last_sent = not more, time.monotonic()


def _note_results(scope: Scope, results: list[treadle.Generation], samples: int) -> None:
    if results:
        note(
            scope,
            finish=",".join(sorted({out.finish_reason for out in results})),
            prompt=sum(out.prompt_tokens for out in results[::samples]),
            cached=sum(out.cached_tokens for out in results[::samples]),
            output=sum(len(out.token_ids) for out in results),
            first_token=f"{results[0].timings.time_to_first_token:.3f}s",
        )
