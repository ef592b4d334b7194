"""Chooses each tensor's type, for the least KL divergence that a size allows."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treadle.conversion.encoding import Export
from treadle.conversion.recipes import RECIPES
from treadle.errors import InputError
from treadle.options import checks
from treadle.weights import WEIGHT_TYPES, WeightType

# By the block size that rows must be a multiple of, from the smallest type to the largest.
_CANDIDATES = {
    256: ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0"),
    32: ("IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
}
_FILE_TYPES = {"IQ4_XS": 30, "IQ4_NL": 25, "Q4_1": 3, "Q5_0": 8, "Q5_1": 9}  # of no recipe
_ALIGNMENT = 32  # of each tensor in a file
_STEPS = 1 << 16  # that the spare bytes are counted in
_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)


def parse_size(size: object) -> int:
    """Bytes, from a number of them or from text such as "700MB" or "2GiB"."""
    if not isinstance(size, str):
        return checks.integer("size", size, 1)
    if not (found := _SIZE.fullmatch(size)):
        raise checks.refuse("size", "bytes, or a number with a unit as in 700MB or 2GiB", size)
    number, prefix, binary = found.groups()
    power = " KMGT".index((prefix or " ").upper())
    return round(float(number) * math.pow(1024 if binary else 1000, power))


def candidates(export: Export) -> list[WeightType]:
    """The types that a tensor may get, the smallest first."""
    if not export.is_rounded:
        return [export.type]
    names = next(names for size, names in _CANDIDATES.items() if export.shape[-1] % size == 0)
    return [WEIGHT_TYPES[name] for name in names]


def tensor_budget(exports: Sequence[Export], header: int, bits: float | None, size: int) -> int:
    """The bytes for tensors, at so many bits a weight, or else in a file of `size` bytes."""
    weights = sum(math.prod(export.shape) for export in exports)
    budget = int(bits * weights / 8) if bits else size - header
    if budget < (least := sum(_sizes(export)[0] for export in exports)):
        raise InputError(
            f"this model does not fit in {f'{bits:g} bits a weight' if bits else f'{size:,} bytes'}"
            f": its smallest file has {least + header:,} bytes, "
            f"or {math.ceil(800 * least / weights) / 100:g} bits a weight"
        )
    return budget


def allocate(
    exports: Sequence[Export], costs: Mapping[str, NDArray[np.float64]], budget: int
) -> list[Export]:
    """Solves the knapsack: the types with the least total cost, in at most `budget` bytes."""
    sizes = [np.array(_sizes(export)) for export in exports]
    if budget >= sum(each[-1] for each in sizes):
        return [replace(export, type=candidates(export)[-1]) for export in exports]
    spare = budget - sum(each[0] for each in sizes)
    step = spare // _STEPS + 1
    extras = [-(-(each - each[0]) // step) for each in sizes]
    best = np.zeros(spare // step + 1)  # the least cost so far, within each number of steps
    picks = []
    for export, extra in zip(exports, extras, strict=True):
        totals = np.full((len(extra), len(best)), np.inf)
        for total, more, cost in zip(totals, extra, costs.get(export.name, [0]), strict=False):
            total[more:] = best[: max(len(best) - more, 0)] + cost
        picks.append(totals.argmin(0).astype(np.uint8))
        best = totals.min(0)
    chosen, left = [], len(best) - 1
    for export, extra, pick in reversed(list(zip(exports, extras, picks, strict=True))):
        chosen.append(replace(export, type=candidates(export)[pick[left]]))
        left -= extra[pick[left]]
    return chosen[::-1]


def file_type(exports: Sequence[Export]) -> int:
    """`general.file_type` for a mix of our own: that of the type that most weights have."""
    counts: Counter[str] = Counter()
    for export in exports:
        counts[export.type.name] += math.prod(export.shape) * export.is_rounded
    known = {recipe.base: recipe.file_type for recipe in reversed(RECIPES.values())} | _FILE_TYPES
    return known.get(max(counts, key=counts.__getitem__), known["F16"])


def _sizes(export: Export) -> list[int]:
    return [-(-kind.nbytes(export.shape) // _ALIGNMENT) * _ALIGNMENT for kind in candidates(export)]
