"""Soft caps, sinks and lookahead over histories long enough to be cut into parts and merged."""

import numpy as np
import pytest

from tests.backends.torch.test_models import need_the_interpreter
from tests.graph.varied_model import attention
from treadle.backends import LOOKAHEAD, lookahead
from treadle.backends.cpu import CpuBackend
from treadle.backends.torch.backend import TorchBackend
from treadle.backends.torch.kernels import plain
from treadle.backends.torch.settings import TorchSettings
from treadle.errors import ModelError
from treadle.graph import Graph, fuse
from treadle.options.loading import KvTypes
from treadle.scheduling import Batch, Limits, Row
from treadle.weights import Tensor

COUNT, F32 = 640, KvTypes("f32", "f32")
SPANS = [range(3, 70), range(480, 600)]  # across chunks of keys, blocks of queries and segments
LIMITS = Limits(pages=40, page_size=16, max_active=1, max_batch_tokens=COUNT)
TABLE = np.random.default_rng(0).standard_normal((COUNT, 64), np.float32) * 2
SINKS = np.array([6, -3], np.float32)
every_window = pytest.mark.parametrize("window", [None, 50])


def traced(window, looks_ahead=True):
    g = Graph()
    qkv, sinks = g.split(g.embed(Tensor.of(TABLE)), [32, 16, 16]), Tensor.of(SINKS)
    mixed = g.attention(*qkv, 16, window=window, soft_cap=4, sinks=sinks, lookahead=looks_ahead)
    return fuse(g.finish(mixed))


def native(window, threads=1, looks_ahead=True):
    trace = traced(window, looks_ahead)
    return CpuBackend(trace, LIMITS, threads=threads, kv_types=F32, mmap=False)


def step(backend, start, end):
    row = Row(0, list(range(start, end)), start, (tuple(range(39, -1, -1)),), end - start)
    backend.forward(Batch((row,)), {0: {LOOKAHEAD: lookahead(SPANS)}}, lambda: False)
    return backend.logits(range(end - start)).copy()


def check(result, window, start=0, spans=SPANS):
    qkv = np.split(TABLE.astype(float).reshape(COUNT, 4, 16), [2, 3], 1)
    expected = attention(*qkv, window or COUNT, spans, 4, SINKS)
    np.testing.assert_allclose(result, expected[start : start + len(result)], atol=2e-5)


@every_window
def test_a_native_step_has_the_same_bits_wherever_it_starts(window):
    backend = native(window, threads=2)
    whole = step(backend, 0, COUNT)
    check(whole, window)
    for start, end in ((2, 70), (500, 600), (595, 600), (599, 600), (639, 640)):
        np.testing.assert_array_equal(step(backend, start, end), whole[start:end])


@pytest.mark.parametrize(
    "option", [{"lookahead": True}, {"soft_cap": 4}, {"sinks": Tensor.of(np.ones(1, np.float32))}]
)
def test_attention_that_is_not_causal_refuses_these_options(option):
    graph = Graph()
    x = graph.input(16)
    assert graph.attention(x, x, x, 16, **option).width == 16
    with pytest.raises(ModelError, match="need causal attention"):
        graph.attention(x, x, x, 16, causal=False, **option)


def test_a_layer_without_lookahead_stays_causal():
    check(step(native(None, looks_ahead=False), 0, COUNT), None, spans=[])


@every_window
def test_plain_torch_kernels_in_parts(window, monkeypatch):
    monkeypatch.setattr(plain, "ELEMENTS", 1 << 16)
    check(step(TorchBackend(traced(window), LIMITS, TorchSettings(kv_types=F32)), 0, COUNT), window)


@pytest.mark.extended
def test_triton_counts_a_sink_once_among_its_splits():
    need_the_interpreter()
    first = TorchBackend(traced(None), LIMITS, TorchSettings(kv_types=F32))
    step(first, 0, COUNT)
    settings = TorchSettings(kv_types=F32, kernels="fused")
    fused = TorchBackend(traced(None), LIMITS, settings, caches=first.caches)
    for start, end in ((580, 602), (639, 640)):
        check(step(fused, start, end), None, start)
