"""The layouts of KV pages and recurrent states on a device.

Each has a spare page or slot at its end, where padding writes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from treadle.backends import KvTypes
from treadle.graph import ops

CACHE_BLOCK = 32  # features that share a scale in q8_0
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "q8_0": torch.int8}


class Pool(NamedTuple):
    """Keys or values. A token's slot is page * page_size + offset."""

    data: Tensor  # [slots, heads, features]
    scales: Tensor | None  # for q8_0: float16 [slots, heads, blocks]


class KvCache(NamedTuple):
    keys: Pool
    values: Pool | None  # None where a value is the start of its key
    page_size: int

    @staticmethod
    def new(
        op: ops.Attention, kv_types: KvTypes, pages: int, page_size: int, device: torch.device
    ) -> "KvCache":
        def pool(name: str, features: int) -> Pool:
            shape = (pages + 1) * page_size, op.kv_heads
            data = torch.zeros(*shape, features, dtype=_DTYPES[name], device=device)
            if name != "q8_0":
                return Pool(data, None)
            blocks = -(-features // CACHE_BLOCK)
            return Pool(data, torch.zeros(*shape, blocks, dtype=torch.float16, device=device))

        values = pool(kv_types.values, op.value_dim) if len(op.inputs) == 3 else None
        return KvCache(pool(kv_types.keys, op.head_dim), values, page_size)

    @property
    def tensors(self) -> list[Tensor]:
        """All that it holds, for copying and swapping. The first axis of each is the slot."""
        return [each for each in (*self.keys, *(self.values or ())) if each is not None]


def token_bytes(op: ops.Attention, kv_types: KvTypes) -> int:
    return sum(
        each.nbytes for each in KvCache.new(op, kv_types, 0, 1, torch.device("meta")).tensors
    )


def state_shape(op: ops.Convolve | ops.DeltaRule) -> tuple[int, ...]:
    """Of one sequence's float32 state. A convolution's is its last inputs, oldest first."""
    if isinstance(op, ops.Convolve):
        channels, taps = op.weight.shape
        return taps - 1, channels
    return op.heads.value_heads, op.heads.key_dim, op.heads.value_dim


def new_states(op: ops.Convolve | ops.DeltaRule, slots: int, device: torch.device) -> Tensor:
    return torch.zeros(slots + 1, *state_shape(op), dtype=torch.float32, device=device)
