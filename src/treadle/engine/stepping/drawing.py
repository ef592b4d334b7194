"""Turns a step's logits into each reply's next tokens, and checks its drafts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from treadle.backends import Backend, DeviceBackend, Draw, TokenLogprob
from treadle.engine.requests.reply import Reply
from treadle.errors import TreadleError, caused_by


class Turn(NamedTuple):
    reply: Reply
    first_row: int  # of the logits. One more follows for each draft
    drafts: list[int]


Kept = tuple[Reply, int, int | None]  # a reply, a row of the logits and the token drawn from it


def needs_logits(turn: Turn) -> bool:
    """Whether more is wanted of the logits than one draw, before the next step replaces them."""
    options = turn.reply.options
    return bool(turn.drafts or options.logits_processor) or options.logprobs is not None


def draws_of(turns: Sequence[Turn]) -> list[Draw]:
    draws: list[Draw] = []
    for reply, first, drafts in turns:
        draws += (reply.draw(first + i, drafts[:i]) for i in range(len(drafts) + 1))
    return draws


def advance(backend: Backend, turns: Sequence[Turn]) -> dict[int, list[int]]:
    """Gives the new tokens by request id. A reply that fails gets its `error`, and none."""
    draws = draws_of(turns)
    with _processed_logits(
        backend, [turn for turn in turns if turn.reply.options.logits_processor]
    ):
        drawn = dict(zip((draw.logit_row for draw in draws), backend.sample(draws), strict=True))

    # A draft stands only if it is the very token that the model draws, so no output changes.
    kept: list[Kept] = []
    for reply, first, drafts in turns:
        for row, draft in enumerate((*drafts, None), first):
            kept.append((reply, row, drawn[row]))
            if drawn[row] != draft:
                break
    scored = [
        (row, token, top)
        for reply, row, token in kept
        if (top := reply.options.logprobs) is not None and token is not None
    ]
    logprobs = {}
    if scored:
        rows, tokens, tops = zip(*scored, strict=True)
        logprobs = dict(zip(rows, backend.logprobs(rows, tokens, tops), strict=True))
    return hand_over(kept, logprobs)


def hand_over(kept: Sequence[Kept], logprobs: Mapping[int, TokenLogprob]) -> dict[int, list[int]]:
    gained: dict[int, list[int]] = {}
    for reply, row, token in kept:
        if reply.reason or reply.error:
            continue
        if token is None:
            cause = "the logits are not finite, or every token is banned"
            reply.error = TreadleError(f"no token can be drawn: {cause}")
            continue
        try:
            reply.accept(token, logprobs.get(row))
        except BaseException as error:  # the caller's callback or tokenizer
            reply.error = caused_by("handling a token", error)
        gained.setdefault(reply.id, []).append(token)
    return gained


@contextmanager
def _processed_logits(backend: Backend, turns: Sequence[Turn]) -> Iterator[None]:
    """Lets callers' processors change logits for the draw. Logprobs stay the model's own."""
    originals = []
    for reply, row, _ in turns:
        [logits] = backend.logits(range(row, row + 1))
        originals.append((row, logits.copy()))
        try:
            assert reply.options.logits_processor
            scratch = logits.copy()  # theirs to keep
            result = reply.options.logits_processor(reply.tokens.tolist(), scratch)
            _set_logits(backend, row, scratch if result is None else result)
        except BaseException as error:
            reply.error = caused_by("the logits processor", error)
    yield
    for row, original in originals:
        _set_logits(backend, row, original)


def _set_logits(backend: Backend, row: int, values: ArrayLike) -> None:
    [logits] = backend.logits(range(row, row + 1))
    logits[:] = np.reshape(values, logits.shape)
    if isinstance(backend, DeviceBackend):
        backend.set_logits(row, logits)
