"""A grammar in the making, in llguidance's dialect of Lark.

Its lexer never goes back: a terminal ends only at a byte that no candidate can take. So terminals
that can begin at one place must also end at one place, or differ before either ends.
"""

import json

ANY = "/(?s:.*)/"
SPACES = r"/[\s\x1c-\x1f]*/"  # what Python's \s* matches


class Rules:
    """The lines of a grammar. Equal definitions share one name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def name(self, kind: str = "rule") -> str:
        """A new name for a rule or, if `kind` is in capitals, for a terminal."""
        self._count += 1
        return f"{kind}_{self._count}"

    def add(self, head: str, body: str) -> None:
        """Adds a definition under a name that `name` gave."""
        self.lines.append(f"{head}: {body}")

    def define(self, body: str, kind: str = "rule", options: str = "") -> str:
        """The name of a rule or terminal with this body."""
        key = body, kind, options
        if key not in self._names:
            self._names[key] = self.name(kind)
            self.add(self._names[key] + options, body)
        return self._names[key]


def quoted(text: str) -> str:
    """A text as a string literal of Lark, which is also one of JSON."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
