"""The light ops. Each works in float32 and rounds once."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backends.torch.kernels.protocol import Norm, Rotation
from treadle.graph import ops

_ACTIVATIONS: dict[ops.ActivationName, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


def normalize(x: Tensor, norm: Norm) -> Tensor:
    size = len(norm.weight)
    runs = x.float().unflatten(1, (-1, size))
    function = functional.layer_norm if norm.centered else functional.rms_norm
    runs = function(runs, [size], norm.weight, eps=norm.eps)
    return (runs if norm.bias is None else runs + norm.bias).flatten(1).to(x.dtype)


def add_norm(x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    total = x + residual
    return total, normalize(total, norm)


def activate(x: Tensor, function: ops.ActivationName, factor: Tensor | None = None) -> Tensor:
    result = _ACTIVATIONS[function](x.float())
    return (result if factor is None else result * factor).to(x.dtype)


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
