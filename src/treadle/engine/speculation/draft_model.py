"""Guesses with a smaller model that has the same vocabulary."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import asdict, replace

import numpy as np

from treadle.backends import Backend, Draw, Sampling
from treadle.engine.kv_transfer import apply_moves
from treadle.engine.request import GenerateRequest
from treadle.engine.speculation.proposer import Draft, Guess, Proposer, cache_scope, draw_guesses
from treadle.scheduling import Limits, Scheduler


class ModelProposer(Proposer):
    """Draws with the reply's own options and random numbers, so that the two models tend to agree.

    Each draft is a new request to a scheduler of its own, whose prefix cache leaves only the new
    tokens to compute.
    """

    runs_model = True

    def __init__(
        self, backend: Backend, limits: Limits, vocab_size: int, head_size: int, prefix_cache: bool
    ) -> None:
        """The model reads ids below `vocab_size`, and has logits for those below `head_size`."""
        self._backend, self._limits, self._prefix_cache = backend, limits, prefix_cache
        self._vocab_size, self._head_size = vocab_size, head_size
        self._scheduler = Scheduler(**asdict(limits))
        self._running: dict[Hashable, list[int]] = {}  # by draft: its tokens, as the model has them
        self._samplings: dict[GenerateRequest, Sampling] = {}

    def propose(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        going_on = [draft for draft in drafts if self._running.get(draft) == draft.tokens]
        self._stop([draft for draft in self._running if draft not in going_on])
        for draft in drafts:
            if draft not in going_on:
                self._start(draft)
        guesses = self._step(drafts)
        return [guesses.get(draft) for draft in drafts]

    def forget(self, request: GenerateRequest) -> None:
        self._samplings.pop(request, None)
        self._stop(list(self._running))

    def clear(self) -> None:
        self._running.clear()
        self._scheduler = Scheduler(**asdict(self._limits))
        self._scheduler.clear_cache()  # which trims what the last one's groups took

    def _start(self, draft: Draft) -> None:
        request = draft.request
        tokens = request.tokens.tolist() + draft.tokens
        is_short = len(tokens) < self._limits.max_length
        if is_short and not request.inputs and max(tokens) < self._vocab_size:
            salt = cache_scope(request, prefix_cache=self._prefix_cache)
            known = len(request.tokens)
            self._scheduler.submit(draft, tokens, cache_salt=salt, checkpoints=[known], group=0)
            self._running[draft] = draft.tokens.copy()

    def _stop(self, drafts: Sequence[Hashable]) -> None:
        for draft in drafts:
            self._scheduler.cancel(draft)
            del self._running[draft]
        self._scheduler.pop_finished()

    def _step(self, drafts: Sequence[Draft]) -> dict[Draft, Guess]:
        """Runs the model once. A long prompt takes several calls, which give no guess."""
        batch, backend = self._scheduler.schedule(), self._backend
        if batch is None:
            return {}
        apply_moves(batch, backend.caches, {})
        backend.forward(batch, {}, lambda: False)
        rows = [row.request_id for row in batch.rows if row.logit_count]
        ready = {rows.index(draft): draft for draft in drafts if draft in rows}
        drawn = draw_guesses(backend, [self._draw(draft, row) for row, draft in ready.items()])
        guesses = {}
        for draft, guess in zip(ready.values(), drawn, strict=True):
            if guess is None or guess.token >= self._vocab_size:
                self._scheduler.cancel(draft)
            else:
                self._running[draft].append(guess.token)
                guesses[draft] = guess
        self._scheduler.complete_batch(batch, {d: guess.token for d, guess in guesses.items()})
        return guesses

    def _draw(self, draft: Draft, logit_row: int) -> Draw:
        """The request's own draw, less what it says of the tokens that the head lacks."""
        request, size = draft.request, self._head_size
        if request not in self._samplings:
            bias = request.sampling.logit_bias
            kept = request.options.once(("bias", size), lambda: [b for b in bias if b[0] < size])
            self._samplings[request] = replace(request.sampling, logit_bias=kept)
        draw = request.draw(logit_row, draft.tokens)
        history = array("i", np.minimum(draw.history, size - 1, dtype=np.int32).tobytes())
        return draw._replace(sampling=self._samplings[request], history=history)
