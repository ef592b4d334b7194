"""Choosing types within a size."""

from itertools import product

import numpy as np
import pytest

from treadle import InputError
from treadle.conversion.allocation import allocate, candidates, parse_size
from treadle.conversion.encoding import Export
from treadle.weights import WEIGHT_TYPES, Tensor


def export(name, *shape):
    kind = WEIGHT_TYPES["Q8_0" if len(shape) > 1 else "F32"]
    return Export(name, (Tensor.of(np.zeros(shape)),), shape, kind)


@pytest.mark.parametrize("share", [0, 0.05, 0.3, 0.6, 0.999, 1, 1e6])
def test_no_other_choice_within_the_budget_costs_less(share):
    exports = [export("a", 16, 256), export("b", 48, 96), export("norm", 64), export("c", 32, 512)]
    random = np.random.default_rng(0)
    sizes = [[kind.nbytes(each.shape) for kind in candidates(each)] for each in exports]
    costs = {
        e.name: np.sort(random.lognormal(0, 2, len(s)))[::-1]
        for e, s in zip(exports, sizes, strict=True)
    }
    least, most = sum(map(min, sizes)), sum(map(max, sizes))
    budget = int(least + share * (most - least))
    choices = zip(product(*sizes), product(*costs.values()), strict=True)
    best = min(sum(cost) for size, cost in choices if sum(size) <= budget)
    chosen = allocate(exports, costs, budget)
    assert sum(each.nbytes for each in chosen) <= budget
    picks = [candidates(each).index(each.type) for each in chosen]
    assert sum(cost[i] for cost, i in zip(costs.values(), picks, strict=True)) == pytest.approx(
        best
    )


def test_sizes_have_decimal_and_binary_units():
    spellings = {"2GiB": 2**31, "2GB": 2 * 10**9, "1.5 g": 15 * 10**8, "700mb": 7 * 10**8}
    spellings |= {"3KiB": 3072, "123": 123, "123B": 123, 456: 456}
    assert {text: parse_size(text) for text in spellings} == spellings


@pytest.mark.parametrize("size", ["", "GB", "-1GB", "1,5GB", "2 bits", "1e9", 0, 2.5, True])
def test_other_sizes_are_refused(size):
    with pytest.raises(InputError, match="size must be"):
        parse_size(size)
