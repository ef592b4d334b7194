"""Makes a trace's matrices ready for the kernels."""

import numpy as np

from treadle import _native
from treadle.backends.cpu.memory import packed_bytes, reserve
from treadle.graph import Trace
from treadle.weights import Progress, Tensor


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
    matrices, done = {}, 0
    for tensor, size in sizes.items():
        packed = arena[done : done + size]
        cpu.pack(_in_place(tensor), packed)
        tensor.release()
        matrices[tensor] = _native.Matrix(packed, tensor.type.name, *tensor.shape, packed=True)
        done += size
        if progress:
            progress("load", done, arena.size)
    return matrices
