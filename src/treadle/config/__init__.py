"""A model's sizes and settings, the same whichever format they came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle.config.block import Block
from treadle.config.experts import Experts, Latent, Routing
from treadle.config.hybrid import DeltaHeads, Hybrid
from treadle.config.rope import Rope

__all__ = ["Block", "DeltaHeads", "Experts", "Hybrid", "Latent", "ModelConfig", "Rope", "Routing"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's sizes, types, context and end ids."""

    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    tied_head: bool  # the embedding is also the output matrix
    trained_context: int  # the positions that the model declares
    context: int  # the most tokens of one request, prompt and reply together
    eos_token_ids: tuple[int, ...]  # every id that ends a reply
    weight_types: Mapping[str, int]  # bytes stored in each type
    kv_type: str = "f16"
    windows: tuple[int | None, ...] = ()  # per layer: the keys that a query sees, itself included
    block: Block = field(default_factory=Block)
    experts: Experts | None = None
    latent: Latent | None = None
    hybrid: Hybrid | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)  # a registered family's own settings

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None
