"""A pytest plugin that puts the sanitized build at $SANITIZED_BUILD in place of the usual one."""

import importlib.util
import mmap
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np


class SanitizedModules:
    def find_spec(self, name, path, target=None):
        if name not in ("treadle._native", "treadle._quantize"):
            return None
        [file] = Path(os.environ["SANITIZED_BUILD"]).rglob(f"{name.removeprefix('treadle.')}.*so")
        return importlib.util.spec_from_file_location(name, file)


def heap_memory(descriptor, size, flags):
    """AddressSanitizer knows where a block from malloc ends, and not where a mapping does."""
    return np.zeros(size, np.uint8)


def pytest_configure():
    sys.meta_path.insert(0, SanitizedModules())
    from treadle import _native
    from treadle.backends.cpu import memory

    with mock.patch.object(_native, "instruction_sets", return_value=[os.environ["SANITIZED_ISA"]]):
        importlib.import_module("tests.support.kernels")  # whose list the tests go through
    memory.mmap = SimpleNamespace(**vars(mmap) | {"mmap": heap_memory})
