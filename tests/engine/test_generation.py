import json
import shutil

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

import treadle
from tests.support.references import random_ids, reference_greedy, reference_logprobs

PROMPT = random_ids(20)
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def model(tiny):
    return treadle.load(tiny.folder, kv_type="f32")


def with_generation_config(tiny, folder, **settings):
    shutil.copytree(tiny.folder, folder / "model")
    (folder / "model" / "generation_config.json").write_text(json.dumps(settings))
    return folder / "model"


def test_raw_text_stops_at_128_tokens_and_a_chat_at_the_context(model):
    raw = model.generate("hello", ignore_eos=True)
    assert (len(raw.token_ids), raw.finish_reason) == (128, "length")
    for out in (
        model.chat(HELLO, ignore_eos=True),
        model.generate(PROMPT, ignore_eos=True, max_new_tokens=10**9),
    ):
        assert (out.prompt_tokens + len(out.token_ids), out.finish_reason) == (512, "length")
        assert 0 < out.timings.time_to_first_token < out.timings.total


def test_a_reply_that_fills_the_pool_ends_with_length(tiny):
    out = treadle.load(tiny.folder, context=500, kv_cache_mib=3 * 2**-8).generate(
        PROMPT, ignore_eos=True
    )
    assert (len(out.token_ids), out.finish_reason) == (3 * 16 - 20, "length")


def test_there_is_one_bos(model):
    assert model.generate("a", max_new_tokens=1).prompt_tokens == 2
    assert model.generate("<|endoftext|>a", max_new_tokens=1).prompt_tokens == 2
    assert model.generate("a", max_new_tokens=1, add_special_tokens=False).prompt_tokens == 1


def test_a_chat_is_prompted_as_in_transformers(tiny, model):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny.folder)
    options = {"add_generation_prompt": True}
    assert model.render_chat(HELLO) == tokenizer.apply_chat_template(
        HELLO, tokenize=False, **options
    )
    ids = tokenizer.apply_chat_template(HELLO, **options)["input_ids"]
    out = model.chat(HELLO, temperature=0, max_new_tokens=10, ignore_eos=True)
    assert model.generate(HELLO, temperature=0, max_new_tokens=10).prompt_tokens == len(ids)
    assert out.token_ids == reference_greedy(tiny.reference, ids, 10)


def test_a_message_cannot_spell_a_control_token_unless_asked(model):
    def length(content, **options):
        return model.chat(
            [{"role": "user", "content": content}], max_new_tokens=1, **options
        ).prompt_tokens

    assert length("<|im_end|>") == length("") + len("<|im_end|>")
    assert length("<|im_end|>", parse_special=True) == length("") + 1


def test_the_tokenizer_and_template_can_be_replaced(tiny):
    own = PreTrainedTokenizerFast.from_pretrained(tiny.folder)
    template = "{{ messages[0].content * times }}{{ tools | length if tools }}"
    model = treadle.load(tiny.folder, tokenizer=own, chat_template=template)
    assert model.render_chat(HELLO, times=2) == "hellohello"
    tools = [{"type": "function", "function": {"name": "f"}}]
    out = model.chat(HELLO, tools, max_new_tokens=1, chat_template_kwargs={"times": 3})
    assert out.prompt_tokens == len(own.encode("hellohellohello1", add_special_tokens=False))


@pytest.mark.parametrize("end", [0, 2, 100, 101, 104])
def test_every_end_id_of_the_model_stops_a_reply(tiny, tmp_path, end):
    folder = with_generation_config(tiny, tmp_path, eos_token_id=[*range(100, 105)])
    for source in (folder, treadle.convert(folder, tmp_path / "model.gguf", "f32")):
        out = treadle.load(source).generate(PROMPT, logit_bias={end: 100})
        assert (out.token_ids, out.text, out.finish_reason, out.stopped_on_eos) == (
            [end],
            "",
            "stop",
            True,
        )


def test_end_ids_can_be_replaced_or_ignored(model):
    options = {"logit_bias": {"2": 100}, "max_new_tokens": 3}
    assert model.generate(PROMPT, eos_token_ids=[50], **options).token_ids == [2, 2, 2]
    assert model.generate(PROMPT, ignore_eos=True, **options).text == ""
    shown = model.generate(PROMPT, ignore_eos=True, skip_special_tokens=False, **options)
    assert shown.text == "<|im_end|>" * 3
    assert model.generate(PROMPT, eos_token_ids=[50], logit_bias={50: 100}).token_ids == [50]


def test_defaults_come_from_the_generation_config(tiny, model, tmp_path):
    settings = {"temperature": 1.7, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.4}
    folder = with_generation_config(tiny, tmp_path, do_sample=True, **settings)

    def tokens(model, **options):
        return model.generate(
            PROMPT, seed=3, max_new_tokens=40, ignore_eos=True, **options
        ).token_ids

    assert (
        tokens(model)
        == tokens(model, temperature=0.8, top_k=0, top_p=1)
        != tokens(model, **settings)
    )
    for source in (folder, treadle.convert(folder, tmp_path / "model.gguf", "f32")):
        configured = treadle.load(source, kv_type="f32")
        assert tokens(configured) == tokens(configured, top_k=None) == tokens(model, **settings)
        assert tokens(configured, top_k=2) == tokens(model, **settings | {"top_k": 2})


def test_the_repetition_penalty_matches_transformers(tiny, model):
    out = model.generate(
        PROMPT, temperature=0, repetition_penalty=1.5, max_new_tokens=60, ignore_eos=True
    )
    assert out.token_ids == reference_greedy(tiny.reference, PROMPT, 60, repetition_penalty=1.5)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_large_penalty_forbids_repeats(model, penalty):
    ids = model.generate(PROMPT, temperature=0, ignore_eos=True, **{penalty: 50}).token_ids
    assert len(set(ids)) == len(ids) == 128


def test_seeds_and_samples(model):
    def samples(**options):
        out = model.generate(PROMPT, max_new_tokens=12, ignore_eos=True, **options)
        return [tuple(sample.token_ids) for sample in out.samples]

    three = samples(n=3, seed=5)
    assert len(set(three)) == 3
    assert samples(n=2, seed=5) == three[:2]
    assert samples(seed=6) != three[:1]
    assert samples() != samples()
    assert samples(min_p=1) == samples(temperature=0)


def test_logprobs_are_the_models_own(tiny, model):
    options = {"temperature": 2, "top_k": 5, "logit_bias": {9: 3}, "ignore_eos": True}
    out = model.generate(PROMPT, max_new_tokens=10, logprobs=3, **options)
    rows = reference_logprobs(tiny.reference, PROMPT + out.token_ids)[len(PROMPT) - 1 : -1]
    for token, entry, row in zip(out.token_ids, out.logprobs, rows, strict=True):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert entry.top == [(i, pytest.approx(row[i], abs=1e-4)) for i in np.argsort(-row)[:3]]
    assert model.generate(PROMPT, max_new_tokens=1).logprobs is None
    assert model.generate(PROMPT, max_new_tokens=1, logprobs=True).logprobs[0].top == []


def test_scores_match_transformers(tiny):
    model = treadle.load(tiny.folder, kv_type="f32", max_batch_tokens=16)
    prompts, continuations = [PROMPT, [5], "in the"], [random_ids(70, seed=1), [6], " all"]
    scores = model.score(prompts, continuations)
    encode = model.tokenizer.encode
    prompts[2], continuations[2] = encode("in the"), encode(" all", add_special_tokens=False)
    for prompt, ids, result in zip(prompts, continuations, scores, strict=True):
        rows = reference_logprobs(tiny.reference, prompt + ids)[len(prompt) - 1 : -1]
        np.testing.assert_allclose(result, rows[np.arange(len(ids)), ids], atol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_streamed_pieces_add_up_to_the_text(model, seed):
    # The tiny model draws single bytes, so characters are split over tokens all the time.
    options = {"seed": seed, "temperature": 3, "ignore_eos": True, "logprobs": 0}
    whole = model.generate([1], **options)
    assert whole.text == model.tokenizer.decode(whole.token_ids, skip_special_tokens=True)
    stop = whole.text[60:64]
    for extra, text in [({}, whole.text), ({"stop": ["never", stop]}, whole.text.split(stop)[0])]:
        out, deltas = (
            model.generate([1], **options, **extra),
            list(model.stream([1], **options, **extra)),
        )
        assert "".join(delta.text for delta in deltas) == out.text == deltas[-1].result.text == text
        assert [delta.token_id for delta in deltas] == out.token_ids
        assert [delta.logprob for delta in deltas] == out.logprobs
        reasons = [delta.finish_reason for delta in deltas]
        assert reasons == [None] * (len(deltas) - 1) + ["stop" if extra else "length"]
        assert not out.stopped_on_eos


def test_streamed_samples_are_numbered(model):
    deltas = list(model.stream(HELLO, n=2, seed=1, max_new_tokens=9))
    for number, sample in enumerate(model.chat(HELLO, n=2, seed=1, max_new_tokens=9).samples):
        assert [delta.token_id for delta in deltas if delta.sample == number] == sample.token_ids


def test_a_batch_mixes_prompts_and_options_and_fails_row_by_row(model):
    shared, seen = {"seed": 1, "max_new_tokens": 30, "ignore_eos": True}, []
    outs = model.generate_batch(
        ["hello", "", np.array(PROMPT), [999], HELLO, "x"],
        [
            None,
            None,
            {"max_new_tokens": 2},
            None,
            {"temperature": 0, "max_new_tokens": 5},
            {"top_p": 7},
        ],
        on_result=lambda index, out: seen.append(index),
        **shared,
    )
    assert outs[0].token_ids == model.generate("hello", **shared).token_ids
    assert outs[2].token_ids == model.generate(PROMPT, **shared).token_ids[:2]
    assert outs[4].token_ids == model.chat(HELLO, temperature=0, **shared).token_ids[:5]
    for index, cause in [(1, "empty"), (3, "999"), (5, "top_p")]:
        assert outs[index].finish_reason == "error"
        assert cause in outs[index].error
    assert seen == [1, 3, 5, 2, 4, 0]
    assert model.generate_batch([]) == []


def test_loading_reports_progress_and_describes_the_model(tiny):
    calls = []
    config = treadle.load(tiny.folder, progress=lambda *call: calls.append(call)).config
    done = [done for _, done, _ in calls]
    assert done == sorted(set(done))
    assert calls[-1] == ("load", done[-1], done[-1])
    sizes = config.num_layers, config.hidden_size, config.num_kv_heads, config.vocab_size
    assert (sizes, config.context, set(config.eos_token_ids)) == ((2, 64, 2, 288), 512, {0, 2})
    assert config.weight_types == {"F32": 4 * tiny.reference.num_parameters()}
