"""The free list of KV pages."""


class PagePool:
    """Reuses a returned page before a new one, so memory is touched only up to the peak in use."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.peak = 0  # pages from here on have never been handed out
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.size - self.peak + len(self._returned)

    def take(self, count: int) -> tuple[int, ...]:
        reused = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        fresh = range(self.peak, self.peak + count - len(reused))
        self.peak = fresh.stop
        return (*reused, *fresh)

    def give_back(self, pages: tuple[int, ...]) -> None:
        self._returned.extend(reversed(pages))  # they come out again in the order they had
