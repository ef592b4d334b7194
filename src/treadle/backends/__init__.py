"""What the engine asks of a back end. A back end runs a trace, and knows no architecture."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.scheduling import Batch


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Sequence[tuple[int, float]] = ()
    seed: int = 0  # of 64 bits
    sample: int = 0  # which of a prompt's `n` replies


class Draw(NamedTuple):
    """A token to choose. Chance depends on the seed, the sample and the reply's length alone."""

    logit_row: int
    sampling: Sampling
    history: "array[int]"  # the prompt, then the reply so far
    prompt_length: int


class TokenLogprob(NamedTuple):
    """The model's own log-probabilities at one position, before any penalty or filter."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the most likely (id, logprob), best first


class Backend(Protocol):
    """Logit rows are numbered in the order of the last batch's rows."""

    def forward(self, batch: Batch, abandon: Callable[[], bool]) -> bool:
        """Computes a step. Now and then it asks whether to abandon it, and gives False if so."""

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        """A token for each draw, or None where the logits allow none."""

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        """For each row, the logprob of a token and of that many of the most likely ones."""

    def logits(self, rows: range) -> NDArray[np.float32]:
        """[rows, vocabulary], valid until the next step."""
