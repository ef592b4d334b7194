import numpy as np
import pytest

from tests.support.kernels import ISAS
from tests.support.references import relative_error
from treadle import InputError, ops


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def plain_attention(query, key, value, scale=None, causal=True, window=None):
    tokens, heads, dim = query.shape
    key, value = (x.astype(float).repeat(heads // x.shape[1], 1) for x in (key, value))
    scores = np.einsum("qhd,khd->hqk", query, key) * (scale or dim**-0.5)
    age = np.arange(tokens)[:, None] - np.arange(tokens)
    if causal:
        scores[:, (age < 0) | (age >= (window or tokens))] = -np.inf
    return np.einsum("hqk,khd->qhd", softmax(scores), value)


def plain_route(
    logits,
    top_k,
    sigmoid=False,
    bias=0,
    groups=1,
    top_groups=1,
    ranked_by=1,
    normalize=True,
    scale=1,
):
    logits = logits.astype(float)
    scores = 1 / (1 + np.exp(-logits)) if sigmoid else softmax(logits)
    merits = (scores + bias).reshape(len(scores), groups, -1)
    ranking = np.argsort(-np.sort(merits)[..., -ranked_by:].sum(-1), kind="stable")
    np.put_along_axis(merits, ranking[:, top_groups:, None], -np.inf, 1)
    chosen = np.argsort(-merits.reshape(scores.shape), kind="stable")[:, :top_k]
    weights = np.take_along_axis(scores, chosen, 1)
    return chosen, scale * weights / (weights.sum(1, keepdims=True) if normalize else 1)


def plain_experts(x, chosen, weights, gate, up, down):
    gated, plain = (np.einsum("rw,ehw->reh", x.astype(float), m) for m in (gate, up))
    every = np.einsum("reh,eoh->reo", gated / (1 + np.exp(-gated)) * plain, down)
    return (np.take_along_axis(every, chosen[..., None], 1) * weights[..., None]).sum(1)


def heads(tokens=150, count=6, kv_count=2, dim=22):
    query, key = 2 * normal(tokens, count, dim), normal(tokens, kv_count, dim, seed=1)
    return query, key, normal(tokens, kv_count, dim, seed=2)


def mixture(rows):
    """Every row goes to expert 3, and none to expert 4."""
    chosen = np.stack([np.full(rows, 3), np.random.default_rng(0).integers(0, 3, rows)], 1)
    matrices = normal(5, 45, 270) / 16, normal(5, 45, 270, seed=1) / 16, normal(5, 37, 45) / 7
    return normal(rows, 270), chosen, normal(rows, 2), *matrices


@pytest.mark.parametrize("sizes", [(150, 6, 2, 22), (70, 5, 1, 64), (65, 3, 3, 7), (1, 2, 1, 640)])
@pytest.mark.parametrize(
    "options", [{}, {"causal": False}, {"window": 1}, {"window": 37}, {"scale": 0.05}], ids=str
)
def test_attention(sizes, options):
    arrays = heads(*sizes)
    result = ops.attention(*arrays, **options)
    assert (result.shape, result.dtype) == (arrays[0].shape, np.float32)
    assert relative_error(result, plain_attention(*arrays, **options)) < 1e-5


@pytest.mark.parametrize(("dim", "value_dim"), [(576, 512), (43, 37), (20, 20), (30, 1)])
def test_latent_attention(dim, value_dim):
    query, latent = normal(90, 5, dim), normal(90, dim)
    expected = plain_attention(query, latent[:, None], latent[:, None, :value_dim], 0.1)
    result = ops.latent_attention(query, latent, value_dim, scale=0.1)
    assert relative_error(result, expected) < 1e-5


ROUTINGS = {
    "softmax": {},
    "raw and scaled": {"normalize": False, "scale": 16},
    "groups by their best": {"groups": 6, "top_groups": 2},
    "biased sigmoid": {"sigmoid": True, "bias": normal(42) / 3},
    "groups by their best two, all below zero": {
        "sigmoid": True,
        "bias": normal(42) / 3 - 5,
        "groups": 7,
        "top_groups": 3,
        "ranked_by": 2,
        "scale": 2.5,
    },
}


@pytest.mark.parametrize("name", ROUTINGS)
def test_routing(name):
    logits = normal(60, 42)
    chosen, weights = ops.route(logits, 5, **ROUTINGS[name])
    expected = plain_route(logits, 5, **ROUTINGS[name])
    np.testing.assert_array_equal(chosen, expected[0])
    np.testing.assert_allclose(weights, expected[1], rtol=1e-5)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_ties_go_to_the_lower_index(sigmoid):
    logits = np.zeros((2, 40))
    logits[1, [39, 22, 17, 5]] = 1
    assert ops.route(logits, 3, sigmoid=sigmoid)[0].tolist() == [[0, 1, 2], [5, 17, 22]]
    chosen, _ = ops.route(logits, 3, sigmoid=sigmoid, groups=4, top_groups=2)
    assert chosen.tolist() == [[0, 1, 2], [5, 17, 0]]


@pytest.mark.parametrize("rows", [1, 5, 192, 193, 450])
def test_experts_however_many_rows_each_gets(rows):
    arrays = mixture(rows)
    assert relative_error(ops.experts(*arrays), plain_experts(*arrays)) < 1e-5


def test_a_rows_experts_give_the_same_bits_alone():
    x, chosen, weights, *matrices = mixture(450)
    together = ops.experts(x, chosen, weights, *matrices)
    for rows in (slice(0, 1), slice(190, 195), slice(200, 450)):
        alone = ops.experts(x[rows], chosen[rows], weights[rows], *matrices)
        np.testing.assert_array_equal(alone, together[rows])


def test_every_instruction_set_and_thread_count_gives_the_same_bits(monkeypatch):
    def results(isa, threads):
        monkeypatch.setenv("TREADLE_ISA", isa)
        yield ops.attention(*heads(), window=70, threads=threads)
        yield ops.attention(*heads(), causal=False, threads=threads)
        yield ops.latent_attention(normal(90, 5, 43), normal(90, 43), 37, scale=1, threads=threads)
        yield ops.experts(*mixture(200), threads=threads)
        for options in ROUTINGS.values():
            yield from ops.route(normal(60, 42), 5, **options, threads=threads)

    expected = list(results(ISAS[0], 1))
    for isa in ISAS:
        for result, wanted in zip(results(isa, 3), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


def test_lists_other_types_and_strided_arrays_are_taken():
    query, key, value = heads()
    result = ops.attention(query.tolist(), np.asfortranarray(key), value.astype(float))
    np.testing.assert_array_equal(result, ops.attention(query, key, value))


Q, K, V = heads(4)
X, CHOSEN, WEIGHTS, GATE, UP, DOWN = mixture(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.attention(Q[0], K, V), r"query has shape \[6, 22\].*\[tokens, heads, dim\]"),
        (lambda: ops.attention(Q, K[:3], V), r"key has shape \[3, 2, 22\].*tokens=4"),
        (lambda: ops.attention(Q, K, V[:, :1]), r"value has shape .*kv_heads=2"),
        (lambda: ops.attention(Q[:0], K, V), "query is empty"),
        (lambda: ops.attention(Q[:, :5], K, V), "5 query heads cannot share 2"),
        (lambda: ops.attention(Q, K * np.nan, V), "key holds a NaN"),
        (lambda: ops.attention(Q.astype(float) * 1e300, K, V), "too large for float32"),
        (lambda: ops.attention("text", K, V), "query must hold real numbers"),
        (lambda: ops.attention([[1], [1, 2]], K, V), "query is not an array"),
        (lambda: ops.attention(Q, K, V, window=0), "window must be an integer"),
        (lambda: ops.attention(Q, K, V, window=2, causal=False), "window needs causal"),
        (lambda: ops.attention(Q, K, V, causal="no"), "causal must be True or False"),
        (lambda: ops.attention(Q, K, V, scale=np.nan), "scale must be a number"),
        (lambda: ops.attention(Q, K, V, threads=0), "threads must be an integer"),
        (lambda: ops.attention(*heads(1, 1, 1, 641)), "641; the limit is 640"),
        (lambda: ops.latent_attention(Q, K[:, 0], 23, scale=1), "value_dim .* 1 to 22, not 23"),
        (lambda: ops.route(X, 271), "top_k .* 1 to 270, not 271"),
        (lambda: ops.route(X, 2, groups=4), "270 experts do not make 4 equal groups"),
        (lambda: ops.route(X, 4, groups=90, top_groups=1), "top_k .* 1 to 3, not 4"),
        (lambda: ops.route(X, 2, groups=90, ranked_by=4), "ranked_by .* 1 to 3, not 4"),
        (lambda: ops.route(X, 2, bias=[1, 2]), r"bias has shape \[2\].*experts=270"),
        (lambda: ops.route(normal(1, 4097), 2), "experts .* 4096, not 4097"),
        (lambda: ops.experts(X, CHOSEN + 2, WEIGHTS, GATE, UP, DOWN), "holds 5.* 0 to 4"),
        (lambda: ops.experts(X, CHOSEN / 2, WEIGHTS, GATE, UP, DOWN), r"holds 1\.5"),
        (lambda: ops.experts(X, CHOSEN, WEIGHTS[:, :1], GATE, UP, DOWN), "weights .*top_k=2"),
        (lambda: ops.experts(X, CHOSEN, WEIGHTS, GATE, UP, UP), "down .*hidden=45"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
