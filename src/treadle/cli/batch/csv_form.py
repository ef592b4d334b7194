"""Results for a spreadsheet: the input's columns, and then the reply's."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.cli.batch.entries import Entry
from treadle.cli.batch.forms import Form, Saved, not_a_result
from treadle.cli.tables import cell_text
from treadle.errors import InputError
from treadle.system.textfiles import is_damaged

_MOST_SAMPLES = 4096  # beyond which the engine refuses a row
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"\s*-[\d.,]+(e[+-]?\d+)?%?\s*", re.IGNORECASE)


class CsvForm(Form):
    def __init__(
        self, entries: Sequence[Entry], options: Mapping[str, Any], separator: str
    ) -> None:
        super().__init__(entries)
        self._separator = separator
        self._inputs = list(dict.fromkeys(name for entry in entries for name in entry.cells))
        self._outputs = _reply_columns(entries, options)
        taken = {*self._outputs, "digest"}
        titles = []
        for name in self._inputs:  # an earlier job's output has a reply of its own
            title = name
            while title.lower() in taken or (title != name and title in self._inputs):
                title = f"input_{title}"
            titles.append(title)
        self._titles = [*map(_as_text, titles), *self._outputs, "digest"]
        self.header = codecs.BOM_UTF8 + self._line(self._titles)  # Excel needs the mark

    def spell(self, index: int, digest: str, fields: Mapping[str, Any]) -> bytes:
        samples = enumerate(fields.get("samples") or [fields], 1)
        reply = {**fields, **{_sample_column(n): sample["text"] for n, sample in samples}}
        cells = self.entries[index].cells
        values = [*map(cells.get, self._inputs), *map(reply.get, self._outputs), digest]
        return self._line(_as_text(cell_text(value)) for value in values)

    def read(self, path: Path) -> Iterator[Saved]:
        data = path.read_bytes()
        if self.header.startswith(data):
            return
        # A spreadsheet saves it again with the separator of its own language.
        for separator in dict.fromkeys(self._separator + ",;\t"):
            rows = _rows(path, data.removeprefix(codecs.BOM_UTF8), separator)
            with suppress(InputError):
                _, titles, _ = next(rows, (1, [], b""))
                if {"reply", "digest"} <= set(titles):
                    break
        else:
            raise not_a_result(path, 1)
        if lost := [title for title in titles if title not in self._titles]:
            raise InputError(
                f"{path} has a column {lost[0]!r}, which this job would not write again: "
                "remove that column, choose another --output, or give --overwrite"
            )
        for index, (line, values, spelled) in enumerate(rows):
            is_whole = len(values) == len(titles)
            is_unended = spelled.startswith(b'"') and not spelled.endswith(b"\n")
            if is_unended and not (is_whole and values[-1]):  # it was cut off between two cells
                return
            if not is_whole:
                raise not_a_result(path, line)
            if is_damaged("".join(values)):
                raise InputError(f"{path}, line {line} is not UTF-8: save it again as CSV UTF-8")
            cells = dict(zip(titles, values, strict=True))
            digest, reply = cells.pop("digest"), {c: cells.pop(c, "") for c in self._outputs}
            texts = [{"text": reply.pop(c)} for c in self._outputs if c.startswith("reply")]
            fields = {"input": cells, **texts[0], **reply, "samples": texts}
            yield Saved(index, digest, fields, spelled)

    def would_lose(self, index: int, saved: Saved) -> bool:
        cells = self.entries[index].cells
        now = (_as_text(cell_text(cells.get(name))) for name in self._inputs)
        before = (saved.fields.get("input", {}).get(title) for title in self._titles)
        return any(old and old != new for old, new in zip(before, now, strict=False))

    def _line(self, cells: Iterable[str]) -> bytes:
        """All are quoted, or a spreadsheet that splits at semicolons could find a formula."""
        text = io.StringIO()
        csv.writer(text, delimiter=self._separator, quoting=csv.QUOTE_ALL).writerow(cells)
        return text.getvalue().encode(errors="backslashreplace")


def _rows(path: Path, data: bytes, separator: str) -> Iterator[tuple[int, list[str], bytes]]:
    """Each with its line and its bytes. A last row that was cut off inside a cell is left out."""
    source, start, line = io.BytesIO(data), 0, 1
    lines = (each.decode(errors="surrogateescape") for each in source)
    csv.field_size_limit(max(len(data), csv.field_size_limit()))
    reader = csv.reader(lines, delimiter=separator, strict=True)
    try:
        for values in reader:
            spelled, start = data[start : source.tell()], source.tell()
            if any(values):
                yield line, values, spelled
            line = reader.line_num + 1
    except csv.Error:
        if source.tell() < len(data):
            raise not_a_result(path, line) from None


def _reply_columns(entries: Sequence[Entry], shared: Mapping[str, Any]) -> list[str]:
    most, extras = 1, set()
    for entry in entries:
        options = entry.merged(shared)
        if isinstance(samples := options.get("n") or 1, int) and samples <= _MOST_SAMPLES:
            most = max(most, samples * len(entry.prompts))
        extras |= {"tool_calls"} if options.get("tools") else set()
        extras |= {"logprobs"} if options.get("logprobs") is not None else set()
    replies = map(_sample_column, range(1, most + 1))
    return [*replies, "reasoning", *sorted(extras), "finish_reason", "error"]


def _sample_column(number: int) -> str:
    return "reply" if number == 1 else f"reply_{number}"


def _as_text(cell: str) -> str:
    """A spreadsheet runs what begins as a formula does, unless an apostrophe comes first."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell
