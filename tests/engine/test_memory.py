import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import treadle
from tests.support.awq import pack_awq
from tests.support.engines import engine_of
from tests.support.tiny import tiny_llama
from treadle.engine.loading import reservations

MIB = 2**20
on_linux = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """29.6 MiB of weights, and 131,072 positions of 8 KiB: 1 GiB of cache."""
    folder = tmp_path_factory.mktemp("long")
    sizes = {
        "hidden_size": 256,
        "head_dim": 128,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
    }
    tiny_llama(folder, max_position_embeddings=131_072, intermediate_size=3584, **sizes)
    return folder


@pytest.fixture
def limit(monkeypatch):
    monkeypatch.setattr(reservations, "_reservations", weakref.WeakSet())  # no other tests' models
    return lambda mib: monkeypatch.setattr(
        treadle.system.machine, "available_memory", lambda: mib * MIB
    )


def test_the_context_is_the_trained_one_unless_memory_is_short(long_model, limit):
    limit(4000)
    assert treadle.load(long_model).config.context == 131_072
    limit(600)
    model = treadle.load(long_model)
    assert 200 < model.stats().pool_mib < 300
    assert model.config.context == model.stats().pool_pages * 16
    model.close()
    assert treadle.load(long_model, context=50_000).stats().pool_pages == 50_000 / 16


def test_kv_cache_mib_sizes_the_pool(long_model):
    assert treadle.load(long_model, kv_cache_mib=8).stats().pool_pages == 64
    assert treadle.load(long_model, kv_cache_mib=8, kv_type="f32").stats().pool_pages == 32


def test_the_pool_can_be_sized_in_pages_or_as_a_share(long_model, limit):
    limit(1100)  # of which the model leaves about 985
    assert treadle.load(long_model, kv_cache_pages=7).stats().pool_pages == 7
    assert treadle.load(long_model, kv_cache_share=0.2).stats().pool_mib == pytest.approx(
        197, abs=4
    )
    assert (
        treadle.load(long_model, kv_cache_pages=1, kv_type="q8_0").stats().pool_mib == 34 / 64 / 8
    )
    with pytest.raises(treadle.InputError, match="only one"):
        treadle.load(long_model, kv_cache_pages=7, kv_cache_mib=1)


def test_swap_is_clamped_to_half_of_what_is_left(long_model, limit):
    limit(1100)
    for asked, granted in [(100, 100), (10**6, 400)]:
        model = treadle.load(long_model, kv_cache_mib=185, swap_mib=asked)
        assert engine_of(model).scheduler.limits.swap_pages / 8 == pytest.approx(granted, rel=0.03)
        model.close()


def test_pages_and_states_share_one_budget(small):
    stats = treadle.load(small("hybrid"), kv_cache_mib=2).stats()
    assert 1.9 < stats.pool_mib <= 2
    assert min(stats.state_slots, stats.pool_pages) > 10


def test_a_windowed_model_holds_only_its_window(small):
    model = treadle.load(small("windowed"), max_batch_tokens=16, prefix_cache=False)
    model.generate([30] * 100, max_new_tokens=100, ignore_eos=True)
    assert model.stats().peak_pages == 4  # 39 tokens back, and a chunk


@pytest.mark.parametrize("options", [{"context": 131_072}, {"kv_cache_mib": 1024}])
def test_what_cannot_fit_is_refused_with_the_numbers(long_model, limit, options):
    limit(600)
    with pytest.raises(treadle.ResourceError, match=r"KV cache 1,024 for 131,072 .* 600 MiB are"):
        treadle.load(long_model, **options)


def test_weights_that_do_not_fit_stay_in_their_file(long_model, limit):
    limit(200)
    assert not treadle.load(long_model).stats().mmap
    limit(110)
    assert treadle.load(long_model).stats().mmap
    with pytest.raises(treadle.ResourceError, match=r"weights 30.* 110 MiB .*mmap"):
        treadle.load(long_model, mmap=False)


def private_mib(*steps):
    """The anonymous memory that a new process has gained after each step."""
    script = "import treadle; treadle.load\n"  # its imports come with its first use
    used = "open('/proc/self/status').read().split('RssAnon:')[1].split()[0]"
    script += "".join(f"{step}\nprint({used})\n" for step in ("", *steps))
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    start, *after = (int(kib) / 1024 for kib in output.split())
    return [mib - start for mib in after]


@on_linux
def test_the_pool_takes_memory_only_as_it_is_used_and_closing_frees_it(long_model):
    loaded, short, long, again, closed = private_mib(
        f"model = treadle.load({str(long_model)!r}, max_batch_tokens=32, prefix_cache=False)",
        "model.generate([5] * 32, max_new_tokens=1)",
        "model.generate([5] * 2080, max_new_tokens=1)",
        "model.generate([6] * 2080, max_new_tokens=1)",
        "model.close()",
    )
    assert 29 < loaded < short < 45
    assert long - short == pytest.approx(16, abs=1)
    assert again - long < 1
    assert closed < 10


@on_linux
def test_mmap_makes_no_private_copy(long_model):
    [used] = private_mib(f"model = treadle.load({str(long_model)!r}, mmap=True); model.logits([5])")
    assert used < 10


@on_linux
def test_mmap_makes_no_private_copy_of_awq_weights(tmp_path):
    tiny_llama(tmp_path / "float", hidden_size=1024, intermediate_size=4096)
    pack_awq(tmp_path / "float", tmp_path / "awq", 128)
    step = f"model = treadle.load({str(tmp_path / 'awq')!r}, mmap={{}}); model.logits([5])"
    private_mib(step.format(True))  # fills the cache
    [copied], [mapped] = private_mib(step.format(False)), private_mib(step.format(True))
    assert copied - mapped > 0.9 * treadle.describe(tmp_path / "awq").weight_bytes / MIB


@on_linux
def test_scoring_holds_one_step_of_logits(tmp_path):
    tiny_llama(tmp_path, vocab_size=50_000)  # all the logits would take 760 MiB
    loaded, scored = private_mib(
        f"model = treadle.load({str(tmp_path)!r}, max_batch_tokens=64)",
        "scores = model.score([[1]] * 8, [[5] * 500] * 8)",
    )
    assert scored - loaded < 20
