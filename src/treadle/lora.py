"""What a LoRA adapter does to one matrix, as every layer sees it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_RANK = 4096


class WeightUpdate(NamedTuple):
    """Adds `scale * up @ down` to a matrix. With no `up`, `down` takes the matrix's place.

    An embedding counts as the matrix that multiplies one-hot tokens: [width, vocabulary].
    """

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32] | None = None  # [outputs, rank]
    scale: float = 1.0
    bias: NDArray[np.float32] | None = None  # of a matrix that is replaced

    @property
    def shape(self) -> tuple[int, int]:
        """The matrix's outputs and inputs."""
        return len(self.down if self.up is None else self.up), self.down.shape[1]

    def applied_to(self, matrix: NDArray[np.float32]) -> NDArray[np.float32]:
        """The matrix with this update merged in."""
        if self.up is None:
            return self.down
        return matrix + (self.up * np.float32(self.scale)) @ self.down
