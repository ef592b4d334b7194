"""Drafts from a model's own prediction layer.

The layer's keys and values lie in the model's pages, so whatever copies, shares, swaps or saves a
page takes them along. Those at a position come from the model's hidden state there and from the
token after it. Where a request leaves a cached prefix, that token was another request's, which can
only spoil a guess.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends import EMBEDDINGS, POSITION_OFFSETS, Backend, RowInput
from treadle.engine.request import GenerateRequest, Request
from treadle.engine.speculation.proposer import Draft, Guess, Proposer, draw_guesses
from treadle.graph.prediction import HIDDEN_STATES, NEXT_STATES
from treadle.scheduling import Batch, Limits, Row


class _Chain(NamedTuple):
    """What the layer goes on from, for one request."""

    row: Row  # the request's row in the last step, for its pages
    position: int  # of the last token of that row that stood
    # [1, width] each: the model's hidden state there, and then the layer's own after each guess.
    states: list[NDArray[np.float32]]


class PredictionProposer(Proposer):
    """Runs the layer once for each guess, on its own output, as far as the request has pages."""

    runs_model = observes = True

    def __init__(self, limits: Limits) -> None:
        self._page_size, self._longest = limits.page_size, limits.max_length
        self._backend: Backend | None = None
        self._chains: dict[Hashable, _Chain] = {}  # by request id

    def observe(self, batch: Batch, requests: Mapping[Hashable, Request], target: Backend) -> None:
        """Fills the layer's cache for the tokens that stood, which takes neither MLP nor head."""
        self._backend, self._chains = target.predictor, {}
        if not (self._backend and batch.rows):
            return
        offsets = batch.row_offsets()
        hidden = target.output(HIDDEN_STATES, range(offsets[-1]))
        rows, inputs = [], {}
        for row, first in zip(batch.rows, offsets, strict=False):
            request = requests[row.request_id]
            following = _following(row, request)
            states = hidden[first : first + len(following)]
            rows.append(row._replace(tokens=following, logit_count=0, drafts=0))
            inputs[row.request_id] = _inputs(request, row.start, states)
            last = row.start + len(following) - 1
            self._chains[row.request_id] = _Chain(row, last, [states[-1:].copy()])
        self._backend.forward(Batch(tuple(rows)), inputs, lambda: False)

    def propose(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        ready = [draft for draft in drafts if self._can_extend(draft)]
        if not (ready and (backend := self._backend)):
            return [None] * len(drafts)
        rows, inputs = [], dict[Hashable, dict[str, RowInput]]()
        for draft in ready:
            request, depth = draft.request, len(draft.tokens)
            row, position, states = self._chains[request.id]
            del states[depth + 1 :]
            last, start = (draft.tokens or request.tokens)[-1], position + depth
            rows.append(row._replace(tokens=[last], start=start, logit_count=1, drafts=0))
            inputs[request.id] = _inputs(request, start, states[depth])
        backend.forward(Batch(tuple(rows)), inputs, lambda: False)
        for i, state in enumerate(backend.output(NEXT_STATES, range(len(ready)))):
            self._chains[ready[i].request.id].states.append(state[None].copy())
        draws = [draft.request.draw(i, draft.tokens) for i, draft in enumerate(ready)]
        guesses = dict(zip(ready, draw_guesses(backend, draws), strict=True))
        return [guesses.get(draft) for draft in drafts]

    def forget(self, request: GenerateRequest) -> None:
        self._chains.pop(request.id, None)

    def clear(self) -> None:
        self._backend, self._chains = None, {}

    def _can_extend(self, draft: Draft) -> bool:
        chain, depth = self._chains.get(draft.request.id), len(draft.tokens)
        if chain is None or len(draft.request.tokens) != chain.position + 2:
            return False
        room = min(len(chain.row.block_table) * self._page_size, self._longest)
        return depth < len(chain.states) and chain.position + depth < room


def _following(row: Row, request: Request) -> list[int]:
    """The token after each of a row's that stood. One that has none yet stands in for it."""
    known = list(request.tokens[row.start : row.context_length + 1])
    if isinstance(request, GenerateRequest) and request.held:
        known.append(request.held[0])
    stood = len(row.tokens) - row.drafts
    while stood < min(len(row.tokens), len(known)) and row.tokens[stood] == known[stood]:
        stood += 1
    return (known[1:] + known[-1:])[:stood]


def _inputs(request: Request, start: int, states: NDArray[np.float32]) -> dict[str, RowInput]:
    """The layer's inputs for rows from `start` on. An image's rows come a position earlier."""
    inputs = {HIDDEN_STATES: RowInput({start: states})}
    if offsets := request.inputs.get(POSITION_OFFSETS):
        inputs[POSITION_OFFSETS] = offsets
    if images := request.inputs.get(EMBEDDINGS):
        inputs[EMBEDDINGS] = RowInput({first - 1: rows for first, rows in images.runs.items()})
    return inputs
