"""What each token adds to an assistant's message."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolCallDelta:
    """The next part of one tool call."""

    index: int  # of the call in the reply
    id: str | None = None  # in the call's first part only, like the name
    name: str | None = None
    arguments: str = ""  # more of the JSON text
