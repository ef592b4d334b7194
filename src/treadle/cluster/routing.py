"""Chooses the replica that most likely holds a request's prefix in its cache."""

import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

# What the APIs put in a prompt, in the order in which templates lay it out.
_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")
_BLOCK = 64  # characters: about a KV page
_MOST_BLOCKS = 2048  # of a request
_REMEMBERED = 1 << 18  # prefixes: about 50 MB
_SLACK = 8  # requests that a replica may have beyond twice the idlest one's, for its cache's sake


class PrefixRouter:
    """Remembers which replicas have seen which prefixes, and how busy each is."""

    def __init__(self, replicas: int) -> None:
        self.load = [0] * replicas  # requests in progress, which the caller counts
        self._last_use = [0] * replicas
        self._holders: OrderedDict[int, tuple[int, ...]] = OrderedDict()  # prefix -> replicas

    def choose(self, prefixes: Sequence[int], among: Sequence[int]) -> int:
        """The replica that has seen the longest prefix, unless it is far busier than another."""
        most = 2 * min(self.load[replica] for replica in among) + _SLACK
        able = best = [replica for replica in among if self.load[replica] <= most]
        for prefix in prefixes:
            best = [each for each in self._holders.get(prefix, ()) if each in able] or best
        chosen = min(best, key=lambda replica: (self.load[replica], self._last_use[replica]))
        self._last_use[chosen] = max(self._last_use) + 1
        for prefix in reversed(prefixes):  # the shortest are shared most, so are forgotten last
            self._holders[prefix] = tuple({*self._holders.pop(prefix, ()), chosen})
        while len(self._holders) > _REMEMBERED:
            self._holders.popitem(last=False)
        return chosen


def prefixes_of(request: Mapping[str, Any]) -> list[int]:
    """Hashes of a request's prompt up to the end of each block and message, shortest first."""
    return list(islice(_prefixes(request), _MOST_BLOCKS))


def _prefixes(request: Mapping[str, Any]) -> Iterator[int]:
    prefix = hash(json.dumps([request.get("model"), request.get("cache_salt")]))
    for part in (part for name in _FIELDS for part in _parts(request.get(name))):
        text = part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
        for start in range(0, len(text), _BLOCK):
            yield (prefix := hash((prefix, text[start : start + _BLOCK])))


def _parts(value: object) -> list[object]:
    if not value:
        return []
    return value if isinstance(value, list) and not isinstance(value[0], int) else [value]
