"""Writes vectors as NumPy's array, as JSON Lines or as Parquet."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.cli.tables.table import cell_text
from treadle.cli.terminal import json_line
from treadle.errors import InputError


class TextRow(NamedTuple):
    line: int
    id: Any  # None if the row has none
    text: str


class EmbeddedChunk(NamedTuple):
    rows: list[TextRow]
    vectors: NDArray[np.float32]
    truncated: set[int]  # indices into `rows`


# It gets all the rows, and then their vectors as they are computed.
Writer = Callable[[BinaryIO, list[TextRow], Iterable[EmbeddedChunk]], None]


def choose_writer(output: Path) -> Writer:
    suffix = ".jsonl" if str(output) == "-" else output.suffix.lower()
    writers = {".npy": _write_npy, ".jsonl": _write_json_lines, ".parquet": _write_parquet}
    if suffix not in writers:
        raise InputError(f"--output must end in .npy, .jsonl or .parquet, unlike {output}")
    if suffix == ".parquet" and find_spec("pyarrow") is None:
        raise InputError("writing Parquet needs pyarrow: pip install 'treadle[parquet]'")
    return writers[suffix]


def _write_npy(file: BinaryIO, rows: list[TextRow], chunks: Iterable[EmbeddedChunk]) -> None:
    for number, (_, vectors, _) in enumerate(chunks):
        if number == 0:
            header = np.lib.format.header_data_from_array_1_0(vectors)
            shape = len(rows), vectors.shape[1]
            np.lib.format.write_array_header_1_0(file, {**header, "shape": shape})
        file.write(vectors.data)


def _write_json_lines(file: BinaryIO, _: list[TextRow], chunks: Iterable[EmbeddedChunk]) -> None:
    for rows, vectors, truncated in chunks:
        for index, (row, vector) in enumerate(zip(rows, vectors, strict=True)):
            record = {name: value for name, value in row._asdict().items() if value is not None}
            record |= {"truncated": index in truncated, "embedding": vector.tolist()}
            file.write(json_line(record).encode() + b"\n")
        file.flush()


def _write_parquet(file: BinaryIO, every: list[TextRow], chunks: Iterable[EmbeddedChunk]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    ids = [row.id for row in every if row.id is not None]
    are_numbers = all(type(each) is int and abs(each) < 2**63 for each in ids)

    def table(rows: list[TextRow], vectors: NDArray[np.float32], truncated: set[int]) -> Any:
        own = [r.id if are_numbers or r.id is None else cell_text(r.id) for r in rows]
        return pa.table(
            {
                "line": [row.line for row in rows],
                **(
                    {"id": pa.array(own, pa.int64() if are_numbers else pa.string())} if ids else {}
                ),
                "text": [row.text for row in rows],
                "truncated": [index in truncated for index in range(len(rows))],
                "embedding": pa.FixedSizeListArray.from_arrays(
                    np.asarray(vectors).ravel(), vectors.shape[1]
                ),
            }
        )

    tables = (table(*chunk) for chunk in chunks)
    first = next(tables)
    with parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for each in tables:
            writer.write_table(each)
