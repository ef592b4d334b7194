"""JSON Lines, where a bad line spoils only its row, and JSON that spans lines."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.cli.tables.table import LINE_COLUMN, Row, Table
from treadle.errors import InputError

_MOST_DEPTH = 200  # far from where copying or printing a value would overflow the stack
_TOO_DEEP = f"JSON that is nested over {_MOST_DEPTH} levels deep, or a number too long"
_VALUE = re.compile(r"\S")
_OBJECT = re.compile(r"""\s*\{.*["'](prompt|messages|custom_id)["']\s*:""")  # well formed or not
_DOCUMENT = re.compile(r"""\s*(\[\s*[{"]|\[\s*\]\s*$|\[[ \t]*\n|\{[ \t]*\n\s*")""")


def is_document(text: str) -> bool:
    """Whether it begins as an array of rows does, or as an object that spans lines."""
    return bool(_DOCUMENT.match(text))


def are_json_lines(lines: list[str]) -> bool:
    def is_object(line: str) -> bool:
        return bool(_OBJECT.match(line)) or ("{" in line and json_row(0, line).error is None)

    return is_object(lines[0]) or 2 * sum(map(is_object, lines)) >= len(lines)


def json_row(line: int, text: str) -> Row:
    try:
        return _row(line, json.loads(text))
    except json.JSONDecodeError as error:
        return Row(line, error=f"not valid JSON at column {error.colno}: {error.msg}")
    except (ValueError, RecursionError):
        return Row(line, error=_TOO_DEEP)


def read_document(name: str, text: str) -> Table:
    """Arrays and objects, one after another, as `jq` prints them."""
    try:
        items = [item for v in _values(text) for item in (v if isinstance(v, list) else [v])]
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
            ". If it is no JSON, give --input-format"
        ) from None
    except (ValueError, RecursionError):
        raise InputError(f"{name} holds {_TOO_DEEP}") from None
    if is_plain := all(isinstance(item, str) for item in items):
        items = [{LINE_COLUMN: item} for item in items]
    rows = [_row(number, item) for number, item in enumerate(items, 1)]
    return Table(name, "json", rows, "row", is_plain)


def check_not_columns(name: str, row: Row, wanted: Sequence[str]) -> None:
    """For a file's only object, which may hold whole columns, as pandas writes by default."""
    if not all(isinstance(value, dict | list) for value in row.cells.values()):
        return
    for column in filter(None, map(row.column, wanted)):
        cell = row.cells[column]
        if any(isinstance(each, str) for each in (cell.values() if type(cell) is dict else cell)):
            raise InputError(
                f"{name} is one object, whose {column!r} could be one value or a whole column: "
                'write an object for each row (in pandas, orient="records")'
            )


def _values(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while start := _VALUE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _row(line: int, value: object) -> Row:
    if not isinstance(value, dict):
        return Row(line, error=f"a row must be a JSON object, not {type(value).__name__}")
    level: list[Any] = [value]
    for _ in range(_MOST_DEPTH):
        children = (c for each in level for c in (each.values() if type(each) is dict else each))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return Row(line, value)
    return Row(line, error=_TOO_DEEP)
