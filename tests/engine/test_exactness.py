"""A request's results are the same, bit for bit, whatever else is going on."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle
from tests.support.kernels import ISAS
from tests.support.references import random_ids
from tests.support.tiny import tiny_llama

PROMPTS = [random_ids(length, seed=length) for length in (140, 1, 17, 64, 65, 3, 90)]
OPTIONS = {"max_new_tokens": 40, "ignore_eos": True, "seed": 7, "top_p": 0.9, "logprobs": 2}
SETUPS = [
    {},
    {"max_batch_tokens": 1},
    {"max_batch_tokens": 13, "threads": 3},
    {"page_size": 1, "threads": 5},
    {"page_size": 7, "max_batch_tokens": 64},
    {"page_size": 256, "max_active": 2},
    {"threads": 64},
    {"mmap": True},
    {"kv_cache_mib": 0.4, "max_batch_tokens": 50},
]


def essence(out):
    return out.token_ids, out.logprobs, out.text


@pytest.fixture(scope="module", params=[(None, "f32"), ("q4_k_m", "f16")], ids=str)
def case(request, tmp_path_factory):
    """A way to load a model, and what each prompt gives alone on one thread."""
    folder = tmp_path_factory.mktemp("model")
    tiny_llama(folder, hidden_size=256, intermediate_size=288)
    quantize, kv_type = request.param

    def load(**options):
        return treadle.load(folder, quantize, kv_type=kv_type, **options)

    lone = load(threads=1)
    replies = [essence(lone.generate(prompt, **OPTIONS)) for prompt in PROMPTS]
    return load, [lone.logits(prompt) for prompt in PROMPTS], replies


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_batches_chunks_pages_and_threads_change_nothing(case, setup):
    load, logits, replies = case
    model = load(**setup)
    with ThreadPoolExecutor(len(PROMPTS) + 1) as callers:
        batch = callers.submit(model.generate_batch, PROMPTS, **OPTIONS)
        for result, expected in zip(callers.map(model.logits, PROMPTS), logits, strict=True):
            np.testing.assert_array_equal(result, expected)
    assert [essence(out) for out in batch.result()] == replies
    assert model.stats().free_pages == model.stats().pool_pages


@pytest.mark.parametrize("isa", ISAS)
def test_instruction_sets_change_nothing(case, isa, monkeypatch):
    load, logits, replies = case
    monkeypatch.setenv("TREADLE_ISA", isa)
    model = load()
    assert model.stats().kernels == isa
    np.testing.assert_array_equal(model.logits(PROMPTS[0]), logits[0])
    assert [essence(out) for out in model.generate_batch(PROMPTS, **OPTIONS)] == replies


def test_waiting_and_preemption_change_nothing(case):
    load, _, replies = case
    page_mib = load().stats().pool_mib / load().stats().pool_pages
    model = load(kv_cache_mib=13 * page_mib)
    assert [essence(out) for out in model.generate_batch(PROMPTS, **OPTIONS)] == replies
    stats = model.stats()
    assert stats.preemptions > 0
    assert stats.admission_waits > 0
    assert stats.peak_pages == stats.free_pages == 13


def test_decoding_gives_the_bits_of_prefill(case):
    load, _, replies = case
    token_ids, logprobs, _ = replies[0]
    [scores] = load().score([PROMPTS[0]], [token_ids])
    assert scores.tolist() == [entry.logprob for entry in logprobs]
