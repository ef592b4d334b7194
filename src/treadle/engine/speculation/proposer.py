"""What a source of drafts implements. Drafts grow by a token at a time, each from any source."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from treadle.backends import Backend, Draw
from treadle.engine.request import GenerateRequest, Request
from treadle.scheduling import Batch
from treadle.text.grammar.masks import Mask


@dataclass(eq=False, slots=True)
class Draft:
    """The guesses so far at what follows a request's tokens. It lasts for one step."""

    request: GenerateRequest
    tokens: list[int] = field(default_factory=list)
    allowed: Mask | None = None  # what the request's grammar lets follow them. None is all


class Guess(NamedTuple):
    """A token to add to a draft."""

    token: int
    # The chance that the model draws it if the draft stands so far, as the proposer sees it. It
    # need only rank guesses, since it is corrected by how often those like it have been right.
    confidence: float


class Proposer(Protocol):
    """Guesses how replies go on. It decides neither when to draft nor how far.

    What it learns from a request may serve only those with the same `cache_scope`.
    """

    # Whether guessing runs a model. Then it is timed, and asked only when it is likely to pay.
    runs_model: bool = False
    # Whether `observe` is called. Steps then never overlap, since it needs each one's tokens.
    observes: bool = False

    def propose(self, drafts: Sequence[Draft]) -> Sequence[Guess | None]:
        """A next token for each draft, or None if it has no guess.

        A draft may hold tokens that another proposer gave. If this raises, no reply fails.
        """

    def observe(self, batch: Batch, requests: Mapping[Hashable, Request], target: Backend) -> None:
        """Sees each step that succeeded, prefill too, while `target` still has its outputs.

        By then a request's `tokens` end with those that it took from the step, except that under
        a grammar the last may still be `held`. Of a row's tokens, those that agree with them stood.
        """
        return

    def forget(self, request: GenerateRequest) -> None:
        """Hears that a request has ended."""
        return

    def clear(self) -> None:
        """Drops all that it has cached, as the prefix cache was cleared or something failed."""
        return


def draw_guesses(backend: Backend, draws: Sequence[Draw]) -> list[Guess | None]:
    """Draws from a smaller model's logits. The surer it is, the likelier the two are to agree."""
    tokens, rows = backend.sample(draws), [draw.logit_row for draw in draws]
    scores = backend.logprobs(rows, [token or 0 for token in tokens], [0] * len(rows))
    return [
        None if token is None else Guess(token, 0.3 + 0.65 * math.exp(score.logprob))
        for token, score in zip(tokens, scores, strict=True)
    ]


def cache_scope(request: GenerateRequest, *, prefix_cache: bool) -> Hashable:
    """Equal for requests that may gain from each other: those that could share a cached prefix."""
    is_cached = prefix_cache if request.prompt.cache is None else request.prompt.cache
    return (request.prompt.salt,) if is_cached else request.id
