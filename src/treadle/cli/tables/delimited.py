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

from treadle.cli.tables.table import Row, Table, folded
from treadle.errors import InputError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # which no text holds
_MOST_ROWS_ABOVE = 30  # a header
_LONGEST_CELL = 2**31 - 1
_NAME = re.compile(r"(\w[\w#%()/.-]*( [\w#%()/.-]+){0,3}(?<!\.))?")  # of a column, not a sentence


class Cells(NamedTuple):
    line: int
    values: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return max((n for n, value in enumerate(self.values, 1) if value.strip()), default=0)


class Header(NamedTuple):
    separator: str
    cells: Cells
    rows_above: int


def find_header(text: str, wanted: Sequence[str]) -> Header | None:
    """The first row that has every wanted column."""
    names = set(map(folded, wanted))
    found = [each for each in _first_rows(text) if names <= set(map(folded, each.cells.values))]
    found.sort(key=lambda each: (each.cells.line, -each.cells.width, -len(each.cells.values)))
    if found and found[0].cells.width == 1:  # a title may be a column's name, too
        below = (each for each in found if each.rows_above == found[0].rows_above + 1)
        return next((each for each in below if has_names(text, each)), found[0])
    return next(iter(found), None)


def likely_header(text: str) -> Header | None:
    """For messages, when no row has the wanted columns."""
    rows = list(_first_rows(text))
    named = [each for each in rows if all(map(_NAME.fullmatch, each.cells.values))]
    return max(named or rows, key=lambda each: each.cells.width, default=None)


def has_names(text: str, header: Header) -> bool:
    """Whether the row is several names with no space between them, which prose is not."""
    names = next(_from_header(text, header)).values
    return header.cells.width > 1 and all(map(_NAME.fullmatch, names))


def is_regular(text: str, header: Header) -> bool:
    """Whether text of no known format is laid out as only a table would be."""
    first, *rows = _from_header(text, header)
    if len(first.values) == 1 and _NAME.fullmatch(first.values[0]):
        with suppress(csv.Error):
            return any("\n" in row.values[0] for row in _split(text, _NO_SEPARATOR, strict=True))
    return has_names(text, header) and {len(row.values) for row in rows} == {len(first.values)}


def read_delimited(name: str, text: str, header: Header, wanted: Sequence[str]) -> Table:
    titles = [folded(each) for each in header.cells.values]
    if repeated := [each for each in wanted if titles.count(folded(each)) > 1]:
        raise InputError(f"{name} has several columns named {repeated[0]!r}: rename all but one")
    body = _body(name, text, header)
    body = [each for each in body if each.values != header.cells.values]  # of joined files
    _check_widths(name, header, body, max(titles.index(folded(each)) for each in wanted) + 1)
    columns = _columns(header.cells.values, body)
    rows = [
        Row(line, {title: values[i] if i < len(values) else "" for i, title in columns.items()})
        for line, values in body
    ]
    notes = [f"{name}: the header is line {header.cells.line}, and what is above is passed over"]
    return Table(name, "csv", rows, notes=notes if header.rows_above else [])


def _first_rows(text: str) -> Iterator[Header]:
    for separator in _SEPARATORS:
        rows = _split(text, separator, skipinitialspace=True)
        for above, cells in enumerate(islice(rows, _MOST_ROWS_ABOVE + 1)):
            yield Header(separator, cells, above)


def _from_header(text: str, header: Header) -> Iterator[Cells]:
    return _split(_without_title(text, header), header.separator)


def _without_title(text: str, header: Header) -> str:
    """Blank lines take its place, so that the others keep their numbers."""
    above = header.cells.line - 1
    return "\n" * above + text.split("\n", above)[-1]


def _body(name: str, text: str, header: Header) -> list[Cells]:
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


def _split(text: str, separator: str, **dialect: Any) -> Iterator[Cells]:
    """The rows that are not empty. An error's text is the line on which its row begins."""
    csv.field_size_limit(_LONGEST_CELL)
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, **dialect), 1
    try:
        for values in reader:
            if any(map(str.strip, values)):
                yield Cells(line, values)
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None


def _check_widths(name: str, header: Header, body: list[Cells], least: int) -> None:
    """A row may leave out unwanted cells at its end, unless it could be a piece of another."""
    before = width = header.cells.width
    for row in body:
        count = len(row.values)
        is_piece = count < width and (count < max(least, 2) or before + count - 1 == width)
        if is_piece or row.width > len(header.cells.values):
            raise InputError(
                f"{name}, line {row.line}: the row has {count} cell{'s' * (count > 1)}, but the "
                f"header has {width}. A cell that holds {header.separator!r} or a line break needs "
                "quotes around it, and a note under the table must go"
            )
        before = count


def _columns(titles: list[str], body: list[Cells]) -> dict[int, str]:
    """A distinct name for each place, other than those with neither a title nor a value."""
    columns: dict[int, str] = {}
    for place, title in enumerate(map(str.strip, titles)):
        if title or any("".join(row.values[place : place + 1]).strip() for row in body):
            name = title or f"column_{place + 1}"
            while name in columns.values():
                name += f"_{place + 1}"
            columns[place] = name
    return columns
