"""What the engine asks of a back end. A back end runs a trace, and knows no architecture."""

from array import array
from collections.abc import (
    Callable,
    Collection,
    Generator,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.graph import EMBEDDINGS as EMBEDDINGS
from treadle.graph import LOGITS, Trace
from treadle.graph import LOOKAHEAD as LOOKAHEAD
from treadle.graph import POSITION_OFFSETS as POSITION_OFFSETS
from treadle.graph.sites import Site
from treadle.lora import WeightUpdate
from treadle.scheduling import Batch, CacheGroup, Limits, Row

ADAPTER = "treadle.adapter"  # the input whose rows hold an `Adapter`. No trace would choose it
_ANY_MODEL = ADAPTER, EMBEDDINGS, POSITION_OFFSETS, LOOKAHEAD  # inputs that no trace need declare


@dataclass(frozen=True)
class Footprint:
    """The memory that a trace needs, in bytes."""

    weights: int = 0
    per_batch_token: int = 0  # activations and outputs
    cache_groups: tuple[CacheGroup, ...] = ()  # one for each window, the widest first
    per_state: int = 0  # one sequence's recurrent state
    predictor_token_bytes: int = 0  # what a prediction layer adds to the end of the first group

    @property
    def per_cached_token(self) -> int:
        """The keys and values of one token, in every layer."""
        return sum(group.token_bytes for group in self.cache_groups)

    def token_bytes(self, limits: Limits, group: int) -> int:
        """The keys and values of one token, in the layers that use one of the block tables."""
        return sum(g.token_bytes for g in self.cache_groups if limits.group_of(g.window) == group)

    @staticmethod
    def combine(parts: Iterable["Footprint"], by: Callable[[list[int]], int] = sum) -> "Footprint":
        """What the parts of a model need together or, `by=max`, what any one of them may need."""
        each = list(parts)
        return Footprint(
            by([part.weights for part in each]),
            by([part.per_batch_token for part in each]),
            group_by_window((group for part in each for group in part.cache_groups), by),
            by([part.per_state for part in each]),
        )


def group_by_window(
    caches: Iterable[tuple[int | None, int]], by: Callable[[list[int]], int] = sum
) -> tuple[CacheGroup, ...]:
    """Cache groups, the widest first, from each cache's window and its bytes for one token."""
    sizes: dict[int | None, list[int]] = {}
    for window, size in sorted(caches, key=lambda cache: -(cache[0] or np.inf)):
        sizes.setdefault(window, []).append(size)
    return tuple(CacheGroup(window, by(each)) for window, each in sizes.items())


def slots_of(pages: Sequence[int], start: int, end: int, page_size: int) -> NDArray[np.int32]:
    """Where the tokens [start, end) of a sequence with these pages lie in a cache."""
    page, offset = np.divmod(np.arange(start, end), page_size)
    return np.array(np.array(pages, np.int32)[page] * page_size + offset, np.int32)


@dataclass(frozen=True)
class RowInput:
    """What one request supplies for a named input: a row for some or all of its tokens."""

    runs: Mapping[int, NDArray[Any]] = field(default_factory=dict)  # by their first token's index
    rest: NDArray[Any] | None = None  # one row, for every token that is in no run

    def within(self, start: int, count: int) -> Iterator[tuple[int, NDArray[Any]]]:
        """The rows for a range of tokens, each run with its offset. Later runs replace earlier."""
        if self.rest is not None:
            yield 0, np.broadcast_to(self.rest, (count, len(self.rest)))
        for first, rows in self.runs.items():
            if start < first + len(rows) and first < start + count:
                yield max(first - start, 0), rows[max(start - first, 0) : start + count - first]


Inputs: TypeAlias = Mapping[Hashable, Mapping[str, RowInput]]  # by request id, and then by name
Runs: TypeAlias = list[tuple[slice, NDArray[Any]]]  # some rows of a step, and their values


def position_offsets(positions: NDArray[np.integer]) -> RowInput:
    """The input that gives a prompt these positions, [3, tokens]. Later tokens go on from them."""
    count = positions.shape[1]
    return RowInput({0: (positions - np.arange(count)).T}, np.full(3, positions.max() + 1 - count))


def lookahead(spans: Iterable[range]) -> RowInput:
    """The input that lets the tokens of each span see each other. No step may end inside one."""
    return RowInput({span.start: np.arange(len(span))[::-1, None] for span in spans})


def gather_lookahead(rows: Sequence[Row], runs: Runs) -> NDArray[np.int32]:
    """For each token of a step, the later ones that it sees, which must be in the step too."""
    left = np.concatenate([np.arange(len(row.tokens))[::-1] for row in rows])
    ahead = np.zeros(len(left), np.int32)
    for place, values in runs:
        ahead[place] = values[:, 0]
    if (ahead > left).any():
        raise ValueError("a step ends among tokens that see each other")
    return ahead


def gather_inputs(
    rows: Sequence[Row], inputs: Inputs, declared: Collection[str]
) -> dict[str, Runs]:
    """What the requests supply for the rows of one step, by name. `declared` are the trace's."""
    gathered: dict[str, Runs] = {}
    first = 0
    for row in rows if inputs else ():
        for name, own in inputs.get(row.request_id, {}).items():
            if name not in declared and name not in _ANY_MODEL:
                known = ", ".join(map(repr, (*declared, *_ANY_MODEL)))
                raise InputError(f"the model has no input {name!r:.80}: it takes {known}")
            for offset, values in own.within(row.start, len(row.tokens)):
                place = slice(first + offset, first + offset + len(values))
                gathered.setdefault(name, []).append((place, values))
        first += len(row.tokens)
    return gathered


@dataclass(frozen=True, kw_only=True, eq=False)
class Sampling:
    """The generation options that choose a token, checked.

    One object lasts a whole reply, so a back end may keep what it makes of it.
    """

    temperature: float  # 0 is greedy
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Sequence[tuple[int, float]]
    seed: int  # of 64 bits
    penalty_window: int = -1  # the last tokens that penalties see; -1 is all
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
    """KV pages and recurrent states. Bytes that were read fit any pages, of any size.

    Each cache group numbers its own pages.
    """

    def read_tokens(
        self, pages: Sequence[int], start: int, end: int, group: int = 0
    ) -> NDArray[np.uint8]:
        """The keys and values of the tokens [start, end) of a sequence with these pages."""

    def write_tokens(
        self, pages: Sequence[int], start: int, end: int, data: NDArray[np.uint8], group: int = 0
    ) -> None:
        """Puts back what `read_tokens` gave."""

    def copy_page(self, source: int, target: int, tokens: int, group: int = 0) -> None:
        """Copies the first tokens of a page into another."""
        self.write_tokens([target], 0, tokens, self.read_tokens([source], 0, tokens, group), group)

    def trim(self, group: int, pages: int) -> None:
        """Frees a group's pages from this number on, so that another group can have the memory."""
        return

    def read_state(self, slot: int) -> NDArray[np.uint8] | None:
        """A sequence's recurrent state, or None for a model that keeps none."""

    def write_state(self, slot: int, data: NDArray[np.uint8]) -> None:
        """Puts back what `read_state` gave."""

    def copy_state(self, source: int, target: int) -> None:
        """Copies the state in one slot into another."""


class Backend(Protocol):
    """Runs a trace, a step at a time. The defaults suit one that works in the calling thread.

    An output has a row for each token that the last batch wanted logits of, in the batch's order.
    """

    # Whether calls only queue work for a device, so that a step may start before the last ends.
    can_overlap: bool = False
    # Runs the model's prediction layer, if that is loaded, on the same weights and `caches`.
    predictor: "Backend | None" = None

    @property
    def caches(self) -> Storage:
        """Its KV pages and recurrent states."""

    @property
    def is_alive(self) -> bool:
        """False once it can run no further step, as when one of its processes has died."""
        return True

    def forward(self, batch: Batch, inputs: Inputs, abandon: Callable[[], bool]) -> bool:
        """Computes a step. Now and then it asks whether to abandon it, and gives False if so.

        `inputs` has only the requests that supply any. One that the trace lacks is an error.
        """

    def output(self, name: str, rows: range) -> NDArray[np.float32]:
        """Some rows of one of the trace's outputs, [rows, width], valid until the next step."""

    def logits(self, rows: range) -> NDArray[np.float32]:
        """The output that tokens are drawn from, [rows, vocabulary]."""
        return self.output(LOGITS, rows)

    def set_logits(self, row: int, values: NDArray[np.float32]) -> None:
        """Replaces a row of logits, for the draws and logprobs that follow."""

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        """A token for each draw, or None where the logits allow none."""

    def start_sampling(self, draws: Sequence[Draw]) -> Callable[[], list[int | None]]:
        """Starts `sample`. The result waits for these tokens, and for nothing queued later.

        With `can_overlap`, the next `forward` may come first. A token `~i` in its batch stands for
        draw `i` of these, or for 0 if that draw has no token. The result is called before anything
        more is drawn.
        """
        return self.sample(draws).copy

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        """For each row, the logprob of a token and of that many of the most likely ones."""

    def function(self, trace: Trace, max_rows: int) -> Function:
        """Prepares another trace to run on the same device. Any thread may call this."""

    def load_adapter(self, updates: Mapping[Site, WeightUpdate]) -> Mapping[Site, object]:
        """Its own form of the updates at its sites, which any successor can use too."""
        raise InputError("this back end does not run adapters")

    def warmup(self) -> None:
        """Compiles and captures what steps will need. No page and no state changes."""
        return

    def close(self) -> None:
        """Ends any processes of its own. Memory is freed with the last reference to it."""
        return
