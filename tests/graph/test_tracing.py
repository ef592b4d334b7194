"""Arithmetic, traces that are not a language model's, and what the recorder refuses."""

import numpy as np
import pytest

import treadle
from tests.support.kernels import ISAS
from treadle.backends import RowInput
from treadle.backends.cpu import CpuBackend, CpuFunction, footprint
from treadle.backends.torch.backend import TorchBackend, TorchFunction
from treadle.backends.torch.settings import TorchSettings
from treadle.config import Rope
from treadle.graph import Graph, KvCache, Projection, fuse
from treadle.options.loading import KvTypes
from treadle.scheduling import Batch, Limits, Row
from treadle.weights import Tensor

F32 = KvTypes("f32", "f32")
NORMAL = np.random.default_rng(0).standard_normal
X, Y, ONE, VECTOR = (NORMAL(shape, np.float32) for shape in [(5, 37), (5, 37), (5, 1), 37])


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y, one, v: (x + y) * (x - y) / y,
        lambda x, y, one, v: (x * 2.5 - 1) / 3 + np.float32(0.1),
        lambda x, y, one, v: 2 - 3 / x + 0.5 * -y,
        lambda x, y, one, v: (x * v + v) / v - v,
        lambda x, y, one, v: v / x - (v - y),
        lambda x, y, one, v: (one - x) / one * (y + one),
        lambda x, y, one, v: one * v + 1 / one,
    ],
)
def test_arithmetic_has_the_bits_of_numpy(formula):
    g = Graph()
    trace = g.finish(formula(g.input(37), g.input(37, "y"), g.input(1), Tensor.of(VECTOR)))
    for function in (CpuFunction(trace, 5, cpu=1), TorchFunction(trace, 5, TorchSettings())):
        *_, result = function.slices([X, Y, ONE])
        np.testing.assert_array_equal(result, formula(X, Y, ONE, VECTOR))


@pytest.mark.parametrize("isa", ISAS)
def test_tanh_keeps_its_digits_near_zero_and_saturates(isa, monkeypatch):
    monkeypatch.setenv("TREADLE_ISA", isa)
    g, sizes = Graph(), np.r_[0, np.geomspace(1e-30, 1e30, 500), np.linspace(0.01, 4, 500), np.inf]
    x = np.array([sizes, -sizes], np.float32)
    result = CpuFunction(g.finish(g.activation(g.input(len(sizes)), "tanh")), 2, cpu=1)(x)
    np.testing.assert_allclose(result, np.tanh(x.astype(float)), rtol=1e-6)


@pytest.mark.parametrize("is_native", [True, False], ids=["native", "torch"])
def test_an_encoder_has_no_cache_and_no_logits_and_keeps_its_sequences_apart(is_native):
    table, matrix = NORMAL((20, 16), np.float32), NORMAL((16, 16), np.float32) / 4
    g = Graph()
    x = g.embed(Tensor.of(table)) + g.input(16, "segment")
    for _ in range(2):
        x = x + g.attention(g.linear(x, Projection(Tensor.of(matrix))), x, x, 16, causal=False)
    trace = fuse(g.finish({"hidden": x}))
    assert not footprint(trace, F32).cache_groups

    def expected(tokens, segment):
        x = table[tokens].astype(float) + segment
        for _ in range(2):
            weights = np.exp(x @ matrix.T @ x.T / 4)
            x = x + weights / weights.sum(1, keepdims=True) @ x
        return x

    limits = Limits(pages=4, page_size=4, max_active=3, max_batch_tokens=16)
    if is_native:
        backend = CpuBackend(trace, limits, threads=1, kv_types=F32, mmap=False)
    else:
        backend = TorchBackend(trace, limits, TorchSettings(prefill_padding=8))
    texts, segment = [[3, 1, 4, 1, 5], [9], [2, 6, 5, 3, 5, 8, 9, 7, 9]], NORMAL(16) / 2

    def encode(numbers):
        rows = [Row(i, texts[i], 0, ((0, 0, 0),), len(texts[i])) for i in numbers]
        backend.forward(Batch(tuple(rows)), {2: {"segment": RowInput(rest=segment)}}, lambda: False)
        return backend.output("hidden", range(sum(row.logit_count for row in rows))).copy()

    together = encode(range(3))
    wanted = [expected(text, each) for text, each in zip(texts, (0, 0, segment), strict=True)]
    np.testing.assert_allclose(together, np.vstack(wanted), atol=2e-5)
    alone = np.vstack([encode([number]) for number in range(3)])
    np.testing.assert_allclose(alone, together, rtol=0, atol=0 if is_native else 2e-5)


def store_twice(g, x):
    g.store(cache := KvCache(1, 8), x, x)
    g.store(cache, x, x)


def attend_with_other_heads(g, x):
    g.store(cache := KvCache(1, 8), x, x)
    g.attend(g.input(12), cache)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (lambda g, x: x * g.input(4), "cannot multiply values of widths 8 and 4"),
        (lambda g, x: x - Tensor.of(np.ones(3)), "cannot subtract values of widths 8 and 3"),
        (lambda g, x: x * Tensor.of(np.ones((8, 1)), "m"), r"m, whose shape is \[8, 1\]"),
        (lambda g, x: x / None, "None, which is not a number"),
        (lambda g, x: [g.input(width, "a") for width in (1, 2)], "'a' has widths 1 and 2"),
        (lambda g, x: g.input(8, "embeddings"), "'embeddings' is taken"),
        (lambda g, x: g.rope(x, Rope(1e4, 8), 4), "RoPE of 8 features does not fit heads of 4"),
        (lambda g, x: g.attend(x, KvCache(1, 8)), "none has stored into"),
        (lambda g, x: g.store(KvCache(2, 8), x, x), r"takes widths \[16, 16\], not \[8, 8\]"),
        (lambda g, x: g.store(KvCache(1, 8), x), r"takes widths \[8, 8\], not \[8\]"),
        (lambda g, x: KvCache(1, 8, window=-1), "must be positive"),
        (store_twice, "only one layer can store"),
        (attend_with_other_heads, "queries of width 12 do not fit"),
        (lambda g, x: g.finish({}), "needs an output"),
        (lambda g, x: g.finish({"score": Graph().input(1)}), "'score'.*not a value of this graph"),
    ],
)
def test_a_mistake_is_named_as_it_is_recorded(record, message):
    g = Graph()
    with pytest.raises(treadle.ModelError, match=message):
        record(g, g.input(8))
