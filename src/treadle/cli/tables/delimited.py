"""CSV and TSV, as spreadsheets save them and people type them.

The header is the row that names the wanted columns. That settles the separator and passes over a
title, with no guessing from the shape of the data.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from treadle.cli.tables.table import Table, TableRow, folded, listed
from treadle.errors import InputError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # which no text holds
_MOST_ROWS_ABOVE = 30  # rows of titles and notes that may come before the header
_LONGEST_CELL = 2**31 - 1
_NAME = re.compile(r"(\w[\w#%()/.-]*( [\w#%()/.-]+){0,3}(?<!\.))?")  # of a column, not a sentence
_LETTER = re.compile(r"[^\W\d_]")


class CsvRow(NamedTuple):
    """A row's cells, and the line on which it begins."""

    line: int
    values: list[str]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return max((n for n, value in enumerate(self.values, 1) if value.strip()), default=0)


class CsvHeader(NamedTuple):
    """A row that may be the header, with the separator that it was split by."""

    separator: str
    cells: CsvRow
    rows_above: int

    @property
    def columns(self) -> list[str]:
        return [each for each in self.cells.values if each.strip()]


def find_header(text: str, wanted: Sequence[str]) -> CsvHeader | None:
    """The first row that has every wanted column."""
    names = set(map(folded, wanted))
    found = [each for each in _first_rows(text) if names <= set(map(folded, each.cells.values))]
    found.sort(key=lambda each: (each.cells.line, -each.cells.width, -len(each.cells.values)))
    if found and found[0].cells.width == 1:  # a title may be a column's name, too
        return next((each for each in found[1:] if is_table(text, each)), found[0])
    return next(iter(found), None)


def likely_header(text: str) -> CsvHeader | None:
    """The first of the widest rows that could be a header, whatever columns it names."""
    rows = list(_first_rows(text))
    named = [each for each in rows if _are_titles(each.cells)]
    return max(named or rows, key=lambda each: (each.cells.width, -each.cells.line), default=None)


def is_header(text: str, header: CsvHeader) -> bool:
    """Whether a row is really a header. In text of no known format, it could be prose."""
    if header.cells.width == 1:
        return not header.rows_above or is_one_column(text, header)
    if all(map(_NAME.fullmatch, next(_from_header(text, header)).values)) or is_table(text, header):
        return True
    # With a space after each comma, as prose has, it takes rows that all fit.
    is_likely = not header.rows_above or " " not in "".join(header.columns)
    first, *rows = _from_header(text, header, skipinitialspace=True)
    return is_likely and {len(row.values) for row in rows} == {len(first.values)}


def is_table(text: str, header: CsvHeader) -> bool:
    """Whether there are several columns, which most of the rows below fill as prose would not."""
    if header.cells.width == 1:
        return False
    first, *rows = _from_header(text, header)
    fitting = (row.values for row in rows if len(row.values) == len(first.values))
    unspaced = sum(not any(each.startswith(" ") for each in values) for values in fitting)
    return (_are_titles(first) and 2 * unspaced > len(rows)) or _quotes_lines(text, header)


def is_one_column(text: str, header: CsvHeader) -> bool:
    """Whether the header is one name over cells that span lines, which plain lines would cut up."""
    is_name = header.cells.width == 1 and bool(_NAME.fullmatch(header.cells.values[0]))
    return is_name and _quotes_lines(text, header)


def _quotes_lines(text: str, header: CsvHeader) -> bool:
    """Whether the text's quotes are those of a table, and some hold a line break."""
    separator = header.separator if len(header.cells.values) > 1 else _NO_SEPARATOR
    with suppress(csv.Error):
        rows = list(_split(_without_title(text, header), separator, strict=True))
        return any("\n" in value for row in rows for value in row.values)
    return False


def _are_titles(cells: CsvRow) -> bool:
    """Whether cells look like titles: not numbers, nor prose with a space after each comma."""
    titles = cells.values[not cells.values[0] : cells.width]  # an index column has no title
    return all(_LETTER.search(each) and not each.startswith(" ") for each in titles)


def _check_header(name: str, text: str, header: CsvHeader, wanted: Sequence[str]) -> None:
    """Refuses a header that may be a row of data, with a value that is a column's name."""
    *above, own = islice(_split(text, header.separator), header.rows_above + 1)
    for row in above:
        if row.width >= header.cells.width > 1 and (_are_titles(row) or not _are_titles(own)):
            raise InputError(
                f"{name}: line {row.line} could be the header, with {listed(row.values)}, but only "
                f"line {header.cells.line} has {listed(wanted)}. Name a column of the header in "
                "--template, or remove what is above the header"
            )


def read_delimited(name: str, text: str, header: CsvHeader, wanted: Sequence[str]) -> Table:
    """The table under a header. It refuses one that could be read in more than one way."""
    _check_header(name, text, header, wanted)
    titles = [folded(each) for each in header.cells.values]
    if repeated := [each for each in wanted if titles.count(folded(each)) > 1]:
        raise InputError(f"{name} has several columns named {repeated[0]!r}: rename all but one")
    body = _body(name, text, header)
    notes = []
    if header.rows_above:
        notes += [
            f"{name}: the header is line {header.cells.line}, and what is above is passed over"
        ]
    if again := {row.line for row in body if list(map(folded, row.values)) == titles}:
        notes += [
            f"{name}: rows that repeat the header, as line {min(again)} does, are passed over"
        ]
        body = [row for row in body if row.line not in again]
    _check_widths(name, header, body, max(titles.index(folded(each)) for each in wanted) + 1)
    columns = _columns(header.cells.values, body)
    rows = [
        TableRow(
            line, {title: values[i] if i < len(values) else "" for i, title in columns.items()}
        )
        for line, values in body
    ]
    return Table(name, "csv", rows, notes=notes)


def _first_rows(text: str) -> Iterator[CsvHeader]:
    """Every candidate for the header: the first rows, split by each separator."""
    for separator in _SEPARATORS:
        rows = _split(text, separator, skipinitialspace=True)
        for above, cells in enumerate(islice(rows, _MOST_ROWS_ABOVE + 1)):
            yield CsvHeader(separator, cells, above)


def _from_header(text: str, header: CsvHeader, **dialect: Any) -> Iterator[CsvRow]:
    return _split(_without_title(text, header), header.separator, **dialect)


def _without_title(text: str, header: CsvHeader) -> str:
    """The text with blank lines above the header, so that the other lines keep their numbers."""
    above = header.cells.line - 1
    return "\n" * above + text.split("\n", above)[-1]


def _body(name: str, text: str, header: CsvHeader) -> list[CsvRow]:
    """The rows under the header."""
    text, names = _without_title(text, header), header.cells.values
    # With one column, a comma is only text, unless it also pads the header.
    separator = header.separator if len(names) > 1 else _NO_SEPARATOR
    is_spaced = next(_split(text, separator)).values != names  # as in `id, text`
    try:
        return list(_split(text, separator, strict=True, skipinitialspace=is_spaced))[1:]
    except csv.Error as error:
        if separator == "\t":  # many programs write these with no quoting at all
            rows = list(_split(text, separator, quoting=csv.QUOTE_NONE))
            if all(len(each.values) == len(names) for each in rows):
                return rows[1:]
        raise InputError(
            f"{name}, line {error}: a cell that begins with a quote must end with one, and every "
            'quote inside it must be doubled ("")'
        ) from None


def _split(text: str, separator: str, **dialect: Any) -> Iterator[CsvRow]:
    """The rows that are not empty. An error's text is the line on which its row begins."""
    csv.field_size_limit(_LONGEST_CELL)
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, **dialect), 1
    try:
        for values in reader:
            if any(map(str.strip, values)):
                yield CsvRow(line, values)
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None


def _check_widths(name: str, header: CsvHeader, body: list[CsvRow], least: int) -> None:
    """Refuses a row that is too wide, lacks a wanted cell, or could be a piece of another."""
    before = width = header.cells.width
    for row in body:
        count = len(row.values)
        is_piece = count < width and (count < max(least, 2) or before + count - 1 == width)
        # A column may lack a title, but the rest of a sentence is no column.
        spills = row.width > width and row.values[width].startswith(" ")
        if is_piece or spills or row.width > len(header.cells.values):
            raise InputError(
                f"{name}, line {row.line}: the row has {count} cell{'s' * (count > 1)}, but the "
                f"header has {width}. A cell that holds {header.separator!r} or a line break needs "
                "quotes around it, and a note under the table must go"
            )
        before = count


def _columns(titles: list[str], body: list[CsvRow]) -> dict[int, str]:
    """A distinct name for each place, other than those with neither a title nor a value."""
    columns: dict[int, str] = {}
    for place, title in enumerate(map(str.strip, titles)):
        if title or any("".join(row.values[place : place + 1]).strip() for row in body):
            name = title or f"column_{place + 1}"
            while name in columns.values():
                name += f"_{place + 1}"
            columns[place] = name
    return columns
