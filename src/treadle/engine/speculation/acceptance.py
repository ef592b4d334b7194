"""How often guesses have been right, by their proposer and its confidence."""

import math
from collections import defaultdict

_BANDS = 8  # of confidence
_ANY = -1  # the band that counts all of a proposer's guesses
_SHIFT = -2  # counts them too, but weighs each by its variance
_FIRST_RATE = 0.6  # of a proposer that has yet to guess
_PRIOR_GUESSES = 6  # how many guesses' worth a prior is


class Acceptance:
    """The record of one request, or of a cache scope. The scope's is the prior of its requests'."""

    def __init__(self, scope: "Acceptance | None" = None) -> None:
        self._scope = scope
        # By proposer and band: the guesses, and by how many the right ones beat their confidence.
        self._counts: defaultdict[tuple[int, int], list[float]] = defaultdict(lambda: [0.0, 0.0])

    def chance(self, proposer: int, confidence: float) -> float:
        """The chance that a guess is right. One that its proposer is certain of stays certain."""
        if confidence >= 1:
            return 1.0
        correction = self._correction((proposer, int(confidence * _BANDS)))
        return max(0.0, min(self._shifted(proposer, confidence) + correction, 0.99))

    def rate(self, proposer: int) -> float:
        """The chance that a proposer's next guess is right, before it has made it."""
        return _FIRST_RATE + self._correction((proposer, _ANY))

    def is_untried(self, proposer: int) -> bool:
        """Whether too few of a proposer's guesses have been seen lately to tell its rate."""
        return (self._scope or self)._counts[proposer, _ANY][0] < _PRIOR_GUESSES

    def record(self, proposer: int, confidence: float, *, is_right: bool) -> None:
        """Counts a guess whose token has been drawn since, whether or not it was drafted."""
        shifted = self._shifted(proposer, confidence)
        self._count((proposer, int(confidence * _BANDS)), 1, is_right - shifted)
        self._count((proposer, _ANY), 1, is_right - _FIRST_RATE)
        self._count((proposer, _SHIFT), confidence * (1 - confidence), is_right - confidence)

    def fade(self, kept: float = 0.5) -> None:
        """Forgets a share, so that a proposer that did badly is tried again. A scope is slower."""
        for counts in self._counts.values():
            counts[:] = counts[0] * kept, counts[1] * kept
        if self._scope:
            self._scope.fade(0.95)

    def _count(self, key: tuple[int, int], weight: float, excess: float) -> None:
        for each in (self, self._scope) if self._scope else (self,):
            counts = each._counts[key]
            counts[:] = counts[0] + weight, counts[1] + excess

    def _shifted(self, proposer: int, confidence: float) -> float:
        """A reply that copies does better in every band, so all share one shift in their odds."""
        variance, excess = self._counts[proposer, _SHIFT]
        odds = confidence * math.exp(max(-3, min(excess / (variance + 1), 3)))
        return odds / (odds + 1 - confidence)

    def _correction(self, key: tuple[int, int]) -> float:
        prior = self._scope._correction(key) if self._scope else 0.0
        guesses, excess = self._counts[key]
        return (excess + prior * _PRIOR_GUESSES) / (guesses + _PRIOR_GUESSES)
