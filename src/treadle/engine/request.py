"""The work that callers hand to the engine, and how each kind uses its logits."""

import itertools
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from treadle.backends import Backend, Media, Storage, TokenLogprob
from treadle.engine.results import Delta
from treadle.engine.saving.stored import Segment, Stored
from treadle.errors import TreadleError
from treadle.images.prompt import MultimodalPrompt
from treadle.scheduling import Limits, Row

if TYPE_CHECKING:
    from treadle.text.constraining.guides import Guide

_ids = itertools.count()


@dataclass(frozen=True)
class Context:
    """A checked prompt, and how the prefix cache treats it."""

    token_ids: list[int]
    illustrated: MultimodalPrompt | None = None
    checkpoints: Sequence[int] = ()  # lengths at which later prompts are likely to diverge
    cache: bool | None = None  # None follows the model's setting
    salt: Hashable = None
    keys: list[int] = field(init=False)  # the ids, but an image's tokens stand for its content

    def __post_init__(self) -> None:
        keys = list(self.token_ids)
        for p in self.illustrated.images if self.illustrated else ():
            keys[p.start : p.start + p.tokens] = [-1 - int.from_bytes(p.digest)] * p.tokens
        object.__setattr__(self, "keys", keys)


class Request:
    """Between being submitted and being done, it belongs to the engine's thread."""

    max_new_tokens = 0
    guide: "Guide | None" = None  # of a reply under a grammar

    def __init__(self, context: Context, logits_from: int) -> None:
        self.id = next(_ids)
        self.group = self.id  # the same for all that one call submits, which share fairly as one
        self.context = context
        self.tokens = array("i", context.token_ids)
        self.logits_from = logits_from  # the first position whose logits it wants
        self.media: Media | None = None
        self.stored: Stored | None = None
        self.started = self.cancelled = False
        self.cancel_error: TreadleError | None = None  # if a cancel should count as a failure
        self.cached_tokens = 0
        self.error: TreadleError | None = None
        self.notify: Callable[[Request | Delta], None] = lambda event: None

    def keys(self, start: int, end: int) -> list[int]:
        prompt = self.context.keys
        return prompt[start:end] + self.tokens[max(start, len(prompt)) : end].tolist()


class Reading(Request):
    """Reads the logits of tokens that are all known in advance."""

    def __init__(self, context: Context, logits_from: int, *row_shape: int) -> None:
        super().__init__(context, logits_from)
        self.values = np.empty((len(self.tokens) - logits_from, *row_shape), np.float32)

    def read(self, backend: Backend, row: Row, logit_rows: range) -> None:
        self.values[self._part(row)] = backend.logits(logit_rows)

    def _part(self, row: Row) -> slice:
        end = row.context_length - self.logits_from
        return slice(end - row.logit_count, end)


class Scoring(Reading):
    """Keeps one number for each position, so its memory does not grow with the vocabulary."""

    def __init__(self, context: Context, targets: list[int]) -> None:
        super().__init__(context, len(context.token_ids) - len(targets))
        self._targets = targets

    def read(self, backend: Backend, row: Row, logit_rows: range) -> None:
        scores = backend.logprobs(logit_rows, self._targets[self._part(row)], [0] * len(logit_rows))
        self.values[self._part(row)] = [score.logprob for score in scores]


class Echo(Reading):
    """Keeps each token's logprob and its likeliest rivals, and no logits."""

    def __init__(self, context: Context, targets: list[int], top: int) -> None:
        super().__init__(context, 0, 0)
        self._targets, self._top = targets, top
        self.logprobs: list[TokenLogprob] = []

    def read(self, backend: Backend, row: Row, logit_rows: range) -> None:
        part = self._part(row)
        tops = [self._top] * len(logit_rows)
        self.logprobs[part] = backend.logprobs(logit_rows, self._targets[part], tops)


def first_needed(position: int, limits: Limits) -> int:
    return limits.first_page_seen(position) * limits.page_size


class Export(Reading):
    """Copies out all but the last token, from which any continuation can be computed.

    For a recurrent model, its context must have a checkpoint there.
    """

    def __init__(self, context: Context, limits: Limits) -> None:
        super().__init__(context, len(context.token_ids) - 1)
        self.exported = Stored(self.logits_from, [])
        self._first = first_needed(self.logits_from, limits)

    def before_step(self, storage: Storage, row: Row) -> None:
        if 0 < row.start == self.logits_from:
            self.exported.state = storage.read_state(row.state_slot)

    def read(self, backend: Backend, row: Row, logit_rows: range) -> None:
        span = self._first, self.logits_from
        self.exported.segments = [
            Segment(*span, backend.caches.read_tokens(row.block_table, *span))
        ]
