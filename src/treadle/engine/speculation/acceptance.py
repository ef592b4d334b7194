"""How often guesses have been right, by their proposer and its confidence."""

from collections import defaultdict

_BANDS = 8  # of confidence
_ANY = -1  # the band that counts all of a proposer's guesses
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
        return max(0.0, min(confidence + correction, 0.99))

    def rate(self, proposer: int) -> float:
        """The chance that a proposer's next guess is right, before it has made it."""
        return _FIRST_RATE + self._correction((proposer, _ANY))

    def record(self, proposer: int, confidence: float, *, is_right: bool) -> None:
        """Counts a guess whose token has been drawn since, whether or not it was drafted."""
        for band, expected in ((int(confidence * _BANDS), confidence), (_ANY, _FIRST_RATE)):
            counts = self._counts[proposer, band]
            counts[0] += 1
            counts[1] += is_right - expected
        if self._scope:
            self._scope.record(proposer, confidence, is_right=is_right)

    def fade(self, kept: float = 0.5) -> None:
        """Forgets a share, so that a proposer that did badly is tried again. A scope is slower."""
        for counts in self._counts.values():
            counts[:] = counts[0] * kept, counts[1] * kept
        if self._scope:
            self._scope.fade(0.95)

    def _correction(self, key: tuple[int, int]) -> float:
        prior = self._scope._correction(key) if self._scope else 0.0
        guesses, excess = self._counts[key]
        return (excess + prior * _PRIOR_GUESSES) / (guesses + _PRIOR_GUESSES)
