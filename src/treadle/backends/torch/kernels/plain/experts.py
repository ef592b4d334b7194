"""Routers and experts."""

import torch
from torch import Tensor

from treadle.backends.torch.kernels import matrices
from treadle.backends.torch.kernels.matrices import Matrix
from treadle.backends.torch.kernels.plain.products import multiply
from treadle.backends.torch.kernels.plain.rowwise import activate
from treadle.backends.torch.kernels.protocol import Experts, Step
from treadle.config import Routing


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> Tensor:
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
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return torch.cat([chosen.float(), weights * routing.scale], 1)


def _ranking(values: Tensor) -> Tensor:
    """Best first. Unlike `topk`, a stable sort gives ties to the lower index."""
    return values.argsort(dim=1, descending=True, stable=True)


def mixture(x: Tensor, routes: Tensor, experts: Experts, step: Step) -> Tensor:
    numbers, weights = routes.chunk(2, 1)
    chosen = numbers.long()
    if not step.decode:
        results = _by_expert(x, chosen, experts)
    elif chosen.numel() <= experts.number:
        results = _by_choice(x, chosen, experts)
    else:
        return _by_every_expert(x, chosen, weights, experts)
    return (torch.unflatten(results, 0, chosen.shape) * weights[..., None]).sum(1).to(x.dtype)


def _expert(x: Tensor, experts: Experts, number: int) -> Tensor:
    def times(inputs: Tensor, matrix: Matrix) -> Tensor:
        size = matrix.rows // experts.number
        return multiply(inputs, matrix.slice(number * size, (number + 1) * size), x.dtype)

    return times(activate(times(x, experts.gate), "silu", times(x, experts.up)), experts.down)


def _by_expert(x: Tensor, chosen: Tensor, experts: Experts) -> Tensor:
    """Each expert runs over its own rows, which the host must count. A row for each choice."""
    numbers, order = chosen.flatten().sort()
    counts = numbers.cpu().bincount().tolist()
    shares = x[order // chosen.shape[1]].split(counts)
    results = torch.cat([_expert(rows, experts, i) for i, rows in enumerate(shares) if len(rows)])
    return results[order.argsort()]


def _by_choice(x: Tensor, chosen: Tensor, experts: Experts) -> Tensor:
    """Fixed shapes for a few rows: each choice fetches its expert's weights."""

    def times(inputs: Tensor, matrix: Matrix, numbers: Tensor) -> Tensor:
        own = matrix.part(lambda plane: plane.unflatten(0, (experts.number, -1))[numbers])
        return torch.bmm(inputs, own.dense().mT)

    slab = max(matrices.SLAB * experts.number // (experts.gate.rows * experts.gate.columns), 1)
    inputs = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)[:, None]
    results = []
    for rows, numbers in zip(inputs.split(slab), chosen.flatten().split(slab), strict=True):
        gate, up = times(rows, experts.gate, numbers), times(rows, experts.up, numbers)
        results.append(times(activate(gate, "silu", up), experts.down, numbers)[:, 0])
    return torch.cat(results)


def _by_every_expert(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Fixed shapes for more rows, which between them read most experts' weights anyway."""
    shares = weights.new_zeros(len(x), experts.number).scatter(1, chosen, weights)
    total = weights.new_zeros(len(x), experts.down.rows // experts.number)
    for number, share in enumerate(shares.split(1, 1)):
        # An expert may overflow on a row that is not its own.
        total += torch.where(share == 0, 0, _expert(x, experts, number) * share)
    return total.to(x.dtype)
