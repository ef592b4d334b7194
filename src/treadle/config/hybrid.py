"""Recurrent layers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DeltaHeads:
    """The heads of a gated delta rule. Several value heads may share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool = False  # value head j uses key head j % key_heads, and not j // their ratio


@dataclass(frozen=True, kw_only=True)
class Hybrid:
    heads: DeltaHeads
