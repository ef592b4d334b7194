"""The second moments of a matrix's inputs, factored so as to say where rounding errors should go.

If a row's weights are off by e, its output is off by e'He in the mean square, where H is the mean
of xx' over the inputs x. This file estimates H, and factors it as LDL' with a unit diagonal in L.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

PANEL = 128  # columns of L that are used together
# Threads share out tiles of these fixed sizes, so their number changes no sum.
_STRIP, _TILE = 256, 1024
_OUTLIER = 3  # an input that is longer than this many times the usual is counted apart
_OUTLIERS_WEIGHT = 16  # at most, beside all other inputs together
_OUTLIERS_SHRINKAGE = 1e-4  # so that float32 can still tell their columns apart
_SHRINKAGE = 0.15, 1.2  # of correlations: for other text, and per column for each input
_DAMPING = 0.05  # of the mean square, added to each column's
PRIOR_INPUTS = 8  # with fewer than this, columns count as more alike than not


class Factors(NamedTuple):
    """H as LDL', with its columns in `order`, the least important first."""

    order: NDArray[np.int32]
    diagonal: Floats  # D: the cost of an error in each column, once those before it make up for it
    # Each run of `PANEL` columns of L, from the diagonal down. None at all if H is diagonal.
    panels: Sequence[Floats] = ()


def uncorrelated(squares: NDArray[np.floating]) -> Factors:
    """The factors of a diagonal H."""
    return Factors(np.arange(len(squares), dtype=np.int32), _damped(squares, _DAMPING))


def from_means(squares: Floats, means: Floats, pool: Executor) -> Factors:
    """The factors for inputs that are correlated only through their means."""
    diagonal = _damped(squares, _DAMPING)
    order = np.argsort(diagonal, kind="stable").astype(np.int32)
    spread = np.sqrt(diagonal[order])
    # A mean square is at least the square of the mean, whatever a file says.
    shared = (np.sign(means) * np.sqrt(np.minimum(means**2, squares) / _unit(squares)))[order]
    shared = (shared / spread).astype(np.float32)
    return _factor(np.outer(shared, shared), order, spread, pool)


def from_inputs(
    inputs: Callable[[], Iterable[Floats]], width: int, pool: Executor, damping: float = 0
) -> Factors:
    """The factors for the rows that `inputs` gives, some at a time. It is called twice.

    Correlations that were measured on few rows are mostly chance, and are shrunk to match. Those
    of outliers are not: every sequence's first token has the same huge features, and later layers
    subtract them again, which leaves any error in them standing alone.
    """
    count, squares, beyond = 0, np.zeros(width), np.zeros(width)
    for rows, excess in _split_outliers(inputs()):
        count += len(rows)
        squares += np.square(rows).sum(0, dtype=float)
        beyond += np.square(excess, dtype=float).sum(0)
    if not squares.any():  # an expert that no token chose
        return uncorrelated(squares)
    raised = 1 + _SHRINKAGE[0] + _SHRINKAGE[1] * width / count
    weight = 1 / max(1, beyond.sum() / (_OUTLIERS_WEIGHT * squares.sum()))
    diagonal = _damped(squares, PRIOR_INPUTS / count) * raised + (_DAMPING + damping)
    diagonal += ((1 + _OUTLIERS_SHRINKAGE) * weight * beyond / _unit(squares)).astype(np.float32)
    order = np.argsort(diagonal, kind="stable").astype(np.int32)
    spread = np.sqrt(diagonal[order])
    scale = (1 / (spread * np.sqrt(_unit(squares)))).astype(np.float32)
    correlations = np.zeros((width, width), np.float32)  # only the lower triangle is touched

    def add_strip(rows: Floats, start: int) -> None:
        end = start + _STRIP
        correlations[start:end, :end] += rows[:, start:end].T @ rows[:, :end]

    for rows, excess in _split_outliers(inputs()):
        scaled = np.concatenate([rows, excess * np.float32(weight**0.5)]).take(order, axis=1)
        scaled *= scale
        list(pool.map(partial(add_strip, scaled), range(0, width, _STRIP)))
    return _factor(correlations, order, spread, pool)


def _split_outliers(chunks: Iterable[Floats]) -> Iterator[tuple[Floats, Floats]]:
    """The rows with the longest ones shortened, and rows for the moments that this takes away."""
    for rows in chunks:
        lengths = np.square(rows).sum(1, keepdims=True)  # squared
        limit = _OUTLIER**2 * np.median(lengths) or np.inf
        is_long = lengths[:, 0] > limit
        kept = limit / lengths[is_long]
        excess = rows[is_long] * np.sqrt(1 - kept)
        rows[is_long] *= np.sqrt(kept)
        yield rows, excess


def _unit(squares: NDArray[np.floating]) -> float:
    return float(squares.mean(dtype=float)) or 1.0


def _damped(squares: NDArray[np.floating], damping: float) -> Floats:
    return (squares / _unit(squares) + damping).astype(np.float32)


def _factor(matrix: Floats, order: NDArray[np.int32], spread: Floats, pool: Executor) -> Factors:
    """Cholesky's factorisation, in place: NumPy's would take several times the room."""

    def subtract_earlier(start: int, top: int) -> None:
        rows, panel = slice(top, top + _TILE), slice(start, start + PANEL)
        matrix[rows, panel] -= matrix[rows, :start] @ matrix[panel, :start].T

    np.fill_diagonal(matrix, 1)
    starts = range(0, len(matrix), PANEL)
    for start in starts:
        list(pool.map(partial(subtract_earlier, start), range(start, len(matrix), _TILE)))
        panel, below = slice(start, start + PANEL), slice(start + PANEL, None)
        matrix[panel, panel] = corner = np.linalg.cholesky(matrix[panel, panel])
        matrix[below, panel] = matrix[below, panel] @ np.linalg.inv(corner).T
    pivots = matrix.diagonal() * spread
    panels = [matrix[start:, start : start + PANEL] for start in starts]
    for start, part in zip(starts, panels, strict=True):
        part *= spread[start:, None]
        part /= pivots[start : start + PANEL]
    return Factors(order, pivots**2, panels)
