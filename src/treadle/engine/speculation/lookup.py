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
_END = "\U0010ffff"  # follows each earlier reply, and is no token
# How often the one token that followed a suffix follows it again, by the suffix's length.
_CONFIDENCE = (0, 0.22, 0.42, 0.56, 0.66, 0.74, 0.8, 0.8, *[0.88] * (_LONGEST - 8), 0.93)


class LookupProposer(Proposer):
    """Finds the longest suffix that has occurred before, and gives what most often followed it."""

    def __init__(self, *, prefix_cache: bool) -> None:
        self._prefix_cache = prefix_cache
        self._replies: OrderedDict[Hashable, str] = OrderedDict()  # by scope, the latest last
        # For each request: its scope's replies and then its tokens, and how many tokens it had.
        self._texts: dict[GenerateRequest, tuple[str, int]] = {}

    def propose(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        reach = _SEARCHED // len(drafts)
        return [
            follow(self._text(draft.request)[-reach:] + _as_text(draft.tokens), draft.allowed)
            for draft in drafts
        ]

    def forget(self, request: GenerateRequest) -> None:
        """Keeps its reply for the later requests of its scope."""
        self._texts.pop(request, None)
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


def follow(text: str, allowed: Mask | None = None) -> Guess | None:
    """Guesses the next character of a text, in one pass from its end to its start."""
    last = len(text) - 1
    length, votes, looks = 0, "", 0  # of the longest suffix so far, and what has followed it
    end, suffix = last, text[last:]
    while looks < 4 * _LONGEST and (start := text.rfind(suffix, 0, end)) >= 0:
        looks, found = looks + 1, len(suffix)
        follower = text[start + found]
        end = start + found - 1
        if follower == _END or not (allowed is None or has_token(allowed, ord(follower))):
            continue
        while found < _LONGEST and found <= end and text[end - found] == text[last - found]:
            found += 1
        length, votes = found, (votes + follower if found == length else follower)
        if len(votes) == _MOST_VOTES and length == _LONGEST:
            break
        suffix = text[-length - (len(votes) == _MOST_VOTES) :]
    if not votes:
        return None
    best = max(votes, key=votes.count)  # the latest of equals
    # Each further vote for it counts as evidence, and each one against it as a rival.
    odds = _CONFIDENCE[length] / (1 - _CONFIDENCE[length])
    count = votes.count(best)
    return Guess(ord(best), odds * count / (odds * len(votes) + 1))


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
