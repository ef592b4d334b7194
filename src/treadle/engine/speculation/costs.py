"""What drafts add to a step's time, learnt from the steps that run. It is told the times."""

import math
from collections import defaultdict, deque
from itertools import accumulate, pairwise

MOST_EXTRA_ROWS = 64  # of a step, beyond one for each sequence
_FIRST_CALL_COST = 0.1  # of a proposer's model, until it has been timed
# Standard deviations of a logarithm: of a step's time, and of the guess at what a row adds. The
# first extra row is the least certain, as it may take a step off a fast path.
_NOISE, _ROW_DOUBT, _FIRST_ROW_DOUBT = 0.08, 0.04, 0.15
_LARGEST_SURPRISE = 0.4  # more is likely to be another program's doing
_LEAST_GROWTH = 0.002
_MEMORY = 256  # steps, after which what was learnt counts for less


class StepCosts:
    """For one number of sequences, the costs of drafting, where a step without drafts costs 1.

    Steps slow down as contexts grow and as the machine gets busy, so only the ratio between one
    step and the next is believed. A Kalman filter shares it out among the rows that they differ by.
    """

    def __init__(self, sequences: int) -> None:
        rows = range(sequences, sequences + MOST_EXTRA_ROWS + 1)
        self._guesses = [math.log(b / a) for a, b in pairwise(map(_roofline, rows))]
        self._doubts = [_FIRST_ROW_DOUBT**2] + [_ROW_DOUBT**2] * (MOST_EXTRA_ROWS - 1)
        # For each extra row, the logarithm of the factor that it adds, and the variance of that.
        self._growths, self._variances = self._guesses.copy(), self._doubts.copy()
        self._calls: defaultdict[int, deque[float]] = defaultdict(
            lambda: deque([_FIRST_CALL_COST] * 3, maxlen=7)
        )
        self._last_rows = self._steps = 0
        self._last_log_seconds = 0.0
        self._add_up()

    def next_row(self, extra_rows: int) -> float:
        """The cost of one more row. Kernels work in tiles, so it may be shared with later rows."""
        return self._next_rows[min(extra_rows, MOST_EXTRA_ROWS)]

    def call(self, proposer: int) -> float:
        """The cost of one run of a proposer's model. The median leaves out its reading a prompt."""
        samples = self._calls[proposer]
        return sorted(samples)[len(samples) // 2]

    def record(
        self, extra_rows: int, seconds: float, calls: list[tuple[int, float]], *, follows: bool
    ) -> None:
        """Learns from a step, and from the seconds of the proposers' calls that came before it.

        `follows` tells that the step recorded before it had the same sequences.
        """
        log_seconds = math.log(seconds)
        if follows and extra_rows != self._last_rows:
            self._compare(self._last_rows, extra_rows, log_seconds - self._last_log_seconds)
        elif follows:
            log_seconds = (log_seconds + self._last_log_seconds) / 2
        self._last_rows, self._last_log_seconds = extra_rows, log_seconds
        for proposer, call_seconds in calls:
            self._calls[proposer].append(call_seconds / seconds * self.step[extra_rows])
        self._steps += 1
        if self._steps % _MEMORY == 0:
            self._relax()

    def _compare(self, before: int, after: int, log_ratio: float) -> None:
        between = range(min(before, after), max(before, after))
        seen = log_ratio if after > before else -log_ratio
        surprise = seen - sum(self._growths[row] for row in between)
        surprise = max(-_LARGEST_SURPRISE, min(surprise, _LARGEST_SURPRISE))
        variance = _NOISE**2 + sum(self._variances[row] for row in between)
        for row in between:
            gain = self._variances[row] / variance
            self._growths[row] = max(self._growths[row] + gain * surprise, _LEAST_GROWTH)
            self._variances[row] = max(self._variances[row] * (1 - gain), self._doubts[row] / 8)
        self._add_up()

    def _relax(self) -> None:
        """Moves toward the first guesses, or what once looked dear would never be tried again."""
        pairs = zip(self._growths, self._guesses, strict=True)
        self._growths = [min(growth, 0.8 * growth + 0.2 * guess) for growth, guess in pairs]
        for samples in self._calls.values():
            samples.append(min(*samples, _FIRST_CALL_COST))
        self._add_up()

    def _add_up(self) -> None:
        step = [math.exp(total) for total in accumulate(self._growths, initial=0)]
        self.step = step  # the cost of a step, by its extra rows
        padded = step + [math.inf] * 8
        self._next_rows = [
            min(one - now, (two - now) / 2, (four - now) / 4, (eight - now) / 8)
            for now, one, two, four, eight in zip(
                step, padded[1:], padded[2:], padded[4:], padded[8:], strict=False
            )
        ]


def _roofline(rows: int) -> float:
    """A first guess at a step's time: it waits on memory up to about five rows, then on sums."""
    return math.pow(1 + (rows / 5) ** 2.5, 0.4) + 0.04 * rows
