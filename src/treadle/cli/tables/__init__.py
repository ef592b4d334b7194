"""Reads a table from CSV, TSV, JSON, JSON Lines, Parquet or plain lines."""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from treadle.cli import stdin
from treadle.cli.tables import delimited
from treadle.cli.tables.table import LINE_COLUMN, InputFormat, Table, TableRow, folded, listed
from treadle.errors import InputError
from treadle.system.textfiles import decode_text, is_damaged, read_bytes

_SUFFIXES = {
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    ".parquet": "parquet",
}
_PACKED = {
    b"PK\x03\x04": "a workbook or an archive: save the sheet as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook: save the sheet as CSV UTF-8",
    b"\x1f\x8b": "compressed: unpack it, or pipe it in from zcat",
}
_MOST_DEPTH = 200  # far from where copying or printing a value would overflow the stack
_TOO_DEEP = f"JSON that is nested over {_MOST_DEPTH} levels deep, or a number too long"
_JSON_VALUE = re.compile(r"\S")
_JSON_OBJECT = re.compile(
    r"""\s*\{.*["'](prompt|messages|custom_id)["']\s*:"""
)  # well formed or not
_JSON_DOCUMENT = re.compile(r"""\s*(\[\s*[{"]|\[\s*\]\s*$|\[[ \t]*\n|\{[ \t]*\n\s*")""")


def read_table(path: Path, wanted: Sequence[str], format: str | None = None) -> Table:
    """Reads a file, or standard input for `-`.

    A spreadsheet's header is the row that has the `wanted` columns.
    Without a `format`, the file's name gives it, or else its content does.
    """
    if format not in (None, *get_args(InputFormat)):
        raise InputError(f"--input-format must be one of {listed(get_args(InputFormat))}")
    is_piped = str(path) == "-"
    name, data = (stdin.NAME, stdin.read_bytes()) if is_piped else (str(path), read_bytes(path))
    format = format or _SUFFIXES.get(path.suffix.lower())
    if format == "parquet" or (format is None and data[:4] == data[-4:] == b"PAR1"):
        table = _read_parquet(name, data)
    elif packing := next((v for mark, v in _PACKED.items() if data.startswith(mark)), None):
        raise InputError(f"{name} is {packing}")
    else:
        # Files that were joined together may have a byte-order mark on any line.
        text = decode_text(data, name, keep_damaged=True).replace("\n\ufeff", "\n")
        table = _read_text(name, text, wanted, format)
    if not table.rows:
        raise InputError(f"{name} holds no rows")
    if table.format == "json" and len(table.rows) == 1:
        _check_not_columns(name, table.rows[0], wanted)
    return table


def missing_columns(name: str, wanted: Sequence[str], columns: Sequence[str]) -> InputError:
    """The error for a table that lacks some `wanted` columns."""
    absent = [each for each in wanted if folded(each) not in map(folded, columns)]
    example = next((c for c in columns if folded(c) in ("text", "question")), columns[-1])
    return InputError(
        f"{name} has no column {listed(absent or wanted)}, but {listed(columns)}: build the text "
        f'from those, as in --template "{{{example:.40}}}". If they are no names, add a header '
        "row, or give --input-format lines to take each line as it is"
    )


def _read_text(name: str, text: str, wanted: Sequence[str], format: str | None) -> Table:
    """Reads text in its `format`, or else as the first that fits: JSON, CSV, plain lines."""
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if format in ("json", None) and _is_json_document(text):
        _check_undamaged(name, lines)
        return _read_json_document(name, text)
    if not lines or format == "json" or (not format and _are_json_lines([*lines.values()])):
        rows = [_json_line(*each) for each in lines.items()]
        if len(rows) > 1 and all(row.error for row in rows):  # so not one object to a line
            raise InputError(f"{name}, line {rows[0].line}: {rows[0].error}")
        return Table(name, "json", _marking_damage(rows, lines))
    if format != "lines":
        header = delimited.find_header(text, wanted)
        if header and (format or delimited.is_header(text, header)):
            _check_undamaged(name, lines)
            return delimited.read_delimited(name, text, header, wanted)
        likely = delimited.likely_header(text)
        if likely and (
            format or delimited.is_table(text, likely) or delimited.is_one_column(text, likely)
        ):
            _check_undamaged(name, lines)
            raise missing_columns(name, wanted, likely.columns)
    rows = [TableRow(number, {LINE_COLUMN: line}) for number, line in lines.items()]
    return Table(name, "lines", _marking_damage(rows, lines), is_plain=True)


def _marking_damage(rows: list[TableRow], lines: dict[int, str]) -> list[TableRow]:
    for row in rows:
        if is_damaged(lines[row.line]):
            row.error = "the line is not valid text: save it as UTF-8"
    return rows


def _check_undamaged(name: str, lines: dict[int, str]) -> None:
    if damaged := next((number for number, line in lines.items() if is_damaged(line)), None):
        raise InputError(
            f"{name}, line {damaged} is not valid text: save it as UTF-8 (in Excel, CSV UTF-8)"
        )


def _is_json_document(text: str) -> bool:
    """Whether text begins as an array of rows does, or as an object that spans lines."""
    return bool(_JSON_DOCUMENT.match(text))


def _are_json_lines(lines: list[str]) -> bool:
    def is_object(line: str) -> bool:
        return bool(_JSON_OBJECT.match(line)) or ("{" in line and _json_line(0, line).error is None)

    return is_object(lines[0]) or 2 * sum(map(is_object, lines)) >= len(lines)


def _json_line(line: int, text: str) -> TableRow:
    """One row of JSON Lines. A bad line spoils only its own row."""
    try:
        return _json_row(line, json.loads(text))
    except json.JSONDecodeError as error:
        return TableRow(line, error=f"not valid JSON at column {error.colno}: {error.msg}")
    except (ValueError, RecursionError):
        return TableRow(line, error=_TOO_DEEP)


def _read_json_document(name: str, text: str) -> Table:
    """Reads JSON that spans lines: arrays and objects, one after another, as `jq` prints them."""
    try:
        items = [item for v in _json_values(text) for item in (v if isinstance(v, list) else [v])]
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
            ". If it is no JSON, give --input-format"
        ) from None
    except (ValueError, RecursionError):
        raise InputError(f"{name} holds {_TOO_DEEP}") from None
    if is_plain := all(isinstance(item, str) for item in items):
        items = [{LINE_COLUMN: item} for item in items]
    rows = [_json_row(number, item) for number, item in enumerate(items, 1)]
    return Table(name, "json", rows, "row", is_plain)


def _check_not_columns(name: str, row: TableRow, wanted: Sequence[str]) -> None:
    """Refuses a file's only object if it may hold whole columns, as pandas writes by default."""
    if not all(isinstance(value, dict | list) for value in row.cells.values()):
        return
    for column in filter(None, map(row.column, wanted)):
        cell = row.cells[column]
        if any(isinstance(each, str) for each in (cell.values() if type(cell) is dict else cell)):
            raise InputError(
                f"{name} is one object, whose {column!r} could be one value or a whole column: "
                'write an object for each row (in pandas, orient="records")'
            )


def _json_values(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while start := _JSON_VALUE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _json_row(line: int, value: object) -> TableRow:
    if not isinstance(value, dict):
        return TableRow(line, error=f"a row must be a JSON object, not {type(value).__name__}")
    level: list[Any] = [value]
    for _ in range(_MOST_DEPTH):
        children = (c for each in level for c in (each.values() if type(each) is dict else each))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return TableRow(line, value)
    return TableRow(line, error=_TOO_DEEP)


def _read_parquet(name: str, data: bytes) -> Table:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError(
            f"{name} needs pyarrow, which is missing: pip install 'treadle[parquet]'"
        ) from None
    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        for place, column in enumerate(table.schema):
            if pa.types.is_timestamp(column.type):  # Python's have no nanoseconds
                table = table.set_column(place, column.name, table[place].cast(pa.string()))
        records = json.loads(json.dumps(table.to_pylist(), default=_as_text), parse_constant=_null)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name} cannot be read as Parquet: {error}") from None
    return Table(name, "parquet", [TableRow(*each) for each in enumerate(records, 1)], "row")


def _as_text(value: Any) -> str:
    """Spells what JSON has no type for: dates, decimals and bytes."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _null(_: str) -> None:
    """Reads NaN and infinity as null: pandas writes NaN for a missing value."""
