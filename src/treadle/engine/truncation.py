"""Drops a chat's oldest messages, so that the rest fits the context."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.text.checks import fields_of

_Messages = Sequence[Mapping[str, Any]]
_INSTRUCTIONS = ("system", "developer")


def latest_messages(messages: _Messages, fits: Callable[[_Messages], bool]) -> _Messages:
    """The most that `fits`, or else the least that still makes sense.

    System messages and the last user message always stay. Whole turns go first, and then the
    earlier steps of the last turn, so no result of a tool is parted from its call.
    """
    if fits(messages):
        return messages
    roles = [(fields_of(message) or {}).get("role") for message in messages]
    questions = [index for index, role in enumerate(roles) if role == "user"]
    last = questions[-1] if questions else -1
    steps = [index for index in range(last + 1, len(roles)) if roles[index] == "assistant"]
    starts = [0, *questions, *steps]

    def beginning_at(start: int) -> _Messages:
        return [
            message
            for index, message in enumerate(messages)
            if index >= start or index == last or roles[index] in _INSTRUCTIONS
        ]

    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: fits(beginning_at(at)))
    return beginning_at(starts[first])
