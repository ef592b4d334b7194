"""Keeps glibc's allocator from holding on to what closed models have freed."""

import ctypes
import gc
import os

_M_ARENA_MAX = -8  # from <malloc.h>


def share_one_heap() -> None:
    """Each version's threads would grow heaps of their own, whose free room the next cannot use.

    Threads seldom wait for it: Python allocates under the GIL, and the kernels do not allocate.
    """
    if "MALLOC_ARENA_MAX" not in os.environ:
        _call("mallopt", _M_ARENA_MAX, 1)


def release_free_memory() -> None:
    gc.collect()  # a model's parts refer to each other
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    if function := getattr(ctypes.CDLL(None), name, None):  # other C libraries lack them
        function(*arguments)
