"""A batch job's results, kept so that a second run computes only what is new or changed.

The output always holds the job's first rows, in order. Rows that are ready before their turn wait
in OUTPUT.pending, and answers to lines that have left the input go to OUTPUT.superseded. A row is
on disk in its new place before it leaves its old one, so a job may be killed, or its disk may
fill, at any moment.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from treadle.atomic import write_error
from treadle.cli.records import json_line
from treadle.cli.terminal import say
from treadle.errors import InputError

_ROW_START = b'{"index": 0, "digest": "'


class _Row(NamedTuple):
    position: int
    digest: str
    failed: bool
    line: bytes


def check_output(path: Path) -> None:
    """Refuses a place that plainly cannot take results. It creates nothing."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    for each in (path, *_side_files(path)):
        next(_read_rows(each), None)


@contextmanager
def open_results(path: Path, digests: Sequence[str]) -> Iterator["Results"]:
    """`digests` names what each row answers. No two are equal."""
    with ExitStack() as files:
        output = files.enter_context(_open(path))
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another job is writing {path}") from None
        except OSError:
            pass  # this file system has no locks
        yield Results(output, path, digests, files)


class Results:
    def __init__(
        self, output: BinaryIO, path: Path, digests: Sequence[str], files: ExitStack
    ) -> None:
        self.failed = 0
        self._output, self._digests, self._files = output, digests, files
        self._pending, self._superseded = _side_files(path)
        self._opened: dict[Path, BinaryIO] = {}
        self._written = 0
        self._early: dict[int, bytes] = {}
        self._resume(path)
        self._write_ready()

    def missing(self) -> list[int]:
        return [i for i in range(self._written, len(self._digests)) if i not in self._early]

    def add(self, index: int, fields: Mapping[str, Any]) -> None:
        row = {"index": index, "digest": self._digests[index], **fields}
        self._early[index] = json_line(row).encode() + b"\n"
        self.failed += "error" in row
        if index != self._written and "error" not in row:
            _append(self._side_file(self._pending), self._early[index])
        self._write_ready()

    def _resume(self, path: Path) -> None:
        """Takes over earlier answers. Failed rows are tried again: their cause may be gone."""
        rows = list(_read_rows(path))
        waiting = list(_read_rows(self._pending))
        positions = {digest: index for index, digest in enumerate(self._digests)}
        answers = {row.digest: row.line for row in (*waiting, *rows) if not row.failed}
        if answers and answers.keys().isdisjoint(positions):
            files = " and ".join(str(each) for each in (path, self._pending) if each.exists())
            raise InputError(
                f"the results in {files} are not from this job (its input, model or options "
                "differ): choose another --output, or delete them"
            )

        for row in rows:
            if row.failed or not (row.position == positions.get(row.digest) == self._written):
                break
            self._written += 1
        if unwanted := [line for digest, line in answers.items() if digest not in positions]:
            saved = {row.line for row in _read_rows(self._superseded)}
            unsaved = b"".join(line for line in unwanted if line not in saved)
            _append(self._side_file(self._superseded), unsaved, sync=True)
            say(f"answers to changed or removed lines are in {self._superseded}: {len(unwanted)}")
        for digest, line in answers.items():
            if (index := positions.get(digest, -1)) >= self._written:
                self._early[index] = _numbered(line, index)
        if moved := [row.line for row in rows[self._written :] if not row.failed]:
            _append(self._side_file(self._pending), b"".join(moved), sync=True)
        _keep_only(self._output, rows[: self._written])

    def _write_ready(self) -> None:
        while self._written in self._early:
            _append(self._output, self._early.pop(self._written))
            self._written += 1
        if self._written == len(self._digests):
            _append(self._output, b"", sync=True)
            self._pending.unlink(missing_ok=True)

    def _side_file(self, path: Path) -> BinaryIO:
        if path not in self._opened:
            rows = list(_read_rows(path))
            self._opened[path] = self._files.enter_context(_open(path))
            _keep_only(self._opened[path], rows)
        return self._opened[path]


def _open(path: Path) -> BinaryIO:
    """With no buffer, whose rest would be tried again on closing, after a write has failed."""
    try:
        return path.open("ab", buffering=0)
    except OSError as cause:
        raise write_error(path, cause) from cause


def _append(file: BinaryIO, data: bytes, *, sync: bool = False) -> None:
    try:
        while data:  # a write may take only a part
            data = data[file.write(data) :]
        if sync:
            os.fsync(file.fileno())
    except OSError as cause:
        raise write_error(Path(file.name), cause) from cause


def _side_files(path: Path) -> tuple[Path, Path]:
    return Path(f"{path}.pending"), Path(f"{path}.superseded")


def _read_rows(path: Path) -> Iterator[_Row]:
    """Leaves out a last row that was cut off, and refuses a file that holds anything but rows."""
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a plain file: choose another --output")
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            begins_well = _ROW_START.startswith(_numbered(line, 0)[: len(_ROW_START)])
            if begins_well and (row := _parse_row(line)):
                yield row
            elif not begins_well or line.endswith(b"\n"):
                raise InputError(
                    f"line {number} of {path} is not a result of treadle batch: "
                    "choose another --output, or delete that file"
                )


def _parse_row(line: bytes) -> _Row | None:
    with suppress(ValueError, RecursionError):
        row = json.loads(line)
        return _Row(row["index"], row["digest"], "error" in row, line.removesuffix(b"\n") + b"\n")
    return None


def _numbered(line: bytes, index: int) -> bytes:
    return re.sub(rb"\d+", b"%d" % index, line, count=1)


def _keep_only(file: BinaryIO, rows: Sequence[_Row]) -> None:
    """Cuts a file after its first rows, and ends the last of them if it lacks its newline."""
    size, present = sum(len(row.line) for row in rows), os.fstat(file.fileno()).st_size
    if present > size:
        file.truncate(size)
    elif present < size:
        _append(file, b"\n")
