"""Spaces out the writes of many streams, which would otherwise take a core from the kernels."""

import asyncio

# A write costs about a tenth of a millisecond, however many tokens are in it.
_SECONDS_PER_STREAM = 0.003
_LONGEST_SECONDS = 0.04  # text still appears to flow


class Flusher:
    """Where a step takes longer than the pause, it delays nothing."""

    def __init__(self) -> None:
        self._due: set[asyncio.Event] = set()
        self._earliest = 0.0

    def set_soon(self, event: asyncio.Event) -> None:
        if not self._due:
            asyncio.get_running_loop().call_at(self._earliest, self._flush)
        self._due.add(event)

    def _flush(self) -> None:
        pause = min(len(self._due) * _SECONDS_PER_STREAM, _LONGEST_SECONDS)
        self._earliest = asyncio.get_running_loop().time() + pause
        while self._due:
            self._due.pop().set()
