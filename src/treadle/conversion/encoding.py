"""Re-encodes tensors a few rows at a time, on several threads."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle._quantize import quantize
from treadle.conversion.compensation import quantize_rows
from treadle.conversion.moments import Factors
from treadle.errors import ModelError
from treadle.weights import Tensor, WeightType, to_bf16

# A few milliseconds of work: it stays in cache, and Ctrl-C never waits long.
CHUNK_WEIGHTS = 1 << 18
_COMPENSATED_ROWS = 256  # in a chunk, which reads all of the factors once
MAX_THREADS = 64  # each holds chunks, so this bounds the memory
_LARGEST_HALF = 65504.0
_LARGEST = {"F32": float(np.finfo(np.float32).max), "BF16": float.fromhex("0x1.fep127")}

StoredFactors = Callable[[], Factors]  # they are large, and so are loaded when they are needed


@dataclass(frozen=True)
class Export:
    """Tensors, and how they are to be stored, one after another, as one."""

    name: str
    parts: tuple[Tensor, ...]
    shape: tuple[int, ...]
    type: WeightType
    factors: Sequence[StoredFactors] = ()  # of its inputs: one for each equal run of its rows

    @property
    def is_rounded(self) -> bool:
        """Whether floats are quantised to make it."""
        return not self.type.is_float and self.parts[0].type.is_float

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
            for span in _spans(export):
                pending.append(pool.submit(_encode_rows, export, *span))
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


def _spans(export: Export) -> Iterator[tuple[int, NDArray[np.uint8], bool, Factors | None]]:
    """Rows of one part and with the same factors: the part's index, they, and whether it ends."""
    stored = iter(export.factors if export.is_rounded else ())
    run = math.prod(export.shape[:-1]) // len(export.factors) if export.factors else math.inf
    factors, left = None, 0.0  # the rows that those factors have yet to serve
    for index, part in enumerate(export.parts):
        rows = part.read().reshape(-1, part.type.nbytes(part.shape[1:][-1:]))
        step = max(1, part.type.nbytes((CHUNK_WEIGHTS,)) // rows.shape[1])
        while len(rows):
            if not left:
                factors, left = next(stored, lambda: None)(), run
            count = int(min(_COMPENSATED_ROWS if factors else step, left, len(rows)))
            span, rows, left = rows[:count], rows[count:], left - count
            yield index, span, not len(rows), factors


def _encode_rows(
    export: Export, index: int, rows: NDArray[np.uint8], ends_part: bool, factors: Factors | None
) -> Chunk:
    part = export.parts[index]
    if part.type == export.type and not part.type.is_float:
        data = rows
    else:
        values = replace(part, shape=(len(rows), -1), read=rows.ravel).floats()
        check_range(values, part.name, export.type)
        data = (
            quantize_rows(values, export.type, factors) if factors else _encode(values, export.type)
        )
    is_last = ends_part and index == len(export.parts) - 1
    return Chunk(data, rows.nbytes, part if ends_part else None, is_last)


def check_range(values: NDArray[np.float32], name: str, kind: WeightType) -> None:
    """Refuses weights that a type cannot hold."""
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
