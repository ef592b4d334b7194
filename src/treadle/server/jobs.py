"""The one form of request that all protocols become, and its way through the engine."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import treadle
from treadle.server.conversations import Conversations, Message
from treadle.server.errors import ApiError
from treadle.server.hosting import Host, Version
from treadle.server.metrics import Metrics
from treadle.server.settings import MAX_IMAGES, MAX_REPLIES, ServerSettings


@dataclass(frozen=True, kw_only=True)
class Ask:
    """Either raw `prompts` or `messages`, all rebuilt from known fields."""

    model: str | None = None
    prompts: Sequence[str | list[int]] = ()
    messages: Sequence[Message] = ()
    instructions: str | None = None  # a system message, which no conversation keeps
    conversation: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # `treadle.GenerationOptions`
    stream: bool = False
    generates: bool = True  # or else it is only prepared

    @property
    def samples(self) -> int:
        return int(self.options.get("n") or 1)

    def engine_prompts(self) -> list[Any]:
        if self.prompts:
            return list(self.prompts)
        if not self.messages:
            raise ApiError("there are no messages: a chat needs at least one")
        parts = [p for m in self.messages if isinstance(m["content"], list) for p in m["content"]]
        if (images := sum(part["type"] == "image" for part in parts)) > MAX_IMAGES:
            raise ApiError(f"there are {images} images, and the limit is {MAX_IMAGES}")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [[*system, *self.messages]]


# Sees the model that will answer, and the request with its history, before anything is queued.
Prepare = Callable[[str, treadle.Model, Ask], Awaitable[None]]


class Service:
    """What all requests share."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.host = Host(settings)
        self.metrics = Metrics(self.host)
        self.conversations = Conversations(settings)
        self.unqueued: set[Job] = set()  # waiting for their turn or for the tokenizer
        self.tasks: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


class Job:
    """Runs at the engine's pace whatever its reader does, so a slow one holds nothing up.

    Replies are numbered by prompt, and then by sample.
    """

    def __init__(self, service: Service, ask: Ask, prepare: Prepare | None = None) -> None:
        self._service, self._ask, self._prepare = service, ask, prepare
        self.served = service.host.find(ask.model)
        self._replies = max(len(ask.prompts), 1) * ask.samples
        _check_size(service, ask, self._replies)
        self._results: dict[int, treadle.Generation] = {}
        self._unread: list[tuple[int, treadle.Delta]] = []
        self._news, self._all_ended = asyncio.Event(), asyncio.Event()
        self._arrived = time.time()
        self._cancel_in_engine: Callable[[], None] | None = None
        self._is_abandoned = False
        self._error: Exception | None = None
        self._task = asyncio.create_task(self._run())
        service.unqueued.add(self)
        service.tasks.add(self._task)
        self._task.add_done_callback(self._on_done)

    @property
    def results(self) -> list[treadle.Generation]:
        return [self._results[index] for index in sorted(self._results)]

    async def take(self) -> list[tuple[int, treadle.Delta]] | None:
        """All that has come since the last call: nothing once it is queued, and None at the end."""
        if not self._task.done():
            await self._news.wait()
            self._news.clear()
        if self._error:
            raise self._error
        unread, self._unread = self._unread, []
        return None if self._task.done() and not unread else unread

    async def finish(self) -> list[treadle.Generation]:
        try:
            while await self.take() is not None:
                pass
        finally:
            self.abandon()
        return self.results

    def abandon(self) -> None:
        """Frees whatever it holds. After the end this does nothing."""
        self._is_abandoned = True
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
                    ask = replace(ask, messages=[*conversation.messages, *ask.messages])
                with self.served.use() as version:
                    if self._prepare:
                        await self._prepare(self.served.name, version.model, ask)
                    if ask.generates:
                        await self._generate(version, ask)
                if conversation and ask.generates and not self._is_abandoned:
                    conversation.extend(_with_reply(self._ask, self._results[0]))
        except Exception as error:
            self._error = error

    async def _generate(self, version: Version, ask: Ask) -> None:
        manager = version.manager
        ids: list[str] = []

        def cancel() -> None:
            for request_id in ids:
                manager.cancel_request(request_id)

        # A thread cannot be stopped, so from here on a cancel goes through the engine.
        self._cancel_in_engine = cancel
        options = ask.options | {"streaming": ask.stream, "record_timestamps": True}
        ids += await asyncio.to_thread(manager.add_requests, ask.engine_prompts(), **options)
        self._service.unqueued.discard(self)
        for number, request_id in enumerate(ids):
            manager.register_result_handler(request_id, partial(self._accept, number * ask.samples))
        self._news.set()
        if self._is_abandoned:
            cancel()
        await self._all_ended.wait()
        self._cancel_in_engine = None

    def _accept(self, first: int, delta: treadle.Delta) -> None:
        self._unread.append((first + delta.sample, delta))
        self._news.set()
        if (result := delta.result) is None:
            return
        self._results[first + delta.sample] = result
        self._service.metrics.count_reply(self.served.name, result, self._arrived)
        if result.error and not self._error:
            self._error = ApiError(result.error, 500)
            self.abandon()
        if len(self._results) == self._replies:
            self._all_ended.set()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._service.unqueued.discard(self)
        self._service.tasks.discard(task)
        self._news.set()


def assistant_message(out: treadle.Generation) -> Message:
    extras = {"reasoning_content": out.reasoning, "tool_calls": out.tool_calls}
    return {"role": "assistant", "content": out.text, **{k: v for k, v in extras.items() if v}}


def _with_reply(ask: Ask, out: treadle.Generation) -> list[Message]:
    reply = assistant_message(out)
    if not ask.options.get("continue_final_message"):
        return [*ask.messages, reply]
    begun = ask.messages[-1]["content"]
    parts = [{"type": "text", "text": begun}] if isinstance(begun, str) else begun
    content = [*parts, {"type": "text", "text": out.text}]
    return [*ask.messages[:-1], ask.messages[-1] | reply | {"content": content}]


def _check_size(service: Service, ask: Ask, replies: int) -> None:
    most = service.settings.max_queue_size
    if replies > MAX_REPLIES:
        raise ApiError(
            f"the prompts times n make {replies} replies, and the limit is {MAX_REPLIES}"
        )
    if len(ask.prompts) > most:
        raise ApiError(f"there are {len(ask.prompts)} prompts, and the queue holds {most}")
    if ask.conversation is not None and replies > 1:
        raise ApiError("a conversation has one history, so n must be 1", param="n")
    if len(service.unqueued) >= most:
        raise treadle.QueueFullError(f"{most} requests are waiting, which is max_queue_size")
