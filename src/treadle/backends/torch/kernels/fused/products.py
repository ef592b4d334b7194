"""Matrix products that read weights as they are stored, with their neighbouring ops folded in.

One row is bound by memory and by launches, so a single kernel streams the weights through the
ordinary cores and does the norm, the gate and the residual too. More rows go to the tensor cores:
cuBLAS for floats, and a kernel that unpacks in registers for the rest.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.torch.kernels import LinearWeights, NormWeights, plain
from treadle.backends.torch.kernels.fused import rowwise
from treadle.backends.torch.kernels.fused.rowwise import activated, row_stride, sigmoid
from treadle.backends.torch.kernels.fused.tiling import (
    FULL_GRID,
    OPTIONS,
    SMALLEST_DOT,
    padded,
    tiles,
)
from treadle.backends.torch.kernels.fused.unpacking import lines, numbers, weights
from treadle.backends.torch.kernels.matrices import Matrix
from treadle.graph import ops

Activation = ops.ActivationName | ops.ClampedSwiglu | None  # of a product, or of its gate


@triton.jit
def embed_kernel(
    planes: tl.tuple, FORM: tl.constexpr, indices: tl.tensor, out: tl.tensor, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.program_id(1) * BLOCK
    index = tl.minimum(tl.maximum(tl.load(indices + row), 0), ROWS - 1).to(tl.int64)
    column = first + tl.arange(0, BLOCK)[None, :]
    tile = weights(planes, FORM, index, first, COLUMNS, BLOCK)
    tl.store(out + row[:, None] * COLUMNS + column, tile, column < COLUMNS)


def embed(table: Matrix, indices: Tensor) -> Tensor:
    out = torch.empty(len(indices), table.columns, dtype=table.dtype, device=indices.device)
    block = padded(table.columns, most=2048)
    embed_kernel[len(indices), tiles(table.columns, block)](
        table.planes, table.format, indices.contiguous(), out, table.rows, table.columns, block,
        num_warps=2, **OPTIONS,
    )  # fmt: skip
    return out


class Choices(NamedTuple):
    """The routes of a product with experts. A pair is a row's choice: row * top_k + choice."""

    routes: Tensor
    experts: int
    pairs: Tensor | None = None  # int32 [experts, rows]: each one's pairs, at the front
    counts: Tensor | None = None  # int32 [experts]: how many they are


@triton.jit
def _run(x: tl.tensor, starts: tl.tensor, LENGTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Loads runs of inputs, [starts, LENGTH], 16 bytes at a time."""
    if LENGTH * x.dtype.element_ty.primitive_bitwidth <= 128:
        k = starts[:, None] + tl.arange(0, LENGTH)[None, :]
        run = tl.load(x + k, k < COLUMNS, 0.0).to(tl.float32)
    else:
        front = _run(x, starts, LENGTH // 2, COLUMNS)
        back = _run(x, starts + LENGTH // 2, LENGTH // 2, COLUMNS)
        run = tl.join(front, back).permute(0, 2, 1).reshape(starts.shape[0], LENGTH)
    return run


@triton.jit
def _features(
    x: tl.tensor, first: tl.tensor, RUN: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Loads BLOCK inputs. Each thread takes the run that its weights meet, so none waits."""
    return _run(x, first + tl.arange(0, BLOCK // RUN) * RUN, RUN, COLUMNS).reshape(BLOCK)


@triton.jit
def _row_sums(
    planes: tl.tuple, FORM: tl.constexpr, rows: tl.tensor, first: tl.tensor, v: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Weights times `v`, summed only as far as a thread can by itself."""
    BLOCK: tl.constexpr = v.shape[0]
    if FORM is None:
        terms = weights(planes, FORM, rows, first, COLUMNS, BLOCK).to(tl.float32) * v[None, :]
        sums = tl.sum(terms.reshape(rows.shape[0], BLOCK // 8, 8), 2)
    else:
        slope, base = lines(planes, FORM, rows, first, COLUMNS, BLOCK)
        grouped = v.reshape(1, BLOCK // FORM.group, FORM.group)
        terms = numbers(planes, FORM, rows, first, COLUMNS, BLOCK) * grouped
        sums = slope * tl.sum(terms, 2) + base * tl.sum(grouped, 2)
    return sums


@triton.jit
def _no_sums(FORM: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, BLOCK // (8 if FORM is None else FORM.group)), tl.float32)


@triton.jit
def _finish(
    result: tl.tensor, gated: "tl.tensor | None", bias: "tl.tensor | None",
    up_bias: "tl.tensor | None", outputs: tl.tensor, FUNCTION: tl.constexpr, LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if bias is not None:
        result += tl.load(bias + outputs)
    if up_bias is not None:
        gated += tl.load(up_bias + outputs)
    if LIMIT > 0:
        result = tl.minimum(result, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        result *= sigmoid(result * ALPHA)
        gated = tl.clamp(gated, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL) + 1
    elif FUNCTION is not None:
        result = activated(result, FUNCTION)
    if gated is not None:
        result *= gated
    return result


@triton.jit
def row_product_kernel(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, residual: "tl.tensor | None",
    residual_stride: tl.tensor, planes: tl.tuple, FORM: tl.constexpr, bias: "tl.tensor | None",
    up: "tl.tuple | None", UP_FORM: tl.constexpr, up_bias: "tl.tensor | None",
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr,
    norm_weight: "tl.tensor | None", eps: tl.tensor, routes: "tl.tensor | None",
    routes_stride: tl.tensor, TOP_K: tl.constexpr, SHARING: tl.constexpr, OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr, RUN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    outputs = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    held = tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)
    rows = held
    if routes is not None:
        rows += tl.load(routes + row // TOP_K * routes_stride + row % TOP_K).to(tl.int64) * OUTPUTS
    sums, up_sums = _no_sums(FORM, BLOCK_N, BLOCK_K), _no_sums(UP_FORM, BLOCK_N, BLOCK_K)
    squares = tl.zeros((BLOCK_K // 8,), tl.float32)
    for first in range(0, COLUMNS, BLOCK_K):
        v = _features(x + row // SHARING * x_stride, first, RUN, COLUMNS, BLOCK_K)
        if norm_weight is not None:
            squares += tl.sum((v * v).reshape(BLOCK_K // 8, 8), 1)
            v *= _features(norm_weight, first, RUN, COLUMNS, BLOCK_K)
        sums += _row_sums(planes, FORM, rows, first, v, COLUMNS)
        if up is not None:
            up_sums += _row_sums(up, UP_FORM, rows, first, v, COLUMNS)
    # An RMS norm scales the whole row, so it can wait until after the product.
    scale = 1.0 if norm_weight is None else tl.rsqrt(tl.sum(squares, 0) / COLUMNS + eps)
    gated = None if up is None else tl.sum(up_sums, 1) * scale
    result = _finish(tl.sum(sums, 1) * scale, gated, bias, up_bias, rows, FUNCTION, LIMIT, ALPHA)
    if residual is not None:
        result += tl.load(residual + row * residual_stride + held).to(tl.float32)
    tl.store(out + row * OUTPUTS + outputs, result, outputs < OUTPUTS)


@triton.jit(do_not_specialize=["count"])
def tile_product_kernel(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, residual: "tl.tensor | None",
    residual_stride: tl.tensor, planes: tl.tuple, FORM: tl.constexpr, bias: "tl.tensor | None",
    up: "tl.tuple | None", UP_FORM: tl.constexpr, up_bias: "tl.tensor | None",
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, count: tl.tensor,
    pairs: "tl.tensor | None", counts: "tl.tensor | None", EXPERTS: tl.constexpr,
    SHARING: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    block, head = tl.program_id(0), tl.program_id(2)
    if pairs is None:
        matrix = head
        row = block * BLOCK_M + tl.arange(0, BLOCK_M)
        live = row < count
    else:
        # Each expert's pairs fill whole blocks, one expert after another.
        number = tl.arange(0, triton.next_power_of_2(EXPERTS))
        blocks = tl.cdiv(tl.load(counts + number, number < EXPERTS, 0), BLOCK_M)
        earlier = tl.cumsum(blocks, 0) <= block
        matrix = tl.sum(earlier.to(tl.int32), 0)
        if matrix >= EXPERTS:
            return
        rank = (block - tl.sum(tl.where(earlier, blocks, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
        live = rank < tl.load(counts + matrix)
        row = tl.load(pairs + matrix * count + rank, live, 0)
    row, live = row.to(tl.int64)[None, :], live[None, :]
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    held = tl.minimum(outputs, OUTPUTS - 1)
    rows = matrix.to(tl.int64) * OUTPUTS + held
    x += row // SHARING * x_stride + head * COLUMNS

    # The weights are the left operand, which the tensor cores can take from registers.
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up_sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for first in range(0, COLUMNS, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)[:, None]
        v = tl.load(x + k, live & (k < COLUMNS), 0.0)
        tile = weights(planes, FORM, rows, first, COLUMNS, BLOCK_K).to(v.dtype)
        sums = tl.dot(tile, v, sums, input_precision="tf32x3")
        if up is not None:
            tile = weights(up, UP_FORM, rows, first, COLUMNS, BLOCK_K).to(v.dtype)
            up_sums = tl.dot(tile, v, up_sums, input_precision="tf32x3")
    gated = None if up is None else up_sums
    result = _finish(sums, gated, bias, up_bias, rows[:, None], FUNCTION, LIMIT, ALPHA)
    column, inside = outputs[:, None], live & (outputs[:, None] < OUTPUTS)
    if residual is not None:
        result += tl.load(residual + row * residual_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out + (row * tl.num_programs(2) + head) * OUTPUTS + column, result, inside)


def _operands(
    x: Tensor,
    out: Tensor,
    residual: Tensor | None,
    first: LinearWeights,
    up: LinearWeights | None,
    f: Activation,
) -> tuple[object, ...]:
    arrays = x, x.stride(0), out, residual, row_stride(residual)
    second = (None,) * 3 if up is None else (up.matrix.planes, up.matrix.format, up.bias)
    function = (None, f.limit, f.alpha) if isinstance(f, ops.ClampedSwiglu) else (f, 0.0, 0.0)
    return *arrays, first.matrix.planes, first.matrix.format, first.bias, *second, *function


def _least_depth(*projections: LinearWeights | None) -> int:
    """The fewest columns of a tile, which must hold whole groups and whole words of each plane."""
    return max(32, *(p.matrix.format.group if p and p.matrix.format else 0 for p in projections))


def _looks_up(*projections: LinearWeights | None) -> bool:
    """Reading a codebook takes an address for each code, so its tiles must be smaller."""
    return any(p and p.matrix.format and p.matrix.format.codes == "codebook" for p in projections)


def by_rows(
    x: Tensor,
    out: Tensor,
    projection: LinearWeights,
    up: LinearWeights | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation = None,
    norm: NormWeights | None = None,
    choices: Choices | None = None,
) -> Tensor:
    """A product in which each row of `out` reads its own weights. Some may share a row of `x`."""
    (rows, outputs), matrix = out.shape, projection.matrix
    # A program's threads lie along a few rows, each thread with 16 bytes of every one. So even a
    # small matrix has loads in flight on every multiprocessor, and the loop needs no barrier.
    run = (
        8
        if matrix.format is None
        else 16
        if matrix.format.low_bits == 8 * matrix.format.run
        else 32
    )
    passes = tiles(matrix.columns, 32 * run)  # of one warp
    warps = math.gcd(passes, 4)
    if matrix.format and warps == passes > 1:
        warps //= 2  # without a loop, Triton sends unpacked weights through shared memory
    block_k = padded(matrix.columns, _least_depth(projection, up), 32 * run * warps)
    block_n = (8 if matrix.format is None else 4) // (1 if up is None else 2)
    if _looks_up(projection, up):
        block_n = 1
    if matrix.columns < 32 * run:
        block_n *= 32 * run // block_k
    routes = choices.routes if choices else None
    row_product_kernel[tiles(outputs, block_n), rows](
        *_operands(x, out, residual, projection, up, activation),
        norm.weight if norm else None, norm.eps if norm else 0.0,
        routes, row_stride(routes), 1 if routes is None else routes.shape[1] // 2, rows // len(x),
        outputs, matrix.columns, run, block_n, block_k, num_warps=warps, **OPTIONS,
    )  # fmt: skip
    return out


def by_tiles(
    x: Tensor,
    out: Tensor,
    projection: LinearWeights,
    up: LinearWeights | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation = None,
    choices: Choices | None = None,
) -> Tensor:
    """A product in which blocks of rows share weights. An `x` wider than them is several heads."""
    rows, matrix = len(out), projection.matrix
    heads, experts = x.shape[1] // matrix.columns, choices.experts if choices else 1
    outputs, wide = out.shape[1] // heads, x.element_size() == 4
    block_m = SMALLEST_DOT if rows <= SMALLEST_DOT * experts else 32 if wide else 64
    blocks = min(rows // block_m + experts, rows) if choices else tiles(rows, block_m)
    few = block_m == SMALLEST_DOT and blocks * heads * tiles(outputs, 64) < FULL_GRID // 2
    block_n = 16 if few and outputs >= FULL_GRID else 32 if wide else 64
    depth = (256 if block_n == 16 else 128 if block_m == SMALLEST_DOT else 64) // (1 + wide)
    stages = 2 if wide else 3
    if _looks_up(projection, up):
        depth, stages = depth // 2, 1
    block_k = max(padded(matrix.columns, most=depth), _least_depth(projection, up))
    routed = (len(choices.routes), choices.pairs, choices.counts) if choices else (rows, None, None)
    tile_product_kernel[blocks, tiles(outputs, block_n), heads](
        *_operands(x, out, residual, projection, up, activation), *routed, experts, rows // len(x),
        outputs, matrix.columns, block_m, block_n, block_k, num_stages=stages, **OPTIONS,
    )  # fmt: skip
    return out


def linear(
    x: Tensor,
    projection: LinearWeights,
    *,
    norm: NormWeights | None = None,
    up: LinearWeights | None = None,
    gate: ops.ActivationName = "silu",
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dtype, single = dtype or x.dtype, len(x) == 1
    if norm and not (single and _folds(norm, x)):
        x, norm = rowwise.normalize(x, norm), None
    if single or projection.matrix.format or (up and up.matrix.format):
        out = x.new_empty(len(x), projection.matrix.rows, dtype=dtype)
        activation = gate if up else None
        if single:
            return by_rows(x, out, projection, up, residual, activation=activation, norm=norm)
        return by_tiles(x, out, projection, up, residual, activation=activation)
    result = plain.project(x, projection, dtype)
    if up is not None:
        result = rowwise.activate(result, gate, plain.project(x, up, dtype))
    return result if residual is None else result.add_(residual)


def _folds(norm: NormWeights, x: Tensor) -> bool:
    return not norm.centered and norm.bias is None and len(norm.weight) == x.shape[1]


def head_linear(x: Tensor, heads: Matrix) -> Tensor:
    return by_tiles(x, x.new_empty(len(x), heads.rows), LinearWeights(heads))
