"""Runs a trace on the native kernels."""

from treadle.backends.cpu.backend import CpuBackend, instruction_set
from treadle.backends.cpu.memory import KV_TYPES, footprint

__all__ = ["KV_TYPES", "CpuBackend", "footprint", "instruction_set"]
