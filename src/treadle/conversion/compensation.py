"""Quantises rows so that their errors cancel on the inputs that the matrix really gets.

This is LDLQ (Chee et al., 2023), which is GPTQ (Frantar et al., 2022) without the inverse. The most
important column is rounded first, and each later one takes on what it can of the errors so far.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle._quantize import Rounding
from treadle.conversion.moments import PANEL, Factors, Floats
from treadle.weights import WeightType

_IMPORTANCE_RANGE = 1 / 30, 300  # about the median: float32 sums lose the rest beyond this


class Rounded(NamedTuple):
    """Quantised rows, and what they lost."""

    blocks: NDArray[np.uint8]
    errors: Floats  # [columns in the factors' order, rows]
    losses: Floats  # e'He for each row


def quantize_rows(weights: Floats, kind: WeightType, factors: Factors) -> NDArray[np.uint8]:
    """The blocks of these rows."""
    if factors.panels:
        return compensate(weights, kind, factors).blocks
    return _choose_scales(weights, kind, factors).blocks()


def compensate(weights: Floats, kind: WeightType, factors: Factors) -> Rounded:
    """Rounds these rows column by column."""
    rounding, (order, diagonal, panels) = _choose_scales(weights, kind, factors), factors
    errors = weights.T[order]  # weights, until their columns are rounded
    losses = np.zeros(len(weights), np.float32)
    for start in reversed(range(0, len(order), PANEL)):
        now = slice(start, start + PANEL)
        size = len(order[now])
        panel = panels[start // PANEL] if panels else np.eye(size, dtype=np.float32)
        shifts = panel[size:].T @ errors[start + size : start + len(panel)]
        rounding.round(order[now], np.ascontiguousarray(panel[:size]), errors[now], shifts)
        losses += diagonal[now] @ np.square(shifts)
    return Rounded(rounding.blocks(), errors, losses)


def _choose_scales(weights: Floats, kind: WeightType, factors: Factors) -> Rounding:
    importance = np.empty_like(factors.diagonal)
    importance[factors.order] = factors.diagonal / np.median(factors.diagonal)
    return Rounding(weights, kind.name, importance.clip(*_IMPORTANCE_RANGE))
