"""Parquet, through PyArrow."""

import base64
import json
from typing import Any

from treadle.cli.tables.table import Row, Table
from treadle.errors import InputError


def read_parquet(name: str, data: bytes) -> Table:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError(
            f"{name} needs pyarrow, which is missing: pip install 'treadle[parquet]'"
        ) from None
    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        for place, column in enumerate(table.schema):
            if pa.types.is_timestamp(column.type):  # Python's have no nanoseconds
                table = table.set_column(place, column.name, table[place].cast(pa.string()))
        records = json.loads(json.dumps(table.to_pylist(), default=_as_text), parse_constant=_null)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name} cannot be read as Parquet: {error}") from None
    return Table(name, "parquet", [Row(*each) for each in enumerate(records, 1)], "row")


def _as_text(value: Any) -> str:
    """For what JSON has no type for: dates, decimals and bytes."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _null(_: str) -> None:
    """pandas writes NaN for a missing value."""
