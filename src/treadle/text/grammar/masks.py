"""Sets of tokens as a sampler takes them: bit t % 32 of word t // 32 stands for token t."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.int32]


def mask_of(ids: Sequence[int] | slice, size: int) -> Mask:
    """The mask that allows these tokens, of a vocabulary of `size`."""
    bits = np.zeros(-(-size // 32) * 32, np.bool_)
    bits[ids if isinstance(ids, slice) else list(ids)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def has_token(mask: Mask, token: int) -> bool:
    """Whether the mask allows this token. A tokenizer may have ids beyond the model's mask."""
    return token < 32 * len(mask) and bool(int(mask[token // 32]) >> token % 32 & 1)
