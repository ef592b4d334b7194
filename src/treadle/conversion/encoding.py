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
from treadle.weights import Tensor, WeightType, to_bf16

# A few milliseconds of work: it stays in cache, and Ctrl-C never waits long.
CHUNK_WEIGHTS = 1 << 18
MAX_THREADS = 64  # each holds chunks, so this bounds the memory
_LARGEST_HALF = 65504.0
_LARGEST = {"F32": float(np.finfo(np.float32).max), "BF16": float.fromhex("0x1.fep127")}


@dataclass(frozen=True)
class Export:
    """Tensors, and how they are to be stored, one after another, as one."""

    name: str
    parts: tuple[Tensor, ...]
    shape: tuple[int, ...]
    type: WeightType

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(self.shape)


class Chunk(NamedTuple):
    """Some rows of a tensor, in their new type."""

    data: NDArray[np.uint8]
    source_bytes: int
    finished: Tensor | None  # the part that ends here
    is_last: bool  # of its export


@contextmanager
def encoded_chunks(exports: Iterable[Export], threads: int) -> Iterator[Iterator[Chunk]]:
    """The tensors' new bytes in order, with only a few chunks in memory at a time."""

    def chunks() -> Iterator[Chunk]:
        pending: deque[Future[Chunk]] = deque()
        for export in exports:
            for index, part in enumerate(export.parts):
                rows = part.read().reshape(-1, part.type.nbytes(part.shape[1:][-1:]))
                step = max(1, part.type.nbytes((CHUNK_WEIGHTS,)) // rows.shape[1])
                for start in range(0, len(rows), step):
                    span = rows[start : start + step]
                    ends = start + step >= len(rows)
                    pending.append(pool.submit(_encode_rows, export, index, span, ends))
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


def _encode_rows(export: Export, index: int, rows: NDArray[np.uint8], ends_part: bool) -> Chunk:
    part = export.parts[index]
    if part.type == export.type and not part.type.is_float:
        data = rows
    else:
        values = replace(part, shape=(len(rows), -1), read=rows.ravel).floats()
        _check_range(values, part.name, export.type)
        data = _encode(values, export.type)
    is_last = ends_part and index == len(export.parts) - 1
    return Chunk(data, rows.nbytes, part if ends_part else None, is_last)


def _check_range(values: NDArray[np.float32], name: str, kind: WeightType) -> None:
    # Quantised types have float16 scales, and so its range.
    peak, largest = float(np.abs(values).max()), _LARGEST.get(kind.name, _LARGEST_HALF)
    if not np.isfinite(peak):
        raise ModelError(f"tensor {name} holds a NaN or an infinity")
    if peak > largest:
        raise ModelError(
            f"tensor {name} holds a weight of size {peak:g}, "
            f"but {kind.name} reaches only {largest:g}"
        )


def _encode(values: NDArray[np.float32], kind: WeightType) -> NDArray[np.uint8]:
    if not kind.is_float:
        return quantize(values, kind.name)
    if kind.name == "BF16":
        return to_bf16(values).view(np.uint8)
    return values.astype(f"<f{kind.block_bytes}", copy=False).view(np.uint8)
