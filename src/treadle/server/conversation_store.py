"""Histories that the server keeps by id. They hold messages, and never pages."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from treadle.server.asks import Message
from treadle.server.errors import ApiError
from treadle.server.settings import MAX_CONVERSATION_BYTES, ServerSettings


@dataclass(eq=False)
class Conversation:
    metadata: dict[str, str]
    id: str = field(default_factory=lambda: f"conv_{secrets.token_hex(16)}")
    created: int = field(default_factory=lambda: int(time.time()))
    messages: list[Message] = field(default_factory=list)
    size: int = 0  # about its bytes
    turns: int = 0  # running or waiting
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # first come, first served
    expiry: asyncio.TimerHandle | None = None

    def extend(self, messages: Sequence[Message], size: int) -> None:
        self.messages += messages
        self.size += size


class ConversationStore:
    def __init__(self, settings: ServerSettings) -> None:
        self._most, self._seconds = settings.max_conversations, settings.conversation_seconds
        self._kept: dict[str, Conversation] = {}

    def add(self, conversation: Conversation) -> None:
        if len(self._kept) >= self._most:
            raise ApiError(f"there are {self._most} conversations already: delete one", 429)
        self._check_room()
        self._kept[conversation.id] = conversation
        self._restart_clock(conversation)

    def find(self, conversation_id: str) -> Conversation:
        if conversation_id not in self._kept:
            message = f"there is no conversation {conversation_id!r:.80}: it may have expired"
            raise ApiError(message, 404, code="conversation_not_found", param="conversation")
        return self._kept[conversation_id]

    def delete(self, conversation_id: str) -> None:
        """A running turn finishes, and those that wait fail."""
        conversation = self._kept.pop(self.find(conversation_id).id)
        self._restart_clock(conversation)

    @asynccontextmanager
    async def turn(self, conversation_id: str) -> AsyncIterator[Conversation]:
        conversation = self.find(conversation_id)
        conversation.turns += 1
        self._restart_clock(conversation)
        try:
            async with conversation.lock:
                self._check_room()
                yield self.find(conversation_id)
        finally:
            conversation.turns -= 1
            self._restart_clock(conversation)

    def _check_room(self) -> None:
        if sum(each.size for each in self._kept.values()) > MAX_CONVERSATION_BYTES:
            raise ApiError("the conversations fill the memory that they may use: delete one", 429)

    def _restart_clock(self, conversation: Conversation) -> None:
        if conversation.expiry:
            conversation.expiry.cancel()
        if conversation.id in self._kept and not conversation.turns:
            loop = asyncio.get_running_loop()
            conversation.expiry = loop.call_later(self._seconds, self.delete, conversation.id)
