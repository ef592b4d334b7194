"""Guesses from a grammar's mask alone: the token that it forces, or one of the few it allows."""

from collections.abc import Sequence

import numpy as np

from treadle.engine.speculation.proposer import Draft, Guess, Proposer
from treadle.text.grammar.masks import Mask, has_token

_FEW_WORDS = 256  # a mask that has tokens in more of its words is for free text
_RECENT = 64  # tokens of a reply


class GrammarProposer(Proposer):
    """Between its values, a format is mostly forced, and is spelled as it was the last time."""

    def propose(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        return [None if draft.allowed is None else _guess(draft, draft.allowed) for draft in drafts]


def _guess(draft: Draft, allowed: Mask) -> Guess | None:
    words = np.flatnonzero(allowed)
    if not 0 < len(words) <= _FEW_WORDS:
        return None
    bits = int(allowed[words[0]]) & 0xFFFFFFFF
    if len(words) == 1 and bits.bit_count() == 1:
        return Guess(32 * int(words[0]) + bits.bit_length() - 1, 1.0)
    request = draft.request
    reply = request.tokens[max(request.prompt_length, len(request.tokens) - _RECENT) :]
    latest = (token for token in reversed([*reply, *draft.tokens]) if has_token(allowed, token))
    return next((Guess(token, 0.6) for token in latest), None)
