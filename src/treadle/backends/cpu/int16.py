"""Sets an encoder up to compute in int16, which is faster than float32 and rounds as F16 does.

It suits traces that run many rows at once, such as a vision tower. See kernels/int16_product.h.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from treadle import _native
from treadle.backends.cpu.memory import reserve
from treadle.graph import Trace, ops
from treadle.weights import Tensor


class Int16Plan(NamedTuple):
    """The matrices to round as they are packed, and the attention ops that round their inputs."""

    matrices: frozenset[Tensor] = frozenset()
    attentions: frozenset[ops.Op] = frozenset()


FLOAT32 = Int16Plan()


def plan_int16(trace: Trace, *, is_text_encoder: bool = False) -> Int16Plan:
    """For a fused trace. One whose matrices are all F32 keeps float32.

    In any other, F32 matrices are rounded too, so that a format which widens a few of them, as an
    mmproj file does, gives the same bits as its source.

    A text encoder always takes int16, even for Q8_0, whose int8 inputs would move some vectors
    several times as far as its weights do.
    """
    if not is_text_encoder and all(matrix.type.name == "F32" for matrix in trace.matrices()):
        return FLOAT32
    widened = "Q8_0" if is_text_encoder else None
    matrices = {m for m in trace.matrices() if m.type.is_float or m.type.name == widened}
    # A matrix is packed once, and an op's input is encoded once.
    while mixed := [
        matrix
        for op in trace.ops
        if not (isinstance(op, ops.Linear) and matrices.issuperset(op.matrices()))
        for matrix in matrices.intersection(op.matrices())
    ]:
        matrices.difference_update(mixed)
    return Int16Plan(frozenset(matrices), frozenset(filter(_is_plain_attention, trace.ops)))


def pack_int16(cpu: _native.Cpu, tensors: Collection[Tensor]) -> dict[Tensor, _native.Matrix]:
    """Rounds matrices of floats or of Q8_0 into memory of our own."""
    names = {t: t.type.name if t.type.is_float else "F32" for t in tensors}
    sizes = {t: _native.packed_bytes(names[t], *t.shape, int16=True) for t in tensors}
    arena, matrices = reserve((sum(sizes.values()),), np.uint8, dense=True), {}
    for tensor, size in sizes.items():
        packed, arena, name = arena[:size], arena[size:], names[tensor]
        stored = tensor if tensor.type.is_float else _widened(tensor)
        source = _native.Matrix(stored.read(), name, *tensor.shape, packed=False, int16=True)
        cpu.pack_all([(source, packed)])
        tensor.release()
        matrices[tensor] = _native.Matrix(packed, name, *tensor.shape, packed=True, int16=True)
    return matrices


def _widened(tensor: Tensor) -> Tensor:
    """A Q8_0 matrix as float32, exactly. Each block is a float16 scale and 32 signed bytes."""
    blocks = tensor.read().reshape(-1).view([("scale", "<f2", (1,)), ("values", "i1", (32,))])
    return Tensor.of((blocks["scale"].astype(np.float32) * blocks["values"]).reshape(tensor.shape))


def _is_plain_attention(op: ops.Op) -> bool:
    if not isinstance(op, ops.Attention) or op.causal or op.bias or op.cache.window:
        return False
    return len(op.inputs) == 3 and op.cache.head_dim <= _native.MAX_INT16_HEAD_DIM
