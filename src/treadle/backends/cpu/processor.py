"""Chooses the kernels and starts the threads."""

import os
import time
from pathlib import Path

import numpy as np

from treadle import _native
from treadle.backends.cpu.memory import reserve
from treadle.errors import InputError
from treadle.system import machine

SLICE_SECONDS = 0.05  # how long the native loop runs before Python gets a say


def instruction_set() -> str:
    """The best kernels that this machine runs, unless TREADLE_ISA names others."""
    usable = _native.instruction_sets()
    name = os.environ.get("TREADLE_ISA") or usable[0]
    if name not in usable:
        raise InputError(f"TREADLE_ISA is {name!r}, but this machine runs {', '.join(usable)}")
    return name


def build_stamp() -> tuple[int, int]:
    """A value that changes whenever the kernels are built again."""
    found = Path(_native.__file__).stat()
    return found.st_size, found.st_mtime_ns


def open_processor(threads: int | None) -> _native.Cpu:
    """The kernels, with a pool of so many threads: by default, as many as suit the machine."""
    return _native.Cpu(instruction_set(), threads or machine.default_threads())


def reading_times(threads: int, size: int, rounds: int) -> list[list[float]]:
    """The seconds to read `size` bytes each time, without our prefetching and with it.

    On so plain a loop, the processor's own prefetching can be a quarter faster than ours.
    """
    cpu, values = open_processor(threads), reserve((size // 4,), np.float32, dense=True)
    values[:] = 1
    times: list[list[float]] = [[], []]
    for prefetching in (False, True) * rounds:
        started = time.perf_counter()
        cpu.read(values, prefetching)
        times[prefetching].append(time.perf_counter() - started)
    return times
