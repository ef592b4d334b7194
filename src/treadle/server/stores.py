"""What the server keeps between requests, in memory: conversations and stored responses."""

import asyncio
import secrets
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import chain
from sys import getsizeof
from typing import Any, Generic, NamedTuple, TypeVar

from treadle.server.api_error import ApiError
from treadle.server.protocols.interface import Message
from treadle.server.settings import MAX_CONVERSATION_BYTES

_T = TypeVar("_T")
_LEAST_BYTES = 2**10  # that an entry counts for, with its id and its key's own table
JsonObject = dict[str, Any]


@dataclass(eq=False)
class Conversation:
    """A history that the server keeps by id. It holds messages, and never pages."""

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
    """Keeps each conversation until it has been idle for `idle_seconds` of the loop's clock."""

    def __init__(self, most: int, idle_seconds: float) -> None:
        self._most, self._seconds = most, idle_seconds
        self._kept: dict[str, Conversation] = {}

    def add(self, conversation: Conversation) -> None:
        if len(self._kept) >= self._most:
            raise ApiError(f"there are {self._most} conversations already: delete one", 429)
        self._check_room()
        self._kept[conversation.id] = conversation
        self._restart_timer(conversation)

    def holds(self, conversation_id: str) -> bool:
        return conversation_id in self._kept

    def find(self, conversation_id: str) -> Conversation:
        if conversation_id not in self._kept:
            message = f"there is no conversation {conversation_id!r:.80}: it may have expired"
            raise ApiError(message, 404, code="conversation_not_found", param="conversation")
        return self._kept[conversation_id]

    def delete(self, conversation_id: str) -> None:
        """A running turn finishes, and those that wait fail."""
        conversation = self._kept.pop(self.find(conversation_id).id)
        self._restart_timer(conversation)

    @asynccontextmanager
    async def turn(self, conversation_id: str) -> AsyncIterator[Conversation]:
        """Waits for the earlier turns, and keeps later ones waiting to the end of the block."""
        conversation = self.find(conversation_id)
        conversation.turns += 1
        self._restart_timer(conversation)
        try:
            async with conversation.lock:
                self._check_room()
                yield self.find(conversation_id)
        finally:
            conversation.turns -= 1
            self._restart_timer(conversation)

    def _check_room(self) -> None:
        if sum(each.size for each in self._kept.values()) > MAX_CONVERSATION_BYTES:
            raise ApiError("the conversations fill the memory that they may use: delete one", 429)

    def _restart_timer(self, conversation: Conversation) -> None:
        if conversation.expiry:
            conversation.expiry.cancel()
        if conversation.id in self._kept and not conversation.turns:
            loop = asyncio.get_running_loop()
            conversation.expiry = loop.call_later(self._seconds, self.delete, conversation.id)


class StoredResponse(NamedTuple):
    response: JsonObject
    messages: list[Message]  # its history, its input and its reply, without the instructions


class _FairLruCache(Generic[_T]):
    """When it is full, the owner who holds the most loses what it has used least recently."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._total = capacity, 0
        self._entries: dict[bytes, OrderedDict[str, tuple[_T, int]]] = {}
        self._held: Counter[bytes] = Counter()
        self._lock = threading.RLock()

    def put(self, owner: bytes, name: str, value: _T) -> bool:
        if (size := footprint(value) + _LEAST_BYTES) > self._capacity:
            return False
        with self._lock:
            while self._total + size > self._capacity:
                largest = max(self._held, key=self._held.__getitem__)
                self.remove(largest, next(iter(self._entries[largest])))
            self._entries.setdefault(owner, OrderedDict())[name] = value, size
            self._held[owner] += size
            self._total += size
        return True

    def get(self, owner: bytes, name: str) -> tuple[_T, int] | None:
        """Gives a value with its size in bytes, and marks it as used."""
        with self._lock:
            if name not in self._entries.get(owner, ()):
                return None
            self._entries[owner].move_to_end(name)
            return self._entries[owner][name]

    def remove(self, owner: bytes, name: str) -> None:
        with self._lock:
            if name in self._entries.get(owner, ()):
                _, size = self._entries[owner].pop(name)
                self._held[owner] -= size
                self._total -= size
                if not self._entries[owner]:
                    del self._entries[owner], self._held[owner]

    def holds(self, name: str) -> bool:
        with self._lock:
            return any(name in entries for entries in self._entries.values())


class ResponseStore:
    """Responses that later requests can name, apart for each API key.

    Output items have room of their own: they are small, and every later turn may name them.
    """

    def __init__(self, capacity: int) -> None:
        self.responses: _FairLruCache[StoredResponse] = _FairLruCache(capacity // 2)
        self.items: _FairLruCache[JsonObject] = _FairLruCache(capacity // 2)

    def holds(self, name: str) -> bool:
        """Whether any API key owns a response or an item with this id."""
        return self.responses.holds(name) or self.items.holds(name)


@dataclass
class ResponseStoreView:
    """The part of a store that one request's API key owns. Any thread may use it."""

    store: ResponseStore
    owner: bytes
    bytes_read: int = 0  # about the bytes that have been looked up

    def keep(self, response: JsonObject, messages: list[Message]) -> bool:
        """Stores a response with its history. False if it is too large."""
        for item in response["output"]:
            self.store.items.put(self.owner, item["id"], _without_logprobs(item))
        return self.store.responses.put(
            self.owner, response["id"], StoredResponse(response, messages)
        )

    def response(self, response_id: str, param: str | None = None) -> StoredResponse:
        return self._read(self.store.responses, "response", response_id, param)

    def item(self, item_id: str) -> JsonObject:
        return self._read(self.store.items, "item", item_id, "input")

    def delete(self, response_id: str) -> None:
        for item in self.response(response_id).response["output"]:
            self.store.items.remove(self.owner, item["id"])
        self.store.responses.remove(self.owner, response_id)

    def _read(self, cache: _FairLruCache[_T], kind: str, name: str, param: str | None) -> _T:
        if found := cache.get(self.owner, name):
            self.bytes_read += found[1]
            return found[0]
        code = "previous_response" if param == "previous_response_id" else kind
        raise ApiError(
            f"there is no stored {kind} {name!r:.80} for this API key: a server keeps the latest "
            "until it stops. Send the whole history instead, with store: false",
            404,
            code=f"{code}_not_found",
            param=param,
        )


def _without_logprobs(item: JsonObject) -> JsonObject:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


def footprint(value: object) -> int:
    """About the bytes that plain data takes in memory."""
    size, unseen = 0, [value]
    for each in unseen:  # which grows as containers are opened
        size += getsizeof(each)
        if isinstance(each, dict):
            unseen += chain(each, each.values())
        elif isinstance(each, (list, tuple)):
            unseen += each
    return size
