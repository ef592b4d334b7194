"""A model that mixes windowed and full layers holds only what each needs, with the same bits."""

import ctypes
import itertools
import mmap
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import treadle
from tests.support.engines import engine_of, pool_memory_of
from tests.support.families import tiny_model
from tests.support.features import OPTIONS, cold, essence, ids
from tests.support.qwen3_5 import tiny_qwen3_5
from treadle.engine.loading import reservations
from treadle.graph import Graph
from treadle.system import machine

KEPT = Path(__file__).parent / "kept"
WINDOW, PAGE, MIB = 12, 4, 2**20
LAYER_BYTES = 2 * 2 * 16 * 2  # of a token: keys and values, 2 heads of 16, in f16
SHARED = ids(70)
# Two favoured tokens make replies repeat themselves, so that drafts are made, and some stand.
REPETITIVE = {"logit_bias": {50: 30, 60: 29}, "temperature": 1, "max_new_tokens": 60}
PROMPTS = [SHARED + ids(3, 1), ids(3, 2) * 3, SHARED + ids(9, 3), ids(2, 4), ids(150, 5)]
PER_PROMPT = [{}, REPETITIVE, {"n": 2, "max_new_tokens": 5}, REPETITIVE, REPETITIVE]
# The pool holds 60 tokens of all layers. No clock decides how prompts are chunked.
TIGHT = {"kv_cache_pages": 15, "page_size": PAGE, "admission_margin": 0, "prefill_ms": 1e6}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Five windowed layers and a full one."""
    return tiny_model(
        tmp_path_factory.mktemp("mixed"),
        "qwen2",
        num_hidden_layers=6,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=2048,
        use_sliding_window=True,
        sliding_window=WINDOW,
        layer_types=["sliding_attention"] * 2 + ["full_attention"] + ["sliding_attention"] * 3,
    )


@pytest.fixture(scope="module")
def expected(mixed):
    return [*map(essence, cold(mixed.folder).generate_batch(PROMPTS, PER_PROMPT, **OPTIONS))]


@pytest.mark.parametrize(
    "where", [{}, {"backend": "torch"}, {"backend": "torch", "gpu_layers": 2}], ids=str
)
def test_a_context_beyond_the_pools_tokens_gives_the_references_logits(mixed, where):
    tokens = ids(250)
    model = treadle.load(mixed.folder, kv_type="f32", **where, **TIGHT)
    for _ in range(2):  # the second time, on memory that the groups have traded
        model.generate_batch([ids(9, seed) for seed in range(6)], max_new_tokens=2)
        wanted = mixed.reference(torch.tensor([tokens])).logits[0]
        np.testing.assert_allclose(model.logits(tokens), wanted, atol=1e-4)


def test_kv_cache_mib_holds_what_the_layers_need(mixed):
    mib = 1.02 * (2000 + 5 * (WINDOW + 32)) * LAYER_BYTES / 2**20
    model = treadle.load(mixed.folder, kv_cache_mib=mib)
    stats = model.stats()
    assert stats.pool_mib <= mib
    assert stats.pool_pages * 16 < 400 < 2000 <= model.config.context
    wanted = cold(mixed.folder).generate(ids(1976), **OPTIONS)
    assert essence(model.generate(ids(1976), **OPTIONS)) == essence(wanted)


def resident(model):
    """The bytes of a native pool that are in memory, as the system counts them."""
    mincore, pages = ctypes.CDLL(None).mincore, 0
    for array in pool_memory_of(model):
        flags = (ctypes.c_ubyte * -(-array.nbytes // mmap.PAGESIZE))()
        assert not mincore(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes), flags)
        pages += sum(flag & 1 for flag in flags)
    return pages * mmap.PAGESIZE


@pytest.fixture
def ulimit(monkeypatch):
    """Sets the room that a ulimit leaves, in MiB, on a machine with 1,024 available."""
    monkeypatch.setattr(reservations, "_reservations", set())  # without other tests' models
    monkeypatch.setattr(machine, "physical_memory", lambda *_: 1024 * MIB)
    return lambda mib: monkeypatch.setattr(machine, "ulimit_room", lambda *_: mib and mib * MIB)


def test_a_ulimit_with_room_for_every_groups_addresses_costs_nothing(mixed, ulimit):
    limits = []
    for room in (None, 2048):
        ulimit(room)
        with treadle.load(mixed.folder, kv_cache_share=0.5) as model:
            limits.append(engine_of(model).scheduler.limits)
    assert limits[0] == limits[1]
    assert len(limits[1].groups) == 2


@pytest.mark.parametrize("where", [{}, {"backend": "torch", "gpu_layers": 2}], ids=str)
def test_a_pool_that_fits_under_a_ulimit_only_once_has_one_group(mixed, ulimit, where):
    with cold(mixed.folder, **where) as model:
        wanted = model.logits(ids(40))
    ulimit(1024)
    with treadle.load(mixed.folder, kv_cache_mib=600, max_active=2, **where) as model:
        assert model.stats().pool_mib == pytest.approx(600, abs=0.1)
        np.testing.assert_array_equal(model.logits(ids(40)), wanted)


def test_under_a_ulimit_groups_stay_where_they_give_more_context(mixed, ulimit):
    ulimit(1024)
    with treadle.load(mixed.folder, kv_cache_mib=0.5) as model:
        assert model.config.context == 2048  # one group would hold 672 tokens


@pytest.mark.parametrize("gpu_layers", [2, 3])
def test_both_sides_of_a_split_stay_within_kv_cache_mib(mixed, gpu_layers):
    model = treadle.load(mixed.folder, backend="torch", gpu_layers=gpu_layers, kv_cache_mib=4)
    budget = model.stats().pool_mib
    # A side takes most when the budget goes to the group of which it has the largest share.
    shares = {2: 2 / 5 + 1, 3: 1 + 3 / 5}[gpu_layers]
    assert 3.95 < budget * shares <= 4


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere freed pages stay until needed")
def test_resident_memory_stays_within_the_pool_as_the_groups_trade_it(mixed, monkeypatch):
    model = treadle.load(mixed.folder, kv_cache_mib=0.5, max_batch_tokens=64)

    def fill(count, length):
        model.generate_batch([ids(length, seed) for seed in range(count)], max_new_tokens=1)
        ends = 6 * 2 * 2 * mmap.PAGESIZE  # each head's first and last
        assert 0.45 * MIB < resident(model) <= 0.5 * MIB + ends

    fill(20, 40)  # mostly in the windowed layers
    fill(2, 2000)  # mostly in the full one
    with monkeypatch.context() as patch:  # the engine starts anew, on memory that is in use
        patch.setattr(treadle.Scheduler, "schedule", None)
        with pytest.raises(treadle.TreadleError):
            model.generate(ids(9))
    fill(20, 40)


def test_a_context_sizes_the_pool_by_what_the_layers_need(mixed):
    stats = treadle.load(mixed.folder, context=2048, max_active=1, max_batch_tokens=16).stats()
    assert stats.pool_pages == -(-(128 + 5 * 3) // 6)


def test_the_view_counts_the_pages_that_a_request_holds(mixed):
    model, views = treadle.load(mixed.folder, page_size=PAGE, prefix_cache=False), []
    model.session().generate(
        ids(104), max_new_tokens=2, ignore_eos=True, on_token=lambda _: views.append(model.view())
    )
    # The step at position 104 has 27 pages in the full layer, and the last 4 in five others.
    held = -(-(27 + 5 * 4) // 6)
    assert (views[-1].running[0].pages, views[-1].pool.owned) == (held, held)
    assert views[-1].pool.cells.count(views[-1].running[0].id) in (held - 1, held, held + 1)


@pytest.mark.parametrize(
    "features",
    [
        {"prefix_cache": False, "kv_cache_pages": 13, "max_batch_tokens": 6},
        {"admission": "reserve"},
        {"swap_mib": 9, "max_batch_tokens": 11},
        {"speculate": "ngram", "swap_mib": 9},
        {"speculate": ..., "page_size": 5, "kv_cache_pages": 12},
        {"cache_dir": ..., "kv_cache_pages": 22, "swap_mib": 9},
        {"cache_dir": ..., "page_size": 7, "kv_cache_pages": 14, "speculate": "ngram"},
    ],
    ids=lambda features: "+".join(features),
)
def test_features_in_a_tight_pool_equal_a_cold_run(mixed, expected, features, tmp_path):
    given = {"speculate": mixed.folder, "cache_dir": tmp_path}
    options = TIGHT | {"speculate": None}
    options |= {key: given[key] if v is ... else v for key, v in features.items()}
    for _ in range(1 + ("cache_dir" in options)):  # the second is a restart
        with treadle.load(mixed.folder, **options) as model:
            outs = model.generate_batch(PROMPTS, PER_PROMPT, **OPTIONS)
            assert [*map(essence, outs)] == expected
            stats = model.stats()
    assert stats.free_pages == stats.pool_pages
    assert (stats.cached_tokens > 0) == options.get("prefix_cache", True)
    assert (stats.accepted_tokens > 0) == ("speculate" in features)
    assert (stats.preemptions > 0) == ("admission" not in options)
    assert (stats.swaps > 0) == ("swap_mib" in options)
    assert (outs[-1].cached_tokens == 128) == ("cache_dir" in options)


def test_overlapped_steps_equal_those_that_wait(mixed):
    replies = []
    for overlap in (False, True):
        model = treadle.load(
            mixed.folder, backend="torch", kv_type="f32", overlap=overlap, swap_mib=9, **TIGHT
        )
        outs = model.generate_batch(PROMPTS, temperature=0, max_new_tokens=24, ignore_eos=True)
        replies.append([out.token_ids for out in outs])
        assert model.stats().swaps > 0
    assert replies[0] == replies[1]


def test_three_groups_beside_recurrent_states(tmp_path, monkeypatch):
    """No family has both yet, so a hybrid's attention layers are given windows."""
    attention, windows = Graph.attention, itertools.cycle([WINDOW, None, 5])
    monkeypatch.setattr(Graph, "attention", lambda *args: attention(*args, window=next(windows)))
    tiny_qwen3_5(folder := tmp_path / "model", num_hidden_layers=6)
    wanted = [*map(essence, cold(folder).generate_batch(PROMPTS, PER_PROMPT, **OPTIONS))]
    options = {"cache_dir": tmp_path, "swap_mib": 9, "speculate": "ngram", "kv_cache_pages": 30}
    with treadle.load(folder, **TIGHT | options) as model:
        assert [g.window for g in engine_of(model).scheduler.limits.groups] == [None, WINDOW, 5]
        outs = model.generate_batch(PROMPTS, PER_PROMPT, **OPTIONS)
        assert [*map(essence, outs)] == wanted
        assert model.stats().swaps > 0
        session = model.session()
        session.feed(ids(101, 9))
        session.save(tmp_path / "saved")
        reply = session.generate(**OPTIONS)

    longer = [*PROMPTS[-1], *outs[-1].token_ids, 30]  # from the state that the disk has at its end
    with treadle.load(folder, **TIGHT | options) as model:
        out = model.generate(longer, **OPTIONS)
    assert essence(out) == essence(cold(folder).generate(longer, **OPTIONS))
    assert out.cached_tokens >= len(longer) - 2

    out = cold(folder).load_session(tmp_path / "saved").generate(**OPTIONS)
    assert (essence(out), out.cached_tokens) == (essence(reply), 100)

    merged = treadle.load(folder, backend="torch", kv_type="f32", **TIGHT | {"kv_cache_pages": 30})
    assert [group.window for group in engine_of(merged).scheduler.limits.groups] == [None, WINDOW]
    native = cold(folder, kv_type="f32").logits(ids(200))
    np.testing.assert_allclose(merged.logits(ids(200)), native, atol=1e-3)


def test_the_disk_gives_the_longest_prefix_whose_window_it_has(mixed, tmp_path):
    def restarted():
        with treadle.load(mixed.folder, cache_dir=tmp_path) as model:
            out = model.generate(ids(200), **OPTIONS)
        assert essence(out) == wanted
        return out.cached_tokens

    wanted = essence(cold(mixed.folder).generate(ids(200), **OPTIONS))
    assert restarted() == 0
    for lost, hit in [((32, 64, 96), 192), ((160,), 0), ((192,), 160)]:
        for end in lost:
            next(tmp_path.glob(f"*/{end}-*.kv1")).unlink()
        assert restarted() == hit


def test_a_session_saves_only_the_window_and_opens_without_computing(mixed, tmp_path, computed):
    session = treadle.load(mixed.folder).session()
    session.feed(ids(257))
    session.save(tmp_path / "saved")
    stored = (256 + 5 * 16) * LAYER_BYTES
    assert stored < (tmp_path / "saved").stat().st_size < stored + 8000
    computed.clear()
    loaded = treadle.load(mixed.folder, kv_cache_pages=5).load_session(tmp_path / "saved")
    assert [(row.start, len(row.tokens)) for row in computed] == [(256, 1)]
    assert essence(loaded.generate(**OPTIONS)) == essence(session.generate(**OPTIONS))


def test_a_session_with_more_than_its_window_overwrites_no_other_page(mixed, tmp_path):
    session = treadle.load(mixed.folder, page_size=64).session()
    session.feed(ids(125))
    session.save(tmp_path / "saved")  # its windowed layers from token 64
    wanted = essence(session.generate(**OPTIONS))
    model = treadle.load(mixed.folder, page_size=PAGE)
    bystander = essence(model.generate(ids(9, 1), **OPTIONS))
    model.generate(ids(125)[:122], max_new_tokens=1)  # a hit whose window starts at token 108
    assert essence(model.load_session(tmp_path / "saved").generate(**OPTIONS)) == wanted
    assert essence(model.generate(ids(9, 1), **OPTIONS)) == bystander


@pytest.mark.parametrize("version", [1, 2])
def test_a_kept_session_opens(version):
    """Never make kept/ anew: it stands for users' files. Version 1 kept all layers whole."""
    model = treadle.load(KEPT / "mixed_model")
    session = model.load_session(KEPT / f"mixed_session_v{version}.bin")
    messages = [
        {"role": "user", "content": "Tell me of looms."},
        {"role": "assistant", "content": "aaaaaa"},
    ]
    assert (session.messages, len(session.token_ids)) == (messages, 41)
    wanted = cold(KEPT / "mixed_model").chat(
        [*messages, {"role": "user", "content": "And?"}], **OPTIONS
    )
    out = session.chat("And?", **OPTIONS)
    assert essence(out) == essence(wanted)
