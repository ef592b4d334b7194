"""What the engine asks of a back end. A back end runs a trace, and knows no architecture."""

from array import array
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from treadle.graph import Trace
from treadle.scheduling import Batch

KV_TYPES = ("f32", "f16", "bf16", "q8_0")


class KvTypes(NamedTuple):
    keys: str
    values: str

    def __str__(self) -> str:
        return self.keys if self.keys == self.values else ",".join(self)


class Footprint(NamedTuple):
    """The memory that a trace needs, in bytes."""

    weights: int
    per_batch_token: int  # activations and logits
    per_cached_token: int  # keys and values
    per_state: int  # one sequence's recurrent state


@dataclass
class Media:
    """What images change about a sequence: its rotary positions, and some of its embeddings."""

    positions: NDArray[np.int32]  # [3, prompt]. Later tokens go on from the highest
    embeddings: dict[int, NDArray[np.float32]]  # [tokens, hidden], by the index of the first

    def positions_of(self, start: int, count: int) -> NDArray[np.int64]:
        known = self.positions[:, start : start + count]
        beyond = np.arange(start + known.shape[1], start + count) - self.positions.shape[1]
        return np.hstack([known, np.tile(beyond + self.positions.max() + 1, (3, 1))])

    def embeddings_of(self, start: int, count: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """The rows that fall in a range of tokens, each run with its offset in that range."""
        for first, rows in self.embeddings.items():
            if start < first + len(rows) and first < start + count:
                yield max(first - start, 0), rows[max(start - first, 0) : start + count - first]


@dataclass(frozen=True, kw_only=True, eq=False)
class Sampling:
    """One object lasts a whole reply, so a back end may keep what it makes of it."""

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
    allowed: NDArray[np.int32] | None = None  # bit t % 32 of word t // 32 is set if t may be drawn


class TokenLogprob(NamedTuple):
    """The model's own log-probabilities at one position, before any penalty or filter."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the most likely (id, logprob), best first


class Function(Protocol):
    """A trace that starts from arrays, such as a vision tower."""

    def slices(
        self, inputs: Sequence[NDArray[np.floating]], positions: NDArray[np.integer] | None = None
    ) -> Generator[NDArray[np.float32] | None]:
        """Works a little at a time: yields None while there is more to do, and then the result."""


class Storage(Protocol):
    """KV pages and recurrent states. Bytes that were read fit any pages, of any size."""

    def read_tokens(self, pages: Sequence[int], start: int, end: int) -> NDArray[np.uint8]:
        """The keys and values of the tokens [start, end) of a sequence with these pages."""

    def write_tokens(
        self, pages: Sequence[int], start: int, end: int, data: NDArray[np.uint8]
    ) -> None: ...

    def read_state(self, slot: int) -> NDArray[np.uint8] | None:
        """None for a model that keeps no state."""

    def write_state(self, slot: int, data: NDArray[np.uint8]) -> None: ...

    def copy_state(self, source: int, target: int) -> None: ...


@runtime_checkable
class CopyingStorage(Storage, Protocol):
    """Storage on a device, where a copy should not pass through the host."""

    def copy_page(self, source: int, target: int, tokens: int) -> None: ...


class Backend(Protocol):
    """Logit rows are numbered in the order of the last batch's rows."""

    @property
    def caches(self) -> Storage: ...

    def function(self, trace: Trace, max_rows: int) -> Function:
        """Prepares another trace to run on the same device. Any thread may call this."""

    def forward(
        self, batch: Batch, media: Mapping[Hashable, Media], abandon: Callable[[], bool]
    ) -> bool:
        """Computes a step. Now and then it asks whether to abandon it, and gives False if so.

        `media` is by request id, for the requests that have images.
        """

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        """A token for each draw, or None where the logits allow none."""

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        """For each row, the logprob of a token and of that many of the most likely ones."""

    def logits(self, rows: range) -> NDArray[np.float32]:
        """[rows, vocabulary], valid until the next step."""


@runtime_checkable
class DeviceBackend(Backend, Protocol):
    """A back end whose calls only queue work, which its device then does in order."""

    def start_sampling(self, draws: Sequence[Draw]) -> Callable[[], list[int | None]]:
        """Queues `sample`. The result waits for these tokens, and for nothing queued later.

        The next `forward` may come first. A token `~i` in its batch stands for draw `i` of these,
        or for 0 if that draw has no token. The result is called before anything more is drawn.
        """

    def set_logits(self, row: int, values: NDArray[np.float32]) -> None:
        """Replaces a row, since `logits` gives only a copy."""

    def warmup(self) -> None:
        """Compiles and captures what steps will need. No page and no state changes."""
