"""Attention that gathers each sequence's history from its pages, a bounded amount at a time."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from treadle.backends.torch.kernels.caches import CACHE_BLOCK, KvCache, Pool
from treadle.backends.torch.kernels.plain.rowwise import rotate
from treadle.backends.torch.kernels.protocol import Rotation, Step
from treadle.graph import ops

ELEMENTS = 1 << 24  # of the gathered keys, or of the scores, of one call
_F16_MAX = 65504.0


def append(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    cache: KvCache,
    step: Step,
    rotation: Rotation | None = None,
    key_offset: Tensor | None = None,
) -> Tensor:
    if rotation is not None:
        head_dim = cache.keys.data.shape[2]
        query, key = rotate(query, rotation, head_dim), rotate(key, rotation, head_dim)
    slots = step.slots.long() % len(cache.keys.data)  # padding goes to the spare page
    _store(cache.keys, slots, key if key_offset is None else key - key_offset)
    if cache.values is not None and value is not None:
        _store(cache.values, slots, value)
    return query


def _store(pool: Pool, slots: Tensor, rows: Tensor) -> None:
    heads = rows.unflatten(1, pool.data.shape[1:])
    if pool.scales is not None:
        features = heads.shape[2]
        blocks = functional.pad(heads.float(), (0, -features % CACHE_BLOCK))
        blocks = blocks.unflatten(2, (-1, CACHE_BLOCK))
        scales = blocks.abs().amax(3) / 127
        pool.scales[slots] = scales.clamp(max=_F16_MAX).half()
        heads = (blocks / scales.clamp(min=1e-30)[..., None]).round().flatten(2)[..., :features]
    elif pool.data.dtype == torch.float16 != heads.dtype:
        heads = heads.float().clamp(-_F16_MAX, _F16_MAX)
    pool.data[slots] = heads.to(pool.data.dtype)


def _fetch(pool: Pool, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """[sequences, heads, positions, features]"""
    heads = pool.data[slots]
    if pool.scales is not None:
        scales = pool.scales[slots].float()[..., None].expand(-1, -1, -1, -1, CACHE_BLOCK)
        heads = heads * scales.flatten(3)[..., : heads.shape[3]]
    return heads.to(dtype).transpose(1, 2)


def attend(
    query: Tensor, cache: KvCache, step: Step, op: ops.Attention, slopes: Tensor | None
) -> Tensor:
    if step.decode:
        starts = torch.where(step.row_offsets.diff() > 0, step.starts, 0)
        return _attend_singly(query, starts, step.page_table, step.max_context, cache, op, slopes)

    heads = query.shape[1] // op.head_dim
    result = query.new_zeros(len(query), heads * op.value_dim)
    singles = [i for i, span in enumerate(step.spans) if span.rows == 1]
    if singles:
        which = torch.tensor(singles, device=query.device)
        rows, longest = step.row_offsets[which], max(step.spans[i].start for i in singles) + 1
        starts, pages = step.starts[which], step.page_table[which]
        result[rows] = _attend_singly(query[rows], starts, pages, longest, cache, op, slopes)
    for i, span in enumerate(step.spans):
        if span.rows < 2:
            continue
        size = max(ELEMENTS // (heads * (span.start + span.rows)), 16)
        for first in range(0, span.rows, size):
            count, start = min(size, span.rows - first), span.start + first
            own = slice(span.first_row + first, span.first_row + first + count)
            places = torch.arange(start, start + count, device=query.device)
            reach = min(start + count, (op.window or start + 1) + count - 1)
            pages = step.page_table[i : i + 1]
            result[own] = _attend(query[None, own], places[None], pages, reach, cache, op, slopes)
    return result


def _attend_singly(
    query: Tensor,
    places: Tensor,
    pages: Tensor,
    longest: int,
    cache: KvCache,
    op: ops.Attention,
    slopes: Tensor | None,
) -> Tensor:
    """Each row is a sequence of its own."""
    reach = min(longest, op.window or longest)
    size = max(ELEMENTS // (reach * op.kv_heads * op.head_dim), 1)
    parts = zip(*(x.split(size) for x in (query[:, None], places[:, None], pages)), strict=True)
    return torch.cat([_attend(q, at, table, reach, cache, op, slopes) for q, at, table in parts])


def _attend(
    query: Tensor,
    places: Tensor,
    pages: Tensor,
    reach: int,
    cache: KvCache,
    op: ops.Attention,
    slopes: Tensor | None,
) -> Tensor:
    """Queries [sequences, rows, width] at these places see `reach` positions between them."""
    rows = query.shape[1]
    positions = torch.arange(reach, device=query.device)[None]
    if op.window:
        positions = positions + (places[:, :1] - op.window + 1).clamp(min=0)
    # Slots beyond the context may hold NaN, which a mask would not hide: read the last one again.
    held = torch.minimum(positions, places[:, -1:])
    slots = pages.gather(1, held // cache.page_size) * cache.page_size + held % cache.page_size
    slots = slots.clamp(0, len(cache.keys.data) - 1)
    dtype = query.dtype if slopes is None else torch.float32  # of the bias, and so of the rest
    keys = _fetch(cache.keys, slots, dtype)
    values = (
        keys[..., : op.value_dim] if cache.values is None else _fetch(cache.values, slots, dtype)
    )

    # The heads that share keys are folded into the rows, so that no key is repeated.
    queries = query.unflatten(2, (op.kv_heads, -1, op.head_dim)).permute(0, 2, 3, 1, 4)
    behind = places[:, None, None, :, None] - positions[:, None, None, None, :]
    mask = (behind >= 0) & (behind < op.window) if op.window else behind >= 0
    if slopes is not None and op.alibi:
        rounded = slopes.bfloat16().view(op.kv_heads, -1, 1, 1)
        bias = (rounded * positions.bfloat16()[:, None, None, None, :]).float() * op.alibi.factor
        mask = torch.where(mask, bias, -torch.inf)
    mask = mask.expand(-1, -1, queries.shape[2], -1, -1).flatten(2, 3)
    with _without_cudnn(query):
        mixed = functional.scaled_dot_product_attention(
            queries.flatten(2, 3).to(dtype), keys, values, mask, scale=op.scale
        )
    mixed = torch.unflatten(mixed, 2, (-1, rows)).permute(0, 3, 1, 2, 4)
    return mixed.flatten(2).flatten(0, 1).to(query.dtype)


def attend_whole(query: Tensor, key: Tensor, value: Tensor, op: ops.Attention) -> Tensor:
    def by_head(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (-1, op.head_dim)).transpose(0, 1)[None]

    shared = query.shape[1] != key.shape[1]
    with _without_cudnn(query):
        mixed = functional.scaled_dot_product_attention(
            by_head(query), by_head(key), by_head(value), scale=op.scale, enable_gqa=shared
        )
    return mixed[0].transpose(0, 1).flatten(1)


def _without_cudnn(query: Tensor) -> AbstractContextManager[object]:
    """Torch prefers it on recent cards, but it builds a plan for each new length, which is slow."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if query.is_cuda else nullcontext()
