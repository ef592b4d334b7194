"""The images of a prompt, as a request carries them."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass
class SharedImage:
    """An image that many prompts hold, and that only the first has to decode."""

    source: object
    pixels: NDArray[np.uint8] | None = None


class PromptImage(NamedTuple):
    start: int  # the index of its first token
    tokens: int
    digest: bytes  # equal only where the patches and the grid are
    # Yields None after each slice of work, and last the [tokens, hidden] features.
    encode: Callable[[], Generator[NDArray[np.float32] | None]]


class MultimodalPrompt(NamedTuple):
    token_ids: list[int]  # with each placeholder repeated for its image's tokens
    positions: NDArray[np.int32]  # [3, tokens]: time, row and column
    images: list[PromptImage]
