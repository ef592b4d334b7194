"""Steps are fit for CUDA graphs: fixed buffers, no shape from data, nothing read back."""

import numpy as np
import pytest
import torch

from tests.backends.torch.test_models import need_the_interpreter
from tests.support.devices import (
    DEVICES,
    assert_same_replies,
    backend_of,
    load,
    native,
    reply_options,
)
from tests.support.features import ids
from tests.support.tape import Tape, UnfitError, use_tapes
from treadle.backends.torch import graphs
from treadle.backends.torch.inputs import padded

PROMPTS = [ids(9), ids(30, 1), ids(2, 2)]
LENGTHS = [{"max_new_tokens": count} for count in (14, 4, 9)]  # so that the batch shrinks
on_cuda = pytest.mark.parametrize("device", DEVICES[1:2])


def check_replies(model, source, prompts=PROMPTS, lengths=LENGTHS):
    models = model, native(source)
    assert_same_replies(*(m.generate_batch(prompts, lengths, **reply_options(m)) for m in models))


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: bool(x[0]),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x + torch.tensor([1.0, 2.0]),
    ],
)
def test_the_stand_in_refuses_what_a_graph_would(work):
    x = torch.ones(2)
    with pytest.raises(UnfitError):
        Tape(lambda: work(x))


@pytest.mark.parametrize("overlap", [False, True])
def test_decode_steps_replay_what_was_captured_before_any_request(folder, monkeypatch, overlap):
    tapes = use_tapes(monkeypatch)
    model = load(folder, max_active=4, warmup=True, overlap=overlap)
    assert len(tapes) == 3  # for 4, 2 and 1 sequences
    check_replies(model, folder)
    assert len(tapes) == 3
    assert all(tape.replays > 1 for tape in tapes)


def test_a_longer_context_gets_a_graph_of_its_own_on_plain_kernels(small, monkeypatch):
    tapes = use_tapes(monkeypatch)
    model = load(small("hybrid"), speculate=None)
    check_replies(model, small("hybrid"), [ids(250)], LENGTHS[:1])
    assert [tape.replays for tape in tapes] == [5, 6]


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["llama", "hybrid"])
@pytest.mark.thorough
def test_triton_kernels_replay_prefill_too(small, monkeypatch, kind):
    need_the_interpreter()
    tapes = use_tapes(monkeypatch)
    model = load(small(kind), kernels="fused", max_active=2, max_batch_tokens=8, context=64)
    check_replies(model, small(kind), [ids(3), ids(20, 1)], [{"max_new_tokens": n} for n in (6, 3)])
    shapes = backend_of(model).graphs.replays
    assert {shape.decode for shape, t in zip(shapes, tapes, strict=True) if t.replays} == {0, 1}


def test_warming_up_changes_no_page_and_no_state(small, monkeypatch):
    tapes = use_tapes(monkeypatch)
    model = load(small("hybrid"), max_active=4, kv_cache_pages=8, state_slots=3)
    model.generate(ids(70), max_new_tokens=1)
    storage = backend_of(model).caches

    def contents():
        return np.hstack(
            [storage.read_tokens(range(8), 0, 128), *map(storage.read_state, range(3))]
        )

    before = contents()
    backend_of(model).warmup()
    assert len(tapes) == 3
    np.testing.assert_array_equal(contents(), before)


@pytest.mark.parametrize("off", ["decode_graphs", "persistent_buffers"])
def test_a_switch_turns_graphs_off(small, monkeypatch, off):
    tapes = use_tapes(monkeypatch)
    check_replies(load(small("llama"), warmup=True, **{off: False}), small("llama"))
    assert not tapes


def test_the_padding_step_decides_the_sizes(small, monkeypatch):
    assert [padded(n, 16, 40) for n in (1, 2, 3, 9, 16, 17, 33)] == [1, 2, 4, 16, 16, 32, 40]
    use_tapes(monkeypatch)
    model = load(small("llama"), max_active=10, decode_padding=3, warmup=True)
    assert [shape.tokens for shape in backend_of(model).graphs.replays] == [10, 9, 8, 6, 4, 3, 2, 1]


def test_a_capture_that_fails_is_reported_and_costs_only_speed(small, monkeypatch):
    tapes = use_tapes(monkeypatch)

    def refuse_the_second(self, work):
        if len(tapes) > 1:
            raise RuntimeError("operation not permitted when stream is capturing")
        return tapes[0].replay

    monkeypatch.setattr(graphs.CudaRecorder, "record", refuse_the_second)
    with pytest.warns(UserWarning, match="decode_graphs=False.*not permitted"):
        model = load(small("hybrid"), max_active=4, warmup=True)
    check_replies(model, small("hybrid"))
    assert [tape.replays for tape in tapes] == [0, 0]


@on_cuda
@pytest.mark.filterwarnings("error:a CUDA graph")
@pytest.mark.parametrize("kernels", ["fused", "plain"])
def test_real_graphs_are_captured_in_warmup(folder, device, kernels):
    model = load(folder, device, kernels=kernels, max_active=4, max_batch_tokens=16, warmup=True)
    shapes = set(backend_of(model).graphs.replays)
    assert {shape.decode for shape in shapes} == {True, kernels == "plain"}
    check_replies(model, folder)
    assert set(backend_of(model).graphs.replays) == shapes


@on_cuda
def test_swapped_tokens_lie_in_pinned_memory_and_stats_show_the_card(small, device):
    model = load(small("llama"), device)
    assert torch.from_numpy(backend_of(model).caches.read_tokens([0], 0, 16)).is_pinned()
    stats = model.stats()
    assert stats.pool_mib < stats.device_memory_mib < stats.device_memory_total_mib
