import numpy as np
import pytest

import treadle
from tests.support.commands import user
from tests.support.engines import engine_of
from tests.support.families import tiny_model
from tests.support.features import OPTIONS, cold, essence, ids
from treadle.backends.cpu import CpuBackend
from treadle.engine.loading import drafting
from treadle.engine.speculation.speculator import LONGEST_DRAFT
from treadle.options.loading import LoadOptions
from treadle.scheduling import Batch, Limits, Row

LONG = OPTIONS | {"max_new_tokens": 150}


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"temperature": 1, "repetition_penalty": 1.2, "top_p": 0.9}]
)
@pytest.mark.parametrize("same_weights", [True, False])
def test_a_draft_model_changes_nothing_and_drafts_follow_its_luck(
    folder, small, sampling, same_weights
):
    kind = folder.name.rstrip("0123456789")
    model = treadle.load(folder, speculate=small(kind, seed=0 if same_weights else 1))
    out, stats = model.generate(ids(30), **LONG | sampling), model.stats()
    lone = cold(folder)
    assert essence(out) == essence(lone.generate(ids(30), **LONG | sampling))
    if same_weights:
        assert stats.accepted_tokens > max(115, 0.95 * stats.drafted_tokens)  # look-ups can miss
        assert stats.steps < 35
    else:
        assert 0 < stats.drafted_tokens - stats.accepted_tokens < 100
    # No rejected draft has reached the cache or a state.
    longer = ids(30) + out.token_ids + [30]
    again = model.generate(longer, **OPTIONS)
    unfed = LONGEST_DRAFT if stats.state_slots else 0  # a state has not seen the last drafts
    assert again.cached_tokens >= len(longer) - 2 - unfed
    assert essence(again) == essence(lone.generate(longer, **OPTIONS))


def test_n_grams_speed_through_a_copy(smol):
    text = "The weaver sat at the loom from dawn until dusk, and the cloth grew by a yard each day."
    messages = [
        user(f"Repeat this sentence exactly: {text}"),
        {"role": "assistant", "content": text},
    ] * 2
    model = treadle.load(smol, "q8_0", speculate="ngram")
    out = model.chat(messages[:-1], temperature=0, max_new_tokens=40, logprobs=0)
    assert out.text == text
    assert essence(out) == essence(
        cold(smol, quantize="q8_0").chat(messages[:-1], temperature=0, logprobs=0)
    )
    assert model.stats().steps < len(out.token_ids) / 2


def test_a_reply_ends_in_the_middle_of_a_draft(small):
    whole = cold(small("llama")).generate(ids(30), **LONG)
    model = treadle.load(small("llama"), speculate=small("llama"))
    for length in range(20, 28):
        ending = LONG | {"ignore_eos": False, "eos_token_ids": [whole.token_ids[length]]}
        end = whole.token_ids.index(whole.token_ids[length]) + 1
        assert [d.token_id for d in model.stream(ids(30), **ending)] == whole.token_ids[:end]
        assert (
            model.generate(ids(30), **LONG | {"max_new_tokens": length}).token_ids
            == whole.token_ids[:length]
        )


def test_a_full_batch_drafts_nothing(small):
    model = treadle.load(small("llama"), speculate=small("llama"), prefix_cache=False)
    model.generate_batch([ids(5, seed) for seed in range(9)], **OPTIONS)
    assert model.stats().drafted_tokens == 0


def test_a_draft_model_with_another_vocabulary_is_refused(small, smol):
    with pytest.raises(treadle.ModelError, match="vocabulary"):
        treadle.load(small("llama"), speculate=smol)


@pytest.mark.parametrize("speculate", ["auto", "ngram", None, "none"])
def test_each_spelling_drafts_or_not(tiny, speculate):
    with treadle.load(tiny.folder, threads=1, speculate=speculate) as model:
        model.generate([50] * 9, logit_bias={50: 99}, max_new_tokens=20)
        assert (model.stats().accepted_tokens > 0) == (speculate in ("auto", "ngram"))


def test_a_draft_models_cache_keeps_salts_apart(small, computed):
    with treadle.load(small("llama"), threads=1, speculate=small("llama")) as model:
        counts = []
        for salt in ("a", "a", "b"):
            computed.clear()
            model.generate(ids(64), cache_salt=salt, **OPTIONS)
            counts.append(sum(row.start == 0 for row in computed))
    assert counts == [2, 0, 2]  # each model reads the prompt, or neither does


def test_a_draft_model_is_quantised_and_its_head_is_cut(tiny, monkeypatch):
    monkeypatch.setattr(drafting, "_WORTH_QUANTIZING", 0)
    monkeypatch.setattr(drafting, "_LEAST_HEAD", 200)
    options = LONG | {"repetition_penalty": 1.1, "logit_bias": {30: 1, 250: 1}, "temperature": 0}
    with treadle.load(tiny.folder, threads=1, speculate=tiny.folder) as model:
        out, stats = model.generate(ids(30), **options), model.stats()
        trace = engine_of(model).speculator.proposers[-1]._backend.trace
    assert essence(out) == essence(cold(tiny.folder, threads=1).generate(ids(30), **options))
    assert trace.result.width == 200
    assert "Q4_0" in {matrix.type.name for matrix in trace.matrices()}
    assert stats.accepted_tokens > 10


def test_a_cut_head_gives_the_first_logits(tmp_path):
    tiny_model(tmp_path, "gemma2", num_key_value_heads=2)  # whose logits have a soft cap
    with cold(tmp_path, threads=1) as model:
        expected, trace = model.logits([5, 6, 7]), drafting.cut_head(model.trace, 96)
    limits, kv_types = Limits(pages=2), LoadOptions.kv_type
    backend = CpuBackend(trace, limits, threads=1, kv_types=kv_types, mmap=False)
    backend.forward(Batch((Row(0, [5, 6, 7], 0, ((1,),), 3),)), {}, lambda: False)
    np.testing.assert_array_equal(backend.logits(range(3)), expected[:, :96])


def test_a_proposer_that_fails_changes_no_reply_and_is_logged_once(tiny, monkeypatch, caplog):
    def fail(self, drafts):
        raise RuntimeError("out of order")

    options = {"max_new_tokens": 24, "temperature": 0, "ignore_eos": True}
    with treadle.load(tiny.folder, threads=1, speculate="ngram") as model:
        expected = model.generate([5, 6, 7] * 4, **options).token_ids
        monkeypatch.setattr("treadle.engine.speculation.lookup.LookupProposer.propose", fail)
        assert model.generate([5, 6, 7] * 4, **options).token_ids == expected
    assert [str(record.exc_info[1]) for record in caplog.records] == ["out of order"]
