"""Shared caches, cache groups, arithmetic, named inputs and named outputs, on every back end."""

from dataclasses import replace

import numpy as np
import psutil
import pytest

from tests.backends.torch.test_models import need_the_interpreter
from tests.graph.shared_model import (
    EXPECTED,
    LIMITS,
    OUTPUTS,
    PAGE,
    TOKENS,
    WINDOW,
    check,
    fused,
    run,
    traced,
)
from tests.graph.thread_ranks import ThreadRanks
from tests.support.tape import use_tapes
from treadle.backends import Footprint
from treadle.backends.cpu import CpuBackend, footprint
from treadle.backends.split import SplitBackend, split_trace
from treadle.backends.torch import memory
from treadle.backends.torch.backend import TorchBackend
from treadle.backends.torch.settings import TorchSettings
from treadle.graph import Rows, ops
from treadle.graph.passes import narrow_to_logit_rows
from treadle.graph.sharding import shard
from treadle.options.loading import KvTypes
from treadle.scheduling import Batch, CacheGroup, Row

F32, Q8 = KvTypes("f32", "f32"), KvTypes("q8_0", "f32")
SETTINGS = TorchSettings(kv_types=F32)


def native(trace=None, kv_types=F32, threads=1, limits=LIMITS):
    return CpuBackend(trace or fused(), limits, threads=threads, kv_types=kv_types, mmap=False)


def on_torch(trace=None, **settings):
    return TorchBackend(trace or fused(), LIMITS, replace(SETTINGS, **settings))


def split(layers):
    first, second = split_trace(fused(), layers)
    return SplitBackend(on_torch(first), native(second))


def moving_pages(storage):
    """After each step, takes every live token out as bytes, spoils its page, and puts it back."""

    def move(requests):
        for tables, length in requests:
            for group, start in enumerate((0, max(length - WINDOW, 0)) if length else ()):
                data = storage.read_tokens(tables[group], start, length, group)
                storage.write_tokens(tables[group], start, length, np.zeros_like(data), group)
                assert not storage.read_tokens(tables[group], start, length, group).any()
                storage.write_tokens(tables[group], start, length, data, group)

    return move


@pytest.mark.parametrize("kv_types", [F32, Q8], ids=str)
def test_the_native_bits_are_the_same_in_any_batch_and_chunks(kv_types):
    whole = run(native(kv_types=kv_types), 23, together=False)
    check(whole, 1e-4 if kv_types == F32 else 2e-2)
    unfused = native(narrow_to_logit_rows(traced()), kv_types)
    others = [(native(None, kv_types, threads=2), chunk) for chunk in (1, 5, 20)]
    for backend, chunk in [*others, (unfused, 7)]:
        np.testing.assert_equal(run(backend, chunk, between=moving_pages(backend.caches)), whole)


@pytest.mark.parametrize("chunk", [1, 5])
@pytest.mark.parametrize("persistent", [False, True])
def test_plain_torch_kernels(chunk, persistent):
    backend = on_torch(persistent_buffers=persistent, device_sampling=persistent)
    check(run(backend, chunk, between=moving_pages(backend.caches)))


def test_every_layer_of_a_cache_undoes_its_smoothing_on_torch():
    check(run(on_torch(kv_types=Q8), 5), 2e-2)


def test_a_soft_cap_keeps_the_logits_in_float32():
    outputs = run(on_torch(dtype="bf16"), 23)
    check(outputs, 0.1)
    for name in ("logits", "score"):
        assert (outputs[name].view(np.uint32) & 0xFFFF).all(1).mean() > 0.9


def test_graphs_replay_with_each_steps_inputs_and_tables(monkeypatch):
    tapes = use_tapes(monkeypatch)
    backend = on_torch(decode_graphs=True, decode_padding=4)
    backend.warmup()
    check(run(backend, 1))
    assert sum(tape.replays for tape in tapes) == 23 - 5  # the image's steps have no graph


@pytest.mark.extended
@pytest.mark.parametrize(("kv_types", "bound"), [(F32, 1e-4), (Q8, 2e-2)], ids=["f32", "q8_0"])
@pytest.mark.thorough
def test_triton_kernels(kv_types, bound):
    need_the_interpreter()
    check(run(on_torch(kernels="fused", kv_types=kv_types), 11), bound)


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_a_split_may_fall_between_the_layers_of_a_cache(layers):
    backend = split(layers)
    check(run(backend, 5, between=moving_pages(backend.caches)))


@pytest.mark.parametrize(
    ("ranks", "kv_heads"), [(2, [[1, 1], [1, 1]]), (3, [[2, 1], [2, 2], [2, 1]])]
)
def test_the_layers_of_a_cache_keep_the_same_heads_on_a_rank(ranks, kv_heads):
    shards = [shard(fused(), rank, ranks) for rank in range(ranks)]
    check(run(ThreadRanks(shards, LIMITS, SETTINGS), 5))
    assert [[cache.kv_heads for cache in each.caches] for each in shards] == kv_heads


@pytest.mark.parametrize(
    "make", [native, on_torch, lambda: split(1)], ids=["native", "torch", "split"]
)
def test_copied_pages_serve_another_sequence_and_only_wanted_rows_are_computed(make):
    backend, tokens = make(), TOKENS[0]
    backend.forward(Batch((Row(0, tokens[:7], 0, ((0, 1), (1, 0)), 0),)), {}, lambda: False)
    for group, pages in enumerate([(0, 1), (1, 0)]):
        backend.caches.copy_page(pages[0], 3, PAGE, group)
        backend.caches.copy_page(pages[1], 2, 3, group)
    backend.forward(Batch((Row(0, tokens[7:12], 7, ((3, 2, 0),) * 2, 2),)), {}, lambda: False)
    for name in OUTPUTS:
        np.testing.assert_allclose(backend.output(name, range(2)), EXPECTED[name][10:12], atol=1e-4)


@pytest.mark.parametrize("first", [0, 10, 25])
def test_on_a_device_two_groups_share_one_budget_however_it_is_divided(first):
    storage, random = on_torch().caches, np.random.default_rng(0)
    counts = first, LIMITS.pages * LIMITS.page_cost - 2 * first
    written = []
    for group, count in enumerate(counts):
        data = random.integers(0, 256, count * PAGE * storage.token_bytes[group], np.uint8)
        storage.write_tokens(range(count), 0, count * PAGE, data, group)
        written.append(data)
    for pages in storage.kv:
        for tensor in pages.tensors:
            tensor[-1] = 0  # as padding does
    for group, count in enumerate(counts):
        read = storage.read_tokens(range(count), 0, count * PAGE, group)
        np.testing.assert_array_equal(read, written[group])
    [size] = {t.untyped_storage().nbytes() for pages in storage.kv for t in pages.tensors}
    assert size < (LIMITS.pool_tokens + PAGE) * sum(storage.token_bytes) * 1.02


def test_trimming_a_group_gives_its_memory_back_and_keeps_the_rest():
    pages, storage = 2**16, native(limits=replace(LIMITS, pages=2**16)).caches
    ones = np.ones(storage.read_tokens([0], 0, PAGE, 1).size * pages, np.uint8)
    storage.write_tokens(range(pages), 0, pages * PAGE, ones, 1)
    before = psutil.Process().memory_info().rss
    storage.trim(1, 101)
    if psutil.LINUX:  # elsewhere the system takes it when it needs it
        assert before - psutil.Process().memory_info().rss > 0.9 * ones.size
    assert storage.read_tokens(range(101), 0, 101 * PAGE, 1).all()


def test_a_shared_cache_counts_once_in_its_group():
    trace = fused()
    assert [op.stores for op in trace.ops if isinstance(op, ops.Attention)] == [1, 1, 0, 0]
    groups = CacheGroup(None, 2 * 2 * 16 * 4), CacheGroup(WINDOW, 2 * 2 * 8 * 4)
    assert memory.footprint(trace, SETTINGS).cache_groups == groups
    padded = CacheGroup(WINDOW, 2 * (8 + 16) * 4)  # native values fill whole vectors
    assert footprint(trace, F32).cache_groups == (groups[0], padded)

    parts = Footprint(1, 2, groups[1:], 3), Footprint(4, 1, groups, 0)
    assert Footprint.combine(parts) == Footprint(5, 3, (groups[0], CacheGroup(WINDOW, 256)), 3)
    assert Footprint.combine(parts, max) == Footprint(4, 2, groups, 3)


def test_all_that_follows_the_last_attention_runs_on_the_wanted_rows():
    every = fused().ops
    last = max(i for i, op in enumerate(every) if isinstance(op, ops.Attention))
    assert {value.rows for op in every[last + 1 :] for value in op.outputs} == {Rows.LOGITS}
