"""How a family arranges the parts of a transformer layer."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Block:
    activation: str = "silu"
