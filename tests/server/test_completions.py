import numpy as np
import openai
import pytest
import torch

import treadle
from tests.support.exchanges import refusal, valid

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of this route
PROMPTS = [[0, 40, 41, 42, 43], [0, 50, 51]]


@pytest.fixture(scope="module")
def model(tiny):
    with treadle.load(tiny.folder, threads=1, kv_type="f32") as model:
        yield model


def create(server, prompt, **options):
    return server.openai.completions.create(model="llama", prompt=prompt, seed=1, **options)


@pytest.mark.parametrize("prompts", [PROMPTS, ["the wool", "a loom"]])
def test_choices_are_numbered_by_prompt_and_then_by_sample(guarded, model, prompts):
    reply = valid(create(guarded, prompts, n=2))
    outs = [model.generate(prompt, max_new_tokens=16, seed=1, n=2) for prompt in prompts]
    texts = [sample.text for out in outs for sample in out.samples]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == sum(out.prompt_tokens for out in outs)
    assert create(guarded, prompts[1]).choices[0].text == texts[2]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_transformers_does(guarded, tiny, max_tokens):
    """The request is the one that lm-evaluation-harness sends."""
    reply = create(guarded, PROMPTS, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    for choice, ids in zip(reply.choices, PROMPTS, strict=True):
        expected = tiny.reference(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()
        scores = choice.logprobs
        assert len(scores.tokens) == len(scores.text_offset) == len(ids) + max_tokens
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        given = scores.token_logprobs[1 : len(ids)]
        np.testing.assert_allclose(given, expected[range(len(ids) - 1), ids[1:]], atol=1e-4)
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        np.testing.assert_allclose(best, expected.max(-1)[: len(best)], atol=1e-4)
    assert reply.usage.prompt_tokens == 8
    assert reply.usage.completion_tokens == 2 * max_tokens


def test_a_harness_finds_its_last_logprob_even_at_the_end_token(guarded, model):
    bias = {str(model.config.eos_token_ids[0]): 100}
    reply = create(guarded, PROMPTS[0], echo=True, logprobs=1, max_tokens=1, logit_bias=bias)
    assert len(reply.choices[0].logprobs.token_logprobs) == len(PROMPTS[0]) + 1


def test_other_servers_names_for_parameters(guarded, model):
    theirs = {"max_new_tokens": 5, "repeat_penalty": 3.0}
    out = model.generate("a", max_new_tokens=5, repetition_penalty=3, seed=1)
    assert create(guarded, "a", extra_body=theirs).choices[0].text == out.text


def test_offsets_point_into_the_text(guarded, model):
    bias = {str(model.tokenizer.token_to_id("ll")): 100}
    reply = create(guarded, "in the é", echo=True, logprobs=0, max_tokens=2, logit_bias=bias)
    [choice] = reply.choices
    assert choice.text == "in the éllll"
    assert choice.logprobs.tokens[1:] == [
        "in",
        " the",
        " ",
        r"bytes:\xc3",
        r"bytes:\xa9",
        "ll",
        "ll",
    ]
    assert choice.logprobs.text_offset == [0, 0, 2, 6, 7, 7, 8, 10]


@pytest.mark.parametrize("max_tokens", [0, 9])
def test_a_stream_adds_up_to_the_whole(guarded, max_tokens):
    options = {"n": 2, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    whole = create(guarded, PROMPTS, **options)
    *chunks, last = create(
        guarded, PROMPTS, **options, stream=True, stream_options={"include_usage": True}
    )
    assert len(whole.choices) == 4
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert own[-1].finish_reason == choice.finish_reason
        for name, values in choice.logprobs:
            assert [value for each in own for value in getattr(each.logprobs, name)] == values
    assert last.usage.total_tokens == whole.usage.total_tokens


@pytest.mark.parametrize("options", [{"suffix": "end"}, {"best_of": 3}, {"max_tokens": 0}])
def test_what_cannot_be_honoured_is_refused(guarded, options):
    with pytest.raises(openai.BadRequestError, match=next(iter(options))):
        create(guarded, "the", **options)


def test_generate_tokenize_and_detokenize(guarded, model):
    def post(path, **body):
        return guarded.http.post(path, json=body)

    text = model.generate("the loom", max_new_tokens=7, seed=2).text
    assert post("/generate", prompt="the loom", max_tokens=7, seed=2).json() == {"text": text}
    ids = model.tokenizer.encode("the loom")
    counted = {"tokens": ids, "count": len(ids), "max_model_len": 512}
    assert post("/tokenize", prompt="the loom").json() == counted
    assert post("/tokenize", text="the loom", add_special_tokens=False).json()["tokens"] == ids[1:]
    assert post("/detokenize", tokens=ids[1:]).json()["text"] == "the loom"
    assert "9999" in refusal(post("/detokenize", tokens=[9999]))
    assert "limit" in refusal(post("/tokenize", prompt="x" * (2**22 + 1)))
