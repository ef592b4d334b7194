import pytest

import treadle
from tests.support.commands import user
from tests.support.features import OPTIONS, cold, essence, ids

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
        assert stats.accepted_tokens == stats.drafted_tokens > 130
        assert stats.steps < 20
    else:
        assert 0 < stats.drafted_tokens - stats.accepted_tokens < 30
    # No rejected draft has reached the cache or a state.
    longer = ids(30) + out.token_ids + [30]
    again = model.generate(longer, **OPTIONS)
    assert again.cached_tokens > 160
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
