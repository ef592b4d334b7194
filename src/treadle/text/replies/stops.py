"""Ends a text before the first stop string, as the text arrives."""

import re
from collections.abc import Mapping, Sequence, Set

# Around a control token's spelling. No decoded text has a lone surrogate.
_OPEN, _CLOSE = "\ud800", "\ud801"


class StopScanner:
    def __init__(self, stop: Sequence[str]) -> None:
        self.found: str | None = None
        self.is_armed = True  # or else a stop string that ends now is ordinary text
        self._stops = [stop] if isinstance(stop, str) else stop
        self._initials = {text[0] for text in self._stops}
        self._held = ""  # text that may turn out to begin a stop string

    def push(self, new: str) -> str:
        """The text that is now certain to come before any stop string."""
        if self.found:
            return ""
        text, seen, self._held = self._held + new, len(self._held), ""
        if self._initials.isdisjoint(text):
            return text
        places = ((text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops)
        if self.is_armed and (starts := [place for place in places if place[0] >= 0]):
            start, self.found = min(starts)
            return text[:start]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text

    def flush(self) -> str:
        """The text that was kept back, now that nothing follows it."""
        held, self._held = self._held, ""
        return held


class ControlStopScanner(StopScanner):
    """Finds the stop strings that spell control tokens, where those very tokens were drawn.

    It sees them even if the text leaves them out. No other stop string can match a part of one.
    """

    def __init__(
        self, stop: Sequence[str], spellings: Mapping[int, str], skipped: Set[int]
    ) -> None:
        """`spellings` has the control tokens that any stop string holds, by id."""
        self.spellings = spellings
        longest_first = sorted(spellings.values(), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)))
        self._shown = {self.mark(s): "" if i in skipped else s for i, s in spellings.items()}
        self._given = {marked: text for text in stop if (marked := self.mark(text)) != text}
        super().__init__(list(self._given))

    def mark(self, text: str) -> str:
        return self._control.sub(rf"{_OPEN}\g<0>{_CLOSE}", text)

    def push(self, new: str) -> str:
        """`new` must be marked if a control token wrote it."""
        text = self._unmark(super().push(new))
        self.found = self.found and self._given.get(self.found, self.found)
        return text

    def flush(self) -> str:
        return self._unmark(super().flush())

    def _unmark(self, text: str) -> str:
        for marked, shown in self._shown.items() if _OPEN in text else ():
            text = text.replace(marked, shown)
        return text
