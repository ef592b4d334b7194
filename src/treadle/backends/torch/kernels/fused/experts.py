"""Routers, and experts that each run over the rows that are routed to them, in fixed grids."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.torch.kernels import ExpertWeights, StepLayout
from treadle.backends.torch.kernels.fused.products import Choices, by_rows, by_tiles
from treadle.backends.torch.kernels.fused.rowwise import sigmoid
from treadle.backends.torch.kernels.fused.tiling import OPTIONS, padded, tiles
from treadle.config import Routing

_FEW_ROWS = 2  # which seldom share an expert, so that grouping them is not worth a launch


@triton.jit
def _best(merits: tl.tensor, free: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Along an axis, the largest merit that is free and the lowest index that has it."""
    index = tl.expand_dims(tl.arange(0, merits.shape[AXIS]), 1 - AXIS)
    best = tl.max(tl.where(free, merits, float("-inf")), AXIS, keep_dims=True)
    holders = tl.where(free & (merits == best), index, merits.shape[AXIS])
    return best, index == tl.min(holders, AXIS, keep_dims=True)


@triton.jit
def route_kernel(
    logits: tl.tensor, stride: tl.tensor, bias: "tl.tensor | None", out: tl.tensor,
    scales: "tl.tensor | None", epsilon: tl.tensor,
    scale: tl.tensor, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, RANKED_BY: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    member = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    expert, free = group * SIZE + member, (group < GROUPS) & (member < SIZE)
    v = tl.load(logits + row * stride + expert, free, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = sigmoid(v)
    else:
        scores = tl.exp(v - tl.max(v))
        scores /= tl.sum(scores)
    merits = scores if bias is None else scores + tl.load(bias + expert, free, 0.0)
    merits = tl.where(merits == merits, merits, 0.0)  # even NaN must choose experts that exist

    if TOP_GROUPS < GROUPS:
        worth, unranked, losing = tl.zeros(group.shape, tl.float32), free, group < GROUPS
        for _ in range(RANKED_BY):
            best, taken = _best(merits, unranked, 1)
            worth, unranked = worth + best, unranked & ~taken
        for _ in range(TOP_GROUPS):
            losing &= ~_best(worth, losing, 0)[1]
        free &= ~losing

    choice = tl.arange(0, triton.next_power_of_2(TOP_K))
    weights = tl.zeros(choice.shape, tl.float32)
    factors = tl.full(choice.shape, 1.0, tl.float32)
    out += row * 2 * TOP_K
    for k in range(TOP_K):
        peak = tl.max(tl.where(free, merits, float("-inf")))
        chosen = tl.min(tl.where(free & (merits == peak), expert, GROUPS * SIZE - 1))
        weight = tl.sum(tl.where(free & (expert == chosen), scores, 0.0))
        weights, free = tl.where(choice == k, weight, weights), free & (expert != chosen)
        if scales is not None:
            factors = tl.where(choice == k, tl.load(scales + chosen), factors)
        tl.store(out + k, chosen.to(tl.float32))
    if NORMALIZE:
        weights /= tl.sum(weights) + epsilon
    tl.store(out + TOP_K + choice, weights * scale * factors, choice < TOP_K)


def route(
    logits: Tensor,
    routing: Routing,
    bias: Tensor | None,
    scales: Tensor | None = None,
    epsilon: float = 1e-20,
) -> Tensor:
    r, out = routing, logits.new_empty(len(logits), 2 * routing.top_k, dtype=torch.float32)
    route_kernel[(len(logits),)](
        logits, logits.stride(0), bias, out, scales, float(epsilon), float(r.scale), r.sigmoid,
        r.normalize, r.top_k, r.groups, r.top_groups, r.ranked_by, logits.shape[1] // r.groups,
        num_warps=1, **OPTIONS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def group_kernel(
    routes: tl.tensor, stride: tl.tensor, pairs: tl.tensor, counts: tl.tensor, rows: tl.tensor,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Lists one expert's pairs. A row chooses it at most once."""
    expert, count = tl.program_id(0), 0
    for first in range(0, rows * TOP_K, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        numbers = tl.load(routes + pair // TOP_K * stride + pair % TOP_K, pair < rows * TOP_K, -1.0)
        own = numbers.to(tl.int32) == expert
        rank = count + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(pairs + expert * rows + rank, pair, own & (rank < rows))
        count += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + expert, tl.minimum(count, rows))


@triton.jit
def blend_kernel(
    results: tl.tensor, routes: tl.tensor, stride: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        result = tl.load(results + (row * TOP_K + k) * WIDTH + column, column < WIDTH, 0.0)
        total += result.to(tl.float32) * tl.load(routes + row * stride + TOP_K + k)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


def mixture(x: Tensor, routes: Tensor, experts: ExpertWeights, step: StepLayout) -> Tensor:
    rows, top_k, number = len(x), routes.shape[1] // 2, experts.number
    choices = Choices(routes, number)
    if rows > _FEW_ROWS:
        pairs = x.new_empty(number, rows, dtype=torch.int32)
        counts = x.new_empty(number, dtype=torch.int32)
        group_kernel[(number,)](
            routes, routes.stride(0), pairs, counts, rows, top_k, 1024, **OPTIONS
        )
        choices = Choices(routes, number, pairs, counts)
    multiply, width = by_tiles if rows > _FEW_ROWS else by_rows, experts.down.matrix.rows // number
    hidden = x.new_empty(rows * top_k, experts.down.matrix.columns)
    results, out = x.new_empty(rows * top_k, width), x.new_empty(rows, width)
    if experts.input_orders is not None:  # each choice then has a row of inputs of its own
        orders = experts.input_orders[routes[:, :top_k].long()]
        x = x[:, None].expand_as(orders).gather(2, orders).flatten(0, 1)
    first, second = (experts.gate, experts.up) if experts.gate else (experts.up, None)
    multiply(x, hidden, first, second, activation=experts.activation, choices=choices)
    multiply(hidden, results, experts.down, choices=choices)
    block = padded(width, most=1024)
    blend_kernel[rows, tiles(width, block)](
        results, routes, routes.stride(0), out, top_k, width, block, **OPTIONS
    )
    return out
