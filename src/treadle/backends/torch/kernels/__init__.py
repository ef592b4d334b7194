"""The ops of a trace on torch tensors: in plain torch, or fused in Triton."""

from treadle.backends.torch.kernels.caches import KvCache, new_states, state_shape, token_bytes
from treadle.backends.torch.kernels.matrices import Matrix, matrix_bytes, upload, upload_floats
from treadle.backends.torch.kernels.protocol import (
    PADDING,
    Experts,
    Kernels,
    Norm,
    Projection,
    Rotation,
    Span,
    Step,
)
from treadle.errors import InputError

__all__ = [
    "PADDING",
    "Experts",
    "Kernels",
    "KvCache",
    "Matrix",
    "Norm",
    "Projection",
    "Rotation",
    "Span",
    "Step",
    "load_kernels",
    "matrix_bytes",
    "new_states",
    "state_shape",
    "token_bytes",
    "upload",
    "upload_floats",
]


def load_kernels(name: str) -> Kernels:
    """Only "fused" imports Triton."""
    if name == "plain":
        from treadle.backends.torch.kernels.plain import PlainKernels

        return PlainKernels()
    if name == "fused":
        from treadle.backends.torch.kernels.fused import FusedKernels

        return FusedKernels()
    raise InputError(f"kernels must be 'fused' or 'plain', not {name!r}")
