"""A batch job's results file, which is only ever appended to and so can be resumed."""

import fcntl
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from treadle.cli.records import json_line
from treadle.errors import InputError


class Results:
    """Row i carries `index` i, and a `digest` of what it answers, to tell this job's rows."""

    def __init__(self, file: BinaryIO, path: Path, digests: Sequence[str]) -> None:
        self.written = self.failed = 0
        self._file, self._digests = file, digests
        self._early: dict[int, Mapping[str, Any]] = {}  # finished before their turn
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another job is writing {path}") from None
        except OSError:
            pass  # this file system has no locks
        self._resume(path)

    def add(self, index: int, row: Mapping[str, Any]) -> None:
        self._early[index] = row
        while self.written in self._early:
            row = self._heading() | dict(self._early.pop(self.written))
            self._file.write(json_line(row).encode() + b"\n")
            self._count(row)
        self._file.flush()

    def _heading(self) -> dict[str, Any]:
        return {"index": self.written, "digest": self._digests[self.written]}

    def _count(self, row: Mapping[str, Any]) -> None:
        self.written += 1
        self.failed += "error" in row

    def _resume(self, path: Path) -> None:
        self._file.seek(0)
        for line in self._file:
            if self.written < len(self._digests):
                start = json_line(self._heading())[:-1].encode()
                if not line.endswith(b"\n") and start.startswith(line[: len(start)]):
                    self._file.truncate(self._file.seek(-len(line), os.SEEK_END))  # it was cut off
                    return
                if line.startswith(start):
                    with suppress(ValueError):
                        self._count(json.loads(line))
                        continue
            raise InputError(
                f"line {self.written + 1} of {path} is not from this job (its input, model or "
                "options differ): choose another --output, or delete that file"
            )
