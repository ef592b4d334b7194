"""Runs a trace on the native kernels."""

from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.function import CpuFunction
from treadle.backends.cpu.memory import footprint
from treadle.backends.cpu.processor import build_stamp, instruction_set

__all__ = [
    "CpuBackend",
    "CpuFunction",
    "build_stamp",
    "footprint",
    "instruction_set",
]
