"""A Gemma holds only what its layer types need, and shared caches keep the exactness promise."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import treadle
from tests.support.features import OPTIONS, cold, essence, ids
from tests.support.gemma import FULL, SLIDING, tiny_gemma3, tiny_gemma4

TOKENS = 32_768
NARROW = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "sliding_window": 512,
    "max_position_embeddings": 131_072,
}
# The published patterns and windows, with the features that the layers need for one sequence.
SHAPES = {
    "3 1B": (tiny_gemma3, {"layer_types": [SLIDING] * 5 + [FULL]}, 16 * (5 * 512 + TOKENS)),
    "4 E2B": (
        tiny_gemma4,
        {
            "layer_types": ([SLIDING] * 4 + [FULL]) * 3,
            "num_kv_shared_layers": 10,
            "global_head_dim": 32,
        },
        4 * 16 * 512 + 32 * TOKENS,
    ),
}
SHARED = ids(70)
# Two favoured tokens make replies repeat themselves, so that drafts are made, and some stand.
REPETITIVE = {"logit_bias": {50: 30, 60: 29}, "temperature": 1, "max_new_tokens": 60}
PROMPTS = [SHARED + ids(3, 1), ids(3, 2) * 3, SHARED + ids(9, 3), ids(2, 4), ids(80, 5)]
PER_PROMPT = [{}, REPETITIVE, {"n": 2, "max_new_tokens": 5}, REPETITIVE, REPETITIVE]
TIGHT = {"kv_cache_pages": 18, "page_size": 4, "admission_margin": 0, "prefill_ms": 1e6}


@pytest.mark.parametrize("shape", SHAPES)
def test_32k_tokens_take_what_the_layer_types_need(shape, tmp_path):
    build, settings, features = SHAPES[shape]
    layers = len(settings["layer_types"])
    folder = build(tmp_path, num_hidden_layers=layers, **NARROW | settings).folder
    needed = features * 2 * 2 / 2**20  # keys and values, in f16
    with treadle.load(folder, context=TOKENS, max_active=1, threads=1) as model:
        assert needed <= model.stats().pool_mib < 1.15 * needed
        if shape == "3 1B":
            out = model.generate(ids(TOKENS - 4), max_new_tokens=4, ignore_eos=True)
            assert (len(out.token_ids), model.stats().preemptions) == (4, 0)
    with treadle.load(folder, kv_cache_mib=1.15 * needed, threads=1) as model:
        assert model.config.context >= TOKENS


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    return tiny_gemma4(tmp_path_factory.mktemp("gemma4")).folder


@pytest.fixture(scope="module")
def expected(sharing):
    with cold(sharing, threads=1) as model:
        return [*map(essence, model.generate_batch(PROMPTS, PER_PROMPT, **OPTIONS))]


@pytest.mark.parametrize(
    ("features", "counts"),
    [
        ({}, ["cached_tokens", "preemptions"]),
        ({"speculate": "ngram", "swap_mib": 9}, ["accepted_tokens", "swaps"]),
        ({"speculate": ..., "max_batch_tokens": 11}, ["accepted_tokens", "preemptions"]),
    ],
    ids=["prefix+preemption", "ngram+swap", "draft model"],
)
def test_shared_caches_give_the_bits_of_a_cold_run(sharing, expected, features, counts):
    options = TIGHT | {key: sharing if value is ... else value for key, value in features.items()}
    with treadle.load(sharing, threads=1, **options) as model:
        assert [*map(essence, model.generate_batch(PROMPTS, PER_PROMPT, **OPTIONS))] == expected
        stats = model.stats()
    assert [name for name in counts if not getattr(stats, name)] == []


def test_a_saved_session_with_shared_caches_resumes_with_the_same_bits(sharing, tmp_path):
    with treadle.load(sharing, threads=1) as model:
        session = model.session()
        session.feed(ids(101))
        session.save(tmp_path / "saved")
    with cold(sharing, threads=1, page_size=5) as model:
        wanted = essence(model.generate(ids(101), **OPTIONS))
        out = model.load_session(tmp_path / "saved").generate(**OPTIONS)
    assert (essence(out), out.cached_tokens) == (wanted, 100)


def test_the_per_layer_table_stays_in_its_file(tmp_path):
    folder = tiny_gemma4(tmp_path, vocab_size=4096, vocab_size_per_layer_input=4096).folder
    file, prompt = folder / "model.safetensors", ids(9)
    table = load_file(file)["model.embed_tokens_per_layer.weight"]
    with treadle.load(folder, threads=1) as usual, treadle.load(folder, mmap=False) as copied:
        assert copied._loader.footprint.weights - usual._loader.footprint.weights >= table.nbytes
        np.testing.assert_array_equal(usual.logits(prompt), expected := copied.logits(prompt))
        # Only a model that copied the table can outlive it.
        with file.open("r+b") as opened:
            opened.seek(file.read_bytes().index(table.tobytes()))
            opened.write(bytes(table.nbytes))
        np.testing.assert_array_equal(copied.logits(prompt), expected)
        with pytest.raises(treadle.ModelError, match=r"model\.safetensors"):
            usual.logits(prompt)
