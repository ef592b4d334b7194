"""Latent attention's matrices. An architecture takes two for each head.

A folder, or an early GGUF file, has them all in `key_value_up`, [heads * (key + value), rank]. GGUF
now has a stack of each kind, with the keys' already transposed, as absorbing them calls for.
"""

from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.family import Tensors, add_once
from treadle.checkpoints.transforms import gather_rows, split_rows, transposed, unstack
from treadle.config import ModelConfig
from treadle.weights import WEIGHT_TYPES, Tensor, Weights


def split_heads(tensors: Tensors, config: ModelConfig) -> Tensors:
    singly, heads, latent = dict(tensors), config.num_heads, config.latent
    if latent is None:
        return singly
    sizes = config.head_dim - config.rope.dims, latent.value_dim
    for name in tensors:
        scope, _, role = name.rpartition(".")
        if scope.endswith(".heads") and role in ("key_up", "value_up"):
            for head, matrix in enumerate(unstack(singly.pop(name), heads)):
                add_once(singly, f"{scope}.{head}.{role}", matrix)
        elif role == "key_value_up":
            Weights(tensors).take(name, heads * sum(sizes), latent.kv_rank)
            parts = split_rows(_read_once(singly.pop(name), 2 * heads), sizes * heads)
            for head in range(heads):
                key, value = parts[2 * head : 2 * head + 2]
                add_once(singly, f"{scope}.heads.{head}.key_up", transposed(_as_floats(key)))
                add_once(singly, f"{scope}.heads.{head}.value_up", value)
    return singly


def pair_rotary_rows(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Makes neighbours of the features that rotate together, as GGUF has them. They end a head."""
    if config.rope.interleaved:
        return tensors
    paired, dims = dict(tensors), config.rope.dims
    for name, tensor in tensors.items():
        role = name.removesuffix(".bias").rpartition(".")[2]
        if role in ("query", "query_up", "latent"):
            heads = 1 if role == "latent" else config.num_heads
            order = np.arange(tensor.shape[0], dtype=np.intp).reshape(heads, -1)
            order[:, -dims:] = order[:, -dims:].reshape(heads, 2, -1).mT.reshape(heads, dims)
            paired[name] = gather_rows(tensor, order.ravel())
    return paired


def _read_once(tensor: Tensor, parts: int) -> Tensor:
    """Keeps bytes that had to be made, as AWQ's are, until so many parts have released them."""
    read, releases = cache(tensor.read), count(1)

    def release() -> None:
        if next(releases) % parts == 0:
            read.cache_clear()
            tensor.release()

    return replace(tensor, read=read, release=release)


def _as_floats(tensor: Tensor) -> Tensor:
    """Blocks run along rows, so a quantised matrix must be decoded before it is transposed."""
    if tensor.type.is_float:
        return tensor

    def read() -> NDArray[np.uint8]:
        return _decode(tensor).astype(np.float16).reshape(-1).view(np.uint8)

    return replace(tensor, type=WEIGHT_TYPES["F16"], read=read, rearranged=True)


def _decode(tensor: Tensor) -> NDArray[np.floating]:
    blocks = tensor.read().reshape(-1, tensor.type.block_bytes)
    if not tensor.type.name.startswith("AWQ"):
        import gguf

        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[tensor.type.name])
    scales, zeros = blocks[:, :4].copy().view(np.float16).astype(np.float32).T[..., None, None]
    packed = blocks[:, 4:].reshape(len(blocks), -1, 16)
    values: NDArray[np.float32] = (np.dstack([packed & 15, packed >> 4]) - zeros) * scales
    return values
