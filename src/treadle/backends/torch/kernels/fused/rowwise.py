"""Norms and activations. Each works in float32 and rounds once."""

import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.torch.kernels import NormWeights
from treadle.backends.torch.kernels.fused.tiling import OPTIONS, padded, tiles
from treadle.graph import ops


@triton.jit
def norm_kernel(
    x: tl.tensor, x_stride: tl.tensor, residual: "tl.tensor | None", residual_stride: tl.tensor,
    total: "tl.tensor | None", out: tl.tensor, weight: tl.tensor, bias: "tl.tensor | None",
    eps: tl.tensor, CENTERED: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    RUNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    feature = tl.arange(0, BLOCK)[None, :]
    column = (tl.program_id(1) * RUNS + tl.arange(0, RUNS))[:, None] * SIZE + feature
    inside = (feature < SIZE) & (column < WIDTH)
    v = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        v += tl.load(residual + row * residual_stride + column, inside, 0.0).to(tl.float32)
        tl.store(total + row * WIDTH + column, v, inside)
    if CENTERED:
        v = tl.where(inside, v - tl.sum(v, 1)[:, None] / SIZE, 0.0)
    v *= tl.rsqrt(tl.sum(v * v, 1)[:, None] / SIZE + eps)
    v *= tl.load(weight + feature, feature < SIZE, 0.0)
    if bias is not None:
        v += tl.load(bias + feature, feature < SIZE, 0.0)
    tl.store(out + row * WIDTH + column, v, inside)


def _norm(x: Tensor, residual: Tensor | None, total: Tensor | None, norm: NormWeights) -> Tensor:
    (rows, width), size, out = x.shape, len(norm.weight), x.new_empty(x.shape)
    block = padded(size)
    runs = padded(width // size, most=max(1024 // block, 1))
    norm_kernel[rows, tiles(width // size, runs)](
        x, x.stride(0), residual, row_stride(residual), total, out,
        norm.weight, norm.bias, norm.eps, norm.centered, width, size, runs, block,
        num_warps=padded(block // 512, 4, 16), **OPTIONS,
    )  # fmt: skip
    return out


def normalize(x: Tensor, norm: NormWeights) -> Tensor:
    return _norm(x, None, None, norm)


def add_norm(x: Tensor, residual: Tensor, norm: NormWeights) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return total, _norm(x, residual, total, norm)


def row_stride(x: Tensor | None) -> int:
    """The elements from one row to the next, of a tensor that may be absent."""
    return 0 if x is None else x.stride(0)


@triton.jit
def sigmoid(v: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(v))  # which cannot overflow
    return tl.where(v < 0, small, 1.0) / (1 + small)


@triton.jit
def activated(v: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "silu":
        v *= sigmoid(v)
    elif FUNCTION == "gelu":
        v *= 0.5 + 0.5 * tl.erf(v * 0.7071067812)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        v *= sigmoid(1.5957691216 * v * (1 + 0.044715 * v * v))
    elif FUNCTION == "relu":
        v = tl.maximum(v, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif FUNCTION == "relu2":
        v *= tl.maximum(v, 0.0)
    elif FUNCTION == "tanh":  # near zero, only the Taylor series keeps its digits
        s = v * v
        series = v * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
        v = tl.where(tl.abs(v) > 0.3, 2 * sigmoid(2 * v) - 1, series)
    else:
        tl.static_assert(FUNCTION == "sigmoid")
        v = sigmoid(v)
    return v


@triton.jit
def activate_kernel(
    x: tl.tensor, x_stride: tl.tensor, factor: "tl.tensor | None", factor_stride: tl.tensor,
    out: tl.tensor, FUNCTION: tl.constexpr, X_STEP: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    v = tl.load(x + row * x_stride + column * X_STEP, inside, 0.0).to(tl.float32)
    v = activated(v, FUNCTION)
    if factor is not None:
        v *= tl.load(factor + row * factor_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, v, inside)


def activate(x: Tensor, function: ops.ActivationName, factor: Tensor | None = None) -> Tensor:
    out = x.new_empty(x.shape if factor is None else factor.shape)
    rows, width = out.shape
    block = padded(width, most=1024)
    activate_kernel[rows, tiles(width, block)](
        x, x.stride(0), factor, row_stride(factor), out,
        function, int(x.shape[1] > 1), width, block, **OPTIONS,
    )  # fmt: skip
    return out
