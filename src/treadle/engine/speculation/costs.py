"""What drafts add to a step's time, learnt from the steps that run. It is told the times."""

import math
from collections import defaultdict, deque

import numpy as np

MOST_EXTRA_ROWS = 64  # of a step, beyond one for each sequence
_FIRST_CALL_COST = 0.1  # of a proposer's model, until it has been timed
# Standard deviations of a logarithm: of one step's time, and of its drift from a step to the next.
_NOISE, _DRIFT = 0.08, 0.02
_PLAIN_EVERY = 32  # steps, of which one has no drafts, to compare the others with
_MEMORY = 256  # steps, after which what was learnt counts for less


class StepCosts:
    """For one number of sequences, the costs of drafting, where a step without drafts costs 1.

    A Kalman filter follows logarithms: of the time of a step without drafts, which drifts as
    contexts grow and as the machine gets busy, and of the factor that each extra row adds to it.
    """

    def __init__(self, sequences: int) -> None:
        # The first guess is that a step waits on memory up to about five rows, and then on sums.
        rows = np.arange(sequences, sequences + MOST_EXTRA_ROWS + 1)
        guess, linear = (
            np.diff(np.log(times), prepend=np.log(times[0]))
            for times in ((1 + (rows / 5) ** 2.5) ** 0.4 + 0.04 * rows, rows)
        )
        guess = np.minimum(guess, 0.75 * linear)  # hopeful, or a large batch would never try
        # All rows may be cheaper, or all as dear as the first. Each may differ from its neighbours,
        # and the first extra one most, as it may take a step off a fast path.
        own = np.array([0, 0.25] + [0.03] * (MOST_EXTRA_ROWS - 1))
        together = np.stack([0.4 * guess, 0.3 * (linear - guess)])
        self._guess, self._doubt = guess, together.T @ together + np.diag(own**2)
        self._logs, self._covariance = guess.copy(), self._doubt.copy()
        self._calls: defaultdict[int, deque[float]] = defaultdict(
            lambda: deque([_FIRST_CALL_COST] * 3, maxlen=7)
        )
        self._plain: float | None = (
            None  # the logarithm for the latest steps, if they had no drafts
        )
        self._steps = self._plain_at = self._learnt_at = 0
        self._add_up()

    @property
    def needs_plain_step(self) -> bool:
        """Whether the last plain step is too long ago to compare with. At first, soon."""
        return self._steps - self._plain_at >= min(_PLAIN_EVERY, self._plain_at + 6)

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
        self._steps += 1
        log_seconds = math.log(seconds)
        if not follows:  # the last steps say nothing of how long these take
            self._plain, self._logs[0] = None, log_seconds - math.log(self.step[extra_rows])
            self._covariance[0] = self._covariance[:, 0] = 0
            self._covariance[0, 0] = 1
        if extra_rows:
            if self._plain is not None:  # it has waited, so that plain steps pay for no filter
                self._learn(0, self._plain)
            self._learn(extra_rows, log_seconds)
            self._plain = None
            self._add_up()
        else:
            self._plain = log_seconds if self._plain is None else (self._plain + log_seconds) / 2
            self._plain_at = self._steps
        for proposer, call_seconds in calls:
            self._calls[proposer].append(call_seconds / seconds * self.step[extra_rows])
        if self._steps % _MEMORY == 0:
            self._relax()

    def _learn(self, extra_rows: int, log_seconds: float) -> None:
        self._covariance[0, 0] += _DRIFT**2 * (self._steps - self._learnt_at)
        self._learnt_at, end = self._steps, extra_rows + 1
        shared = self._covariance[:end].sum(0)
        variance = shared[:end].sum() + _NOISE**2
        surprise = log_seconds - self._logs[:end].sum()
        # One far outside the expected range is likely to be another program's doing.
        variance = max(variance, abs(surprise) * math.sqrt(variance) / 3)
        self._logs += shared * (surprise / variance)
        self._covariance -= np.outer(shared, shared / variance)

    def _relax(self) -> None:
        """Moves toward the first guess, or what once looked dear would never be tried again."""
        self._logs[1:] += 0.05 * (self._guess - self._logs)[1:]
        self._covariance += 0.1 * self._doubt
        for samples in self._calls.values():
            samples.append(min(*samples, _FIRST_CALL_COST))
        self._add_up()

    def _add_up(self) -> None:
        rising = np.maximum.accumulate(np.cumsum(self._logs) - self._logs[0])
        step = np.exp(rising) + 0.002 * np.arange(len(rising))  # no row is free
        padded = np.append(step, [math.inf] * 8)
        shares = [(padded[n : n + len(step)] - step) / n for n in (1, 2, 4, 8)]
        self.step: list[float] = step.tolist()  # the cost of a step, by its extra rows
        self._next_rows: list[float] = np.min(shares, 0).tolist()
