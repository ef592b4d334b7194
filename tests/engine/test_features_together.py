"""Every pair of features, and all of them at once, in a tight pool, equals a cold, lone run."""

import itertools
import shutil
from functools import cache

import pytest

import treadle
from tests.support.features import OPTIONS, cold, essence, ids

FEATURES = {
    "prefix cache": {"prefix_cache": True},
    "disk cache": {"prefix_cache": True, "cache_dir": ...},
    "static": {"batching": "static"},
    "reserve": {"admission": "reserve"},
    "swap": {"swap_mib": 64},
    "prefill first": {"policy": "prefill_first"},
    "chunks": {"max_batch_tokens": 11, "prefill_ms": 0.01},
    "n-grams": {"speculate": "ngram"},
    "draft model": {"speculate": ...},
}
SETS = [pair for pair in itertools.combinations(FEATURES, 2) if pair != ("n-grams", "draft model")]
SETS += [
    tuple(name for name in FEATURES if name not in left_out)
    for left_out in itertools.product(["reserve", "swap"], ["n-grams", "draft model"])
]
THOROUGH = pytest.mark.extended, pytest.mark.thorough
SHARED = ids(37)
PROMPTS = [SHARED + ids(3, 1), ids(3, 2) * 3, SHARED + ids(2, 3), ids(2, 4)]
# Two favoured tokens make replies repeat themselves, so that drafts are made, and some stand.
REPETITIVE = {"logit_bias": {50: 30, 60: 29}, "temperature": 1, "max_new_tokens": 44}
PER_PROMPT = [{"max_new_tokens": 14}, REPETITIVE, {"n": 2, "max_new_tokens": 5}, REPETITIVE]


@cache
def expected(source, quantize):
    model = cold(source, quantize=quantize)
    return [essence(out) for out in model.generate_batch(PROMPTS, PER_PROMPT, **OPTIONS)]


def check(source, names, tmp_path, quantize=None, draft=None):
    options = {"prefix_cache": False, "kv_cache_pages": 9, "page_size": 8, "admission_margin": 0}
    options["speculate"] = None
    for name in names:
        options |= FEATURES[name]
    if "cache_dir" in options:
        options["cache_dir"] = tmp_path
    if options.get("speculate") is ...:
        options["speculate"] = draft or source
    for _ in range(2 if "cache_dir" in options else 1):  # the second is a restart
        with treadle.load(source, quantize, **options) as model:
            outs = model.generate_batch(PROMPTS, PER_PROMPT, **OPTIONS)
            assert [essence(out) for out in outs] == expected(source, quantize)
            stats = model.stats()
    shutil.rmtree(tmp_path)
    assert (stats.free_pages, stats.free_state_slots) == (9, stats.state_slots)
    # Each feature must have had something to do.
    assert stats.admission_waits > 0
    assert (stats.cached_tokens > 0) == options["prefix_cache"]
    assert (stats.accepted_tokens > 0) == bool(options["speculate"])
    assert (stats.preemptions > 0) == ("reserve" not in names) or "static" in names
    assert (stats.swaps > 0) == ("swap" in names and stats.preemptions > 0)


@pytest.mark.parametrize("names", SETS, ids="+".join)
def test_on_small_models(folder, names, tmp_path):
    check(folder, names, tmp_path)


@pytest.fixture(scope="module")
def smol_draft(smol, tmp_path_factory):
    return treadle.convert(smol, tmp_path_factory.mktemp("draft") / "draft.gguf", "q4_0")


@pytest.mark.parametrize(
    "names",
    [pytest.param(each, marks=THOROUGH) if len(each) == 2 else each for each in SETS],
    ids="+".join,
)
def test_on_smollm2(smol, smol_draft, names, tmp_path):
    check(smol, names, tmp_path, "q8_0", smol_draft)


@pytest.mark.parametrize("kv_type", ["f32", "bf16", "q8_0", ("q8_0", "f16"), "f16,q8_0"])
@pytest.mark.parametrize("page_size", [5, 16])
def test_every_kv_type_survives_copies_swaps_and_the_disk(folder, kv_type, page_size, tmp_path):
    wanted = cold(folder, kv_type=kv_type).generate_batch(PROMPTS, PER_PROMPT, **OPTIONS)
    options = {"kv_cache_pages": 80 // page_size, "swap_mib": 9, "admission_margin": 0}
    for _ in range(2):
        with treadle.load(
            folder, kv_type=kv_type, page_size=page_size, cache_dir=tmp_path, **options
        ) as model:
            outs = model.generate_batch(PROMPTS, PER_PROMPT, **OPTIONS)
        assert [*map(essence, outs)] == [*map(essence, wanted)]
    assert outs[0].cached_tokens >= 32 or model.stats().state_slots
