"""Copies matrices from their files into the layout that the kernels read, near their readers.

The system gives a page to the NUMA node that first writes it. Threads share a loop in order, so
the work is ordered for each node to pack the rows that it will multiply. That needs no privilege,
follows any policy from `numactl`, and spills to another node when one is full.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.backends.cpu.memory import packed_bytes, reserve
from treadle.graph import Trace, ops
from treadle.graph.prediction import programs
from treadle.system import topology
from treadle.weights import Progress, Tensor

Product = tuple[Tensor, ...]  # matrices whose strips the threads share as one run

_SMALLEST_BATCH, _LARGEST_BATCH = 2**25, 2**28  # bytes of matrices that are repacked in one call


def repack(
    cpu: _native.Cpu, trace: Trace, skipped: Collection[Tensor], progress: Progress | None
) -> dict[Tensor, _native.Matrix]:
    """A trace's matrices, but for those `skipped`, side by side in memory of our own."""
    sizes = {tensor: packed_bytes(tensor) for tensor in trace.matrices() if tensor not in skipped}
    arena = reserve((sum(sizes.values()),), np.uint8, dense=True)
    starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    packed = {tensor: arena[starts[tensor] :][:size] for tensor, size in sizes.items()}
    places = topology.place_threads(cpu.threads(), topology.physical_cores())
    node_threads = list(Counter(place.node for place in places).values()) or [1]
    done = 0
    for batch in _batches({p: sum(map(sizes.__getitem__, p)) for p in _products(trace, sizes)}):
        sources = {tensor: tensor.read() for product in batch for tensor in product}
        parts = rows_by_node(batch, node_threads)
        pairs = [_pair(tensor, rows, sources[tensor], packed[tensor]) for tensor, rows in parts]
        if progress and not done:
            progress("load", 0, arena.size)  # from here on, the GIL is mostly free
        cpu.pack_all(pairs)
        for tensor in sources:
            tensor.release()
            done += sizes[tensor]
        del sources, pairs  # they may hold rearranged copies
        if progress:
            progress("load", done, arena.size)
    return {
        tensor: _native.Matrix(data, tensor.type.name, *tensor.shape, packed=True)
        for tensor, data in packed.items()
    }


def rows_by_node(
    products: Sequence[Product], node_threads: Sequence[int]
) -> Iterator[tuple[Tensor, range]]:
    """The rows that the first node's threads multiply in each product, then the next node's."""
    threads = sum(node_threads)
    for low, high in pairwise(accumulate(node_threads, initial=0)):
        for product in products:
            strips = [-(-tensor.shape[0] // _native.STRIP) for tensor in product]
            first, end = sum(strips) * low // threads, sum(strips) * high // threads
            for tensor, before in zip(product, accumulate(strips, initial=0), strict=False):
                start, stop = (max(0, each - before) * _native.STRIP for each in (first, end))
                if rows := range(tensor.shape[0])[start:stop]:
                    yield tensor, rows


def _pair(
    tensor: Tensor, rows: range, source: NDArray[np.uint8], packed: NDArray[np.uint8]
) -> tuple[_native.Matrix, NDArray[np.uint8]]:
    """Whole strips of a matrix, and the bytes that they are packed into."""
    (height, width), name = tensor.shape, tensor.type.name
    data = source.reshape(height, -1)[rows.start : rows.stop].ravel()
    strips = packed.reshape(-(-height // _native.STRIP), -1)
    target = strips[rows.start // _native.STRIP : -(-rows.stop // _native.STRIP)].ravel()
    return _native.Matrix(data, name, len(rows), width, packed=False), target


def _products(trace: Trace, wanted: Collection[Tensor]) -> Iterator[Product]:
    """Each wanted matrix once, with those beside which it is first used."""
    left = set(wanted)
    for op in (op for program in programs(trace) for op in program.ops):
        new = tuple(tensor for tensor in dict.fromkeys(op.matrices()) if tensor in left)
        left.difference_update(new)
        if new and isinstance(op, ops.Linear) and not op.gate:
            yield new
        else:
            yield from ((tensor,) for tensor in new)


def _batches(sizes: Mapping[Product, int]) -> Iterator[list[Product]]:
    """Groups products into a few calls, which leaves the GIL to the tokenizer as it loads.

    A batch is in memory twice. Starting with the largest products, and taking only half of what is
    left, keeps that below the peak. The others keep their order, and so fill whole huge pages.
    """
    batch: list[Product] = []
    left, size = sum(sizes.values()), 0
    for product, more in sorted(sizes.items(), key=lambda item: -(item[1] // _SMALLEST_BATCH)):
        if size and size + more > min(max(left // 2, _SMALLEST_BATCH), _LARGEST_BATCH):
            yield batch
            left, batch, size = left - size, [], 0
        batch.append(product)
        size += more
    yield batch
