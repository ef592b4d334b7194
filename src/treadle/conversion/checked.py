"""Writes what is made from a model's files, unless those change meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from treadle.checkpoints.snapshot import Snapshot
from treadle.system.atomic import atomic_file


@contextmanager
def checked_file(path: Path, source: Snapshot, size: int) -> Iterator[BinaryIO]:
    """An atomic file, which appears only if the source has stayed as it was."""
    with atomic_file(path, size) as file, source.reading():
        yield file
