"""Keeps arrays on disk, so that calibration needs the memory of one layer only."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from treadle.conversion.moments import Factors, Floats

_CHUNK_ROWS = 1024


@contextmanager
def scratch_file(folder: Path) -> Iterator[BinaryIO]:
    """A file without a name."""
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # after a failed write, closing would try it again
            file.close()


class RowFile:
    """Float32 rows of one width, in a file."""

    def __init__(self, file: BinaryIO, width: int) -> None:
        self._file, self._width, self._count = file, width, 0

    def append(self, rows: Floats) -> None:
        self._file.write(rows.data)
        self._file.flush()
        self._count += len(rows)

    def chunks(
        self, rows: NDArray[np.intp] | None = None, columns: slice = slice(None)
    ) -> Iterator[Floats]:
        """Copies of the given rows, by default all, some at a time."""
        rows = np.arange(self._count) if rows is None else rows
        for start in range(0, len(rows), _CHUNK_ROWS):
            # A new mapping each time, since the pages of one that lasted would count as memory.
            whole = np.memmap(self._file, np.float32, "r", shape=(self._count, self._width))
            chunk = np.asarray(whole[rows[start : start + _CHUNK_ROWS], columns])
            del whole
            yield chunk


def put_away(file: BinaryIO, factors: Factors) -> Callable[[], Factors]:
    """Appends the factors' panels to a file, in float16. The result reads them back."""
    start = file.seek(0, 2)
    for panel in factors.panels:
        file.write(panel.astype(np.float16, order="C").data)
    file.flush()
    shapes = [panel.shape for panel in factors.panels]
    return partial(_take_out, file, start, shapes, factors._replace(panels=()))


def _take_out(file: BinaryIO, start: int, shapes: list[tuple[int, ...]], rest: Factors) -> Factors:
    file.seek(start)
    halves = (np.ndarray(shape, np.float16, file.read(2 * shape[0] * shape[1])) for shape in shapes)
    return rest._replace(panels=[panel.astype(np.float32) for panel in halves])
