"""Requests with different adapters share steps, and share nothing that they have computed."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import treadle
from tests.support.adapters import write_adapter
from tests.support.prediction import predicting_model
from tests.support.references import random_ids, reference_logprobs
from treadle.backends.cpu import instruction_set
from treadle.system import machine

IDS = random_ids(70)
NAMES = ["a", None, "b", "a", "b", None, "a", "a"]
GREEDY = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 2}


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    merged = write_adapter(root / "a", tiny.reference, seed=1)
    write_adapter(root / "b", tiny.reference, seed=2, rank=20, skip=("gate_proj", "k_proj"))
    sources = {"a": root / "a", "b": root / "b"}

    def load(**options):
        defaults = {"threads": 1, "kv_cache_mib": 4, "adapters": sources}
        return treadle.load(tiny.folder, **defaults | options)

    return SimpleNamespace(load=load, merged=merged, **sources)


def together(model):
    prompts = [IDS[: 10 + 7 * number] for number in range(len(NAMES))]
    return prompts, model.generate_batch(prompts, [{"adapter": name} for name in NAMES], **GREEDY)


@pytest.mark.parametrize("options", [{}, {"quantize": "q4_0", "kv_type": "q8_0"}])
def test_each_request_has_the_bits_that_it_gets_alone(lora, options, monkeypatch):
    with lora.load(threads=2, max_batch_tokens=37, page_size=5, **options) as model:
        prompts, mixed = together(model)
        assert max(len(batch.rows) for batch in model._thread.engine.recent) > 3
    monkeypatch.setenv("TREADLE_ISA", treadle._native.instruction_sets()[-1])
    alone = options | {"speculate": None, "prefix_cache": False}
    with lora.load(**alone) as model, lora.load(adapters=None, **alone) as base:
        assert model.stats().kernels == instruction_set()
        for prompt, name, out in zip(prompts, NAMES, mixed, strict=True):
            own = (model if name else base).generate(prompt, adapter=name, **GREEDY)
            assert out.logprobs == own.logprobs


def test_mixed_steps_on_torch(lora):
    with lora.load(kv_type="f32") as model:
        _, expected = together(model)
    with lora.load(kv_type="f32", backend="torch", dtype="f32", max_batch_tokens=37) as model:
        for out, own in zip(together(model)[1], expected, strict=True):
            assert out.token_ids == own.token_ids
            assert out.logprobs[-1].logprob == pytest.approx(own.logprobs[-1].logprob, abs=1e-3)


def test_scores_and_logprobs(lora):
    expected = reference_logprobs(lora.merged, IDS)[np.arange(len(IDS) - 1), IDS[1:]]
    with lora.load(kv_type="f32") as model:
        model.score([IDS[:60]], [IDS[60:]])
        [scores] = model.score([IDS[:60]], [IDS[60:]], adapter="a")
        logprobs = [each.logprob for each in model.token_logprobs(IDS, adapter="a")]
    assert np.allclose(scores, expected[59:], atol=1e-3)
    assert np.allclose(logprobs, expected, atol=1e-3)


def test_caches_know_an_adapter_by_its_contents(lora, tmp_path):
    def cached(model, name):
        return model.generate(IDS, adapter=name, **GREEDY).cached_tokens

    with lora.load(cache_dir=tmp_path, adapters={"x": lora.a}) as model:
        assert [cached(model, None), cached(model, "x")] == [0, 0]
        model.add_adapter("twin", lora.a)
        assert cached(model, "twin") > 60
        before = model.digest()
        model.add_adapter("x", lora.b)
        assert model.digest() != before
        assert model.generate(IDS[:20], adapter="x", **GREEDY).cached_tokens == 0
    with lora.load(cache_dir=tmp_path) as model:
        assert cached(model, "a") > 60
        assert cached(model, "b") < 32


def test_a_session_and_its_file_keep_their_adapter(lora, tmp_path):
    with lora.load() as model:
        expected = model.logits(IDS, adapter="a")[-1]
        session = model.session(adapter="a")
        session.feed(IDS[:60])
        session.save(tmp_path / "a")
        model.session().save(tmp_path / "base")
        assert np.array_equal(session.fork().feed(IDS[60:]), expected)
        reply = model.generate(IDS[:60], adapter="a", **GREEDY)
        assert session.generate(**GREEDY).logprobs == reply.logprobs
        with pytest.raises(treadle.InputError, match="a session has one adapter"):
            session.generate(adapter="b")
        chat = model.session(adapter="b").chat("Hi", **GREEDY)
        message = {"role": "user", "content": "Hi"}
        assert chat.logprobs == model.chat([message], adapter="b", **GREEDY).logprobs
    with lora.load(adapters={"renamed": lora.a, "b": lora.b}) as model:
        for file, name, had in [("a", None, "an"), ("a", "b", "another"), ("base", "b", "no")]:
            with pytest.raises(treadle.InputError, match=f"saved with {had} adapter"):
                model.load_session(tmp_path / file, adapter=name)
        session = model.load_session(tmp_path / "a", adapter="renamed")
        assert np.array_equal(session.feed(IDS[60:]), expected)


def test_a_removed_adapter_finishes_its_replies_and_is_then_freed(lora):
    with lora.load() as model:
        expected = model.generate(IDS, adapter="a", **GREEDY).token_ids
        adapter = weakref.ref(model._adapters.find("a"))
        stream = model.stream(IDS, adapter="a", **GREEDY)
        model.remove_adapter("a")
        assert [d.token_id for d in stream if d.token_id is not None] == expected
        assert model.adapters == ("b",)
        with pytest.raises(treadle.InputError, match="no adapter 'a': the adapters are b"):
            model.generate(IDS, adapter="a")
        model.generate(IDS, adapter="b", **GREEDY)
        gc.collect()
        assert adapter() is None


def test_adapters_outlast_an_update_of_the_weights(lora, tiny):
    with lora.load() as model:
        expected = model.logits(IDS, adapter="a")
        model.update_weights(tiny.reference.state_dict())
        assert np.array_equal(model.logits(IDS, adapter="a"), expected)


def test_drafts_change_no_reply(lora, tiny):
    with lora.load(speculate=None) as plain, lora.load(speculate=tiny.folder) as drafting:
        for name in ("a", None, "b"):
            expected, found = (m.generate(IDS, adapter=name, **GREEDY) for m in (plain, drafting))
            assert found.logprobs == expected.logprobs
            assert drafting.stats().drafted_tokens


def test_a_prediction_layer_changes_no_reply(tmp_path):
    base, adapters = predicting_model(tmp_path / "base", "glm4_moe").folder, {"a": tmp_path / "a"}
    reference = AutoModelForCausalLM.from_pretrained(base)
    write_adapter(adapters["a"], reference, skip=(".mlp",))
    replies = []
    for speculate in (None, "auto"):
        with treadle.load(base, threads=1, speculate=speculate, adapters=adapters) as model:
            replies.append(model.generate(IDS, adapter="a", **GREEDY).logprobs)
            assert bool(model.stats().drafted_tokens) == bool(speculate)
    assert replies[0] == replies[1]


def test_the_pool_leaves_room_for_the_adapters_given_to_load(lora, monkeypatch):
    def pool_bytes(**options):
        with lora.load(kv_cache_mib=None, kv_cache_share=0.5, **options) as model:
            return model.stats().pool_mib * 2**20

    monkeypatch.setattr(machine, "available_memory", lambda: 2**29)
    many = {str(number): lora.b for number in range(20)}
    size = 20 * (lora.b / "adapter_model.safetensors").stat().st_size / 2  # as F16
    assert 0.3 * size < pool_bytes(adapters=None) - pool_bytes(adapters=many) < 1.5 * size


def test_an_adapter_that_does_not_fit_in_memory_changes_nothing(lora, monkeypatch):
    with lora.load(adapters={"a": lora.a}) as model:
        expected = model.logits(IDS, adapter="a")
        monkeypatch.setattr(machine, "available_memory", lambda: 1000)
        with pytest.raises(treadle.ResourceError, match="the adapter b needs"):
            model.add_adapter("a", lora.b)
        assert np.array_equal(model.logits(IDS, adapter="a"), expected)
