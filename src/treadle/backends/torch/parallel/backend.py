"""One back end made of the driver's and its followers'. Only the driver has logits."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Draw, Media, TokenLogprob
from treadle.backends.torch.backend import TorchBackend
from treadle.backends.torch.memory import footprint
from treadle.backends.torch.parallel.ranks import Ranks
from treadle.backends.torch.parallel.shipping import pack
from treadle.backends.torch.parallel.storage import ParallelStorage
from treadle.backends.torch.settings import Settings
from treadle.errors import ResourceError
from treadle.graph import Trace
from treadle.scheduling import Batch, Limits, Row
from treadle.weights import Progress

_WARMUP_TIMEOUTS = 10  # it compiles and captures many steps


class ParallelBackend:
    def __init__(
        self,
        ranks: Ranks,
        shards: Sequence[Trace],
        limits: Limits,
        settings: Settings,
        progress: Progress | None = None,
        replaced: "ParallelBackend | None" = None,
    ) -> None:
        self._ranks, self._is_committed = ranks, replaced is None
        traces, ranks.offered = map(list, zip(*map(pack, shards[1:]), strict=True))
        refusals: list[str | None] = []
        with ranks.together(math.inf):  # the driver's own loading waits for nobody
            if replaced:  # a follower holds only one set of weights that wait
                replaced._commit()
            ranks.ask_each("build", [(trace, limits) for trace in traces])
            try:
                self._own: TorchBackend = TorchBackend(
                    shards[0],
                    limits,
                    settings,
                    progress=progress,
                    collectives=ranks.collective,
                    caches=replaced._own.caches if replaced else None,
                )
                ranks.graphs.add(self._own.graphs)
            except ResourceError as error:
                refusals.append(str(error))
        with ranks.together():
            refusals += ranks.answers()
            ranks.offered = []
            if refusal := next(filter(None, refusals), None):
                ranks.tell("discard")
        if refusal:  # the ranks are still in step, so a model with older weights goes on
            raise ResourceError(refusal)
        sizes = [footprint(shard, settings) for shard in shards]
        self.caches = ParallelStorage(ranks, self._own.caches, sizes)
        self.function, self.set_logits = self._own.function, self._own.set_logits

    def forward(
        self, batch: Batch, media: Mapping[Hashable, Media], abandon: Callable[[], bool]
    ) -> bool:
        """The followers' embeddings are zeros, so they need to know no token and no image."""
        rows = tuple(row._replace(tokens=[0] * len(row.tokens)) for row in batch.rows)
        blanks = {r.request_id: _blank(own, r) for r in rows if (own := media.get(r.request_id))}
        with self._ranks.together():
            self._commit()
            self._ranks.tell("forward", Batch(rows), blanks)
            return self._own.forward(batch, media, lambda: False)

    def warmup(self) -> None:
        with self._ranks.together(_WARMUP_TIMEOUTS * self._ranks.timeout):
            self._commit()
            self._ranks.ask("warmup")
            self._own.warmup()
            self._ranks.answers()

    # These are the driver's alone, but on a GPU they wait for sums that are still queued.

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

    def logits(self, rows: range) -> NDArray[np.float32]:
        with self._ranks.together():
            return self._own.logits(rows)

    @property
    def has_ended(self) -> bool:
        return self._ranks.has_ended

    def close(self) -> None:
        self._ranks.close()

    def _commit(self) -> None:
        if not self._is_committed:
            self._ranks.tell("commit")
            self._is_committed = True


def _blank(media: Media, row: Row) -> Media:
    """The same positions and the same rows supplied, so that every rank pads the step alike."""
    runs = media.embeddings_of(row.start, len(row.tokens))
    zeros = {row.start + at: np.zeros((len(rows), 1), np.float32) for at, rows in runs}
    return Media(media.positions, zeros)
