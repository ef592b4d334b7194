"""A request's way through its conversation and the engine."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import treadle
from treadle.server.asks import Ask, footprint
from treadle.server.errors import ApiError, failed_reply
from treadle.server.hosting import Version
from treadle.server.lanes import on_thread, unless_small
from treadle.server.service import Service

_MOST_AT_ONCE = 256  # deltas
# Sees the model that will answer, and the request with its history, before anything is queued.
Prepare = Callable[[str, treadle.Model, Ask], Awaitable[None]]


class Exchange:
    """Runs at the engine's pace whatever its reader does, so a slow one holds nothing up.

    Replies are numbered by prompt, and then by sample.
    """

    def __init__(self, service: Service, ask: Ask, prepare: Prepare) -> None:
        self._service, self._ask, self._prepare = service, ask, prepare
        self.served = service.host.find(ask.model)
        _check_size(service, ask)
        self._results: dict[int, treadle.Generation] = {}
        self._unread: list[tuple[int, treadle.Delta]] = []
        self._news, self._all_ended = asyncio.Event(), asyncio.Event()
        self._arrived = time.time()
        self._cancel_in_engine: Callable[[], None] | None = None
        self._is_abandoned = self._has_spoken = self._has_backlog = False
        self._error: Exception | None = None
        self._task = asyncio.create_task(self._run())
        service.unqueued.add(self._task)
        service.tasks.add(self._task)
        self._task.add_done_callback(self._on_done)

    @property
    def results(self) -> list[treadle.Generation]:
        return [self._results[index] for index in sorted(self._results)]

    async def take(self) -> list[tuple[int, treadle.Delta]] | None:
        """What has come since the last call: nothing once it is queued, and None at the end."""
        if self._has_backlog:
            await asyncio.sleep(0)  # a backlog must not keep the loop to itself
        elif not self._task.done():
            await self._news.wait()
        self._news.clear()
        if self._error:
            raise self._error
        unread, self._unread = self._unread[:_MOST_AT_ONCE], self._unread[_MOST_AT_ONCE:]
        self._has_backlog = bool(self._unread)
        return None if self._task.done() and not unread else unread

    async def finish(self) -> list[treadle.Generation]:
        try:
            while await self.take() is not None:
                pass
        finally:
            self.abandon()
        return self.results

    def abandon(self, error: ApiError | None = None) -> None:
        """Frees whatever it holds, and gives its reader any `error`."""
        self._is_abandoned, self._error = True, self._error or error
        self._news.set()
        if self._cancel_in_engine:
            self._cancel_in_engine()
        else:
            self._task.cancel()

    async def _run(self) -> None:
        ask, conversations = self._ask, self._service.conversations
        turn = nullcontext() if ask.conversation is None else conversations.turn(ask.conversation)
        try:
            async with turn as conversation:
                if conversation:
                    messages = [*conversation.messages, *ask.messages]
                    ask = replace(ask, messages=messages, size=ask.size + conversation.size)
                with self.served.use() as version:
                    await unless_small(ask.size, ask.refuse_huge, version.model.config.context)
                    await self._prepare(self.served.name, version.model, ask)
                    if ask.generates:
                        await self._generate(version, ask)
                if conversation and ask.generates and not self._is_abandoned:
                    added = self._ask.answered(self._results[0])
                    conversation.extend(added, await unless_small(self._ask.size, footprint, added))
        except Exception as error:
            self._error = error

    async def _generate(self, version: Version, ask: Ask) -> None:
        manager = version.manager
        ids: list[str] = []
        has_left = threading.Event()

        def add() -> list[str]:
            return manager.add_requests(ask.engine_prompts(), cancel=has_left, **options)

        def cancel() -> None:
            has_left.set()
            for request_id in ids:
                manager.cancel_request(request_id)

        # A thread cannot be stopped, so from here on a cancel goes through the engine.
        self._cancel_in_engine = cancel
        options: dict[str, Any] = ask.options | {"streaming": ask.stream, "record_timestamps": True}
        ids += await on_thread(ask.size, add)
        self._service.unqueued.discard(self._task)
        if not ids:  # it was abandoned before it was queued
            return
        for number, request_id in enumerate(ids):
            accept = partial(self._accept, version, number * ask.samples)
            manager.register_result_handler(request_id, accept)
        self._news.set()
        if self._is_abandoned:
            cancel()
        await self._all_ended.wait()
        self._cancel_in_engine = None

    def _accept(self, version: Version, first: int, delta: treadle.Delta) -> None:
        self._unread.append((first + delta.sample, delta))
        if delta.result is None and self._has_spoken:
            self._service.flusher.set_soon(self._news)
            return
        self._news.set()  # the first words and the end never wait
        self._has_spoken = bool(self._has_spoken or delta.text or delta.reasoning)
        if (result := delta.result) is None:
            return
        self._results[first + delta.sample] = result
        self._service.metrics.count_reply(self.served.name, result, self._arrived)
        if result.error:
            error = failed_reply(result.error)
            version.is_suspect |= error.status == 500
            self.abandon(error)
        if len(self._results) == self._ask.replies:
            self._all_ended.set()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._service.unqueued.discard(task)
        self._service.tasks.discard(task)
        self._news.set()


def _check_size(service: Service, ask: Ask) -> None:
    most = service.settings.max_queue_size
    ask.check_replies()
    if len(ask.prompts) > most:
        raise ApiError(f"there are {len(ask.prompts)} prompts, and the queue holds {most}")
    if ask.conversation is not None and ask.replies > 1:
        raise ApiError("a conversation has one history, so n must be 1", param="n")
    if len(service.unqueued) >= most:
        raise treadle.QueueFullError(f"{most} requests are waiting, which is max_queue_size")
