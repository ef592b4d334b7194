"""What each token adds to an assistant's message."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any


from treadle.text.tools import ToolCallDelta  # noqa: E402


@dataclass
class Piece:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)  # at most one for each call

    def add_arguments(self, index: int, text: str) -> None:
        if self.calls and self.calls[-1].index == index:
            self.calls[-1] = replace(self.calls[-1], arguments=self.calls[-1].arguments + text)
        elif text:
            self.calls.append(ToolCallDelta(index=index, arguments=text))


def joined_calls(deltas: Iterable[ToolCallDelta]) -> list[dict[str, Any]]:
    """Whole calls, in OpenAI's shape."""
    groups = [list(group) for _, group in groupby(deltas, lambda delta: delta.index)]
    return [
        {
            "id": group[0].id,
            "type": "function",
            "function": {"name": group[0].name, "arguments": "".join(d.arguments for d in group)},
        }
        for group in groups
    ]
