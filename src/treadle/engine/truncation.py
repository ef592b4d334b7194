"""Drops a chat's oldest messages, so that the rest fits the context."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.text.checks import fields_of

_Messages = Sequence[Mapping[str, Any]]
_INSTRUCTIONS = ("system", "developer")
_FIRST_TRY = 256  # turns. Most chats have fewer, and so are measured once
_GROWTH = 4


def latest_messages(messages: _Messages, fits: Callable[[_Messages], bool]) -> _Messages:
    """The most that `fits`, or else the least that still makes sense.

    System messages and the last user message always stay. Whole turns go first, and then the
    earlier steps of the last turn, so no result of a tool is parted from its call.
    """
    roles = [(fields_of(message) or {}).get("role") for message in messages]
    last = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    starts = _starts(roles, last)

    def latest(count: int) -> _Messages:
        start = starts[count - 1]
        return [
            message
            for index, message in enumerate(messages)
            if index >= start or index == last or roles[index] in _INSTRUCTIONS
        ]

    # Searching from the end renders little more than is kept, however long the history is.
    enough, too_many = 0, min(_FIRST_TRY, len(starts))
    while fits(latest(too_many)):
        if too_many == len(starts):
            return messages
        enough, too_many = too_many, min(too_many * _GROWTH, len(starts))
    if not (enough or fits(latest(1))):
        return latest(1)
    least = max(enough, 1) + 1
    first_misfit = bisect_left(range(too_many), True, least, key=lambda n: not fits(latest(n)))
    return latest(first_misfit - 1)


def _starts(roles: Sequence[object], last_question: int) -> list[int]:
    """The places where a history may begin, latest first."""
    starts, awaits_call = [], False  # whether a result comes before the next assistant message
    for index in range(len(roles) - 1, 0, -1):
        role = roles[index]
        if role in ("tool", "assistant"):
            awaits_call = role == "tool"
        if not awaits_call and (role == "user" or (role == "assistant" and index > last_question)):
            starts.append(index)
    return [*starts, 0]
