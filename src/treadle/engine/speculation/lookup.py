"""Guesses that a reply goes on as its last tokens did before: in it, its prompt or another reply.

Tokens are kept as the characters of strings, which C searches at about a token a nanosecond. So
there is no index to build before the first token, or to keep.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

from treadle.engine.request import GenerateRequest
from treadle.engine.speculation.proposer import Draft, Guess, Proposer, cache_scope
from treadle.text.grammar.masks import Mask, has_token

_SEARCHED = 65_536  # the latest tokens that are searched for a round of guesses, over all drafts
_KEPT_TOKENS, _KEPT_SCOPES = 16_384, 64  # of earlier replies: for each scope, and how many scopes
_LONGEST = 16  # tokens of a suffix. A longer match says no more
_MOST_VOTES = 6  # the latest places where the longest suffix occurs
_COPYING = 0.5  # the confidence from which a match counts as a passage that is being copied
_END = "\U0010ffff"  # follows each earlier reply, and is no token
# How often the one token that followed a suffix follows it again, by the suffix's length.
_CONFIDENCE = (0, 0.17, 0.4, 0.56, 0.66, 0.74, 0.8, 0.8, *[0.88] * (_LONGEST - 8), 0.93)


class LookupProposer(Proposer):
    """Finds the longest suffix that has occurred before, and gives what most often followed it."""

    def __init__(self, *, prefix_cache: bool) -> None:
        self._prefix_cache = prefix_cache
        self._replies: OrderedDict[Hashable, str] = OrderedDict()  # by scope, the latest last
        # For each request: its scope's replies and then its tokens, and how many tokens it had.
        self._texts: dict[GenerateRequest, tuple[str, int]] = {}
        self._distances: dict[GenerateRequest, int] = {}  # back to the passage that it last copied

    def propose(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        return [self._guess(draft, _SEARCHED // len(drafts)) for draft in drafts]

    def forget(self, request: GenerateRequest) -> None:
        """Keeps its reply for the later requests of its scope."""
        self._texts.pop(request, None)
        self._distances.pop(request, None)
        scope = cache_scope(request, prefix_cache=self._prefix_cache)
        if scope != request.id and len(request.tokens) > request.prompt_length + 1:
            # With the prompt's last token, which in a chat is the same before every reply.
            reply = _as_text(request.tokens[request.prompt_length - 1 :][-_KEPT_TOKENS:])
            self._replies[scope] = (self._replies.pop(scope, "") + reply + _END)[-_KEPT_TOKENS:]
            if len(self._replies) > _KEPT_SCOPES:
                self._replies.popitem(last=False)

    def clear(self) -> None:
        self._replies.clear()
        self._texts.clear()

    def _guess(self, draft: Draft, reach: int) -> Guess | None:
        request = draft.request
        text = self._text(request)[-reach:] + _as_text(draft.tokens)
        guess, distance = follow(text, draft.allowed)
        if guess and guess.confidence >= _COPYING:
            self._distances[request] = distance
            return guess
        return _resume(text, self._distances.get(request, 0)) or guess

    def _text(self, request: GenerateRequest) -> str:
        tokens = request.tokens
        if request not in self._texts:
            scope = cache_scope(request, prefix_cache=self._prefix_cache)
            self._texts[request] = self._replies.get(scope, ""), max(len(tokens) - _SEARCHED, 0)
        text, known = self._texts[request]
        if known < len(tokens):
            text = (text + _as_text(tokens[known:]))[-_SEARCHED:]
            self._texts[request] = text, len(tokens)
        return text


def follow(text: str, allowed: Mask | None = None) -> tuple[Guess | None, int]:
    """Guesses a text's next character in one pass backward. Also tells how far back it stands."""
    last = len(text) - 1
    length, looks = 0, 0  # of the longest suffix so far, and the places looked at
    places: list[int] = []  # of the characters that have followed it, the latest first
    end, suffix = last, text[last:]
    while looks < 4 * _LONGEST and (start := text.rfind(suffix, 0, end)) >= 0:
        looks, found = looks + 1, len(suffix)
        end = start + found - 1
        follower = text[end + 1]
        if follower == _END or not (allowed is None or has_token(allowed, ord(follower))):
            continue
        while found < _LONGEST and found <= end and text[end - found] == text[last - found]:
            found += 1
        length, places = found, [*places, end + 1] if found == length else [end + 1]
        if len(places) == _MOST_VOTES and length == _LONGEST:
            break
        suffix = text[-length - (len(places) == _MOST_VOTES) :]
    if not places:
        return None, 0
    votes = [text[place] for place in places]
    best = max(votes, key=votes.count)  # the latest of equals
    # Each further vote for it counts as evidence, and each one against it as a rival.
    odds = _CONFIDENCE[length] / (1 - _CONFIDENCE[length])
    confidence = odds * votes.count(best) / (odds * len(votes) + 1)
    return Guess(ord(best), confidence), len(text) - places[votes.index(best)]


def _resume(text: str, distance: int) -> Guess | None:
    """Goes on with a passage that was being copied from so far back, after a token was changed."""
    if not 0 < distance <= len(text) - 4 or text[-distance] == _END:
        return None
    alike = [text[-back] == text[-back - distance] for back in range(1, 5)]
    return Guess(ord(text[-distance]), 0.7 if alike[0] else 0.45) if sum(alike) == 3 else None


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
