"""Measures how fast threads can read memory and multiply bytes, when they do nothing else."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from treadle.backends.cpu.memory import reserve
from treadle.backends.cpu.processor import open_processor
from treadle.system import machine

_MOST_BYTES = 2**30  # more than any cache holds
# Which is fastest differs between processors: the streams that a thread reads side by side, and
# whether it prefetches as the kernels do.
_WAYS = {
    f"{streams} stream{'s' * (streams > 1)}{' with prefetching' * ahead}": (streams, ahead)
    for streams in (1, 2, 4, 8)
    for ahead in (False, True)
}


def memory_bandwidth(threads: int, size: int = _MOST_BYTES) -> tuple[float, str]:
    """The most bytes per second in reading `size` bytes again and again, and by which way."""
    size = max(min(size, _MOST_BYTES, machine.available_memory() // 2), threads * 2**19)
    cpu, data = open_processor(threads), reserve((size,), np.uint8, dense=True)
    cpu.fill(data)
    return max((_best_rate(partial(cpu.read, data, *way), 3), name) for name, way in _WAYS.items())


def int8_peak(threads: int) -> float:
    """The most products of two bytes per second, each added to a sum, by vector dot products."""
    return _best_rate(partial(open_processor(threads).multiply, 32 * threads), 10)


def _best_rate(work: Callable[[], int], rounds: int) -> float:
    best = 0.0
    for _ in range(rounds):
        started = time.perf_counter()
        best = max(best, work() / (time.perf_counter() - started))
    return best
