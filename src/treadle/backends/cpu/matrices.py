"""Makes a trace's matrices ready for the kernels."""

from collections.abc import Iterable

import numpy as np

from treadle import _native
from treadle.backends.cpu.memory import packed_bytes, reserve
from treadle.weights import Progress, Tensor


def in_place(tensor: Tensor) -> _native.Matrix:
    """The matrix as its file has it. The kernels then pack each span as they come to it."""
    return _native.Matrix(tensor.read(), tensor.type.name, *tensor.shape, packed=False)


def pack(
    cpu: _native.Cpu, tensors: Iterable[Tensor], progress: Progress | None
) -> dict[Tensor, _native.Matrix]:
    """Repacks matrices into memory of our own, giving the file's pages back as it goes."""
    sizes = {tensor: packed_bytes(tensor) for tensor in tensors}
    arena = reserve((sum(sizes.values()),), np.uint8, dense=True)
    matrices, done = {}, 0
    for tensor, size in sizes.items():
        packed = arena[done : done + size]
        cpu.pack(in_place(tensor), packed)
        tensor.release()
        matrices[tensor] = _native.Matrix(packed, tensor.type.name, *tensor.shape, packed=True)
        done += size
        if progress:
            progress("load", done, arena.size)
    return matrices
