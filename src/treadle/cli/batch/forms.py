"""How an output spells its rows. Each row carries its digest, so the file alone resumes a job."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import treadle
from treadle.cli.batch.answering import Answer
from treadle.cli.batch.entries import Entry
from treadle.cli.records import json_line, reply_record
from treadle.errors import InputError

_OPENAI_ID = "batch_req_"


@dataclass(frozen=True)
class Saved:
    """An answer that a file holds."""

    index: int
    digest: str
    fields: Mapping[str, Any]  # as `Form.fields` gave them, and perhaps more
    data: bytes  # as the file spells it


class Form:
    """Treadle's JSON Lines. The files beside an output are always in this form."""

    header = b""
    _start = b'{"index": 0, "digest": "'

    def __init__(self, entries: Sequence[Entry] = ()) -> None:
        self.entries = entries

    def fields(self, index: int, answer: Answer) -> dict[str, Any]:
        """What is kept of an answer. A failure has an `error`."""
        first = answer.replies[0] if answer.replies else treadle.Generation(finish_reason="error")
        fields = reply_record(first)
        if len(answer.replies) > 1:
            fields["samples"] = list(map(reply_record, answer.replies))
        if answer.error:
            fields |= {"error": answer.error, "line": self.entries[index].line}
        return fields

    def spell(self, index: int, digest: str, fields: Mapping[str, Any]) -> bytes:
        entry = self.entries[index]
        origin = {} if entry.id is None else {"id": entry.id}
        if entry.has_own_columns:
            origin["input"] = entry.cells
        reply = {name: value for name, value in fields.items() if name not in ("id", "input")}
        return side_row(index, digest, origin | reply)

    def read(self, path: Path) -> Iterator[Saved]:
        """Leaves out a last row that was cut off. It refuses a file that holds anything else."""
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                start = re.sub(rb'^(\{"index": )\d+', rb"\g<1>0", line[:64])
                begins_well = self._start.startswith(start[: len(self._start)])
                if begins_well and (saved := self._parse(number - 1, line)):
                    yield saved
                elif not begins_well or line.endswith(b"\n"):
                    raise not_a_result(path, number)

    def would_lose(self, index: int, saved: Saved) -> bool:
        """Whether the saved row has something of the user's that spelling it again would not."""
        return False

    def _parse(self, place: int, line: bytes) -> Saved | None:
        with suppress(ValueError, RecursionError):
            fields = json.loads(line)
            return Saved(fields.pop("index", place), self._take_digest(fields), fields, line)
        return None

    def _take_digest(self, fields: dict[str, Any]) -> str:
        return str(fields.pop("digest"))


class OpenAiForm(Form):
    """The output of OpenAI's batch API. A row's `id` holds its digest."""

    _start = b'{"id": "' + _OPENAI_ID.encode()

    def fields(self, index: int, answer: Answer) -> dict[str, Any]:
        response, error = answer.response, None
        if answer.error:
            code = "invalid_request"
            if response:
                is_cut = response["status_code"] == 200
                code = "incomplete_reply" if is_cut else response["body"]["error"]["code"] or code
            error = {"code": code, "message": answer.error}
        return {"custom_id": self.entries[index].id, "response": response, "error": error}

    def spell(self, index: int, digest: str, fields: Mapping[str, Any]) -> bytes:
        row = {"id": _OPENAI_ID + digest, **fields}
        if row.get("response"):
            row["response"] = {**row["response"], "request_id": f"req_{digest[:16]}"}
        return json_line(row).encode() + b"\n"

    def _take_digest(self, fields: dict[str, Any]) -> str:
        return str(fields.pop("id")).removeprefix(_OPENAI_ID)


def side_row(index: int, digest: str, fields: Mapping[str, Any]) -> bytes:
    return json_line({"index": index, "digest": digest, **fields}).encode() + b"\n"


def not_a_result(path: Path, line: int) -> InputError:
    return InputError(
        f"line {line} of {path} is not a result of treadle batch, in this job's form: "
        "choose another --output, or delete that file"
    )
