"""Responses that later requests can name, in memory and apart for each API key."""

import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from treadle.server.asks import Message, footprint
from treadle.server.errors import ApiError

_T = TypeVar("_T")
_LEAST_BYTES = 2**10  # that an entry counts for, with its id and its key's own table
Json = dict[str, Any]


class Stored(NamedTuple):
    response: Json
    messages: list[Message]  # its history, its input and its reply, without the instructions


class _Cache(Generic[_T]):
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
        """A value, and about its bytes."""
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
    """Output items have room of their own: they are small, and every later turn may name them."""

    def __init__(self, capacity: int) -> None:
        self.responses: _Cache[Stored] = _Cache(capacity // 2)
        self.items: _Cache[Json] = _Cache(capacity // 2)

    def holds(self, name: str) -> bool:
        """For any owner."""
        return self.responses.holds(name) or self.items.holds(name)


@dataclass
class Shelf:
    """One request's view of a store: what its key owns. Any thread may use it."""

    store: ResponseStore = ResponseStore(0)  # noqa: RUF009 (it never holds anything)
    owner: bytes = b""
    taken: int = 0  # about the bytes that have been looked up

    def keep(self, response: Json, messages: list[Message]) -> bool:
        """False if it is too large."""
        for item in response["output"]:
            self.store.items.put(self.owner, item["id"], _without_logprobs(item))
        return self.store.responses.put(self.owner, response["id"], Stored(response, messages))

    def response(self, response_id: str, param: str | None = None) -> Stored:
        return self._take(self.store.responses, "response", response_id, param)

    def item(self, item_id: str) -> Json:
        return self._take(self.store.items, "item", item_id, "input")

    def delete(self, response_id: str) -> None:
        for item in self.response(response_id).response["output"]:
            self.store.items.remove(self.owner, item["id"])
        self.store.responses.remove(self.owner, response_id)

    def _take(self, cache: _Cache[_T], kind: str, name: str, param: str | None) -> _T:
        if found := cache.get(self.owner, name):
            self.taken += found[1]
            return found[0]
        code = "previous_response" if param == "previous_response_id" else kind
        raise ApiError(
            f"there is no stored {kind} {name!r:.80} for this API key: a server keeps the latest "
            "until it stops. Send the whole history instead, with store: false",
            404,
            code=f"{code}_not_found",
            param=param,
        )


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
