"""The models of a process together reserve no more memory than there is."""

import asyncio
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import treadle
from tests.support.features import OPTIONS, cold, essence, ids
from tests.support.tiny import tiny_llama
from treadle.engine.loading import reservations
from treadle.server.registry import ModelRegistry
from treadle.server.settings import ServerSettings

MIB, ROOM = 2**20, 597
SMALL = {"threads": 1, "max_batch_tokens": 16}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(reservations, "_reservations", weakref.WeakSet())  # no other tests' models
    monkeypatch.setattr(treadle.system.machine, "available_memory", lambda: ROOM * MIB)


def folder_with(tmp_path_factory, context):
    """A token takes 4 KiB."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"head_dim": 128, "num_key_value_heads": 4, "max_position_embeddings": context}
    tiny_llama(folder, **sizes)
    return folder


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """No pool holds its whole context."""
    return folder_with(tmp_path_factory, 2**20)


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """Its context takes 16 MiB."""
    return folder_with(tmp_path_factory, 4096)


def pools(models):
    return [model.stats().pool_mib for model in models]


@pytest.mark.parametrize("options", [{}, {"backend": "torch", "gpu_layers": 1}], ids=str)
def test_four_models_fit_together(long, options):
    first = treadle.load(long, **SMALL)
    others = [treadle.load(long, **SMALL, **options) for _ in range(1 if options else 3)]
    assert pools([first]) == [pytest.approx(266, abs=1)]
    assert pools(others)[0] < 0.8 * 266
    assert sum(pools([first, *others])) < ROOM - 64


def test_so_do_models_that_load_at_once(long):
    with ThreadPoolExecutor(4) as threads:
        models = list(threads.map(lambda _: treadle.load(long, **SMALL), range(4)))
    assert sum(pools(models)) < ROOM - 64


@pytest.mark.parametrize("first", [{"kv_cache_mib": 400}, {"kv_cache_mib": 200, "swap_mib": 150}])
def test_a_pool_that_no_longer_fits_is_refused_with_the_reason(long, first):
    model = treadle.load(long, **first, **SMALL)
    with pytest.raises(treadle.ResourceError, match=r"[34]\d0 MiB more are kept for the other"):
        treadle.load(long, kv_cache_mib=250, **SMALL)
    model.close()
    assert treadle.load(long, kv_cache_mib=250, **SMALL).stats().pool_mib == 250


def test_a_drafts_pool_counts(long):
    model = treadle.load(long, kv_cache_mib=200, speculate=long, **SMALL)
    with pytest.raises(treadle.ResourceError, match=r"25\d MiB more are kept"):
        treadle.load(long, kv_cache_mib=300, **SMALL)
    model.close()


def test_a_model_that_is_dropped_or_fails_to_load_gives_its_share_back(long):
    alone = pools([treadle.load(long, **SMALL)])
    with pytest.raises(ZeroDivisionError) as kept_with_its_frames:
        treadle.load(long, **SMALL, progress=lambda *_: 1 / 0)
    assert pools([treadle.load(long, **SMALL)]) == alone
    del kept_with_its_frames


def test_pages_in_use_are_not_charged_twice(long):
    model = treadle.load(long, kv_cache_mib=100, **SMALL)
    before = reservations.available_memory()
    model.generate([5] * 512, max_new_tokens=1)  # the system now counts these
    assert reservations.available_memory() - before == 2 * MIB


def test_nor_is_a_pool_under_a_ulimit(long, monkeypatch):
    monkeypatch.setattr(treadle.system.machine, "ulimit_room", lambda: ROOM * MIB)
    monkeypatch.setattr(treadle.system.machine, "physical_memory", lambda: 10_000 * MIB)
    assert len({*pools([treadle.load(long, **SMALL) for _ in range(2)])}) == 1


def test_pools_give_back_what_they_have_not_used_and_grow_again(short):
    first = treadle.load(short, **SMALL)
    [alone], prompt = pools([first]), ids(70)
    first.generate(prompt, **OPTIONS)
    others = [treadle.load(short, **SMALL) for _ in range(11)]
    sizes = pools([first, *others])
    assert sum(sizes) < ROOM - 64
    assert max(sizes) < 1.1 * min(sizes)
    assert {model.config.context for model in others} == {4096}
    out = first.generate(prompt, **OPTIONS)
    assert out.cached_tokens == 69
    for model in others:
        model.close()
    assert pools([first]) == [alone]
    assert essence(out) == essence(cold(short).generate(prompt, **OPTIONS))


def test_a_large_model_can_follow_a_small_one(short, long):
    small = treadle.load(short, **SMALL)
    large = treadle.load(long, kv_cache_mib=450, **SMALL)
    assert 16 < pools([small])[0] < ROOM - sum(pools([large]))


def host(*sources, **settings):
    names = tuple(map(str, range(len(sources))))
    sources = tuple(map(str, sources))
    return ModelRegistry(
        ServerSettings(sources=sources, names=names, load_options=SMALL, **settings)
    )


def test_a_server_leaves_room_for_its_last_model(long):
    sizes = pools(served.current.model for served in host(*[long] * 4))
    assert sum(sizes) < ROOM - 64
    assert min(sizes) > (ROOM - 64) / 9


def test_watching_costs_a_model_only_what_its_next_version_needs(long):
    [served] = host(long, watch=True)
    assert 0.8 * 266 < served.current.model.stats().pool_mib < 266


@pytest.mark.parametrize(("kind", "watch"), [("long", True), ("short", False)])
def test_a_reload_keeps_the_pool_and_both_versions_fit(request, kind, watch):
    [served] = host(request.getfixturevalue(kind), watch=watch)
    first = pools([served.current.model])

    async def reload_thrice():
        for _ in range(3):
            with served.use() as old:  # as a request in flight would
                await served.reload()
                assert sum(pools([old.model, served.current.model])) < ROOM - 64
            old.close()
            assert pools([served.current.model]) == first

    asyncio.run(reload_thrice())
