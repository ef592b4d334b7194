"""One back end made of the driver's and its followers'. Only the driver has outputs."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends import (
    EMBEDDINGS,
    Backend,
    Draw,
    Footprint,
    Function,
    Inputs,
    RowInput,
    Storage,
    TokenLogprob,
)
from treadle.backends.torch.backend import TorchBackend
from treadle.backends.torch.memory import TorchStorage, footprint
from treadle.backends.torch.parallel.follower import Follower
from treadle.backends.torch.parallel.link import pack
from treadle.backends.torch.parallel.ranks import Ranks
from treadle.backends.torch.settings import TorchSettings
from treadle.errors import ResourceError
from treadle.graph import Trace
from treadle.scheduling import Batch, Limits
from treadle.weights import Progress

_WARMUP_TIMEOUTS = 10  # it compiles and captures many steps


class ParallelBackend(Backend):
    """Runs a shard of the trace on each rank. `replaced` has older weights on the same ranks."""

    can_overlap = True

    def __init__(
        self,
        ranks: Ranks,
        shards: Sequence[Trace],
        limits: Limits,
        settings: TorchSettings,
        progress: Progress | None = None,
        replaced: "ParallelBackend | None" = None,
    ) -> None:
        self._ranks, self._is_committed = ranks, replaced is None
        traces, ranks.offered = map(list, zip(*map(pack, shards[1:]), strict=True))
        refusals: list[str | None] = []
        with ranks.together(math.inf):  # the driver's own loading waits for nobody
            if replaced:  # a follower holds only one set of weights that wait
                replaced._commit()
            ranks.ask_each(Follower.build, [(trace, limits) for trace in traces])
            try:
                self._own: TorchBackend = TorchBackend(
                    shards[0],
                    limits,
                    settings,
                    progress=progress,
                    all_reduce=ranks.all_reduce,
                    caches=replaced._own.caches if replaced else None,
                )
                ranks.graphs.add(self._own.graphs)
            except ResourceError as error:
                refusals.append(str(error))
        with ranks.together():
            refusals += ranks.answers()
            ranks.offered = []
            if refusal := next(filter(None, refusals), None):
                ranks.tell(Follower.discard)
        if refusal:  # the ranks are still in step, so a model with older weights goes on
            raise ResourceError(refusal)
        sizes = [footprint(shard, settings) for shard in shards]
        self._storage = ParallelStorage(ranks, self._own.caches, sizes, limits)

    @property
    def caches(self) -> "ParallelStorage":
        return self._storage

    @property
    def is_alive(self) -> bool:
        return self._ranks.is_alive

    def forward(self, batch: Batch, inputs: Inputs, abandon: Callable[[], bool]) -> bool:
        sent = for_followers(batch, inputs)
        with self._ranks.together():
            self._commit()
            self._ranks.tell(Follower.forward, *sent)
            return self._own.forward(batch, inputs, lambda: False)

    def warmup(self) -> None:
        with self._ranks.together(_WARMUP_TIMEOUTS * self._ranks.timeout):
            self._commit()
            self._ranks.ask(Follower.warmup)
            self._own.warmup()
            self._ranks.answers()

    # Only the driver draws and reads, but on a GPU that waits for sums that are still queued.

    def start_sampling(self, draws: Sequence[Draw]) -> Callable[[], list[int | None]]:
        with self._ranks.together():
            fetch = self._own.start_sampling(draws)
        return self._ranks.together()(fetch)

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        return self.start_sampling(draws)()

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        with self._ranks.together():
            return self._own.logprobs(rows, tokens, top)

    def output(self, name: str, rows: range) -> NDArray[np.float32]:
        with self._ranks.together():
            return self._own.output(name, rows)

    def set_logits(self, row: int, values: NDArray[np.float32]) -> None:
        self._own.set_logits(row, values)

    def function(self, trace: Trace, max_rows: int) -> Function:
        return self._own.function(trace, max_rows)

    def close(self) -> None:
        self._ranks.close()

    def _commit(self) -> None:
        if not self._is_committed:
            self._ranks.tell(Follower.commit)
            self._is_committed = True


class ParallelStorage(Storage):
    """The ranks' caches as one. Its bytes are each rank's in turn."""

    def __init__(
        self, ranks: Ranks, own: TorchStorage, sizes: Sequence[Footprint], limits: Limits
    ) -> None:
        self._ranks, self._own, self._sizes, self._limits = ranks, own, sizes, limits

    def read_tokens(
        self, pages: Sequence[int], start: int, end: int, group: int = 0
    ) -> NDArray[np.uint8]:
        return self._gather(TorchStorage.read_tokens, pages, start, end, group)

    def write_tokens(
        self, pages: Sequence[int], start: int, end: int, data: NDArray[np.uint8], group: int = 0
    ) -> None:
        sizes = [(end - start) * each.token_bytes(self._limits, group) for each in self._sizes]
        arguments = [(pages, start, end, part, group) for part in _cut(data, sizes)]
        self._scatter(TorchStorage.write_tokens, arguments)

    def copy_page(self, source: int, target: int, tokens: int, group: int = 0) -> None:
        self._scatter(TorchStorage.copy_page, [(source, target, tokens, group)] * len(self._sizes))

    def read_state(self, slot: int) -> NDArray[np.uint8] | None:
        return self._gather(TorchStorage.read_state, slot) if self._own.states else None

    def write_state(self, slot: int, data: NDArray[np.uint8]) -> None:
        parts = _cut(data, [each.per_state for each in self._sizes])
        self._scatter(TorchStorage.write_state, [(slot, part) for part in parts])

    def copy_state(self, source: int, target: int) -> None:
        self._scatter(TorchStorage.copy_state, [(source, target)] * len(self._sizes))

    def _gather(self, method: Callable[..., Any], *arguments: Any) -> NDArray[np.uint8]:
        """Calls a method on every rank, and joins the results."""
        with self._ranks.together():
            self._ranks.ask(Follower.storage, method, *arguments)
            parts = [method(self._own, *arguments), *self._ranks.answers()]
        return np.concatenate(parts)

    def _scatter(self, method: Callable[..., None], arguments: Sequence[tuple[Any, ...]]) -> None:
        """Calls a method on every rank, with that rank's arguments."""
        with self._ranks.together():
            self._ranks.tell_each(Follower.storage, [(method, *each) for each in arguments[1:]])
            method(self._own, *arguments[0])


def _cut(data: NDArray[np.uint8], sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
    return np.split(data, np.cumsum(sizes)[:-1])


def for_followers(batch: Batch, inputs: Inputs) -> tuple[Batch, Inputs]:
    """What the followers need of a step.

    Their embeddings are zeros, so they get no token. Supplied embeddings become zeros too, but in
    the same rows, so that every rank pads the step alike.
    """
    sent: dict[Hashable, dict[str, RowInput]] = {}
    for row in batch.rows:
        for name, own in inputs.get(row.request_id, {}).items():
            within = RowInput(own.runs).within(row.start, len(row.tokens))
            runs, rest = {row.start + offset: values for offset, values in within}, own.rest
            if name == EMBEDDINGS:
                runs = {first: np.zeros((len(run), 1), np.float32) for first, run in runs.items()}
                rest = None if rest is None else np.zeros(1, np.float32)
            sent.setdefault(row.request_id, {})[name] = RowInput(runs, rest)
    return Batch(tuple(row._replace(tokens=[0] * len(row.tokens)) for row in batch.rows)), sent
