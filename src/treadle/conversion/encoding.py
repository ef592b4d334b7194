"""Re-encodes tensors a few rows at a time, on several threads."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle._quantize import quantize
from treadle.errors import ModelError
from treadle.weights import Tensor, WeightType

# A few milliseconds of work: it stays in cache, and Ctrl-C never waits long.
CHUNK_WEIGHTS = 1 << 18
MAX_THREADS = 64  # each holds chunks, so this bounds the memory
_LARGEST_HALF = 65504.0
_LARGEST = {"F32": float(np.finfo(np.float32).max), "BF16": float.fromhex("0x1.fep127")}


@dataclass(frozen=True)
class Export:
    """A float tensor, and how it is to be stored."""

    name: str
    source: Tensor
    type: WeightType
    row_order: NDArray[np.intp] | None = None  # for each row, or entry of a vector, its source

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(self.source.shape)


class Chunk(NamedTuple):
    export: Export
    data: NDArray[np.uint8]
    source_bytes: int
    is_last: bool  # of its tensor


@contextmanager
def encoded_chunks(exports: Iterable[Export], threads: int) -> Iterator[Iterator[Chunk]]:
    """The tensors' new bytes in order, with only a few chunks in memory at a time."""

    def chunks() -> Iterator[Chunk]:
        pending: deque[Future[Chunk]] = deque()
        for export in exports:
            rows = export.source.read().reshape(export.source.shape[0], -1)
            step = max(1, CHUNK_WEIGHTS * export.source.type.block_bytes // rows.shape[1])
            for start in range(0, len(rows), step):
                pending.append(pool.submit(_encode_rows, export, rows, start, start + step))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    threads = min(threads, MAX_THREADS)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="treadle-quantize")
    try:
        yield chunks()
    finally:
        pool.shutdown(cancel_futures=True)


def _encode_rows(export: Export, rows: NDArray[np.uint8], start: int, stop: int) -> Chunk:
    source = export.source
    part = rows[start:stop] if export.row_order is None else rows[export.row_order[start:stop]]
    values = replace(source, shape=(len(part), *source.shape[1:]), read=part.ravel).floats()
    _check_range(values, export)
    return Chunk(export, _encode(values, export.type), part.nbytes, stop >= len(rows))


def _check_range(values: NDArray[np.float32], export: Export) -> None:
    # Quantised types have float16 scales, and so its range.
    peak, largest = float(np.abs(values).max()), _LARGEST.get(export.type.name, _LARGEST_HALF)
    if not np.isfinite(peak):
        raise ModelError(f"tensor {export.source.name} holds a NaN or an infinity")
    if peak > largest:
        raise ModelError(
            f"tensor {export.source.name} holds a weight of size {peak:g}, "
            f"but {export.type.name} reaches only {largest:g}"
        )


def _encode(values: NDArray[np.float32], kind: WeightType) -> NDArray[np.uint8]:
    if not kind.is_float:
        return quantize(values.reshape(-1, values.shape[-1]), kind.name)
    if kind.name == "BF16":
        bits = values.view(np.uint32)
        rounded = bits + 0x7FFF + (bits >> 16 & 1)  # to nearest, ties to even
        return (rounded >> 16).astype("<u2").view(np.uint8)
    return values.astype(f"<f{kind.block_bytes}", copy=False).view(np.uint8)
