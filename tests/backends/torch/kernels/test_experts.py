import numpy as np
import pytest
import torch

from tests.backends.torch.kernels.rigs import exact, sigmoid, silu
from treadle.backends.torch.kernels import ExpertWeights, LinearWeights
from treadle.config import Routing

ROUTINGS = [
    Routing(top_k=3),
    Routing(top_k=2, normalize=False, groups=3, top_groups=1, scale=16.0),
    Routing(top_k=5, sigmoid=True, groups=3, top_groups=2, ranked_by=2, scale=2.5),
]


def reference(logits, r, bias):
    scores = sigmoid(logits) if r.sigmoid else np.exp(logits) / np.exp(logits).sum()
    merits, size = scores + bias, len(logits) // r.groups
    worth = [sum(sorted(group)[-r.ranked_by :]) for group in merits.reshape(r.groups, -1)]
    groups = sorted(range(r.groups), key=lambda g: -worth[g])[: r.top_groups]
    allowed = [e for e in range(len(logits)) if e // size in groups]
    chosen = sorted(allowed, key=lambda e: -merits[e])[: r.top_k]
    return [*chosen, *scores[chosen] / (scores[chosen].sum() if r.normalize else 1) * r.scale]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy meets the NaN
@pytest.mark.parametrize("routing", ROUTINGS)
def test_routes_with_ties_and_a_row_of_nan(rig, routing):
    logits, bias = rig.rows(4, 15), rig.floats(15) - 2 if routing.sigmoid else None
    logits[0], logits[3] = 0.5, torch.nan
    routes = exact(rig.kernels.route(logits, routing, bias))
    offsets = 0 if bias is None else exact(bias)
    expected = [reference(row, routing, offsets) for row in exact(logits[:3])]
    np.testing.assert_allclose(routes[:3], expected, rtol=1e-5)
    assert len(set(routes[3, : routing.top_k]) & set(range(15))) == routing.top_k


def check_mixture(rig, names, rows, decode, ordered=False):
    number, width, size = 5, 64, 32
    orders = [rig.random.permutation(width) if ordered else slice(None) for _ in range(number)]
    gate, gates = rig.matrices(names[0], 2, number * size, width)[0]
    up, ups = rig.matrices(names[1], 2, number * size, width)[1]
    [(down, downs)] = rig.matrices(names[2], 1, number * width, size)
    gates, ups, downs = (np.split(each, number) for each in (gates, ups, downs))
    # One expert gets every row, and one gets none.
    chosen = [(3, (0, 4, 1)[row % 3])[:: 1 - row % 2 * 2] for row in range(rows)]
    x, weights = rig.rows(rows, width, 0.25), rig.floats(rows, 2)
    routes = torch.cat([rig.ints(chosen).float(), weights], 1)
    step = rig.step([(0, 1)] * rows, padding=0, decode=decode)
    expected = [
        sum(
            weight * downs[e] @ (silu(gates[e] @ v[orders[e]]) * (ups[e] @ v[orders[e]]))
            for e, weight in zip(experts, shares, strict=True)
        )
        for v, experts, shares in zip(exact(x), chosen, exact(weights), strict=True)
    ]
    experts = ExpertWeights(*map(LinearWeights, (gate, up, down)), number)
    if ordered:
        experts = experts._replace(input_orders=rig.ints(np.array(orders)).long())
    rig.check(rig.kernels.mixture(x, routes, experts, step), np.array(expected))


@pytest.mark.parametrize(("rows", "decode"), [(2, True), (3, False)])
def test_each_expert_takes_its_inputs_in_its_own_order(main_rig, rows, decode):
    check_mixture(main_rig, ("AWQ32",) * 3, rows, decode, ordered=True)


@pytest.mark.parametrize(("rows", "decode"), [(2, True), (4, True), (19, False)])
@pytest.mark.parametrize(
    "names", [("BF16",) * 3, pytest.param(("Q4_0", "AWQ64", "Q8_0"), marks=pytest.mark.extended)]
)
def test_mixture(rig, names, rows, decode):
    check_mixture(rig, names, rows, decode)


@pytest.mark.extended
def test_mixture_of_many_rows(main_rig):
    check_mixture(main_rig, ("BF16",) * 3, 520, decode=False)
