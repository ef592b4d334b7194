"""Rotary positions, storing keys and values, and attention that reads their pages in place.

Prefill and decode are one code, with an online softmax.
The queries of one KV head are numbered row by row, then by the heads that share it, and a program
takes a block of them, so that keys are read once for all those heads. When such blocks are too few
to fill the GPU, each history is split between programs, and a second kernel merges their results.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.torch import kernels
from treadle.backends.torch.kernels import KvPages, PagePool, Rotation, StepLayout
from treadle.backends.torch.kernels.fused.rowwise import activated, row_stride
from treadle.backends.torch.kernels.fused.tiling import (
    FULL_GRID,
    OPTIONS,
    SMALLEST_DOT,
    padded,
    tiles,
)
from treadle.graph import ops

_MOST_SPLITS = 64
_LEAST_SPLIT = 128  # positions of the longest history, below which a split is not worth merging
_LOG2_E = tl.constexpr(1.4426950408889634)
CACHE_BLOCK = tl.constexpr(kernels.CACHE_BLOCK)
_F16_MAX = tl.constexpr(65504.0)


class _StridedPool(NamedTuple):
    """A `PagePool` as a kernel takes it: with the elements from each slot to the next."""

    data: Tensor
    scales: Tensor | None
    stride: int
    scale_stride: int


def _strided(pool: PagePool | None) -> _StridedPool | None:
    return _StridedPool(*pool, pool.data.stride(0), row_stride(pool.scales)) if pool else None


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
    """Loads [heads, features] of one row in float32, rotated if there are angles."""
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
    pools = _strided(cache.keys), _strided(cache.values)
    stored = key, key.stride(0), value, row_stride(value), *pools, step.slots
    return _launch(query, rotation, dim, kv_heads, (*stored, key_offset))


@triton.jit
def _fetch(
    pool: tl.tuple, slot: tl.tensor, head: tl.tensor, held: tl.tensor, DIM: tl.constexpr,
    FIRST: tl.constexpr, END: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads [positions, BLOCK]: features FIRST to END, with zeros beyond or where not held."""
    feature = FIRST + tl.arange(0, BLOCK)[None, :]
    tile = tl.load(pool.data + slot * pool.stride + head * DIM + feature, held & (feature < END), 0)
    if pool.scales is not None:
        BLOCKS: tl.constexpr = (DIM + CACHE_BLOCK - 1) // CACHE_BLOCK
        RUN: tl.constexpr = min(BLOCK, CACHE_BLOCK) if tl.constexpr(FIRST) % CACHE_BLOCK == 0 else 1
        block = (FIRST + tl.arange(0, BLOCK // RUN)[None, :] * RUN) // CACHE_BLOCK
        where = pool.scales + slot * pool.scale_stride + head * BLOCKS + block
        scales = tl.load(where, held & (block < BLOCKS), 0.0)
        runs = tile.to(tl.float32).reshape(tile.shape[0], BLOCK // RUN, RUN)
        tile = (runs * scales.to(tl.float32)[:, :, None]).reshape(tile.shape)
    return tile


@triton.jit
def _round_to_bf16(v: tl.tensor) -> tl.tensor:
    bits = v.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _find_block(
    row_offsets: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's sequence, and which of its blocks.

    Sequence i starts at block offset * GROUP // BLOCK_M + i, which leaves room for any lengths.
    """
    block, sequence = tl.program_id(0), -1
    for first in range(0, sequences, 256):
        each = first + tl.arange(0, 256)
        begins = tl.load(row_offsets + each, each < sequences, 0) * GROUP // BLOCK_M + each
        sequence += tl.sum(((each < sequences) & (begins <= block)).to(tl.int32), 0)
    return sequence, block - tl.load(row_offsets + sequence) * GROUP // BLOCK_M - sequence


@triton.jit(do_not_specialize=["table_stride", "sequences"])
def attention_kernel(
    query: tl.tensor, query_stride: tl.tensor, out: tl.tensor, log_totals: "tl.tensor | None",
    keys: tl.tuple, values: "tl.tuple | None", row_offsets: tl.tensor, starts: tl.tensor,
    page_table: tl.tensor, table_stride: tl.tensor, sequences: tl.tensor, scale: tl.tensor,
    slopes: "tl.tensor | None", alibi_factor: tl.tensor, sinks: "tl.tensor | None",
    lookahead: "tl.tensor | None", CAP: tl.constexpr, DECODE: tl.constexpr,
    WINDOW: tl.constexpr, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    """Attends for one block of queries. A latent key is read in two parts: value, and rest."""
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    # For float32 alone. Its three products on the tensor cores leave no room for a wide head.
    PRECISION: tl.constexpr = "tf32x3" if BLOCK_V <= 128 else "ieee"
    if DECODE:
        BLOCKS: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
        sequence, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    else:
        sequence, block = _find_block(row_offsets, sequences, GROUP, BLOCK_M)
    first_row, start = tl.load(row_offsets + sequence), tl.load(starts + sequence)
    count = tl.load(row_offsets + sequence + 1) - first_row
    if block * BLOCK_M >= count * GROUP:
        return

    number = block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    live, head = number < count * GROUP, kv_head * GROUP + number % GROUP
    row, place = (first_row + number // GROUP).to(tl.int64), start + number // GROUP
    feature = tl.arange(0, BLOCK_V)[None, :]
    query += row * query_stride + head * DIM
    q = tl.load(query + feature, live & (feature < VALUE_DIM), 0.0)
    if DIM > VALUE_DIM:
        rest = VALUE_DIM + tl.arange(0, BLOCK_R)[None, :]
        q_rest = tl.load(query + rest, live & (rest < DIM), 0.0)
    if slopes is not None:
        slope = _round_to_bf16(tl.load(slopes + head))

    low, end = 0, start + tl.minimum(count, (block * BLOCK_M + BLOCK_M - 1) // GROUP + 1)
    last = place
    if lookahead is not None:
        last += tl.load(lookahead + row, live, 0)
        end = tl.max(tl.where(live, last, 0)) + 1
    if WINDOW > 0:
        low = tl.maximum(start + block * BLOCK_M // GROUP - WINDOW + 1, 0)
    share = tl.cdiv(end - low, splits * BLOCK_N) * BLOCK_N
    low += split * share
    end = tl.minimum(end, low + share)

    peak = tl.full((BLOCK_M, 1), -1e30, tl.float32)  # finite, for queries that see nothing here
    total = tl.zeros((BLOCK_M, 1), tl.float32)
    if sinks is not None:  # which the first split counts
        peak = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, peak)
        total += tl.where(split == 0, 1.0, 0.0)
    mixed = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
    page_table += sequence.to(tl.int64) * table_stride
    for first in range(low, end, BLOCK_N):
        at = first + tl.arange(0, BLOCK_N)
        page = tl.load(page_table + at // PAGE, at < end, 0).to(tl.int64)
        slot, held = (page * PAGE + at % PAGE)[:, None], at[:, None] < end
        k = _fetch(keys, slot, kv_head, held, DIM, 0, VALUE_DIM, BLOCK_V).to(q.dtype)
        scores = tl.dot(q, k.T, input_precision=PRECISION)
        if DIM > VALUE_DIM:
            k_rest = _fetch(keys, slot, kv_head, held, DIM, VALUE_DIM, DIM, BLOCK_R).to(q.dtype)
            scores = tl.dot(q_rest, k_rest.T, scores, input_precision=PRECISION)
        if CAP > 0:
            scores = activated(scores * (scale / CAP), "tanh") * (CAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        position = at[None, :]
        if slopes is not None:
            bias = _round_to_bf16(slope * _round_to_bf16(position.to(tl.float32)))
            scores += bias * (alibi_factor * _LOG2_E)
        seen = position < tl.minimum(end, last + 1)
        if WINDOW > 0:
            seen &= position > place - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1)[:, None])
        shrink, weights = tl.exp2(peak - higher), tl.exp2(scores - higher)
        peak, total = higher, total * shrink + tl.sum(weights, 1)[:, None]
        if values is None:
            v = k
        else:
            v = _fetch(values, slot, kv_head, held, VALUE_DIM, 0, VALUE_DIM, BLOCK_V).to(q.dtype)
        mixed = tl.dot(weights.to(q.dtype), v, mixed * shrink, input_precision=PRECISION)

    total = tl.maximum(total, 1e-30)
    result = (row * (KV_HEADS * GROUP) + head) * splits + split
    tl.store(out + result * VALUE_DIM + feature, mixed / total, live & (feature < VALUE_DIM))
    if log_totals is not None:
        tl.store(log_totals + result, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts: tl.tensor, log_totals: tl.tensor, out: tl.tensor, splits: tl.tensor, DIM: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the splits of one query's history, each weighted by its softmax's total."""
    query, split = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S)[:, None]
    feature = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    part, inside = query * splits + split, (split < splits) & (feature[None, :] < DIM)
    logs = tl.load(log_totals + part, split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    mixed = tl.sum(weights * tl.load(parts + part * DIM + feature[None, :], inside, 0.0), 0)
    tl.store(out + query * DIM + feature, mixed / tl.sum(weights), feature < DIM)


def attend(
    query: Tensor,
    cache: KvPages,
    step: StepLayout,
    op: ops.Attention,
    slopes: Tensor | None,
    sinks: Tensor | None = None,
) -> Tensor:
    kv = op.cache
    rows, heads, sequences = len(query), query.shape[1] // kv.head_dim, len(step.starts)
    group, block_v = heads // kv.kv_heads, padded(kv.value_dim, SMALLEST_DOT)
    # A query, a key or a value takes this many bytes of shared memory.
    size = block_v * max(each.element_size() for each in (query, *cache.tensors))
    block_n = padded(16384 // size, SMALLEST_DOT, 64)
    few = step.decode or rows * group <= SMALLEST_DOT * sequences
    block_m = padded(group if few else 64, SMALLEST_DOT, padded(32768 // size, SMALLEST_DOT, 64))
    if query.element_size() == 4:
        most = 32 if block_v <= 128 else SMALLEST_DOT
        block_m, block_n = min(block_m, most), min(block_n, most)
    blocks = (
        sequences * tiles(group, block_m) if step.decode else rows * group // block_m + sequences
    )
    reach = min(step.max_context, kv.window or step.max_context)
    splits = min(FULL_GRID // (blocks * kv.kv_heads), tiles(reach, _LEAST_SPLIT), _MOST_SPLITS)

    out = parts = query.new_empty(rows, heads * kv.value_dim)
    log_totals = None
    if splits > 1:
        parts = query.new_empty(rows * heads, splits, kv.value_dim, dtype=torch.float32)
        log_totals = parts.new_empty(rows * heads, splits)
    attention_kernel[blocks, kv.kv_heads, max(splits, 1)](
        query, query.stride(0), parts, log_totals, _strided(cache.keys), _strided(cache.values),
        step.row_offsets, step.starts, step.page_table, step.page_table.stride(0), sequences,
        float(op.scale), slopes, float(op.alibi.factor if op.alibi else 0), sinks,
        step.lookahead if op.lookahead else None, float(op.soft_cap or 0),
        step.decode, kv.window or 0, cache.page_size,
        kv.kv_heads, group, kv.head_dim, kv.value_dim,
        block_m, block_n, block_v, padded(kv.head_dim - kv.value_dim, SMALLEST_DOT),
        num_warps=8 if block_m * block_v > 8192 else 4, num_stages=3 if size <= 256 else 2,
        **OPTIONS,
    )  # fmt: skip
    if splits > 1:
        block_d = min(block_v, 64)
        merge_kernel[rows * heads, tiles(kv.value_dim, block_d)](
            parts, log_totals, out, splits, kv.value_dim, _MOST_SPLITS, block_d, **OPTIONS
        )
    return out
