"""Soft caps, sinks, lookahead, scans and each kind of expert, on every back end."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.torch.test_models import need_the_interpreter
from tests.graph.thread_ranks import ThreadRanks
from tests.graph.varied_model import EXPECTED, INPUTS, LIMITS, SCAN, TOKENS, check, row, run, traced
from tests.support.kernels import ISAS
from tests.support.tape import use_tapes
from treadle.backends.cpu import CpuBackend
from treadle.backends.cpu.smoothing import smooth_keys
from treadle.backends.split import SplitBackend, count_layers, split_trace
from treadle.backends.torch.backend import TorchBackend
from treadle.backends.torch.settings import TorchSettings
from treadle.errors import ModelError
from treadle.graph import ClampedSwiglu, Expert, Graph, Rows, fuse, ops
from treadle.graph.passes import narrow_to_logit_rows
from treadle.graph.sharding import shard
from treadle.options.loading import KvTypes
from treadle.scheduling import Batch
from treadle.weights import Tensor

F32 = KvTypes("f32", "f32")
SETTINGS, TRACE = TorchSettings(kv_types=F32), fuse(traced())


def native(trace=TRACE, threads=1):
    return CpuBackend(trace, LIMITS, threads=threads, kv_types=F32, mmap=False)


def on_torch(trace=TRACE, **settings):
    return TorchBackend(trace, LIMITS, replace(SETTINGS, **settings))


def test_the_native_bits_are_the_same_in_any_batch_with_drafts_and_unfused(monkeypatch):
    whole = run(native(), 21, together=False)
    check(whole)
    np.testing.assert_array_equal(run(native(narrow_to_logit_rows(traced())), 7), whole)
    for isa in ISAS:
        monkeypatch.setenv("TREADLE_ISA", isa)
        for chunk, drafts in ((1, ()), (1, (3, 4)), (4, (5,))):
            np.testing.assert_array_equal(run(native(threads=2), chunk, drafts=drafts), whole)


@pytest.mark.parametrize("counts", [(0, 0), (1, 0), (0, 2), (5, 1)])
def test_last_layers_that_store_nothing_run_only_the_wanted_rows(counts):
    backend, whole = native(), run(native(), 21)
    rows = [op.outputs[0].rows for op in backend.trace.ops if isinstance(op, ops.Attention)]
    assert rows == [Rows.TOKENS, Rows.LOGITS]
    batch = Batch(tuple(row(i, 0, TOKENS[i][:14], count) for i, count in enumerate(counts)))
    backend.forward(batch, INPUTS, lambda: False)
    wanted = np.r_[14 - counts[0] : 14, 35 - counts[1] : 35]
    np.testing.assert_array_equal(backend.logits(range(sum(counts))), whole[wanted])


@pytest.mark.parametrize(("chunk", "drafts"), [(1, ()), (4, (3, 4))])
def test_plain_torch_kernels(chunk, drafts):
    check(run(on_torch(), chunk, drafts=drafts))


def test_a_narrow_dtype_stays_the_models_own():
    logits = run(on_torch(dtype="f16"), 1)
    assert np.median(np.abs(logits - run(native(), 21))) < 0.01  # a route may tip


def test_graphs_replay(monkeypatch):
    tapes = use_tapes(monkeypatch)
    check(run(on_torch(decode_graphs=True, decode_padding=2), 1))
    assert sum(tape.replays for tape in tapes) > 10


@pytest.mark.extended
def test_triton_kernels():
    need_the_interpreter()
    backend, tokens = on_torch(kernels="fused"), TOKENS[1]
    for start, end, drafts in ((0, 2, [3]), (2, 3, [])):  # few, as the interpreter is slow
        step = row(1, start, tokens[start:end] + drafts, drafts=len(drafts))
        backend.forward(Batch((step,)), {}, lambda: False)
        logits = backend.logits(range(end - start))
        np.testing.assert_allclose(logits, EXPECTED[1][start:end], atol=1e-4)


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_a_split_may_follow_any_layer(layers):
    first, second = split_trace(TRACE, layers)
    assert (count_layers(first), count_layers(second)) == (layers, 4 - layers)
    check(run(SplitBackend(on_torch(first), native(second)), 5))


@pytest.mark.parametrize(("ranks", "heads"), [(2, [3, 3]), (3, [3, 6, 3])])
def test_ranks_keep_the_heads_of_their_own_groups(ranks, heads):
    shards = [shard(TRACE, rank, ranks) for rank in range(ranks)]
    check(run(ThreadRanks(shards, LIMITS, SETTINGS), 5))
    scans = [op for each in shards for op in each.ops if isinstance(op, ops.Scan)]
    assert [op.heads.heads for op in scans] == heads


def test_a_gelu_gate_is_one_product():
    assert [op.gate for op in TRACE.ops if isinstance(op, ops.Linear) and op.gate] == ["gelu_tanh"]


@pytest.mark.parametrize("kept", ["soft_cap", "sinks"])
def test_keys_are_not_shifted_under_a_soft_cap_or_sinks(kept):
    def smoothing(kv_types, **changes):
        g, hidden = Graph(), np.random.default_rng(0).normal(size=(16, 16))
        x = g.embed(Tensor.of(hidden))
        y = g.linear(x, ops.Projection(Tensor.of(hidden), Tensor.of(np.full(16, 50.0))))
        return [*smooth_keys(g.finish(g.attention(y, y, x, 8, **changes)), kv_types).values()]

    option = {kept: {"soft_cap": 5.0, "sinks": Tensor.of(np.ones(2))}[kept]}
    assert smoothing(F32)[0].offset.min() > 40
    assert not smoothing(F32, **option)
    [(offset, scale)] = smoothing(KvTypes("q8_0", "f32"), **option)
    assert not offset.any()
    assert scale is not None


@pytest.mark.parametrize("make", [native, on_torch])
def test_a_step_may_not_end_among_tokens_that_see_each_other(make):
    with pytest.raises(ValueError, match="ends among tokens that see each other"):
        make().forward(Batch((row(0, 0, TOKENS[0][:5]),)), INPUTS, lambda: False)


def test_what_does_not_fit_is_refused_while_tracing():
    g, three, square = Graph(), Tensor.of(np.ones(3), "three"), Tensor.of(np.ones((8, 8)), "square")
    x, ungated = g.input(8), Expert(None, square, square)
    for reason, record in {
        r"three has shape \[3\], not \[2\]": lambda: g.attention(x, x, x, 4, sinks=three),
        "must be positive": lambda: g.attention(x, x, x, 4, soft_cap=-1),
        "need causal": lambda: g.attention(x, x, x, 4, soft_cap=1, causal=False),
        "has no row 8": lambda: g.embed(square, supplied_as=8),
        "periods of 0": lambda: g.position_scale(0.1, 0),
        "nothing lies between": lambda: g.clamp(x, 1, 0),
        "does not fit 2 groups": lambda: g.rms_norm(x, three, 1e-6, groups=2),
        "needs gates": lambda: g.experts(x, x, [ungated], ClampedSwiglu(7, 1)),
        "or none has": lambda: g.experts(x, x, [ungated, Expert(square, square, square)]),
        r"not \[8\]": lambda: g.experts(x, x, [ungated._replace(up_bias=three)]),
        "do not fit ScanHeads": lambda: g.selective_scan(x, x, SCAN, three, three, three),
    }.items():
        with pytest.raises(ModelError, match=reason):
            record()
