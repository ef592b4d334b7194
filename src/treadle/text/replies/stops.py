"""Ends a text before the first stop string, as the text arrives."""

from collections.abc import Sequence

from treadle.errors import InputError
from treadle.text.checks import checked_text


class StopScanner:
    def __init__(self, stop: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(checked_text(text, "a stop string") for text in self._stops):
            raise InputError("a stop string cannot be empty")
        self._initials = {text[0] for text in self._stops}
        self._held = ""  # text that may turn out to begin a stop string

    def push(self, new: str) -> str:
        """The text that is now certain to come before any stop string."""
        if self.found:
            return ""
        text, self._held = self._held + new, ""
        if self._initials.isdisjoint(text):
            return text
        if starts := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.found = min(starts)
            return text[:start]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text

    def flush(self) -> str:
        """The text that was kept back, now that nothing follows it."""
        held, self._held = self._held, ""
        return held
