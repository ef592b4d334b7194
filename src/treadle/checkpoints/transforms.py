"""Tensors made from other tensors. No weight is read until the result is."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from threading import Lock
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.errors import ModelError
from treadle.weights import WEIGHT_TYPES, Tensor

MAX_STACKED = 4096  # matrices in a stack that is cut up before the config is known
_STRIP_ROWS = 16  # transposed at a time, to stay in the cache


class Stack(NamedTuple):
    """Tensors that a conversion writes as one, without ever holding them together."""

    parts: tuple[Tensor, ...]
    shape: tuple[int, ...]


def concatenated(source: Tensor | Stack) -> Tensor:
    """A stack as one tensor. Its parts must have one type."""
    if isinstance(source, Tensor):
        return source

    def read() -> NDArray[np.uint8]:
        return np.concatenate([part.read() for part in source.parts])

    return replace(source.parts[0], shape=source.shape, read=read, rearranged=True)


def stacked(parts: Sequence[Tensor]) -> Stack:
    """Tensors of one shape, along a new first axis."""
    return Stack(tuple(parts), (len(parts), *parts[0].shape))


def joined(parts: Sequence[Tensor]) -> Stack:
    """Tensors one after another, along their first axis."""
    return Stack(tuple(parts), (sum(part.shape[0] for part in parts), *parts[0].shape[1:]))


def unstack(tensor: Tensor, count: int) -> list[Tensor]:
    """The opposite of `stacked`, for any type, without a copy."""
    check_rows(tensor, count, rank=2)
    tensor = _shared(tensor, count)
    return [replace(tensor.rows(i, i + 1), shape=tensor.shape[1:]) for i in range(count)]


def split_rows(tensor: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """The opposite of `joined`, for any type, without a copy."""
    check_rows(tensor, sum(sizes))
    tensor = _shared(tensor, len(sizes))
    return [
        tensor.rows(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


def gather_rows(tensor: Tensor, order: NDArray[np.intp]) -> Tensor:
    """These rows of a matrix of any type, or these entries of a vector."""

    def read() -> NDArray[np.uint8]:
        return tensor.read().reshape(tensor.shape[0], -1)[order].reshape(-1)

    return replace(tensor, shape=(len(order), *tensor.shape[1:]), read=read, rearranged=True)


def transposed(tensor: Tensor) -> Tensor:
    """A float or FP8 tensor with its last two axes swapped, in the same type."""
    if tensor.type.name == "FP8" and len(tensor.shape) == 2 and tensor.shape[0] % 32 == 0:
        return _transposed_fp8(tensor)
    if not tensor.type.is_float or len(tensor.shape) < 2:
        raise ModelError(
            f"tensor {tensor.name} is {tensor.type.name} {list(tensor.shape)}, "
            "but must be a matrix of floats"
        )

    def read() -> NDArray[np.uint8]:
        values = tensor.read().view(f"<u{tensor.type.block_bytes}").reshape(tensor.shape)
        turned = np.empty(shape, values.dtype)
        for start in range(0, shape[-1], _STRIP_ROWS):
            strip = slice(start, start + _STRIP_ROWS)
            turned[..., strip] = values[..., strip, :].swapaxes(-1, -2)
        return turned.reshape(-1).view(np.uint8)

    shape = (*tensor.shape[:-2], tensor.shape[-1], tensor.shape[-2])
    return replace(tensor, shape=shape, read=read, rearranged=True)


def _transposed_fp8(matrix: Tensor) -> Tensor:
    """Exact, where every square of 32 by 32 weights has one scale."""
    rows, columns = matrix.shape

    def read() -> NDArray[np.uint8]:
        squares = matrix.read().reshape(rows // 32, 32, columns // 32, 36)
        scales = squares[:, :1, :, :4]
        if np.any(squares[..., :4] != scales):
            raise ModelError(f"tensor {matrix.name} is transposed, but not scaled in squares")
        turned = np.empty((columns // 32, 32, rows // 32, 36), np.uint8)
        turned[..., :4] = scales.transpose(2, 1, 0, 3)
        turned[..., 4:] = squares[..., 4:].transpose(2, 3, 0, 1)
        return turned.reshape(-1)

    return replace(matrix, shape=(columns, rows), read=read, rearranged=True)


def computed(
    tensor: Tensor,
    function: Callable[[NDArray[np.float32]], NDArray[np.floating]],
    shape: tuple[int, ...] | None = None,
) -> Tensor:
    """A function of a float tensor's values, as F32. It gives `shape`, by default the same."""

    def read() -> NDArray[np.uint8]:
        values = np.ascontiguousarray(function(tensor.floats()), np.float32)
        return values.reshape(-1).view(np.uint8)

    shape = shape or tensor.shape
    return replace(tensor, type=WEIGHT_TYPES["F32"], shape=shape, read=read, rearranged=True)


def _shared(tensor: Tensor, readers: int) -> Tensor:
    """Rearranges a tensor once for all its parts, and keeps the bytes only until each has them."""
    waiting: list[NDArray[np.uint8]] = []

    def read() -> NDArray[np.uint8]:
        with lock:
            if not waiting:
                waiting.extend([tensor.read()] * readers)
            return waiting.pop()

    lock = Lock()
    return replace(tensor, read=read) if tensor.rearranged else tensor


def check_rows(tensor: Tensor, rows: int, rank: int = 1) -> None:
    """Refuses a tensor that cannot be cut into so many rows, or has fewer axes than `rank`."""
    if len(tensor.shape) < rank or tensor.shape[0] != rows:
        raise ModelError(
            f"tensor {tensor.name} has shape {list(tensor.shape)}, "
            f"but the model's config calls for [{rows}, ...]"
        )
    if len(tensor.shape) == 1 and not tensor.type.is_float:  # its blocks would be cut up
        raise ModelError(f"tensor {tensor.name} is {tensor.type.name}, but must be a float type")
