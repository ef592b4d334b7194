"""One batch on its way through a back end: its requests, their logits and their new tokens."""

from collections.abc import Callable, Hashable, Mapping

from treadle.backends import Backend, DeviceBackend, Media
from treadle.engine.requests.reply import Reply
from treadle.engine.requests.request import Reading, Request
from treadle.engine.saving.disk_cache import DiskCache
from treadle.engine.stepping import drawing
from treadle.engine.stepping.drawing import Turn
from treadle.errors import TreadleError
from treadle.scheduling import Batch


class Step:
    def __init__(self, batch: Batch, requests: Mapping[Hashable, Request]) -> None:
        self.batch = batch
        self.requests = [requests[row.request_id] for row in batch.rows]
        self.turns: list[Turn] = []
        self.gained: dict[int, list[int]] = {}  # new tokens, by request id
        self._fetch: Callable[[], list[int | None]] | None = None

    @property
    def is_pending(self) -> bool:
        """Whether its tokens are still on the device."""
        return self._fetch is not None

    def forward(self, backend: Backend, closing: Callable[[], bool], *, recurrent: bool) -> bool:
        """False if nobody wanted the step any more."""

        def unwanted() -> bool:
            # Half a step would ruin a recurrent state, which a retry could otherwise resume from.
            return closing() or (not recurrent and all(r.cancelled for r in self.requests))

        for row, request in zip(self.batch.rows, self.requests, strict=True):
            request.before_step(backend.caches, row)
        media: dict[Hashable, Media] = {r.id: r.media for r in self.requests if r.media}
        return backend.forward(self.batch, media, unwanted)

    def draw(self, backend: Backend, later: DeviceBackend | None) -> None:
        """Uses the logits. With `later`, tokens that nothing here needs are left for `collect`."""
        first = 0
        for row, request in zip(self.batch.rows, self.requests, strict=True):
            if row.logit_count and isinstance(request, Reply):
                if not (request.reason or request.error):  # else it ended while this step ran
                    drafts = row.tokens[len(row.tokens) - row.drafts :]
                    self.turns.append(Turn(request, first, drafts))
            elif row.logit_count and isinstance(request, Reading):
                request.read(backend, row, range(first, first + row.logit_count))
            first += row.logit_count
        if later and self.turns and not any(map(drawing.needs_logits, self.turns)):
            self._fetch = later.start_sampling(drawing.draws_of(self.turns))
        else:
            self.gained = drawing.advance(backend, self.turns)

    def collect(self) -> list[int | None]:
        """Waits for the tokens, and gives them to the replies."""
        fetch, self._fetch = self._fetch, None
        assert fetch
        tokens = fetch()
        kept = [(t.reply, t.first_row, token) for t, token in zip(self.turns, tokens, strict=True)]
        self.gained = drawing.hand_over(kept, {})
        return tokens

    def fail(self, error: TreadleError) -> None:
        for request in self.requests:
            if not (isinstance(request, Reply) and request.reason):  # ended by the step before
                request.error = request.error or error

    def save(self, backend: Backend, disk: DiskCache, *, recurrent: bool) -> None:
        for row, request in zip(self.batch.rows, self.requests, strict=True):
            if request.error or request.context.cache is False:
                continue
            end = row.context_length - row.drafts
            if request.id in self.gained and not recurrent:
                end = len(request.tokens) - 1  # with the drafts that stood
            is_last = request.reason if isinstance(request, Reply) else end == len(request.tokens)
            at_fork = recurrent and bool(is_last or row.ends_at_checkpoint)
            disk.save(backend.caches, request, row, end, with_state=at_fork)
