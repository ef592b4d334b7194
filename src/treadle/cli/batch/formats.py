"""The formats of a batch job's output: JSON Lines, OpenAI's, and CSV or TSV.

Each row carries its digest, so the file alone resumes a job.
"""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import treadle
from treadle.cli.batch.executor import BatchResult
from treadle.cli.batch.inputs import BatchRequest
from treadle.cli.replies import reply_record
from treadle.cli.tables.table import cell_text
from treadle.cli.terminal import json_line
from treadle.errors import InputError
from treadle.options import declared
from treadle.system.textfiles import is_damaged

_OPENAI_ID = "batch_req_"
_MOST_SAMPLES = declared(treadle.GenerationOptions)["n"].high  # a row with more fails
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"\s*-[\d.,]+(e[+-]?\d+)?%?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class SavedRow:
    """An answer that a file holds."""

    index: int
    digest: str
    fields: Mapping[str, Any]  # as `BatchFormat.fields` gave them, and perhaps more
    data: bytes  # as the file spells it


class BatchFormat:
    """Writes and reads an output's rows: as Treadle's JSON Lines, unless a subclass differs."""

    header = b""
    _start = b'{"index": 0, "digest": "'

    def __init__(self, requests: Sequence[BatchRequest] = ()) -> None:
        self.requests = requests

    def fields(self, index: int, answer: BatchResult) -> dict[str, Any]:
        """What is kept of an answer. A failure has an `error`."""
        first = answer.replies[0] if answer.replies else treadle.Generation(finish_reason="error")
        fields = reply_record(first)
        if len(answer.replies) > 1:
            fields["samples"] = list(map(reply_record, answer.replies))
        if answer.error:
            fields |= {"error": answer.error, "line": self.requests[index].line}
        return fields

    def encode(self, index: int, digest: str, fields: Mapping[str, Any]) -> bytes:
        """A row as the output holds it."""
        request = self.requests[index]
        origin = {} if request.id is None else {"id": request.id}
        if request.has_own_columns:
            origin["input"] = request.cells
        reply = {name: value for name, value in fields.items() if name not in ("id", "input")}
        return json_row(index, digest, origin | reply)

    def read(self, path: Path) -> Iterator[SavedRow]:
        """A file's rows, without a last one that was cut off. It refuses any other content."""
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                start = re.sub(rb'^(\{"index": )\d+', rb"\g<1>0", line[:64])
                begins_well = self._start.startswith(start[: len(self._start)])
                if begins_well and (saved := self._parse(number - 1, line)):
                    yield saved
                elif not begins_well or line.endswith(b"\n"):
                    raise _not_a_result(path, number)

    def would_lose_cells(self, index: int, saved: SavedRow) -> bool:
        """Whether the saved row has something of the user's that encoding it again would drop."""
        return False

    def _parse(self, place: int, line: bytes) -> SavedRow | None:
        with suppress(ValueError, RecursionError):
            fields = json.loads(line)
            return SavedRow(fields.pop("index", place), self._take_digest(fields), fields, line)
        return None

    def _take_digest(self, fields: dict[str, Any]) -> str:
        return str(fields.pop("digest"))


class OpenAiFormat(BatchFormat):
    """The output of OpenAI's batch API. A row's `id` holds its digest."""

    _start = b'{"id": "' + _OPENAI_ID.encode()

    def fields(self, index: int, answer: BatchResult) -> dict[str, Any]:
        response, error = answer.response, None
        if answer.error:
            code = "invalid_request"
            if response:
                is_cut = response["status_code"] == 200
                code = "incomplete_reply" if is_cut else response["body"]["error"]["code"] or code
            error = {"code": code, "message": answer.error}
        return {"custom_id": self.requests[index].id, "response": response, "error": error}

    def encode(self, index: int, digest: str, fields: Mapping[str, Any]) -> bytes:
        row = {"id": _OPENAI_ID + digest, **fields}
        if row.get("response"):
            row["response"] = {**row["response"], "request_id": f"req_{digest[:16]}"}
        return json_line(row).encode() + b"\n"

    def _take_digest(self, fields: dict[str, Any]) -> str:
        return str(fields.pop("id")).removeprefix(_OPENAI_ID)


class CsvFormat(BatchFormat):
    """A table for a spreadsheet: the input's columns, and then the reply's."""

    def __init__(
        self, requests: Sequence[BatchRequest], options: Mapping[str, Any], separator: str
    ) -> None:
        super().__init__(requests)
        self._separator = separator
        self._inputs = list(dict.fromkeys(name for request in requests for name in request.cells))
        self._outputs = _reply_columns(requests, options)
        taken = {*self._outputs, "digest"}
        titles = []
        for name in self._inputs:  # an earlier job's output has a reply of its own
            title = name
            while title.lower() in taken or (title != name and title in self._inputs):
                title = f"input_{title}"
            titles.append(title)
        self._titles = [*map(_escape_formula, titles), *self._outputs, "digest"]
        self.header = codecs.BOM_UTF8 + self._line(self._titles)  # Excel needs the mark

    def encode(self, index: int, digest: str, fields: Mapping[str, Any]) -> bytes:
        samples = enumerate(fields.get("samples") or [fields], 1)
        reply = {**fields, **{_sample_column(n): sample["text"] for n, sample in samples}}
        cells = self.requests[index].cells
        values = [*map(cells.get, self._inputs), *map(reply.get, self._outputs), digest]
        return self._line(_escape_formula(cell_text(value)) for value in values)

    def read(self, path: Path) -> Iterator[SavedRow]:
        data = path.read_bytes()
        if self.header.startswith(data):
            return
        # A spreadsheet saves it again with the separator of its own language.
        for separator in dict.fromkeys(self._separator + ",;\t"):
            rows = _csv_rows(path, data.removeprefix(codecs.BOM_UTF8), separator)
            with suppress(InputError):
                _, titles, _ = next(rows, (1, [], b""))
                if {"reply", "digest"} <= set(titles):
                    break
        else:
            raise _not_a_result(path, 1)
        if lost := [title for title in titles if title not in self._titles]:
            raise InputError(
                f"{path} has a column {lost[0]!r}, which this job would not write again: "
                "remove that column, choose another --output, or give --overwrite"
            )
        for index, (line, values, encoded) in enumerate(rows):
            is_whole = len(values) == len(titles)
            is_unended = encoded.startswith(b'"') and not encoded.endswith(b"\n")
            if is_unended and not (is_whole and values[-1]):  # it was cut off between two cells
                return
            if not is_whole:
                raise _not_a_result(path, line)
            if is_damaged("".join(values)):
                raise InputError(f"{path}, line {line} is not UTF-8: save it again as CSV UTF-8")
            cells = dict(zip(titles, values, strict=True))
            digest, reply = cells.pop("digest"), {c: cells.pop(c, "") for c in self._outputs}
            texts = [{"text": reply.pop(c)} for c in self._outputs if c.startswith("reply")]
            fields = {"input": cells, **texts[0], **reply, "samples": texts}
            yield SavedRow(index, digest, fields, encoded)

    def would_lose_cells(self, index: int, saved: SavedRow) -> bool:
        cells = self.requests[index].cells
        now = (_escape_formula(cell_text(cells.get(name))) for name in self._inputs)
        before = (saved.fields.get("input", {}).get(title) for title in self._titles)
        return any(old and old != new for old, new in zip(before, now, strict=False))

    def _line(self, cells: Iterable[str]) -> bytes:
        """Quotes every cell, or a spreadsheet that splits at semicolons could find a formula."""
        text = io.StringIO()
        csv.writer(text, delimiter=self._separator, quoting=csv.QUOTE_ALL).writerow(cells)
        return text.getvalue().encode(errors="backslashreplace")


def json_row(index: int, digest: str, fields: Mapping[str, Any]) -> bytes:
    """A row of Treadle's JSON Lines."""
    return json_line({"index": index, "digest": digest, **fields}).encode() + b"\n"


def _not_a_result(path: Path, line: int) -> InputError:
    return InputError(
        f"line {line} of {path} is not a result of treadle batch, in this job's form: "
        "choose another --output, or delete that file"
    )


def _csv_rows(path: Path, data: bytes, separator: str) -> Iterator[tuple[int, list[str], bytes]]:
    """Each row's line, cells and bytes. A last row that was cut off in a cell is left out."""
    source, start, line = io.BytesIO(data), 0, 1
    lines = (each.decode(errors="surrogateescape") for each in source)
    csv.field_size_limit(max(len(data), csv.field_size_limit()))
    reader = csv.reader(lines, delimiter=separator, strict=True)
    try:
        for values in reader:
            encoded, start = data[start : source.tell()], source.tell()
            if any(values):
                yield line, values, encoded
            line = reader.line_num + 1
    except csv.Error:
        if source.tell() < len(data):
            raise _not_a_result(path, line) from None


def _reply_columns(requests: Sequence[BatchRequest], shared: Mapping[str, Any]) -> list[str]:
    most, extras = 1, set()
    for request in requests:
        options = request.options_over(shared)
        if isinstance(samples := options.get("n") or 1, int) and samples <= _MOST_SAMPLES:
            most = max(most, samples * len(request.prompts))
        extras |= {"tool_calls"} if options.get("tools") else set()
        extras |= {"logprobs"} if options.get("logprobs") is not None else set()
    replies = map(_sample_column, range(1, most + 1))
    return [*replies, "reasoning", *sorted(extras), "finish_reason", "error"]


def _sample_column(number: int) -> str:
    return "reply" if number == 1 else f"reply_{number}"


def _escape_formula(cell: str) -> str:
    """Puts an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell
