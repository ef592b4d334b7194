"""A short call beside a large one, counted in steps. Making way changes no reply."""

import threading

import pytest

import treadle
from tests.support.features import OPTIONS, cold, essence, ids
from tests.support.pictures import noise
from tests.support.qwen3_5 import IMAGE_PAD, tiny_qwen3_5
from treadle import QueueFullError

LONG = OPTIONS | {"max_new_tokens": 100}


def beside(model, prompts, options, short, short_options, after=20):
    """Adds the short request from inside a step. Gives the steps until its first token."""
    manager, steps, added = model.manager(), {}, threading.Event()

    def add(tokens, logits):
        if model.stats().steps >= after and not added.is_set():
            steps["added"] = model.stats().steps
            manager.add_request(short, "short", logits_processor=note, **short_options)
            added.set()

    def note(tokens, logits):
        steps.setdefault("drew", model.stats().steps)

    names = manager.add_requests(prompts, logits_processor=add, **options)
    assert added.wait(60)
    results = [manager.get_result(name, 60) for name in (*names, "short")]
    return steps["drew"] - steps["added"], results


@pytest.mark.parametrize(
    ("count", "n", "loading"),
    [
        (1, 12, {"kv_cache_pages": 10}),
        (12, 1, {"max_active": 3, "prefix_cache": False}),
        (6, 2, {"state_slots": 2, "kv_cache_pages": 12, "swap_mib": 1}),
        (1, 1, {"max_active": 1}),
        (1, 1, {"kv_cache_pages": 9, "swap_mib": 1}),
    ],
    ids=str,
)
def test_a_short_call_starts_at_once_and_no_reply_changes(count, n, loading, folder):
    prompts, options, short = [ids(30, i) for i in range(count)], LONG | {"n": n}, ids(70, 99)
    with treadle.load(folder, threads=1, context=144, **loading) as model:
        steps, results = beside(model, prompts, options, short, OPTIONS, after=60)
    assert steps <= 2
    with treadle.load(folder, threads=1, prefix_cache=False) as ample:
        expected = [*ample.generate_batch(prompts, **options), ample.generate(short, **OPTIONS)]
    assert list(map(essence, results)) == list(map(essence, expected))


@pytest.mark.parametrize(
    "loading",
    [
        {"max_active": 2, "prefix_cache": False},
        {"max_active": 3, "swap_mib": 1, "speculate": "ngram"},
        {"kv_cache_pages": 14, "state_slots": 3},
    ],
    ids=str,
)
def test_a_short_call_starts_behind_a_queue_of_separate_ones(loading, folder):
    prompts, steps = [ids(30, i) for i in range(24)], {}

    def add(tokens, logits):
        if len(tokens) == 50:
            steps["added"] = model.stats().steps
            manager.add_request(ids(20, 99), "short", logits_processor=note, **OPTIONS)

    def note(tokens, logits):
        steps.setdefault("drew", model.stats().steps)

    with treadle.load(folder, threads=1, context=144, **loading) as model:
        manager = model.manager()
        with manager.pause():
            names = [manager.add_request(prompts[0], logits_processor=add, **LONG)]
            names += [manager.add_request(prompt, **LONG) for prompt in prompts[1:]]
        results = [manager.get_result(name, 60) for name in (*names, "short")]
    assert steps["drew"] - steps["added"] <= 2
    with treadle.load(folder, threads=1, prefix_cache=False) as ample:
        expected = [*ample.generate_batch(prompts, **LONG), ample.generate(ids(20, 99), **OPTIONS)]
    assert list(map(essence, results)) == list(map(essence, expected))


def test_an_image_is_encoded_while_another_call_has_many_waiting(tmp_path):
    tiny_qwen3_5(tmp_path, vision=True)
    prompt = [20, IMAGE_PAD, 21]
    many = OPTIONS | {"n": 30, "images": [noise(64, 64)]}
    own = OPTIONS | {"images": [noise(64, 64, seed=1)]}
    with treadle.load(tmp_path, threads=1, max_active=2) as model:
        steps, results = beside(model, [prompt], many, prompt, own)
    assert steps <= 8
    with cold(tmp_path, threads=1) as alone:
        assert essence(results[-1]) == essence(alone.generate(prompt, **own))


def test_one_call_cannot_fill_the_queue_against_lone_requests(small):
    with treadle.load(small("llama"), threads=1) as model:
        manager = model.manager(max_queue_size=3)
        with manager.pause():
            manager.add_requests(["a"] * 3)
            with pytest.raises(QueueFullError, match="3 requests are waiting, and 2 more"):
                manager.add_requests(["a"] * 2)
            manager.add_request("b")
            manager.add_request("c")
            with pytest.raises(QueueFullError, match="5 requests are waiting, and 1 more"):
                manager.add_request("d")
