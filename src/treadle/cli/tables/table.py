"""Rows with named columns, whatever file they came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Format = Literal["csv", "json", "lines", "parquet"]
LINE_COLUMN = "text"  # the one column of plain lines, and of a JSON array of strings


@dataclass
class Row:
    line: int  # where it begins or, in a file without lines, its number
    cells: dict[str, Any] = field(default_factory=dict)  # JSON values, by column
    error: str | None = None  # why it could not be read

    def column(self, name: str) -> str | None:
        """How this row spells a column's name, if it has the column."""
        if name in self.cells:
            return name
        return next((each for each in self.cells if folded(each) == folded(name)), None)


@dataclass
class Table:
    name: str  # for messages
    format: Format
    rows: list[Row]
    unit: str = "line"  # what `Row.line` counts
    is_plain: bool = False  # bare texts, whose column has no name in the file
    notes: list[str] = field(default_factory=list)  # what was passed over

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.cells))


def folded(name: str) -> str:
    """The same however a name is capitalised or spaced."""
    return " ".join(name.replace("_", " ").casefold().split())


def listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.40}" for name in names]
    return ", ".join(shown[:12]) + ", ..." * (len(shown) > 12)
