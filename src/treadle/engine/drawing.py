"""Turns a step's logits into each reply's next tokens, and checks its drafts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from treadle.backends import Backend, Draw
from treadle.engine.replies import Reply
from treadle.errors import TreadleError, caused_by


class Turn(NamedTuple):
    reply: Reply
    first_row: int  # of the logits. One more follows for each draft
    drafts: list[int]


def advance(backend: Backend, turns: Sequence[Turn]) -> dict[int, list[int]]:
    """Gives the new tokens by request id. A reply that fails gets its `error`, and none."""
    draws: list[Draw] = []
    for reply, first, drafts in turns:
        draws += (reply.draw(first + i, drafts[:i]) for i in range(len(drafts) + 1))
    with _processed_logits(
        backend, [turn for turn in turns if turn.reply.options.logits_processor]
    ):
        drawn = dict(zip((draw.logit_row for draw in draws), backend.sample(draws), strict=True))

    # A draft stands only if it is the very token that the model draws, so no output changes.
    kept: list[tuple[Reply, int, int | None]] = []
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
        originals.append((logits, logits.copy()))
        try:
            assert reply.options.logits_processor
            scratch = logits.copy()  # theirs to keep
            result = reply.options.logits_processor(reply.tokens.tolist(), scratch)
            logits[:] = np.reshape(scratch if result is None else result, logits.shape)
        except BaseException as error:
            reply.error = caused_by("the logits processor", error)
    yield
    for logits, original in originals:
        logits[:] = original
