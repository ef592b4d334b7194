"""A model's sizes and settings, the same whichever format they came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding. Every kind of scaling reduces to `divisors` and `magnitude`."""

    theta: float
    dims: int  # leading features of each head that rotate
    interleaved: bool = False  # pairs are adjacent features, not the two halves
    divisors: tuple[float, ...] | None = field(default=None, repr=False)  # one per frequency
    magnitude: float = 1.0  # multiplies cosines and sines

    def frequencies(self) -> NDArray[np.float32]:
        """Radians per position, [dims / 2], rounded as they were in training."""
        exponents = np.arange(0, self.dims, 2, dtype=np.float32) / np.float32(self.dims)
        # The power is taken in float64, since NumPy's float32 one differs between CPUs.
        periods = (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies: NDArray[np.float32] = np.reciprocal(periods)
        if self.divisors is not None:
            frequencies /= np.array(self.divisors, dtype=np.float32)
        return frequencies


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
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
