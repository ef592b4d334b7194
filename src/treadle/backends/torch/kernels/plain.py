"""The kernels in torch ops alone, for any device. `Kernels` says what each of them does."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from treadle.backends.torch.kernels import (
    CACHE_BLOCK,
    ExpertWeights,
    KvPages,
    LinearWeights,
    NormWeights,
    PagePool,
    Rotation,
    ScanWeights,
    StepLayout,
    matrices,
)
from treadle.backends.torch.kernels.matrices import Matrix
from treadle.config import DeltaHeads, Routing
from treadle.graph import ops

ELEMENTS = 1 << 24  # the most gathered keys, or scores, in one call of attention
_MASKED_QUERIES = 512  # in one call of attention that has a window both ways, or a bias
_F16_MAX = 65504.0
_CHUNK = 64  # tokens of a recurrence that are solved for at once
_OPERATORS: dict[ops.Operator, Callable[..., Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
}
_ACTIVATIONS: dict[ops.ActivationName, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


# Light ops. Each works in float32 and rounds once.


def normalize(x: Tensor, norm: NormWeights) -> Tensor:
    size = len(norm.weight)
    runs = x.float().unflatten(1, (-1, size))
    function = functional.layer_norm if norm.centered else functional.rms_norm
    runs = function(runs, [size], norm.weight, eps=norm.eps)
    return (runs if norm.bias is None else runs + norm.bias).flatten(1).to(x.dtype)


def add_norm(x: Tensor, residual: Tensor, norm: NormWeights) -> tuple[Tensor, Tensor]:
    total = x + residual
    return total, normalize(total, norm)


def activate(x: Tensor, function: ops.ActivationName, factor: Tensor | None = None) -> Tensor:
    result = _ACTIVATIONS[function](x.float())
    return (result if factor is None else result * factor).to(x.dtype)


def arithmetic(left: Tensor, operator: ops.Operator, right: Tensor, dtype: torch.dtype) -> Tensor:
    rows = left if left.ndim == 2 else right
    out = rows.new_empty(len(rows), max(left.shape[-1], right.shape[-1]), dtype=dtype)
    return _OPERATORS[operator](left, right, out=out)


def angles(positions: Tensor, frequencies: Tensor, axes: Tensor, scale: float) -> Tensor:
    radians = positions.T[:, axes].float() * frequencies
    return (torch.cat([radians.cos(), radians.sin()], 1) * scale).contiguous()


def rotate(x: Tensor, rotation: Rotation, head_dim: int) -> Tensor:
    dims = rotation.angles.shape[1]
    cos, sin = rotation.angles[:, None].chunk(2, -1)
    heads = x.unflatten(1, (-1, head_dim))
    shape, axis = ((-1, 2), 3) if rotation.interleaved else ((2, -1), 2)
    first, second = heads[..., :dims].unflatten(2, shape).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([turned.flatten(2).to(x.dtype), heads[..., dims:]], 2).flatten(1)


# Matrix products. Quantised weights are expanded a slab at a time, and never kept.


def embed(table: Matrix, indices: Tensor) -> Tensor:
    rows = indices.clamp(0, table.rows - 1)
    return table.part(lambda plane: plane.index_select(0, rows)).dense()


def multiply(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """x times a matrix, summed and returned in `dtype`."""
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


def project(x: Tensor, projection: LinearWeights, dtype: torch.dtype) -> Tensor:
    """x times a projection's matrix, plus its bias."""
    result = multiply(x, projection.matrix, dtype)
    return result if projection.bias is None else result.add_(projection.bias)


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
    if norm is not None:
        x = normalize(x, norm)
    result = project(x, projection, dtype or x.dtype)
    if up is not None:
        result = activate(result, gate, project(x, up, result.dtype))
    return result if residual is None else result.add_(residual)


def head_linear(x: Tensor, heads: Matrix) -> Tensor:
    inputs = x.unflatten(1, (-1, heads.columns)).transpose(0, 1)
    weights = heads.dense().unflatten(0, (len(inputs), -1))
    return torch.bmm(inputs, weights.mT).transpose(0, 1).flatten(1)


# Attention. It gathers each sequence's history from its pages, a bounded amount at a time.


def append(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    cache: KvPages,
    step: StepLayout,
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


def _store(pool: PagePool, slots: Tensor, rows: Tensor) -> None:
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


def _fetch(pool: PagePool, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """The keys or values in these slots, as [sequences, heads, positions, features]."""
    heads = pool.data[slots]
    if pool.scales is not None:
        scales = pool.scales[slots].float()[..., None].expand(-1, -1, -1, -1, CACHE_BLOCK)
        heads = heads * scales.flatten(3)[..., : heads.shape[3]]
    return heads.to(dtype).transpose(1, 2)


class _HeadTerms(NamedTuple):
    """What each query head adds to its softmax, in float32."""

    slopes: Tensor | None
    sinks: Tensor | None


def attend(
    query: Tensor,
    cache: KvPages,
    step: StepLayout,
    op: ops.Attention,
    slopes: Tensor | None,
    sinks: Tensor | None = None,
) -> Tensor:
    terms, ahead = _HeadTerms(slopes, sinks), step.lookahead if op.lookahead else None
    if step.decode:
        starts = torch.where(step.row_offsets.diff() > 0, step.starts, 0)
        return _attend_singly(query, starts, step.page_table, step.max_context, cache, op, terms)

    heads = query.shape[1] // op.cache.head_dim
    result = query.new_zeros(len(query), heads * op.cache.value_dim)
    singles = [i for i, span in enumerate(step.spans) if span.rows == 1]
    if singles:
        which = torch.tensor(singles, device=query.device)
        rows, longest = step.row_offsets[which], max(step.spans[i].start for i in singles) + 1
        starts, pages = step.starts[which], step.page_table[which]
        result[rows] = _attend_singly(query[rows], starts, pages, longest, cache, op, terms)
    for i, span in enumerate(step.spans):
        if span.rows < 2:
            continue
        size = max(ELEMENTS // (heads * (span.start + span.rows)), 16)
        for first in range(0, span.rows, size):
            count, start = min(size, span.rows - first), span.start + first
            own = slice(span.first_row + first, span.first_row + first + count)
            places = torch.arange(start, start + count, device=query.device)
            end = start + count if ahead is None else span.start + span.rows
            reach = min(end, (op.cache.window or end) + end - start - 1)
            pages, more = step.page_table[i : i + 1], 0 if ahead is None else ahead[None, own]
            result[own] = _attend(
                query[None, own], places[None], pages, reach, cache, op, terms, more
            )
    return result


def _attend_singly(
    query: Tensor,
    places: Tensor,
    pages: Tensor,
    longest: int,
    cache: KvPages,
    op: ops.Attention,
    terms: _HeadTerms,
) -> Tensor:
    """Attention for rows of which each is a sequence of its own."""
    reach = min(longest, op.cache.window or longest)
    size = max(ELEMENTS // (reach * op.cache.kv_heads * op.cache.head_dim), 1)
    parts = zip(*(x.split(size) for x in (query[:, None], places[:, None], pages)), strict=True)
    return torch.cat([_attend(q, at, table, reach, cache, op, terms) for q, at, table in parts])


def _attend(
    query: Tensor,
    places: Tensor,
    pages: Tensor,
    reach: int,
    cache: KvPages,
    op: ops.Attention,
    terms: _HeadTerms,
    ahead: Tensor | int = 0,
) -> Tensor:
    """Queries [sequences, rows, width] at these places see `reach` positions between them."""
    rows, (slopes, sinks), lasts = query.shape[1], terms, places + ahead
    positions = torch.arange(reach, device=query.device)[None]
    if op.cache.window:
        positions = positions + (places[:, :1] - op.cache.window + 1).clamp(min=0)
    # Slots beyond the context may hold NaN, which a mask would not hide: read the last one again.
    held = torch.minimum(positions, lasts[:, -1:])
    slots = pages.gather(1, held // cache.page_size) * cache.page_size + held % cache.page_size
    slots = slots.clamp(0, len(cache.keys.data) - 1)
    is_usual = not op.soft_cap and sinks is None
    dtype = query.dtype if is_usual and slopes is None else torch.float32
    keys = _fetch(cache.keys, slots, dtype)
    values = (
        keys[..., : op.cache.value_dim]
        if cache.values is None
        else _fetch(cache.values, slots, dtype)
    )

    # The heads that share keys are folded into the rows, so that no key is repeated.
    queries = query.unflatten(2, (op.cache.kv_heads, -1, op.cache.head_dim)).permute(0, 2, 3, 1, 4)
    behind = places[:, None, None, :, None] - positions[:, None, None, None, :]
    mask = positions[:, None, None, None, :] <= lasts[:, None, None, :, None]
    if op.cache.window:
        mask = mask & (behind < op.cache.window)
    if slopes is not None and op.alibi:
        rounded = slopes.bfloat16().view(op.cache.kv_heads, -1, 1, 1)
        bias = (rounded * positions.bfloat16()[:, None, None, None, :]).float() * op.alibi.factor
        mask = torch.where(mask, bias, -torch.inf)
    mask = mask.expand(-1, -1, queries.shape[2], -1, -1).flatten(2, 3)
    queries = queries.flatten(2, 3).to(dtype)
    if is_usual:
        with _without_cudnn(query):
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=op.scale
            )
    else:
        if sinks is not None:
            sinks = sinks.view(op.cache.kv_heads, -1, 1, 1).expand(-1, -1, rows, -1).flatten(1, 2)
        mixed = _weigh(queries @ keys.mT * op.scale, mask, op.soft_cap, sinks) @ values
    mixed = torch.unflatten(mixed, 2, (-1, rows)).permute(0, 3, 1, 2, 4)
    return mixed.flatten(2).flatten(0, 1).to(query.dtype)


def _weigh(scores: Tensor, mask: Tensor, cap: float | None, sinks: Tensor | None) -> Tensor:
    """The softmax, with the terms that torch's own attention lacks."""
    if cap:
        scores = (scores / cap).tanh() * cap
    scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], -1).softmax(-1)[..., :-1]


def attend_whole(
    query: Tensor, key: Tensor, value: Tensor, op: ops.Attention, bias: Tensor | None = None
) -> Tensor:
    window, rows, parts = op.cache.window, len(query), []
    if window is None and bias is None:
        return _attend_masked(query, key, value, op, None)
    positions, reach = torch.arange(rows, device=query.device), (window or rows) - 1
    for first in range(0, rows, _MASKED_QUERIES):
        own = slice(first, first + _MASKED_QUERIES)
        seen = slice(max(first - reach, 0), own.stop + reach)
        distances = positions[seen] - positions[own, None]
        mask = distances.abs() <= reach
        if bias is not None:
            middle = bias.shape[1] // 2
            added = bias[None, :, distances.clamp(-middle, middle) + middle]
            mask = added.masked_fill(~mask, -torch.inf).to(query.dtype)
        parts.append(_attend_masked(query[own], key[seen], value[seen], op, mask))
    return torch.cat(parts)


def _attend_masked(
    query: Tensor, key: Tensor, value: Tensor, op: ops.Attention, mask: Tensor | None
) -> Tensor:
    def by_head(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (-1, op.cache.head_dim)).transpose(0, 1)[None]

    shared = query.shape[1] != key.shape[1]
    with _without_cudnn(query):
        mixed = functional.scaled_dot_product_attention(
            by_head(query), by_head(key), by_head(value), mask, scale=op.scale, enable_gqa=shared
        )
    return mixed[0].transpose(0, 1).flatten(1)


def _without_cudnn(query: Tensor) -> AbstractContextManager[object]:
    """Torch prefers cuDNN on recent cards, but that builds a plan for each new length, slowly."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if query.is_cuda else nullcontext()


# Routers and experts.


def route(
    logits: Tensor,
    routing: Routing,
    bias: Tensor | None,
    scales: Tensor | None = None,
    epsilon: float = 1e-20,
) -> Tensor:
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)
    merits = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        groups = merits.unflatten(1, (routing.groups, -1))
        worth = groups.topk(routing.ranked_by).values.sum(2)
        losers = _ranking(worth)[:, routing.top_groups :]
        lost = torch.zeros_like(worth).scatter(1, losers, -torch.inf)
        merits = (groups + lost[..., None]).flatten(1)
    chosen = _ranking(merits)[:, : routing.top_k]
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + epsilon)
    if scales is not None:
        weights = weights * scales[chosen]
    return torch.cat([chosen.float(), weights * routing.scale], 1)


def _ranking(values: Tensor) -> Tensor:
    """Indices, the best first. Unlike `topk`, a stable sort gives ties to the lower index."""
    return values.argsort(dim=1, descending=True, stable=True)


def mixture(x: Tensor, routes: Tensor, experts: ExpertWeights, step: StepLayout) -> Tensor:
    numbers, weights = routes.chunk(2, 1)
    chosen = numbers.long()
    if not step.decode:
        results = _by_expert(x, chosen, experts)
    elif chosen.numel() <= experts.number:
        results = _by_choice(x, chosen, experts)
    else:
        return _by_every_expert(x, chosen, weights, experts)
    return (torch.unflatten(results, 0, chosen.shape) * weights[..., None]).sum(1).to(x.dtype)


def _mlp(
    x: Tensor, experts: ExpertWeights, times: Callable[[Tensor, LinearWeights], Tensor]
) -> Tensor:
    """What experts compute. `times` multiplies by the rows of the right ones."""
    f, up = experts.activation, times(x, experts.up)
    first = up if experts.gate is None else times(x, experts.gate)
    if isinstance(f, str):
        return times(activate(first, f, None if experts.gate is None else up), experts.down)
    gate, up = first.float().clamp(max=f.limit), up.float().clamp(-f.limit, f.limit)
    return times(((up + 1) * gate * (gate * f.alpha).sigmoid()).to(x.dtype), experts.down)


def _expert(x: Tensor, experts: ExpertWeights, number: int) -> Tensor:
    def times(inputs: Tensor, every: LinearWeights) -> Tensor:
        size = every.matrix.rows // experts.number
        start, stop = number * size, (number + 1) * size
        bias = None if every.bias is None else every.bias[start:stop]
        return project(inputs, LinearWeights(every.matrix.slice(start, stop), bias), x.dtype)

    orders = experts.input_orders
    return _mlp(x if orders is None else x[:, orders[number]], experts, times)


def _by_expert(x: Tensor, chosen: Tensor, experts: ExpertWeights) -> Tensor:
    """Each expert runs over its own rows, which the host must count. A row for each choice."""
    numbers, order = chosen.flatten().sort()
    counts = numbers.cpu().bincount().tolist()
    shares = x[order // chosen.shape[1]].split(counts)
    results = torch.cat([_expert(rows, experts, i) for i, rows in enumerate(shares) if len(rows)])
    return results[order.argsort()]


def _by_choice(x: Tensor, chosen: Tensor, experts: ExpertWeights) -> Tensor:
    """Fixed shapes for a few rows: each choice fetches its expert's weights."""

    def times(numbers: Tensor, inputs: Tensor, every: LinearWeights) -> Tensor:
        def own(plane: Tensor) -> Tensor:
            return torch.unflatten(plane, 0, (experts.number, -1))[numbers]

        result = torch.bmm(inputs, every.matrix.part(own).dense().mT)
        return result if every.bias is None else result.add_(own(every.bias)[:, None])

    slab = max(matrices.SLAB * experts.number // (experts.up.matrix.rows * x.shape[1]), 1)
    inputs = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)[:, None]
    if experts.input_orders is not None:
        inputs = inputs.gather(2, experts.input_orders[chosen.flatten()][:, None])
    results = []
    for rows, numbers in zip(inputs.split(slab), chosen.flatten().split(slab), strict=True):
        results.append(_mlp(rows, experts, partial(times, numbers))[:, 0])
    return torch.cat(results)


def _by_every_expert(x: Tensor, chosen: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    """Fixed shapes for more rows, which between them read most experts' weights anyway."""
    shares = weights.new_zeros(len(x), experts.number).scatter(1, chosen, weights)
    total = weights.new_zeros(len(x), experts.down.matrix.rows // experts.number)
    for number, share in enumerate(shares.split(1, 1)):
        # An expert may overflow on a row that is not its own.
        total += torch.where(share == 0, 0, _expert(x, experts, number) * share)
    return total.to(x.dtype)


# Ops that keep a state for each sequence.


def _recall(states: Tensor, step: StepLayout) -> tuple[Tensor, Tensor]:
    """Each sequence's slot, which for padding is the spare one, and the state that it starts in."""
    slots = torch.where(step.row_offsets.diff() > 0, step.state_slots, len(states) - 1).long()
    fresh = (step.starts == 0).view(-1, *[1] * (states.ndim - 1))
    return slots, states[slots].masked_fill_(fresh, 0)


def convolve(
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    step: StepLayout,
    bias: Tensor | None = None,
    silu: bool = True,
) -> Tensor:
    rows, past = len(x), states.shape[1]
    slots, before = _recall(states, step)
    inputs = torch.cat([x.float(), before.flatten(0, 1)])

    def ending_at(sequences: Tensor, last: Tensor, count: int) -> Tensor:
        """The `count` inputs up to a row of each sequence. Those before its first are state."""
        own = last[:, None] + torch.arange(1 - count, 1, device=x.device)
        first = step.row_offsets[sequences][:, None]
        return inputs[own + torch.where(own >= 0, first, rows + (sequences[:, None] + 1) * past)]

    numbers = torch.arange(rows, device=x.device)
    owners = (numbers[:, None] >= step.row_offsets[1:-1]).sum(1)
    windows = ending_at(owners, numbers - step.row_offsets[owners], past + 1)
    kept = torch.minimum(step.kept, step.row_offsets.diff())
    states[slots] = ending_at(torch.arange(len(slots), device=x.device), kept - 1, past)
    total = (windows * weight.T).sum(1)
    if bias is not None:
        total += bias
    return (functional.silu(total) if silu else total).to(x.dtype)


def delta_rule(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    heads: DeltaHeads,
    decay_rate: Tensor,
    decay_bias: Tensor,
    states: Tensor,
    step: StepLayout,
) -> Tensor:
    width, sharing = heads.key_heads * heads.key_dim, heads.value_heads // heads.key_heads

    def unit_heads(x: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, heads.key_dim))
        x = x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        return torch.stack([x] * sharing, 1 if heads.tiled else 2).flatten(1, 2)

    wide = qkv.float()
    tokens = (  # each [rows, value heads, features]
        unit_heads(wide[:, :width]) * heads.key_dim**-0.5,
        unit_heads(wide[:, width : 2 * width]),
        wide[:, 2 * width :].unflatten(1, (-1, heads.value_dim)),
        (decay_rate * functional.softplus(a.float() + decay_bias))[..., None],
        b.float().sigmoid()[..., None],
    )
    return _recur(tokens, states, step).flatten(1).to(qkv.dtype)


def scan(
    xbc: Tensor, steps: Tensor, weights: ScanWeights, states: Tensor, step: StepLayout
) -> Tensor:
    h, shared = weights.heads, weights.heads.groups * weights.heads.state_dim

    def by_head(x: Tensor) -> Tensor:
        groups = torch.unflatten(x, 1, (h.groups, 1, h.state_dim))
        return groups.expand(-1, -1, h.heads // h.groups, -1).flatten(1, 2)

    x, b, c = xbc.float().split_with_sizes([h.width, shared, shared], 1)
    x = torch.unflatten(x, 1, (h.heads, h.head_dim))
    pace = functional.softplus(steps.float() + weights.step_bias).clamp(*weights.step_limits)
    tokens = by_head(c), by_head(b), x * pace[..., None], (weights.decay_rate * pace)[..., None]
    result = _recur(tokens, states, step) + x * weights.skip[:, None]
    return result.flatten(1).to(xbc.dtype)


def _recur(tokens: tuple[Tensor, ...], states: Tensor, step: StepLayout) -> Tensor:
    """Runs `_advance` over each sequence. `tokens` are its arguments: [rows, heads, features]."""
    if step.decode:
        slots, before = _recall(states, step)
        result, after = _advance(before, *(x[:, :, None] for x in tokens))
        states[slots] = torch.where(step.kept.view(-1, 1, 1, 1) > 0, after, before)
        return result[:, :, 0]

    result = torch.zeros_like(tokens[2])
    for span in step.spans:
        stored = states[span.state_slot]
        state = stored.zero_() if span.start == 0 else stored
        cuts = sorted({*range(0, span.rows, _CHUNK), span.kept, span.rows})
        for first, end in itertools.pairwise(cuts):
            own = slice(span.first_row + first, span.first_row + end)
            outputs, state = _advance(state, *(x[own].transpose(0, 1) for x in tokens))
            result[own] = outputs.transpose(0, 1)
            if end == span.kept:
                stored.copy_(state)
    return result


def _advance(
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs of a run of tokens, [..., tokens, features], and the state after them.

    Token i adds key[i] * update[i] to the state. In a scan, the update is the value. In the delta
    rule, which has `beta`, it depends linearly on the earlier ones, so all of them are the solution
    of one triangular system.
    """
    tokens = key.shape[-2]
    # fade[i, j] is the decay after token j up to token i. Differences of running sums lose digits.
    fade = log_decay.expand(*key.shape[:-1], tokens).tril(-1).cumsum(-2).exp().tril()
    since_start = log_decay.cumsum(-2).exp()
    updates = value if beta is None else beta * (value - since_start * (key @ state))
    if beta is not None and tokens > 1:
        overlap = beta * fade * (key @ key.mT)
        system = overlap.tril(-1) + torch.eye(tokens, dtype=key.dtype, device=key.device)
        updates = torch.linalg.solve_triangular(system, updates, upper=False)
    outputs = since_start * (query @ state) + (fade * (query @ key.mT)) @ updates
    return outputs, state * since_start[..., -1:, :] + (key.mT * fade[..., -1:, :]) @ updates
