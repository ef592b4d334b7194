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

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def qkv_width(self) -> int:
        """Queries, keys and values, side by side."""
        return 2 * self.key_heads * self.key_dim + self.value_width


@dataclass(frozen=True, kw_only=True)
class Hybrid:
    """A model in which some layers have a gated DeltaNet in place of attention."""

    recurrent: tuple[bool, ...]  # for each layer
    heads: DeltaHeads
    taps: int  # of the convolution before the delta rule
