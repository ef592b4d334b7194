"""Products and attention in int16, against float64."""

import numpy as np
import pytest

from tests.support.kernels import ISAS, buffer, random_weights, run_op
from treadle import _native
from treadle.backends.cpu import CpuFunction
from treadle.backends.cpu.int16 import FLOAT32, plan_int16
from treadle.graph import Graph, Projection, fuse
from treadle.weights import WEIGHT_TYPES, Tensor

SPAN = 128
NONE = _native.Floats()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def rms_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def everywhere(compute):
    """The result, which must have the same bits on every instruction set and number of threads."""
    expected = compute(_native.Cpu(ISAS[0], 1))
    for isa in ISAS:
        np.testing.assert_array_equal(compute(_native.Cpu(isa, 3)), expected)
    return expected


def packed(cpu, kind, data, shape):
    to = np.full(_native.packed_bytes(kind, *shape, int16=True), 0x7F, np.uint8)
    cpu.pack_all([(_native.Matrix(data, kind, *shape, packed=False, int16=True), to)])
    return _native.Matrix(to, kind, *shape, packed=True, int16=True)


def product(x, weights, kind="F32", data=None):
    x, weights = np.asarray(x, np.float32), np.asarray(weights, np.float32)

    def compute(cpu):
        stored = weights.view(np.uint8).ravel() if data is None else data
        projection = _native.Projection(packed(cpu, kind, stored, weights.shape), NONE)
        out = np.zeros((len(x), len(weights)), np.float32)
        op = _native.LinearOp(buffer(x), None, [projection], None, None, [buffer(out)])
        run_op(cpu, op, [0] * len(x))
        return out

    return everywhere(compute)


def attention(query, key, value, dim, lengths=None, scale=0.2):
    lengths, rows = lengths or [len(query)], len(query)

    def compute(cpu):
        out, program = np.zeros_like(query), _native.Program(cpu, rows, rows, [1])
        inputs = map(buffer, (query, key, value))
        program.add(_native.Int16AttentionOp(*inputs, dim, scale, buffer(out)))
        program.begin([0] * rows, [0] * rows, [(0, n, [[0]], 0, 0) for n in lengths], [])
        assert program.resume(60)
        return out

    return everywhere(compute)


def exact_attention(query, key, value, dim, scale=0.2):
    q, k, v = (x.astype(float).reshape(len(x), -1, dim).swapaxes(0, 1) for x in (query, key, value))
    k, v = (x.repeat(len(q) // len(x), axis=0) for x in (k, v))
    scores = q @ k.swapaxes(1, 2) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(query.shape)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("shape", [(1, 1), (45, 131), (96, 128), (130, 390), (200, 7)])
def test_a_product_is_closer_than_rounding_its_inputs_to_f16(kind, shape):
    (data, weights), x = random_weights(kind, *shape), normal(13, shape[1])
    assert rms_error(product(x, weights, kind, data), x.astype(float) @ weights.T) < 1.2e-4


def test_a_row_has_the_same_bits_in_any_batch():
    weights, x = normal(100, 150), normal(203, 150)
    whole = product(x, weights)
    for rows in [slice(0, 1), slice(5, 12), slice(190, 203)]:
        np.testing.assert_array_equal(product(x[rows], weights), whole[rows])


@pytest.mark.parametrize("size", [1e-25, 1e-19, 1, 3e18, 1e30])
def test_the_largest_sums_do_not_overflow(size):
    """Parallel spans reach the bound on a sum, and a few equal values that on an integer."""
    spans = np.tri(SPAN)[[0, 1, 3, 7, 8, 9, 63, 126, 127]]
    spans = np.r_[spans, -spans, spans * (-1) ** np.arange(SPAN), normal(4, SPAN)]
    lengths = np.linalg.norm(spans, axis=1)
    for actual in product(spans * size, spans), product(spans, spans * size):
        assert (abs(actual / size - spans @ spans.T) / np.outer(lengths, lengths)).max() < 3e-4


def test_an_outlier_coarsens_only_its_own_span():
    weights, x = normal(40, 3 * SPAN), normal(9, 3 * SPAN)
    weights[:, :SPAN], x[:, 5] = 0, 1e6
    x[:, SPAN : 2 * SPAN], weights[:, SPAN + 5] = 0, 1e6
    assert rms_error(product(x, weights), x.astype(float) @ weights.T) < 1.2e-4


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_zeros_give_zeros_and_what_is_not_finite_spoils_only_its_row(bad):
    weights, x = normal(40, 200), normal(9, 200)
    weights[3] = x[4] = 0
    expected = product(x, weights)
    assert not expected[4].any()
    assert not expected[:, 3].any()
    weights[17, 199] = x[2, 0] = bad
    expected[2] = expected[:, 17] = np.nan
    np.testing.assert_array_equal(product(x, weights), expected)


@pytest.mark.parametrize(
    ("rows", "dim", "heads", "kv_heads"),
    [
        (1, 8, 1, 1),
        (17, 6, 4, 2),
        (130, 72, 2, 2),
        (385, 16, 1, 1),
        (100, 128, 1, 1),
        (1030, 4, 5, 1),
    ],
)
def test_attention_is_close_to_exact(rows, dim, heads, kv_heads):
    inputs = [normal(rows, n * dim, seed=i) for i, n in enumerate([heads, kv_heads, kv_heads])]
    assert rms_error(attention(*inputs, dim), exact_attention(*inputs, dim)) < 4e-4


def test_a_sequence_has_the_same_bits_in_any_batch():
    inputs = [normal(240, 32, seed=i) for i in range(3)]
    whole = attention(*inputs, 16, [3, 200, 1, 36])
    for rows in [slice(0, 3), slice(3, 203), slice(204, 240)]:
        np.testing.assert_array_equal(attention(*(x[rows] for x in inputs), 16), whole[rows])


def test_even_weights_on_equal_values_do_not_overflow():
    value = np.tile(np.float32([1, -1, 1e-20, 1e20]), (400, 1))
    np.testing.assert_allclose(attention(0 * value, normal(400, 4), value, 4), value, rtol=5e-4)


@pytest.mark.parametrize("scale", [1e3, 1e30])
def test_a_score_far_above_the_others_takes_all_the_weight(scale):
    query, key, value = (normal(400, 4, seed=i) for i in range(3))
    query[:], key[:] = np.eye(4)[np.arange(400) % 4], -abs(key) - 1
    key[[0, 127, 384, 399], range(4)] = 1
    expected = value[[0, 127, 384, 399] * 100]
    np.testing.assert_allclose(attention(query, key, value, 4, scale=scale), expected, atol=1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("which", "spoiled"), [(0, np.s_[7, :8]), (1, np.s_[:20, :8]), (2, np.s_[:20, 3])]
)
def test_what_is_not_finite_spoils_only_what_depends_on_it(which, spoiled, bad):
    inputs = [normal(30, 16, seed=i) for i in range(3)]
    expected = attention(*inputs, 8, [20, 10])
    inputs[which][7, 3], expected[spoiled] = bad, np.nan
    np.testing.assert_array_equal(attention(*inputs, 8, [20, 10]), expected)


def test_other_uses_of_int16_are_refused():
    cpu, data, x = _native.Cpu(ISAS[0], 1), np.zeros(2 * 32 * 32, np.uint8), buffer(normal(2, 32))
    matrix, wide = packed(cpu, "F16", data, (32, 32)), buffer(normal(2, 129))

    def linear(*matrices):
        projections = [_native.Projection(each, NONE) for each in matrices]
        return _native.LinearOp(x, None, projections, None, None, [x] * len(matrices))

    for op, reason in [
        (_native.EmbedOp(matrix, _native.Lookup.token, x, None), "no int16"),
        (_native.HeadLinearOp(x, [matrix], x), "no int16"),
        (linear(_native.Matrix(data, "F16", 32, 32, packed=False, int16=True)), "must be packed"),
        (linear(matrix, _native.Matrix(data, "F16", 32, 32, packed=False)), "no others"),
        (_native.Int16AttentionOp(wide, wide, wide, 129, 1, wide), "head size"),
        (_native.Int16AttentionOp(x, x, x, 12, 1, x), "wrong shape"),
    ]:
        with pytest.raises(ValueError, match=reason):
            run_op(cpu, op, [0, 0])
    with pytest.raises(ValueError, match="only floats"):
        _native.packed_bytes("Q8_0", 32, 32, int16=True)


def layer(kinds, width=160, head_dim=32):
    """A trace with each fusion, and its six matrices, which have these types."""

    def matrix(i):
        data, values = random_weights(kinds[i], 6 * width, width)
        whole = Tensor(str(i), WEIGHT_TYPES[kinds[i]], values.shape, lambda: data)
        return whole.rows(i * width, (i + 1) * width)

    g, matrices = Graph(), [matrix(i) for i in range(6)]
    weight, bias = (Tensor.of(normal(width, seed=i) / width**0.5) for i in range(2))
    q, k, v, out, gate, up = (Projection(each, bias) for each in matrices)
    x = g.input(width)
    y = g.layer_norm(x, weight, bias, 1e-5)
    heads = (g.linear(y, each) for each in (q, k, v))
    x = x + g.linear(g.attention(*heads, head_dim, causal=False), out)
    y = g.activation(g.rms_norm(x, weight, 1e-5), "gelu")
    return g.finish(g.gate(g.linear(y, gate), g.linear(y, up), "gelu")), matrices


@pytest.mark.parametrize("kinds", [["BF16"] * 6, ["F16"] * 5 + ["F32"]])
def test_a_layer_is_close_to_float32_and_ignores_mmap(kinds):
    (trace, _), x = layer(kinds), normal(50, 160)
    actual = CpuFunction(trace, 64, cpu=1, int16=True)(x)
    assert 1e-5 < rms_error(actual, CpuFunction(trace, 64, cpu=1)(x)) < 5e-4
    np.testing.assert_array_equal(CpuFunction(trace, 50, cpu=2, mmap=True, int16=True)(x), actual)


def test_float32_files_and_what_int16_cannot_take_keep_their_arithmetic():
    assert plan_int16(fuse(layer(["F32"] * 6)[0])) == FLOAT32
    trace, matrices = layer(["F16", "Q8_0", "F16", "F32", "BF16", "F16"], head_dim=160)
    assert plan_int16(fuse(trace)) == (set(matrices[3:]), set())
