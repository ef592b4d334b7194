"""Makes a trace's matrices ready for the kernels."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from treadle import _native
from treadle.backends.cpu.memory import packed_bytes, reserve
from treadle.graph import Trace
from treadle.weights import Progress, Tensor

_SMALLEST_BATCH, _LARGEST_BATCH = 2**23, 2**28  # bytes


def _in_place(tensor: Tensor) -> _native.Matrix:
    """The matrix as its file has it. The kernels then pack each span as they come to it."""
    return _native.Matrix(tensor.read(), tensor.type.name, *tensor.shape, packed=False)


def prepare_matrices(
    cpu: _native.Cpu, trace: Trace, mmap: bool, progress: Progress | None
) -> dict[Tensor, _native.Matrix]:
    """Unless `mmap`, repacks them into our own memory, giving the file's pages back as it goes."""
    if mmap:
        return {tensor: _in_place(tensor) for tensor in set(trace.matrices())}
    sizes = {tensor: packed_bytes(tensor) for tensor in trace.matrices()}
    arena = reserve((sum(sizes.values()),), np.uint8, dense=True)
    starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    matrices, done = {}, 0
    for batch in _batches(sizes):
        pairs = []
        for tensor in batch:
            packed = arena[starts[tensor] :][: sizes[tensor]]
            pairs.append((_in_place(tensor), packed))
            matrices[tensor] = _native.Matrix(packed, tensor.type.name, *tensor.shape, packed=True)
            done += packed.size
        cpu.pack_all(pairs)
        for tensor in batch:
            tensor.release()
        if progress:
            progress("load", done, arena.size)
    return matrices


def _batches(sizes: Mapping[Tensor, int]) -> Iterator[list[Tensor]]:
    """Few calls leave the GIL to the tokenizer, which loads meanwhile.

    A batch is in memory twice. Starting with the largest matrices, and taking only half of what is
    left, keeps that below the peak.
    """
    batch: list[Tensor] = []
    left, size = sum(sizes.values()), 0
    for tensor, more in sorted(sizes.items(), key=lambda item: -item[1]):
        if size and size + more > min(max(left // 2, _SMALLEST_BATCH), _LARGEST_BATCH):
            yield batch
            left, batch, size = left - size, [], 0
        batch.append(tensor)
        size += more
    yield batch
