"""Turns a step's logits into each reply's next tokens, and checks its drafts.

`replies` and `draws` run in parallel. A reply with drafts has one more draw for each of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from treadle.backends import Backend, DeviceBackend, Draw, TokenLogprob
from treadle.engine.requests.reply import Reply
from treadle.errors import TreadleError, caused_by


def draw_in_full(
    backend: Backend, replies: Sequence[Reply], draws: Sequence[Draw]
) -> dict[int, list[int]]:
    """For a step with drafts, logprobs or logits processors. Gives what `hand_over` does."""
    with _processed_logits(backend, replies, draws):
        tokens = backend.sample(draws)

    # A draft stands only if it is the very token that the model draws, so no output changes.
    kept: list[int] = []
    for i, reply in enumerate(replies):
        is_first = i == 0 or replies[i - 1] is not reply
        if is_first or (kept[-1] == i - 1 and tokens[i - 1] == draws[i].history[-1]):
            kept.append(i)
    scored = [
        (place, draws[i].logit_row, token, top)
        for place, i in enumerate(kept)
        if (top := replies[i].options.logprobs) is not None and (token := tokens[i]) is not None
    ]
    logprobs = {}
    if scored:
        places, rows, chosen, tops = zip(*scored, strict=True)
        logprobs = dict(zip(places, backend.logprobs(rows, chosen, tops), strict=True))
    return hand_over([replies[i] for i in kept], [tokens[i] for i in kept], logprobs)


def hand_over(
    replies: Sequence[Reply], tokens: Sequence[int | None], logprobs: Mapping[int, TokenLogprob]
) -> dict[int, list[int]]:
    """Gives the new tokens by request id. A reply that fails gets its `error`, and none."""
    gained: dict[int, list[int]] = {}
    for place, token in enumerate(tokens):
        reply = replies[place]
        if reply.reason or reply.error:
            continue
        if token is None:
            cause = "the logits are not finite, or every token is banned"
            reply.error = TreadleError(f"no token can be drawn: {cause}")
            continue
        try:
            reply.accept(token, logprobs.get(place))
        except BaseException as error:  # the caller's callback or tokenizer
            reply.error = caused_by("handling a token", error)
        gained.setdefault(reply.id, []).append(token)
    return gained


@contextmanager
def _processed_logits(
    backend: Backend, replies: Sequence[Reply], draws: Sequence[Draw]
) -> Iterator[None]:
    """Lets callers' processors change logits for the draw. Logprobs stay the model's own."""
    originals = []
    for reply, draw in zip(replies, draws, strict=True):
        if reply.options.logits_processor is None:
            continue
        row = draw.logit_row
        [logits] = backend.logits(range(row, row + 1))
        originals.append((row, logits.copy()))
        try:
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
