"""The ops that keep a state. A program owns its part of one sequence's, and walks its rows."""

import triton
import triton.language as tl
from torch import Tensor

from treadle.backends.torch.kernels import ScanWeights, StepLayout
from treadle.backends.torch.kernels.fused.rowwise import sigmoid
from treadle.backends.torch.kernels.fused.tiling import OPTIONS, padded, tiles
from treadle.config import DeltaHeads


@triton.jit
def _inputs(
    x: tl.tensor, stride: tl.tensor, state: tl.tensor, row: tl.tensor, inside: tl.tensor,
    start: tl.tensor, PAST: tl.constexpr, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows of a sequence, where those before its first come from the state."""
    new = tl.load(x + row.to(tl.int64) * stride, inside & (row >= 0), 0.0).to(tl.float32)
    remembered = inside & (row < 0) & (start + row >= 0)
    return new + tl.load(state + (PAST + row) * CHANNELS, remembered, 0.0)


@triton.jit
def convolve_kernel(
    x: tl.tensor, stride: tl.tensor, out: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor,
    tap_stride: tl.tensor, states: tl.tensor, row_offsets: tl.tensor, starts: tl.tensor,
    state_slots: tl.tensor, kept: tl.tensor, bias: "tl.tensor | None", SILU: tl.constexpr,
    PAST: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.program_id(0)
    first_row = tl.load(row_offsets + sequence)
    count = tl.load(row_offsets + sequence + 1) - first_row
    if count <= 0:
        return
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    real, start = channel < CHANNELS, tl.load(starts + sequence)
    state = states + tl.load(state_slots + sequence).to(tl.int64) * (PAST * CHANNELS) + channel
    x += first_row.to(tl.int64) * stride + channel
    for first in range(0, count, BLOCK_R):
        row = first + tl.arange(0, BLOCK_R)[:, None]
        inside, total = real & (row < count), tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
        for tap in tl.static_range(PAST + 1):
            w = tl.load(weight + channel * weight_stride + tap * tap_stride, real, 0.0)
            total += w * _inputs(x, stride, state, row - PAST + tap, inside, start, PAST, CHANNELS)
        if bias is not None:
            total += tl.load(bias + channel, real, 0.0)
        if SILU:
            total *= sigmoid(total)
        where = out + (first_row + row).to(tl.int64) * CHANNELS + channel
        tl.store(where, total, inside)

    if PAST > 0:
        age = tl.arange(0, triton.next_power_of_2(PAST))[:, None]
        oldest, kept_part = tl.load(kept + sequence) - PAST, real & (age < PAST)
        last = _inputs(x, stride, state, oldest + age, kept_part, start, PAST, CHANNELS)
        tl.debug_barrier()  # the state moves along, over what other threads have to read first
        tl.store(state + age * CHANNELS, last, kept_part)


def convolve(
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    step: StepLayout,
    bias: Tensor | None = None,
    silu: bool = True,
) -> Tensor:
    (channels, taps), out = weight.shape, x.new_empty(x.shape)
    block_r, block_c = (1, 512) if step.decode else (32, 64)
    convolve_kernel[len(step.starts), tiles(channels, block_c)](
        x, x.stride(0), out, weight, *weight.stride(), states,
        step.row_offsets, step.starts, step.state_slots, step.kept,
        bias, silu, taps - 1, channels, block_r, block_c, **OPTIONS,
    )  # fmt: skip
    return out


@triton.jit
def _softplus(v: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(v))
    # 1 + small would lose most of a small number's digits.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(v, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def delta_rule_kernel(
    qkv: tl.tensor, stride: tl.tensor, a: tl.tensor, a_stride: tl.tensor, b: tl.tensor,
    b_stride: tl.tensor, out: tl.tensor, decay_rate: tl.tensor, decay_bias: tl.tensor,
    states: tl.tensor, row_offsets: tl.tensor, starts: tl.tensor, state_slots: tl.tensor,
    kept: tl.tensor, query_scale: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, DIM: tl.constexpr, TILED: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """Value features are independent, so a program keeps [keys, a few of them] in registers."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    first_row = tl.load(row_offsets + sequence)
    count = tl.load(row_offsets + sequence + 1) - first_row
    if count <= 0:
        return
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    i = tl.arange(0, BLOCK_K)[:, None]
    j = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    inside, keeps = (i < KEY_DIM) & (j < DIM), tl.load(kept + sequence)
    slot = tl.load(state_slots + sequence).to(tl.int64)
    stored = states + ((slot * HEADS + head) * KEY_DIM + i) * DIM + j
    state = tl.where(tl.load(starts + sequence) > 0, tl.load(stored, inside, 0.0), 0.0)
    rate, bias = tl.load(decay_rate + head), tl.load(decay_bias + head)
    for token in range(count):
        if token == keeps:  # the rest are drafts, which go on in registers alone
            tl.store(stored, state, inside)
        row = (first_row + token).to(tl.int64)
        own = qkv + row * stride
        q = tl.load(own + key_head * KEY_DIM + i, i < KEY_DIM, 0.0).to(tl.float32)
        k = tl.load(own + (KEY_HEADS + key_head) * KEY_DIM + i, i < KEY_DIM, 0.0).to(tl.float32)
        v = tl.load(own + 2 * KEY_HEADS * KEY_DIM + head * DIM + j, j < DIM, 0.0).to(tl.float32)
        pace = _softplus(tl.load(a + row * a_stride + head).to(tl.float32) + bias)
        beta = sigmoid(tl.load(b + row * b_stride + head).to(tl.float32))
        q *= tl.rsqrt(tl.sum(q * q, 0)[None, :] + 1e-6) * query_scale
        k *= tl.rsqrt(tl.sum(k * k, 0)[None, :] + 1e-6)
        state *= tl.exp(rate * pace)
        state += k * (beta * (v - tl.sum(state * k, 0)[None, :]))
        tl.store(out + (row * HEADS + head) * DIM + j, tl.sum(state * q, 0)[None, :], j < DIM)
    if keeps >= count:
        tl.store(stored, state, inside)


def _state_tile(rows: int, columns: int, step: StepLayout) -> tuple[int, int, int]:
    """The rows and the columns of a head's state that one program keeps, and its warps."""
    # Decode streams the states. Prefill waits on each token's sums, which one warp does soonest.
    warps = 4 if step.decode else 1
    return padded(rows), padded(columns, most=max(1024 * warps // padded(rows), 4)), warps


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
    h, out = heads, qkv.new_empty(len(qkv), heads.value_width)
    block_k, block_v, warps = _state_tile(h.key_dim, h.value_dim, step)
    delta_rule_kernel[len(step.starts), h.value_heads, tiles(h.value_dim, block_v)](
        qkv, qkv.stride(0), a, a.stride(0), b, b.stride(0), out, decay_rate, decay_bias, states,
        step.row_offsets, step.starts, step.state_slots, step.kept, h.key_dim**-0.5,
        h.key_heads, h.value_heads, h.key_dim, h.value_dim, h.tiled, block_k, block_v,
        num_warps=warps, **OPTIONS,
    )  # fmt: skip
    return out


@triton.jit
def scan_kernel(
    xbc: tl.tensor, stride: tl.tensor, steps: tl.tensor, steps_stride: tl.tensor, out: tl.tensor,
    decay_rate: tl.tensor, step_bias: tl.tensor, skip: tl.tensor, least: tl.tensor, most: tl.tensor,
    states: tl.tensor, row_offsets: tl.tensor, starts: tl.tensor, state_slots: tl.tensor,
    kept: tl.tensor, HEADS: tl.constexpr, GROUPS: tl.constexpr, STATE_DIM: tl.constexpr,
    DIM: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A head's features are independent, so a program keeps [state, a few of them] in registers."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    first_row = tl.load(row_offsets + sequence)
    count = tl.load(row_offsets + sequence + 1) - first_row
    if count <= 0:
        return
    i = tl.arange(0, BLOCK_S)[:, None]
    j = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    shared = HEADS * DIM + head // (HEADS // GROUPS) * STATE_DIM + i  # the columns of its B
    inside, keeps = (i < STATE_DIM) & (j < DIM), tl.load(kept + sequence)
    slot = tl.load(state_slots + sequence).to(tl.int64)
    stored = states + ((slot * HEADS + head) * STATE_DIM + i) * DIM + j
    state = tl.where(tl.load(starts + sequence) > 0, tl.load(stored, inside, 0.0), 0.0)
    rate, bias, direct = tl.load(decay_rate + head), tl.load(step_bias + head), tl.load(skip + head)
    for token in range(count):
        if token == keeps:  # the rest are drafts, which go on in registers alone
            tl.store(stored, state, inside)
        row = (first_row + token).to(tl.int64)
        own = xbc + row * stride
        x = tl.load(own + head * DIM + j, j < DIM, 0.0).to(tl.float32)
        b = tl.load(own + shared, i < STATE_DIM, 0.0).to(tl.float32)
        c = tl.load(own + GROUPS * STATE_DIM + shared, i < STATE_DIM, 0.0).to(tl.float32)
        pace = _softplus(tl.load(steps + row * steps_stride + head).to(tl.float32) + bias)
        pace = tl.minimum(tl.maximum(pace, least), most)
        state = state * tl.exp(rate * pace) + b * (x * pace)
        result = tl.sum(state * c, 0)[None, :] + direct * x
        tl.store(out + (row * HEADS + head) * DIM + j, result, j < DIM)
    if keeps >= count:
        tl.store(stored, state, inside)


def scan(
    xbc: Tensor, steps: Tensor, weights: ScanWeights, states: Tensor, step: StepLayout
) -> Tensor:
    h, out = weights.heads, xbc.new_empty(len(xbc), weights.heads.width)
    block_s, block_d, warps = _state_tile(h.state_dim, h.head_dim, step)
    scan_kernel[len(step.starts), h.heads, tiles(h.head_dim, block_d)](
        xbc, xbc.stride(0), steps, steps.stride(0), out, weights.decay_rate, weights.step_bias,
        weights.skip, *map(float, weights.step_limits), states,
        step.row_offsets, step.starts, step.state_slots, step.kept,
        h.heads, h.groups, h.state_dim, h.head_dim, block_s, block_d, num_warps=warps, **OPTIONS,
    )  # fmt: skip
    return out
