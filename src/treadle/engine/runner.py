"""Runs a batch on a back end: its cache moves, the forward pass, and sampling."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Backend, Draw, TokenLogprob
from treadle.engine.kv_transfer import apply_moves
from treadle.engine.request import GenerateRequest, LogitsRequest, Request
from treadle.errors import caused_by
from treadle.scheduling import Batch

Requests = Mapping[Hashable, Request]  # by id
# A request's new tokens are in order. None stands where the logits allow no token.
SampledTokens = list[tuple[GenerateRequest, int | None, TokenLogprob | None]]


class PendingTokens(NamedTuple):
    """A batch's tokens while the device is still drawing them, one for each of `requests`."""

    batch: Batch
    requests: list[GenerateRequest]
    fetch: Callable[[], list[int | None]]  # waits for them


class ModelRunner:
    """Owns the back end. Only one thread at a time uses it."""

    def __init__(self, backend: Backend, numerics: str, *, is_recurrent: bool) -> None:
        self.backend = backend
        self.numerics = numerics  # a hash of all that decides the bits of its keys and values
        self.forward_seconds = 0.0  # of the last step
        self.is_cache_damaged = False  # the pool may not hold what the scheduler believes
        self.is_closing = False  # any thread sets this, to abandon the step in hand
        self.before_forward: Callable[[Batch], None] | None = None  # for profilers
        self._is_recurrent = is_recurrent

    def run(self, batch: Batch, requests: Requests) -> SampledTokens | None:
        """Computes a batch and draws its tokens. None if nobody wanted them any more."""
        if not self.forward(batch, requests):
            return None
        return self._sample(*self._use_logits(batch, requests))

    def forward(self, batch: Batch, requests: Requests) -> bool:
        """Applies a batch's moves and computes its logits. False if it was abandoned."""
        if batch.moves:
            self.is_cache_damaged = True  # until the last move is done
            apply_moves(batch, self.backend.caches, requests)
            self.is_cache_damaged = False
        inputs = {}
        for row in batch.rows:
            request = requests[row.request_id]
            request.started = True
            if adapter := request.prompt.adapter:
                inputs[row.request_id] = request.inputs | adapter.as_input()
            elif request.inputs:
                inputs[row.request_id] = request.inputs
            if isinstance(request, LogitsRequest):
                request.before_step(self.backend.caches, row)

        def is_unwanted() -> bool:
            # Half a step would ruin a recurrent state, which a retry could otherwise resume from.
            cancelled = (requests[row.request_id].cancelled for row in batch.rows)
            return self.is_closing or (not self._is_recurrent and all(cancelled))

        if self.before_forward:
            self.before_forward(batch)
        started = time.perf_counter()
        is_done = self.backend.forward(batch, inputs, is_unwanted)
        self.forward_seconds = time.perf_counter() - started
        return is_done

    def sample(
        self, batch: Batch, requests: Requests, *, may_defer: bool
    ) -> SampledTokens | PendingTokens:
        """Draws after `forward`. With `may_defer` it does not wait, unless logits are needed."""
        drawing, draws, needs_logits = self._use_logits(batch, requests)
        if may_defer and draws and not needs_logits:
            fetch = self.backend.start_sampling(draws)
            return PendingTokens(batch, drawing, fetch)
        return self._sample(drawing, draws, needs_logits)

    def close(self) -> None:
        """Lets go of the weights and the pools at once, whoever still refers to the runner."""
        self.backend.close()
        del self.backend

    def _use_logits(
        self, batch: Batch, requests: Requests
    ) -> tuple[list[GenerateRequest], list[Draw], bool]:
        """Gives logits to the requests that read them, and lists the draws of those that generate.

        Returns the request of each draw, the draws, and whether any needs its logits on the host.
        A request with drafts has one more draw for each, as if it and those before it stood.
        """
        drawing: list[GenerateRequest] = []
        draws: list[Draw] = []
        first, needs_logits = 0, False
        for row in batch.rows:
            if not row.logit_count:
                continue
            request = requests[row.request_id]
            if not isinstance(request, GenerateRequest):
                logit_rows = range(first, first + row.logit_count)
                cast(LogitsRequest, request).read(self.backend, row, logit_rows)
            elif not (request.finish_reason or request.error):  # else it ended while this step ran
                drawing.append(request)
                draws.append(request.draw(first))
                needs_logits |= request.needs_logits
                if row.drafts:
                    drafts, needs_logits = row.tokens[-row.drafts :], True
                    drawing += [request] * row.drafts
                    draws += [request.draw(first + n, drafts[:n]) for n in range(1, row.drafts + 1)]
            first += row.logit_count
        return drawing, draws, needs_logits

    def _sample(
        self, drawing: list[GenerateRequest], draws: list[Draw], needs_logits: bool
    ) -> SampledTokens:
        if not needs_logits:
            return list(zip(drawing, self.backend.sample(draws), [None] * len(draws), strict=True))

        originals = self._apply_logits_processors(drawing, draws)
        tokens = self.backend.sample(draws)
        for row, logits in originals.items():  # logprobs are the model's own
            self.backend.set_logits(row, logits)

        kept, logprobs = _verify_drafts(drawing, draws, tokens), {}
        scored = [
            (i, draws[i].logit_row, token, top)
            for i in kept
            if (top := drawing[i].options.logprobs) is not None and (token := tokens[i]) is not None
        ]
        if scored:
            places, rows, chosen, tops = zip(*scored, strict=True)
            logprobs = dict(zip(places, self.backend.logprobs(rows, chosen, tops), strict=True))
        return [(drawing[i], tokens[i], logprobs.get(i)) for i in kept]

    def _apply_logits_processors(
        self, drawing: list[GenerateRequest], draws: list[Draw]
    ) -> dict[int, NDArray[np.float32]]:
        """Lets callers' processors change their rows of logits. Gives the rows as they were."""
        originals: dict[int, NDArray[np.float32]] = {}
        for request, draw in zip(drawing, draws, strict=True):
            if (processor := request.options.logits_processor) is None:
                continue
            row = draw.logit_row
            [logits] = self.backend.logits(range(row, row + 1))
            originals[row] = logits.copy()
            try:
                scratch = logits.copy()  # the processor may keep it
                result = processor(request.tokens.tolist(), scratch)
                changed = np.reshape(scratch if result is None else result, logits.shape)
                self.backend.set_logits(row, changed.astype(np.float32))
            except BaseException as error:
                request.error = caused_by("the logits processor", error)
        return originals


def _verify_drafts(
    drawing: Sequence[GenerateRequest], draws: Sequence[Draw], tokens: Sequence[int | None]
) -> list[int]:
    """The indices of the draws that count: each request's first, and those after right drafts.

    A draft is right only if it is the very token that the model draws, so no output changes.
    """
    kept: list[int] = []
    for i, request in enumerate(drawing):
        is_first = i == 0 or drawing[i - 1] is not request
        if is_first or (kept[-1] == i - 1 and tokens[i - 1] == draws[i].history[-1]):
            kept.append(i)
    return kept
