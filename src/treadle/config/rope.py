"""Rotary positions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding. Every kind of scaling reduces to `divisors` and `magnitude`."""

    theta: float
    dims: int  # leading features of each head that rotate; none in a model without RoPE
    interleaved: bool = False  # pairs are adjacent features, not the two halves
    divisors: tuple[float, ...] | None = field(default=None, repr=False)  # one per frequency
    magnitude: float = 1.0  # multiplies cosines and sines
    # For each frequency, the axis of the position that it turns with: time, row or column.
    axes: tuple[int, ...] | None = field(default=None, repr=False)
    repeats: int = 1  # the frequencies are this many runs, each from the highest to the lowest
    # What `divisors` and `magnitude` were made from, in Hugging Face's spelling, with a
    # "rope_type", a "factor" and an "original_max_position_embeddings".
    scaling: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    def frequencies(self) -> NDArray[np.float32]:
        """Radians per position, [dims / 2], rounded as they were in training."""
        run = self.dims // self.repeats
        exponents = np.tile(np.arange(0, run, 2, dtype=np.float32) / np.float32(run), self.repeats)
        # The power is taken in float64, since NumPy's float32 one differs between CPUs.
        periods = (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies: NDArray[np.float32] = np.reciprocal(periods)
        if self.divisors is not None:
            frequencies /= np.array(self.divisors, dtype=np.float32)
        return frequencies
