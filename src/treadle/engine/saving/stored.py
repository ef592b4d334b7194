"""Keys, values and states outside the pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Storage


class Segment(NamedTuple):
    """The keys and values of some tokens."""

    start: int
    end: int
    data: NDArray[np.uint8]


@dataclass
class Stored:
    """Computed tokens outside the pool: swapped out, or from a file. Any state is at their end."""

    end: int
    segments: list[Segment]
    state: NDArray[np.uint8] | None = None
    numerics: str | None = None  # of the model that computed them, if they come from outside

    @property
    def span(self) -> range:
        return range(self.segments[0].start, self.end)

    def write(self, storage: Storage, pages: Sequence[int], state_slot: int) -> None:
        for segment in self.segments:
            storage.write_tokens(pages, *segment)
        if self.state is not None:
            storage.write_state(state_slot, self.state)
