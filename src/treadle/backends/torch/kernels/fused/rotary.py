"""Rotary positions, alone and on the way into the KV cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.torch import kernels
from treadle.backends.torch.kernels import KvPages, PagePool, Rotation, StepLayout
from treadle.backends.torch.kernels.fused.rowwise import row_stride
from treadle.backends.torch.kernels.fused.tiling import OPTIONS, padded, tiles

CACHE_BLOCK = tl.constexpr(kernels.CACHE_BLOCK)
_F16_MAX = tl.constexpr(65504.0)


class StridedPool(NamedTuple):
    """A `PagePool` as a kernel takes it: with the elements from each slot to the next."""

    data: Tensor
    scales: Tensor | None
    stride: int
    scale_stride: int


def strided(pool: PagePool | None) -> StridedPool | None:
    return StridedPool(*pool, pool.data.stride(0), row_stride(pool.scales)) if pool else None


@triton.jit(do_not_specialize=["axis_stride"])
def angles_kernel(
    positions: tl.tensor, axis_stride: tl.tensor, row_step: tl.tensor, frequencies: tl.tensor,
    axes: tl.tensor, out: tl.tensor, scale: tl.tensor, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    row, pair = tl.program_id(0), tl.arange(0, triton.next_power_of_2(PAIRS))
    inside = pair < PAIRS
    position = tl.load(positions + tl.load(axes + pair, inside, 0) * axis_stride + row * row_step)
    radians = position.to(tl.float32) * tl.load(frequencies + pair, inside, 0.0)
    tl.store(out + row * 2 * PAIRS + pair, tl.cos(radians) * scale, inside)
    tl.store(out + row * 2 * PAIRS + PAIRS + pair, tl.sin(radians) * scale, inside)


def angles(positions: Tensor, frequencies: Tensor, axes: Tensor, scale: float) -> Tensor:
    rows, pairs = positions.shape[1], len(frequencies)
    out = frequencies.new_empty(rows, 2 * pairs, dtype=torch.float32)
    angles_kernel[(rows,)](
        positions,
        *positions.stride(),
        frequencies,
        axes,
        out,
        float(scale),
        pairs,
        num_warps=1,
        **OPTIONS,
    )
    return out


@triton.jit
def _turned(
    x: tl.tensor, head: tl.tensor, feature: tl.tensor, inside: tl.tensor,
    angles: "tl.tensor | None", row: tl.tensor, DIM: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[heads, features] of one row in float32, rotated if there are angles."""
    x += head * DIM
    v = tl.load(x + feature, inside, 0.0).to(tl.float32)
    if angles is not None:
        if INTERLEAVED:
            leads, pair, partner = feature % 2 == 0, feature // 2, feature ^ 1
        else:
            leads, pair = feature < PAIRS, feature % PAIRS
            partner = (feature + PAIRS) % (2 * PAIRS)
        turns = feature < 2 * PAIRS
        cos = tl.load(angles + row * 2 * PAIRS + pair, turns, 1.0)
        sin = tl.load(angles + row * 2 * PAIRS + PAIRS + pair, turns, 0.0)
        other = tl.load(x + partner, inside & turns, 0.0).to(tl.float32)
        v = v * cos + other * tl.where(leads, -sin, sin)
    return v


@triton.jit
def _store(
    pool: tl.tuple, slot: tl.tensor, v: tl.tensor, head: tl.tensor, feature: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    if pool.scales is not None:
        blocks = v.reshape(v.shape[0], v.shape[1] // CACHE_BLOCK, CACHE_BLOCK)
        scales = tl.max(tl.abs(blocks), 2) / 127
        v = tl.floor(blocks / tl.maximum(scales, 1e-30)[:, :, None] + 0.5).reshape(v.shape)
        BLOCKS: tl.constexpr = (DIM + CACHE_BLOCK - 1) // CACHE_BLOCK
        block = tl.arange(0, scales.shape[1])[None, :]
        where = pool.scales + slot * pool.scale_stride + head * BLOCKS + block
        tl.store(where, tl.minimum(scales, _F16_MAX), (head < HEADS) & (block < BLOCKS))
    elif pool.data.dtype.element_ty == tl.float16:
        v = tl.clamp(v, -_F16_MAX, _F16_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(
        pool.data + slot * pool.stride + head * DIM + feature, v, (head < HEADS) & (feature < DIM)
    )


@triton.jit
def append_kernel(
    query: tl.tensor, query_stride: tl.tensor, out: tl.tensor, angles: "tl.tensor | None",
    key: "tl.tensor | None", key_stride: "tl.tensor | None", value: "tl.tensor | None",
    value_stride: "tl.tensor | None", keys: "tl.tuple | None", values: "tl.tuple | None",
    slots: "tl.tensor | None", key_offset: "tl.tensor | None", HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A row's first programs rotate HEADS queries. The others store its keys and values."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    QUERY_PARTS: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    within, feature = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    if part < QUERY_PARTS:
        head = part * BLOCK_H + within
        inside = (head < HEADS) & (feature < DIM)
        source = query + row * query_stride
        v = _turned(source, head, feature, inside, angles, row, DIM, PAIRS, INTERLEAVED)
        tl.store(out + (row * HEADS + head) * DIM + feature, v, inside)
    elif keys is not None:
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            head = (part - QUERY_PARTS) * BLOCK_H + within
            inside = (head < KV_HEADS) & (feature < DIM)
            source = key + row * key_stride
            v = _turned(source, head, feature, inside, angles, row, DIM, PAIRS, INTERLEAVED)
            if key_offset is not None:
                v -= tl.load(key_offset + head * DIM + feature, inside, 0.0)
            _store(keys, slot, v, head, feature, KV_HEADS, DIM)
            if values is not None:
                v = tl.load(value + row * value_stride + head * DIM + feature, inside, 0.0)
                _store(values, slot, v.to(tl.float32), head, feature, KV_HEADS, DIM)


def _launch(
    query: Tensor, rotation: Rotation | None, dim: int, kv_heads: int, stored: tuple[object, ...]
) -> Tensor:
    heads, out = (query.shape[1] // dim, query.new_empty(query.shape)) if rotation else (0, query)
    block_d = padded(dim, kernels.CACHE_BLOCK)
    block_h = max(512 // block_d, 1)
    turns, interleaved = rotation or (None, False)
    append_kernel[len(query), tiles(heads, block_h) + tiles(kv_heads, block_h)](
        query, query.stride(0), out, turns, *stored, heads, kv_heads, dim,
        0 if turns is None else turns.shape[1] // 2, interleaved, block_h, block_d, num_warps=2,
        **OPTIONS,
    )  # fmt: skip
    return out


def rotate(x: Tensor, rotation: Rotation, head_dim: int) -> Tensor:
    return _launch(x, rotation, head_dim, 0, (None,) * 8)


def append(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    cache: KvPages,
    step: StepLayout,
    rotation: Rotation | None = None,
    key_offset: Tensor | None = None,
) -> Tensor:
    _, kv_heads, dim = cache.keys.data.shape
    pools = strided(cache.keys), strided(cache.values)
    stored = key, key.stride(0), value, row_stride(value), *pools, step.slots
    return _launch(query, rotation, dim, kv_heads, (*stored, key_offset))
