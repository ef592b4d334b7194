"""Chooses the kernels and starts the threads."""

import os
from pathlib import Path

from treadle import _native
from treadle.errors import InputError
from treadle.system import machine, topology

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
    threads = threads or machine.default_threads()
    places = topology.place_threads(threads, topology.physical_cores())
    return _native.Cpu(instruction_set(), threads, [place.cpus for place in places])
