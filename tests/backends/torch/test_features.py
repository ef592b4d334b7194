"""Scheduling, caches and sessions on torch, whole and split, against a lone native run."""

import gc
import itertools
import weakref
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import treadle
from tests.engine.test_features_together import FEATURES, PER_PROMPT, PROMPTS, SETS
from tests.support.devices import (
    assert_same_replies,
    backend_of,
    load,
    native,
    on_every_device,
    reply_options,
)
from tests.support.engines import loader_of
from tests.support.features import BUILDERS, OPTIONS, ids
from tests.support.references import relative_error
from treadle.backends.torch import program
from treadle.backends.torch.kernels import plain

TIGHT = {"prefix_cache": False, "kv_cache_pages": 9, "page_size": 8, "admission_margin": 0}
PADDED = {"overlap": True, "decode_padding": 4, "prefill_padding": 16}
whole_and_split = pytest.mark.parametrize("layers", [None, 1], ids=["whole", "split"])


@cache
def expected(source):
    return native(source).generate_batch(PROMPTS, PER_PROMPT, **OPTIONS)


def check(source, device, names, tmp_path, **more):
    options = TIGHT | {"speculate": None} | more
    for name in names:
        options |= FEATURES[name]
    if "cache_dir" in options:
        options["cache_dir"] = tmp_path
    if options.get("speculate") is ...:
        options["speculate"] = source
    for _ in range(2 if "cache_dir" in options else 1):  # the second is a restart
        with load(source, device, **options) as model:
            outs = model.generate_batch(PROMPTS, PER_PROMPT, **reply_options(model))
            assert_same_replies(outs, expected(source))
            stats = model.stats()
    assert (stats.free_pages, stats.free_state_slots) == (9, stats.state_slots)
    assert (stats.cached_tokens > 0) == options["prefix_cache"]
    assert (stats.accepted_tokens > 0) == bool(options["speculate"])
    assert (stats.preemptions > 0) == ("reserve" not in names) or "static" in names
    assert (stats.swaps > 0) == ("swap" in names and stats.preemptions > 0)


@on_every_device
def test_features_together_with_overlap(folder, device, tmp_path):
    check(folder, device, ("prefix cache", "swap", "chunks"), tmp_path, **PADDED)


@on_every_device
def test_the_disk_cache_and_drafts_without_persistent_buffers(small, device, tmp_path):
    check(small("hybrid"), device, ("disk cache", "n-grams"), tmp_path, persistent_buffers=False)


@on_every_device
@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_features_together_on_a_split(small, kind, device, tmp_path):
    check(small(kind), device, ("prefix cache", "swap", "draft model"), tmp_path, gpu_layers=1)


@pytest.mark.extended
@pytest.mark.parametrize(("names", "kind"), [*zip(SETS, itertools.cycle(BUILDERS))], ids=str)
@pytest.mark.thorough
def test_every_pair_of_features(small, names, kind, tmp_path):
    check(small(kind), "cpu", names, tmp_path, **PADDED)


@pytest.mark.parametrize("kv_type", ["bf16", "q8_0,f16"])
def test_stored_tokens_fit_other_pages_bit_for_bit(small, kv_type):
    model, other = (load(small("llama"), kv_type=kv_type, page_size=n) for n in (16, 5))
    model.logits(ids(30))
    data = backend_of(model).caches.read_tokens([0, 1], 3, 29)
    assert len(data) == 26 * loader_of(model).footprint.per_cached_token
    assert np.count_nonzero(data) > 0.9 * len(data)
    storage, pages = backend_of(other).caches, [7, 2, 9, 4, 0, 3]
    storage.write_tokens(pages, 3, 29, data)
    np.testing.assert_array_equal(storage.read_tokens(pages, 3, 29), data)


def test_closing_frees_the_weights_and_the_pool_at_once(small, monkeypatch):
    held, upload = [], program.upload

    def noting(*arguments):
        matrix = upload(*arguments)
        held.append(weakref.ref(matrix.planes.low))
        return matrix

    monkeypatch.setattr(program, "upload", noting)
    model = load(small("hybrid"), **PADDED)
    model.generate(ids(9), **reply_options(model))
    assert held
    held += map(weakref.ref, (backend_of(model), backend_of(model).caches.states[0]))
    gc.disable()
    try:
        model.close()
        assert all(each() is None for each in held)
    finally:
        gc.enable()


@on_every_device
def test_a_model_that_is_loaded_in_inference_mode_works_outside_it(small, device):
    with torch.inference_mode():
        model = load(small("hybrid"), device, warmup=True, max_active=2, max_batch_tokens=16)
    outs = (each.generate(ids(9), **OPTIONS) for each in (model, native(small("hybrid"))))
    assert_same_replies([next(outs)], [next(outs)])


def test_a_reply_may_fill_the_context(small):
    model = load(small("llama"), context=32, **PADDED)
    out = model.generate(ids(9), **reply_options(model))
    assert_same_replies([out], [native(small("llama"), context=32).generate(ids(9), **OPTIONS)])
    assert len(out.token_ids) == 23


@on_every_device
@whole_and_split
def test_a_saved_session_resumes_here_and_is_computed_again_elsewhere(
    small, device, layers, tmp_path
):
    source, path = small("hybrid"), tmp_path / "session"
    session = load(source, device, gpu_layers=layers).session()
    session.feed(ids(70))
    session.fork().feed([31])
    session.save(path)
    wanted = native(source).generate([*ids(70), 30], **OPTIONS)
    for model, cached in [(load(source, device, gpu_layers=layers), 70), (native(source), 0)]:
        out = model.load_session(path).generate([30], **OPTIONS)
        assert_same_replies([out], [wanted])
        assert out.cached_tokens == cached


def test_back_ends_never_read_each_others_disk_cache(small, tmp_path):
    kinds = [{"backend": "native", "dtype": None}, {}, {"dtype": "bf16"}, {"gpu_layers": 1}]
    fingerprints = set()
    for is_again in (False, True):
        for kind in kinds:
            with load(small("llama"), cache_dir=tmp_path, **kind) as model:
                assert (model.generate(ids(70), max_new_tokens=1).cached_tokens > 0) == is_again
                fingerprints.add(model.fingerprint)
    assert len(fingerprints) == len(kinds)


@on_every_device
@whole_and_split
def test_an_update_equals_a_fresh_load_and_takes_over_the_pool(small, device, layers):
    def pool():
        return getattr(backend_of(model), "first", backend_of(model)).caches

    model, new = load(small("hybrid"), device, gpu_layers=layers), small("hybrid", seed=1)
    model.generate(ids(70), **OPTIONS)
    before = pool()
    model.update_weights(load_file(new / "model.safetensors"))
    out = model.generate(ids(70), **OPTIONS)
    assert_same_replies([out], [native(new).generate(ids(70), **OPTIONS)])
    assert (out.cached_tokens, pool()) == (0, before)


@pytest.mark.parametrize("layers", [0, 1, 2, 3, 4, 99])
def test_any_number_of_layers_may_be_on_the_device(small, layers):
    model = load(small("hybrid"), gpu_layers=layers)
    assert relative_error(model.logits(ids(20)), native(small("hybrid")).logits(ids(20))) < 1e-4
    stats, is_split = model.stats(), 0 < layers < model.config.num_layers
    assert stats.gpu_layers == (layers if is_split else None)
    assert stats.backend == ("torch" if layers else "native")
    if is_split:
        held = backend_of(model).first.caches
        assert len(held.kv) + len(held.states) // 2 == layers


@pytest.mark.parametrize("mmap", [False, True])
def test_both_sides_of_a_split_share_kv_cache_mib(small, mmap):
    model = load(small("hybrid"), gpu_layers=2, kv_cache_mib=2, mmap=mmap)
    assert 1.9 < model.stats().pool_mib <= 2
    assert model.stats().mmap == mmap
    assert relative_error(model.logits(ids(20)), native(small("hybrid")).logits(ids(20))) < 1e-4


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_that_fails_halfway_names_the_option_and_leaves_nothing_behind(
    small, monkeypatch, overlap
):
    calls, fail_at, attend = itertools.count(), [], plain.attend

    def failing(*arguments):
        """Recurrent layers have by now advanced their states, and this one has stored its keys."""
        if next(calls) in fail_at:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return attend(*arguments)

    monkeypatch.setattr(plain, "attend", failing)
    source = small("hybrid")
    model = load(source, overlap=overlap, max_batch_tokens=16)
    session = model.session()
    session.feed(ids(40))
    for later in (0, 3, 9):
        fail_at[:] = [next(calls) + 1 + later]
        with pytest.raises(treadle.ResourceError, match=r"ran out of memory.*max_batch_tokens"):
            session.fork().generate(ids(20, 1), **reply_options(model))
    wanted = native(source).generate(ids(40) + ids(20, 1), **OPTIONS)
    assert_same_replies([session.generate(ids(20, 1), **OPTIONS)], [wanted])
    assert model.stats().free_state_slots == model.stats().state_slots
