"""Rows with named columns, whatever file they came from, and templates that use them."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.errors import InputError

InputFormat = Literal["csv", "json", "lines", "parquet"]
LINE_COLUMN = "text"  # the one column of plain lines, and of a JSON array of strings
_PLACEHOLDER = r"\{(?!\s*')([^{}\"\n]*[^{}\"\s][^{}\"\n]*)\}"


@dataclass
class TableRow:
    """One row of a file, or the reason why it could not be read."""

    line: int  # where it begins or, in a file without lines, its number
    cells: dict[str, Any] = field(default_factory=dict)  # JSON values, by column
    error: str | None = None

    def column(self, name: str) -> str | None:
        """How this row spells a column's name, if it has the column."""
        if name in self.cells:
            return name
        return next((each for each in self.cells if folded(each) == folded(name)), None)


@dataclass
class Table:
    """The rows of one input file."""

    name: str  # for messages
    format: InputFormat
    rows: list[TableRow]
    unit: str = "line"  # what `TableRow.line` counts
    is_plain: bool = False  # bare texts, whose column has no name in the file
    notes: list[str] = field(default_factory=list)  # for the user, on what was passed over

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.cells))


class PromptTemplate:
    """Builds a prompt from a row: `{name}` stands for a column.

    Other braces are text, so that a template can show an example of JSON. One that has `{{`, which
    no JSON does, doubles its braces as Python's format strings do.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern = re.compile(_PLACEHOLDER + (r"|\{\{|\}\}" if "{{" in text else ""))
        self.columns = list(dict.fromkeys(filter(None, self._pattern.findall(text))))
        if not self.columns:
            raise InputError("--template names no column: put one in single braces, as in {text}")

    def fill(self, row: TableRow) -> str:
        texts = {}
        for name in self.columns:
            if (column := row.column(name)) is None:
                raise InputError(f"the row has no {name!r}")
            texts[name] = cell_text(row.cells[column])
        if not any(map(str.strip, texts.values())):
            raise InputError(f"the row's {' and '.join(map(repr, texts))} is empty")
        return self._pattern.sub(lambda m: texts[m[1]] if m[1] else m[0][0], self._text)


def cell_text(value: object) -> str:
    """A cell as text: empty if it is missing, and JSON unless it is a string."""
    if value is None or value != value:  # NaN, as pandas has a missing value
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def folded(name: str) -> str:
    """A column's name in a form that does not depend on its letter case or spacing."""
    return " ".join(name.replace("_", " ").casefold().split())


def listed(names: Iterable[str]) -> str:
    """Names for a message: quoted, shortened, and at most a dozen."""
    shown = [f"{name!r:.40}" for name in names]
    return ", ".join(shown[:12]) + ", ..." * (len(shown) > 12)
