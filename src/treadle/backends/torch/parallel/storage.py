"""The ranks' caches as one. Its bytes are each rank's in turn."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends import CopyingStorage, Footprint
from treadle.backends.torch.parallel.ranks import Ranks


class ParallelStorage:
    def __init__(self, ranks: Ranks, own: CopyingStorage, sizes: Sequence[Footprint]) -> None:
        self._ranks, self._own = ranks, own
        self._token_bytes = np.array([each.per_cached_token for each in sizes])
        self._state_bytes = np.array([each.per_state for each in sizes])

    def read_tokens(self, pages: Sequence[int], start: int, end: int) -> NDArray[np.uint8]:
        return self._gather("read_tokens", pages, start, end)

    def write_tokens(
        self, pages: Sequence[int], start: int, end: int, data: NDArray[np.uint8]
    ) -> None:
        self._scatter("write_tokens", (pages, start, end), data, self._token_bytes * (end - start))

    def read_state(self, slot: int) -> NDArray[np.uint8] | None:
        return self._gather("read_state", slot) if self._state_bytes.any() else None

    def write_state(self, slot: int, data: NDArray[np.uint8]) -> None:
        self._scatter("write_state", (slot,), data, self._state_bytes)

    def copy_page(self, source: int, target: int, tokens: int) -> None:
        self._repeat("copy_page", source, target, tokens)

    def copy_state(self, source: int, target: int) -> None:
        self._repeat("copy_state", source, target)

    def _repeat(self, method: str, *arguments: int) -> None:
        with self._ranks.together():
            self._ranks.tell("storage", method, *arguments)
            getattr(self._own, method)(*arguments)

    def _gather(self, method: str, *arguments: Any) -> NDArray[np.uint8]:
        with self._ranks.together():
            self._ranks.ask("storage", method, *arguments)
            parts = [getattr(self._own, method)(*arguments), *self._ranks.answers()]
        return np.concatenate(parts)

    def _scatter(
        self, method: str, where: tuple[Any, ...], data: NDArray[np.uint8], sizes: NDArray[np.int64]
    ) -> None:
        own, *others = np.split(data, np.cumsum(sizes)[:-1])
        with self._ranks.together():
            self._ranks.tell_each("storage", [(method, *where, part) for part in others])
            getattr(self._own, method)(*where, own)
