"""Single graph ops, from tracing to the kernels."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.kernels import ISAS, random_weights
from tests.support.references import relative_error
from treadle.backends.cpu import CpuFunction
from treadle.graph import Expert, Graph, Projection
from treadle.weights import WEIGHT_TYPES, Tensor

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def run(record, *arrays, **options):
    graph = Graph()
    result = record(graph, *(graph.input(array.shape[1]) for array in arrays))
    return CpuFunction(graph.finish(result), len(arrays[0]), **options)(*arrays)


def run_everywhere(record, *arrays):
    """The result, which must have the same bits on every instruction set, mapped or not."""
    expected = run(record, *arrays, cpu=1)
    with pytest.MonkeyPatch.context() as patch:
        for isa in ISAS:
            patch.setenv("TREADLE_ISA", isa)
            np.testing.assert_array_equal(run(record, *arrays, cpu=2, mmap=True), expected)
    return expected


def matrices(kind, count, rows, columns):
    data, values = random_weights(kind, count * rows, columns)
    whole = Tensor("stack", WEIGHT_TYPES[kind], values.shape, lambda: data)
    parts = [whole.rows(i * rows, (i + 1) * rows) for i in range(count)]
    return parts, values.reshape(count, rows, columns)


def product(x, matrix):
    return run(lambda g, x: g.linear(x, Projection(matrix)), x)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_torch(name):
    # `exp` saturates near e ** 88, so SiLU leaves zero again below about -1e31.
    extremes = [0, 1e-30, 30, 88, 89, 104, 1e4, 1e20, 1e30]
    x = np.r_[np.linspace(-12, 12, 2017), extremes, np.negative(extremes)]
    x = x.astype(np.float32).reshape(-1, 37)
    result = run_everywhere(lambda g, x: g.activation(x, name), x)
    expected = ACTIVATIONS[name](torch.tensor(x).double())
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("width", [1, 37])
def test_gates_match_torch(name, width):
    gate, x = 3 * normal(9, width), normal(9, 37)[::-1]
    result = run_everywhere(lambda g, gate, x: g.gate(gate, x, name), gate, x)
    assert relative_error(result, ACTIVATIONS[name](torch.tensor(gate).double()).numpy() * x) < 1e-6


@pytest.mark.parametrize("rows", [1, 7, 200])
@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_each_head_meets_its_own_matrix(kind, rows):
    (heads, values), x = matrices(kind, 3, 37, 22), normal(rows, 3 * 22)
    expected = torch.einsum("rhi,hoi->rho", torch.tensor(x).view(rows, 3, 22), torch.tensor(values))
    result = run_everywhere(lambda g, x: g.head_linear(x, heads), x)
    assert relative_error(result, expected.flatten(1).numpy()) < 1e-5


@pytest.mark.parametrize("rows", [1, 200])
def test_quantised_heads_give_the_bits_of_separate_products(rows):
    heads = [matrices(kind, 1, 37, 256)[0][0] for kind in ("Q4_K", "Q8_0", "AWQ128", "F16")]
    x = normal(rows, 4 * 256)
    expected = np.hstack([product(*pair) for pair in zip(np.hsplit(x, 4), heads, strict=True)])
    np.testing.assert_array_equal(run_everywhere(lambda g, x: g.head_linear(x, heads), x), expected)


def test_experts_of_mixed_types_give_the_bits_of_separate_products():
    kinds = [("Q4_K", "Q8_0", "Q5_0"), ("AWQ64", "F16", "Q4_1"), ("Q6_K", "Q2_K", "BF16")]
    kinds += [("IQ3_S", "IQ2_XXS", "FP8"), ("TQ1_0", "NVFP4", "INT8")]
    shapes = (96, 256), (96, 256), (37, 96)
    experts = [
        Expert(*(matrices(kind, 1, *shape)[0][0] for kind, shape in zip(each, shapes, strict=True)))
        for each in kinds
    ]
    x, chosen = (
        normal(220, 256),
        np.random.default_rng(0).permutation([0] * 200 + [1] * 12 + [2] * 2 + [3] * 5 + [4]),
    )
    routes = np.c_[chosen, np.ones(220)]
    result = run_everywhere(lambda g, x, routes: g.experts(x, routes, experts), x, routes)
    for index, (gate, up, down, *_) in enumerate(experts):
        mine = chosen == index
        hidden = run(Graph.gate, product(x[mine], gate), product(x[mine], up))
        np.testing.assert_array_equal(result[mine], product(hidden, down))
