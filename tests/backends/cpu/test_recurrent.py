"""The convolution and the delta rule by themselves, against their definitions in float64."""

import numpy as np
import pytest

from tests.support.kernels import ISAS
from tests.support.references import relative_error
from treadle.backends.cpu.function import CpuFunction
from treadle.config import DeltaHeads
from treadle.graph import Graph
from treadle.weights import Tensor

TOKENS = 70


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def on_every_isa(monkeypatch, trace, *inputs):
    """The result, which must be the same on each, whatever a longer sequence left in the state."""
    results = []
    for threads, isa in enumerate(ISAS, 1):
        monkeypatch.setenv("TREADLE_ISA", isa)
        function = CpuFunction(trace, TOKENS, cpu=threads)
        results.append(function(*inputs))
        function(*(np.full((5, x.shape[1]), np.nan) for x in inputs))
        np.testing.assert_array_equal(function(*(x[:4] for x in inputs)), results[0][:4])
        np.testing.assert_array_equal(results[-1], results[0])
    return results[0]


@pytest.mark.parametrize(("channels", "taps"), [(6144, 4), (531, 4), (7, 2), (33, 7), (20, 1)])
def test_convolution(monkeypatch, channels, taps):
    x, weight = normal(0, TOKENS, channels), normal(1, channels, taps)
    g = Graph()
    trace = g.finish(g.causal_convolution(g.input(channels), Tensor.of(weight)))

    padded = np.vstack([np.zeros((taps - 1, channels)), x])
    sums = sum(padded[tap : tap + TOKENS] * weight[:, tap] for tap in range(taps))
    assert relative_error(on_every_isa(monkeypatch, trace, x), sums / (1 + np.exp(-sums))) < 1e-6


def delta_rule(qkv, a, b, heads, rate, bias):
    qkv, a, b = (x.astype(np.float64) for x in (qkv, a, b))
    width, each = heads.key_heads * heads.key_dim, np.arange(heads.value_heads)
    shared = each % heads.key_heads if heads.tiled else each * heads.key_heads // len(each)
    queries, keys, values = np.split(qkv, [width, 2 * width], axis=1)

    def unit(x):
        x = x.reshape(len(x), -1, heads.key_dim)[:, shared]
        return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)

    queries, keys = unit(queries) / heads.key_dim**0.5, unit(keys)
    values = values.reshape(len(qkv), -1, heads.value_dim)
    decays, betas = np.exp(rate * np.logaddexp(0, a + bias)), np.exp(-np.logaddexp(0, -b))
    state, outputs = np.zeros((len(each), heads.key_dim, heads.value_dim)), []
    for query, key, value, decay, beta in zip(queries, keys, values, decays, betas, strict=True):
        state *= decay[:, None, None]
        surprise = value - np.einsum("hkv,hk->hv", state, key)
        state += np.einsum("h,hk,hv->hkv", beta, key, surprise)
        outputs.append(np.einsum("hkv,hk->hv", state, query).ravel())
    return np.array(outputs)


def check_delta_rule(monkeypatch, heads, qkv, a, b, rate):
    bias = normal(3, heads.value_heads)
    g = Graph()
    inputs = [g.input(x.shape[1]) for x in (qkv, a, b)]
    trace = g.finish(g.delta_rule(*inputs, heads, Tensor.of(rate), Tensor.of(bias)))
    result = on_every_isa(monkeypatch, trace, qkv, a, b)
    assert relative_error(result, delta_rule(qkv, a, b, heads, rate, bias)) < 2e-6


@pytest.mark.parametrize(
    ("key_heads", "value_heads", "key_dim", "value_dim", "tiled"),
    [
        (2, 4, 128, 128, False),
        (2, 6, 23, 37, False),
        (2, 6, 23, 37, True),
        (3, 3, 50, 5, True),
        (1, 2, 3, 150, False),
        (1, 1, 256, 256, False),
    ],
)
def test_delta_rule(monkeypatch, key_heads, value_heads, key_dim, value_dim, tiled):
    counts = {"key_heads": key_heads, "value_heads": value_heads}
    heads = DeltaHeads(**counts, key_dim=key_dim, value_dim=value_dim, tiled=tiled)
    a, b = normal(1, 2, TOKENS, value_heads)
    rate = -np.geomspace(0.002, 1, value_heads, dtype=np.float32)
    check_delta_rule(monkeypatch, heads, normal(0, TOKENS, heads.qkv_width), a, b, rate)


def test_delta_rule_with_saturated_gates_and_vanishing_keys(monkeypatch):
    heads = DeltaHeads(key_heads=2, value_heads=4, key_dim=16, value_dim=16)
    qkv = normal(0, TOKENS, heads.qkv_width)
    qkv[::5, :64] *= 1e-4
    qkv[::7] = 0
    a, b = normal(1, 2, TOKENS, 4) * np.float32([[[1, 10, 100, 8]]])
    check_delta_rule(monkeypatch, heads, qkv, a, b, -np.float32([1e-5, 0.1, 16, 200]))
