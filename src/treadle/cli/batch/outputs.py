"""A batch job's output, written so that a second run computes only what is new or changed.

The output always holds the job's first rows, in order. Rows that are ready before their turn wait
in OUTPUT.pending, and rows that are replaced or removed go to OUTPUT.superseded. A row is
on disk in its new place before it leaves its old one, so a job may be killed, or its disk may
fill, at any moment.
"""

import fcntl
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from treadle.cli.batch.formats import BatchFormat, SavedRow, json_row
from treadle.cli.batch.row_digests import RowMatch
from treadle.cli.terminal import say
from treadle.errors import InputError
from treadle.system.atomic import write_error

Matcher = Callable[[str, Mapping[str, Any]], RowMatch | None]
_SIDE_FORMAT = BatchFormat()  # JSON Lines, whatever the output is


def check_output(path: Path, format: BatchFormat, overwrite: bool = False) -> None:
    """Refuses a place that plainly cannot take results. It creates nothing."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if _exists(path) and not overwrite:
        next(format.read(path), None)
    for each in _side_files(path):
        next(_read(each, _SIDE_FORMAT), None)


@contextmanager
def open_output(
    path: Path, format: BatchFormat, match: Matcher, overwrite: bool = False
) -> Iterator["OrderedOutput"]:
    """Locks an output file, and takes over the earlier answers that `match` finds a row for."""
    with ExitStack() as files:
        output = files.enter_context(_open(path))
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another job is writing {path}") from None
        except OSError:
            pass  # this file system has no locks
        if overwrite:
            _side_files(path)[0].unlink(missing_ok=True)
            output.truncate(0)
        yield ResumableOutput(output, path, format, match, files)


class OrderedOutput:
    """Writes rows to standard output in the input's order, whatever order they are added in."""

    def __init__(self, format: BatchFormat) -> None:
        self.digests: dict[int, str] = {}  # of the rows that have an answer
        self._format, self._written = format, 0
        self._early: dict[int, bytes] = {}  # rows that are ready before their turn

    def missing(self) -> list[int]:
        """The rows that are still to be added."""
        return [i for i in range(self._written, len(self._format.requests)) if i not in self._early]

    def add(self, index: int, digest: str, fields: Mapping[str, Any]) -> None:
        if not fields.get("error"):
            self.digests[index] = digest
        self._early[index] = self._format.encode(index, digest, fields)
        self._write_ready()

    def _write_ready(self) -> None:
        while self._written in self._early:
            self._write(self._early.pop(self._written))
            self._written += 1

    def _write(self, data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


class ResumableOutput(OrderedOutput):
    """Writes rows to a file in order, and keeps those that are early in OUTPUT.pending."""

    def __init__(
        self,
        output: BinaryIO,
        path: Path,
        format: BatchFormat,
        match: Matcher,
        files: ExitStack,
    ) -> None:
        super().__init__(format)
        self._output, self._files = output, files
        self._pending, self._superseded = _side_files(path)
        self._opened: dict[Path, BinaryIO] = {}
        self._resume(path, match)
        self._write_ready()

    def add(self, index: int, digest: str, fields: Mapping[str, Any]) -> None:
        if index != self._written and not fields.get("error"):
            _append(self._side_file(self._pending), json_row(index, digest, fields))
        super().add(index, digest, fields)

    def _resume(self, path: Path, match: Matcher) -> None:
        """Takes over earlier answers. Failed rows are tried again: their cause may be gone."""
        unwanted: dict[str, SavedRow] = {}
        is_related = False

        def take(saved: SavedRow) -> int | None:
            """Keeps a saved answer that still stands, and returns its row."""
            nonlocal is_related
            if saved.fields.get("error"):
                return None
            found = match(saved.digest, saved.fields)
            is_related |= found is not None
            if found is None or found.digest is None:
                unwanted[_content_key(saved)] = saved
                return None
            if self._format.would_lose_cells(found.row, saved):
                unwanted[_content_key(saved)] = saved
            self._early[found.row] = self._format.encode(found.row, found.digest, saved.fields)
            self.digests[found.row] = found.digest
            return found.row

        for saved in _read(self._pending, _SIDE_FORMAT):
            take(saved)
        header, moved = self._format.header, []
        with path.open("rb") as file:
            size = len(header) if file.read(len(header)) == header else 0  # of what stays
            is_in_place = size == len(header)
            for saved in _read(path, self._format):
                index = take(saved)
                row = self._early[index] if index == self._written else None
                is_in_place = is_in_place and row is not None and file.read(len(row)) == row
                if is_in_place:
                    size += len(self._early.pop(self._written))
                    self._written += 1
                elif index is not None:
                    moved.append(json_row(index, self.digests[index], saved.fields))
        if unwanted and not is_related:
            files = " and ".join(str(each) for each in (path, self._pending) if each.exists())
            raise InputError(
                f"the results in {files} are not from this job (its input, model or options "
                "differ): choose another --output, or give --overwrite"
            )

        if unwanted:
            known = set(map(_content_key, _read(self._superseded, _SIDE_FORMAT)))
            unsaved = (saved for key, saved in unwanted.items() if key not in known)
            rows = b"".join(json_row(each.index, each.digest, each.fields) for each in unsaved)
            _append(self._side_file(self._superseded), rows, sync=True)
            say(f"rows that were replaced or removed are in {self._superseded}: {len(unwanted)}")
        if moved:
            _append(self._side_file(self._pending), b"".join(moved), sync=True)
        if size < path.stat().st_size:
            self._output.truncate(size)
        self._write(header[size:])

    def _write_ready(self) -> None:
        super()._write_ready()
        if self._written == len(self._format.requests):
            _append(self._output, b"", sync=True)
            self._pending.unlink(missing_ok=True)

    def _write(self, data: bytes) -> None:
        _append(self._output, data)

    def _side_file(self, path: Path) -> BinaryIO:
        """A side file, open to append after its last whole row."""
        if path not in self._opened:
            size, end = 0, b"\n"
            for saved in _read(path, _SIDE_FORMAT):
                size, end = size + len(saved.data), saved.data[-1:]
            file = self._opened[path] = self._files.enter_context(_open(path))
            file.truncate(size)
            _append(file, b"" if end == b"\n" else b"\n")
        return self._opened[path]


def _open(path: Path) -> BinaryIO:
    """Opens to append, unbuffered: closing would retry a buffer's rest after a failed write."""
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


def _content_key(saved: SavedRow) -> str:
    """What a saved row holds, apart from its place."""
    return repr((saved.digest, saved.fields))


def _read(path: Path, format: BatchFormat) -> Iterator[SavedRow]:
    return format.read(path) if _exists(path) else iter(())


def _exists(path: Path) -> bool:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file: choose another --output")
    return path.exists()
