"""Guesses under a grammar: the token that it forces, JSON's punctuation, and quoted values."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from treadle.engine.request import GenerateRequest
from treadle.engine.speculation.proposer import Draft, Guess, Proposer
from treadle.text import Tokenizer
from treadle.text.grammar.masks import Mask, has_token

_FEW_WORDS = 256  # a mask that has tokens in more of its words is for free text
_RECENT, _QUOTED, _PROMPT_END = 64, 12, 2048  # tokens: of a reply, of a value, and of a prompt
_USUAL_JSON = '{"a": {"b": true}, "c": ["d", "e"], "f": 1, "g": "h", "i": "j'  # the likeliest last


class _Sources(NamedTuple):
    usual: list[int]  # the tokens of `_USUAL_JSON`
    prompt: str


class GrammarProposer(Proposer):
    """Between its values a format is mostly forced, and is spelled as it was the last time."""

    def __init__(self) -> None:
        self._sources: dict[GenerateRequest, _Sources] = {}

    def propose(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        return [None if d.allowed is None else self._guess(d, d.allowed) for d in drafts]

    def forget(self, request: GenerateRequest) -> None:
        self._sources.pop(request, None)

    def _guess(self, draft: Draft, allowed: Mask) -> Guess | None:
        words = np.flatnonzero(allowed)
        if len(words) == 1 and (bits := int(allowed[words[0]]) & 0xFFFFFFFF).bit_count() == 1:
            return Guess(32 * int(words[0]) + bits.bit_length() - 1, 1.0)
        request, tokenizer = draft.request, draft.request.output.tokenizer
        if request not in self._sources:
            known = [i for i in request.prompt.token_ids[-_PROMPT_END:] if i < tokenizer.vocab_size]
            usual = tokenizer.codec.encode(_USUAL_JSON)
            self._sources[request] = _Sources(usual, tokenizer.decode(known))
        usual, prompt = self._sources[request]
        first = max(request.prompt_length, len(request.tokens) - _RECENT)
        reply = [*request.tokens[first:], *draft.tokens]
        if len(words) > _FEW_WORDS:
            return _quotation(reply[-_QUOTED:], prompt, tokenizer)
        return _punctuation(usual + reply, allowed, tokenizer)


def _punctuation(tokens: list[int], allowed: Mask, tokenizer: Tokenizer) -> Guess | None:
    """An allowed token that has been used, at best after the same one. Long ones are likelier."""
    ranks = {
        (before == tokens[-1], len(piece), at): token
        for at, (before, token) in enumerate(pairwise(tokens[:-1]))
        if has_token(allowed, token)
        if not (piece := tokenizer.token_bytes(token)).isalnum()
    }
    if not ranks:
        return None
    is_alike, _, _ = best = max(ranks)
    return Guess(ranks[best], 0.9 if is_alike else 0.8)


def _quotation(reply: list[int], prompt: str, tokenizer: Tokenizer) -> Guess | None:
    """Goes on with a value that the prompt has. Without its space, a word has other tokens."""
    pieces = [tokenizer.token_bytes(token) for token in reply]
    start = max((at + 1 for at, piece in enumerate(pieces) if b'"' in piece), default=0)
    value = b"".join(pieces[start:]).decode(errors="replace")
    if not (start and value) or (found := prompt.rfind(f" {value}") + 1) == 0:
        return None
    end = found + len(value)
    if prompt[end : end + 2].rstrip() in (",", ".", ""):  # the phrase ends, and so may the value
        return Guess(tokenizer.codec.encode('a",')[-1], 0.7)
    tokens, count = tokenizer.codec.encode(prompt[found : end + 24]), len(reply) - start
    if tokens[:count] != reply[start:] or len(tokens) == count:
        return None
    return Guess(tokens[count], 0.55 if prompt[end].isspace() else 0.9)
