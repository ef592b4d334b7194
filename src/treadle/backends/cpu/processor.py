"""Chooses the kernels and starts the threads."""

import os
from pathlib import Path

from treadle import _native, machine
from treadle.errors import InputError

SLICE_SECONDS = 0.05  # how long the native loop runs before Python gets a say


def instruction_set() -> str:
    """The best kernels that this machine runs, unless TREADLE_ISA names others."""
    usable = _native.instruction_sets()
    name = os.environ.get("TREADLE_ISA") or usable[0]
    if name not in usable:
        raise InputError(f"TREADLE_ISA is {name!r}, but this machine runs {', '.join(usable)}")
    return name


def build_stamp() -> tuple[int, int]:
    """Changes whenever the kernels are built again."""
    found = Path(_native.__file__).stat()
    return found.st_size, found.st_mtime_ns


def open_processor(threads: int | None) -> _native.Cpu:
    return _native.Cpu(instruction_set(), threads or machine.default_threads())
