"""Matrix products. Quantised weights are expanded a slab at a time, and never kept."""

import torch
from torch import Tensor

from treadle.backends.torch.kernels import matrices
from treadle.backends.torch.kernels.matrices import Matrix
from treadle.backends.torch.kernels.plain.rowwise import activate, normalize
from treadle.backends.torch.kernels.protocol import Norm, Projection


def embed(table: Matrix, indices: Tensor) -> Tensor:
    rows = indices.clamp(0, table.rows - 1)
    return table.part(lambda plane: plane.index_select(0, rows)).dense()


def multiply(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    widen = dtype != x.dtype and not _has_float32_sums(x)
    slab = max(matrices.SLAB // matrix.columns, 1) if widen or matrix.format else matrix.rows
    parts = []
    for start in range(0, matrix.rows, slab):
        weights = matrix.slice(start, start + slab).dense().T
        if widen or dtype == x.dtype:
            parts.append(x.to(dtype) @ weights.to(dtype))
        else:
            parts.append(torch.mm(x, weights, out_dtype=dtype))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _has_float32_sums(x: Tensor) -> bool:
    """Only CUDA has such a product of 16-bit floats, and for bf16 only since Ampere."""
    return x.is_cuda and (x.dtype == torch.float16 or torch.cuda.get_device_capability()[0] >= 8)


def project(x: Tensor, projection: Projection, dtype: torch.dtype) -> Tensor:
    result = multiply(x, projection.matrix, dtype)
    return result if projection.bias is None else result.add_(projection.bias)


def linear(
    x: Tensor,
    projection: Projection,
    *,
    norm: Norm | None = None,
    up: Projection | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if norm is not None:
        x = normalize(x, norm)
    result = project(x, projection, dtype or x.dtype)
    if up is not None:
        result = activate(result, "silu", project(x, up, result.dtype))
    return result if residual is None else result.add_(residual)


def head_linear(x: Tensor, heads: Matrix) -> Tensor:
    inputs = x.unflatten(1, (-1, heads.columns)).transpose(0, 1)
    weights = heads.dense().unflatten(0, (len(inputs), -1))
    return torch.bmm(inputs, weights.mT).transpose(0, 1).flatten(1)
