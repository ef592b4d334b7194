"""Text that is built from a row's columns."""

import json
import re

from treadle.cli.tables.table import Row
from treadle.errors import InputError

_COLUMN = r"\{(?!\s*')([^{}\"\n]*[^{}\"\s][^{}\"\n]*)\}"


class Template:
    """`{name}` stands for a column. Other braces are text, so that it can show an example of JSON.

    One that has `{{`, which no JSON does, doubles its braces as Python's format strings do.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern = re.compile(_COLUMN + (r"|\{\{|\}\}" if "{{" in text else ""))
        self.columns = list(dict.fromkeys(filter(None, self._pattern.findall(text))))
        if not self.columns:
            raise InputError("--template names no column: put one in single braces, as in {text}")

    def fill(self, row: Row) -> str:
        texts = {}
        for name in self.columns:
            if (column := row.column(name)) is None:
                raise InputError(f"the row has no {name!r}")
            texts[name] = cell_text(row.cells[column])
        if not any(map(str.strip, texts.values())):
            raise InputError(f"the row's {' and '.join(map(repr, texts))} is empty")
        return self._pattern.sub(lambda m: texts[m[1]] if m[1] else m[0][0], self._text)


def cell_text(value: object) -> str:
    if value is None or value != value:  # NaN, as pandas has a missing value
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
