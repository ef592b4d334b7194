"""How a family arranges the parts of a transformer layer."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class Block:
    """The defaults are Llama's."""

    activation: Activation = "silu"
    parallel: bool = False  # the MLP reads the layer's input, and not attention's result
    shared_norm: bool = False  # attention and a parallel MLP have one norm between them
    head_norms: bool = False  # queries and keys are normalised head by head
    alibi: bool = False  # a bias by distance takes the place of rotary positions
    scale_by_head_dim: bool = True  # attention scores are divided by its square root
    scale_by_depth: bool = False  # and by the layer's number, from 1
