"""Reads the files that people keep rows in. It knows nothing of what the rows are for."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from treadle.cli import piped
from treadle.cli.tables import delimited, json_rows
from treadle.cli.tables.parquet import read_parquet
from treadle.cli.tables.table import LINE_COLUMN, Format, Row, Table, folded, listed
from treadle.cli.tables.template import Template, cell_text
from treadle.errors import InputError
from treadle.system.textfiles import decode_text, is_damaged, read_bytes

__all__ = ["LINE_COLUMN", "Row", "Table", "Template", "cell_text", "missing_columns", "read_table"]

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


def read_table(path: Path, wanted: Sequence[str], format: str | None = None) -> Table:
    """`-` is standard input. A spreadsheet's header is the row that has the `wanted` columns.

    Without a `format`, the file's name gives it, or else its content does.
    """
    if format not in (None, *get_args(Format)):
        raise InputError(f"--input-format must be one of {listed(get_args(Format))}")
    is_piped = str(path) == "-"
    name, data = (piped.NAME, piped.whole_bytes()) if is_piped else (str(path), read_bytes(path))
    format = format or _SUFFIXES.get(path.suffix.lower())
    if format == "parquet" or (format is None and data[:4] == data[-4:] == b"PAR1"):
        table = read_parquet(name, data)
    elif packing := next((v for mark, v in _PACKED.items() if data.startswith(mark)), None):
        raise InputError(f"{name} is {packing}")
    else:
        # Files that were joined together may have a byte-order mark on any line.
        text = decode_text(data, name, keep_damaged=True).replace("\n\ufeff", "\n")
        table = _read_text(name, text, wanted, format)
    if not table.rows:
        raise InputError(f"{name} holds no rows")
    if table.format == "json" and len(table.rows) == 1:
        json_rows.check_not_columns(name, table.rows[0], wanted)
    return table


def missing_columns(name: str, wanted: Sequence[str], columns: Sequence[str]) -> InputError:
    absent = [each for each in wanted if folded(each) not in map(folded, columns)]
    example = next((c for c in columns if folded(c) in ("text", "question")), columns[-1])
    return InputError(
        f"{name} has no column {listed(absent or wanted)}, but {listed(columns)}: build the text "
        f'from those, as in --template "{{{example:.40}}}". If they are no names, add a header '
        "row, or give --input-format lines to take each line as it is"
    )


def _read_text(name: str, text: str, wanted: Sequence[str], format: str | None) -> Table:
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if format in ("json", None) and json_rows.is_document(text):
        _check_undamaged(name, lines)
        return json_rows.read_document(name, text)
    if (
        not lines
        or format == "json"
        or (not format and json_rows.are_json_lines([*lines.values()]))
    ):
        rows = [json_rows.json_row(*each) for each in lines.items()]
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
    rows = [Row(number, {LINE_COLUMN: line}) for number, line in lines.items()]
    return Table(name, "lines", _marking_damage(rows, lines), is_plain=True)


def _marking_damage(rows: list[Row], lines: dict[int, str]) -> list[Row]:
    for row in rows:
        if is_damaged(lines[row.line]):
            row.error = "the line is not valid text: save it as UTF-8"
    return rows


def _check_undamaged(name: str, lines: dict[int, str]) -> None:
    if damaged := next((number for number, line in lines.items() if is_damaged(line)), None):
        raise InputError(
            f"{name}, line {damaged} is not valid text: save it as UTF-8 (in Excel, CSV UTF-8)"
        )
