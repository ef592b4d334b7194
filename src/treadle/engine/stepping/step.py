"""One batch on its way through a back end: its requests, their logits and their new tokens."""

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, cast

from treadle.backends import Backend, DeviceBackend, Draw, Media
from treadle.engine.request import Export, Reading, Request
from treadle.engine.requests.reply import Reply
from treadle.engine.stepping import drawing
from treadle.errors import TreadleError
from treadle.scheduling import Batch, Row

if TYPE_CHECKING:
    from treadle.engine.saving.disk_cache import DiskCache


class Step:
    def __init__(self, batch: Batch, requests: Mapping[Hashable, Request]) -> None:
        self.batch = batch
        self.rows: list[tuple[Row, Request]] = []
        self.media: dict[Hashable, Media] = {}
        for row in batch.rows:
            request = requests[row.request_id]
            self.rows.append((row, request))
            if request.media:
                self.media[request.id] = request.media
        self.replies: list[Reply] = []  # one for each draw
        self.gained: dict[int, list[int]] = {}  # new tokens, by request id
        self.fetch: Callable[[], list[int | None]] | None = None  # while they are on the device

    def forward(self, backend: Backend, closing: Callable[[], bool], *, recurrent: bool) -> bool:
        """False if nobody wanted the step any more."""

        def unwanted() -> bool:
            # Half a step would ruin a recurrent state, which a retry could otherwise resume from.
            return closing() or (not recurrent and all(r.cancelled for _, r in self.rows))

        for row, request in self.rows:
            request.started = True
            if isinstance(request, Export):
                request.before_step(backend.caches, row)
        return backend.forward(self.batch, self.media, unwanted)

    def draw(self, backend: Backend, overlap: bool) -> None:
        """Uses the logits. With `overlap`, tokens that nothing here needs wait for `collect`."""
        draws: list[Draw] = []
        first, needs_logits = 0, False  # for more than a draw, before the next step replaces them
        for row, request in self.rows:
            if not row.logit_count:
                continue
            if not isinstance(request, Reply):
                cast(Reading, request).read(backend, row, range(first, first + row.logit_count))
            elif not (request.reason or request.error):  # else it ended while this step ran
                self.replies.append(request)
                draws.append(request.draw(first))
                needs_logits |= request.needs_logits
                if row.drafts:
                    self.replies += [request] * row.drafts
                    draws += request.draws_after(first, row.tokens[-row.drafts :])
                    needs_logits = True
            first += row.logit_count
        if needs_logits:
            self.gained = drawing.draw_in_full(backend, self.replies, draws)
        elif overlap and draws:
            self.fetch = cast(DeviceBackend, backend).start_sampling(draws)
        else:
            self.gained = drawing.hand_over(self.replies, backend.sample(draws), {})

    def collect(self) -> list[int | None]:
        """Waits for the tokens, and gives them to the replies."""
        fetch, self.fetch = self.fetch, None
        assert fetch
        tokens = fetch()
        self.gained = drawing.hand_over(self.replies, tokens, {})
        return tokens

    def fail(self, error: TreadleError) -> None:
        for _, request in self.rows:
            if not (isinstance(request, Reply) and request.reason):  # ended by the step before
                request.error = request.error or error

    def save(self, backend: Backend, disk: "DiskCache", *, recurrent: bool) -> None:
        for row, request in self.rows:
            if request.error or request.context.cache is False:
                continue
            end = row.context_length - row.drafts
            if request.id in self.gained and not recurrent:
                end = len(request.tokens) - 1  # with the drafts that stood
            is_last = request.reason if isinstance(request, Reply) else end == len(request.tokens)
            at_fork = recurrent and bool(is_last or row.ends_at_checkpoint)
            disk.save(backend.caches, request, row, end, with_state=at_fork)
