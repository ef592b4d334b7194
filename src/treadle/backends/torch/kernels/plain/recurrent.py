"""The ops that keep a state for each sequence."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backends.torch.kernels.protocol import Step
from treadle.config import DeltaHeads

_CHUNK = 64  # tokens of the delta rule that are solved for at once


def _recall(states: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """Each sequence's slot, which for padding is the spare one, and the state that it starts in."""
    slots = torch.where(step.row_offsets.diff() > 0, step.state_slots, len(states) - 1).long()
    fresh = (step.starts == 0).view(-1, *[1] * (states.ndim - 1))
    return slots, states[slots].masked_fill_(fresh, 0)


def convolve(x: Tensor, weight: Tensor, states: Tensor, step: Step) -> Tensor:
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
    return functional.silu((windows * weight.T).sum(1)).to(x.dtype)


def delta_rule(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    heads: DeltaHeads,
    decay_rate: Tensor,
    decay_bias: Tensor,
    states: Tensor,
    step: Step,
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
    if step.decode:
        slots, before = _recall(states, step)
        result, after = _advance(before, *(x[:, :, None] for x in tokens))
        states[slots] = torch.where(step.kept.view(-1, 1, 1, 1) > 0, after, before)
        return result.flatten(1).to(qkv.dtype)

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
    return result.flatten(1).to(qkv.dtype)


def _advance(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs of a run of tokens, [..., tokens, features], and the state after them.

    Token i adds key[i] * update[i] to the state. Its update depends linearly on the earlier ones,
    so all of them are the solution of one triangular system.
    """
    tokens = key.shape[-2]
    # fade[i, j] is the decay after token j up to token i. Differences of running sums lose digits.
    fade = log_decay.expand(*key.shape[:-1], tokens).tril(-1).cumsum(-2).exp().tril()
    since_start = log_decay.cumsum(-2).exp()
    updates = beta * (value - since_start * (key @ state))
    if tokens > 1:
        overlap = beta * fade * (key @ key.mT)
        system = overlap.tril(-1) + torch.eye(tokens, dtype=key.dtype, device=key.device)
        updates = torch.linalg.solve_triangular(system, updates, upper=False)
    outputs = since_start * (query @ state) + (fade * (query @ key.mT)) @ updates
    return outputs, state * since_start[..., -1:, :] + (key.mT * fade[..., -1:, :]) @ updates
