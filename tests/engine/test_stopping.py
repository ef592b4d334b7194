"""When a reply ends, and when it may not."""

import json

import pytest

import treadle
from tests.engine.test_tools import ASK, CALL, TOOLS, model_of, script, streamed
from tests.support.features import ids
from treadle import InputError

__all__ = ["model_of"]
START, END = 1, 2  # <|im_start|> and <|im_end|>
EAGER = {"logit_bias": {END: 100}, "seed": 3}  # it ends as soon as it may


def token(model, text):
    [only] = model.tokenizer.encode(text, add_special_tokens=False)
    return only


@pytest.mark.parametrize("seed", [-1, 4294967295])
def test_the_seeds_that_clients_send_for_random_are_random(seed, model_of):
    model, options = model_of(), {"max_new_tokens": 16, "ignore_eos": True, "temperature": 2}
    assert len({model.generate("a", seed=seed, **options).text for _ in range(3)}) == 3
    assert len({out.text for out in model.generate_batch(["a"] * 3, seed=seed, **options)}) == 3
    assert len({model.generate("a", seed=seed - 1, **options).text for _ in range(3)}) == 1


def test_stop_token_ids_end_a_reply_beside_the_end_tokens(model_of):
    model = model_of()
    options = {"stop_token_ids": [token(model, "c")], "max_new_tokens": 6}
    for more in ({}, {"ignore_eos": True}):
        out = streamed(model, "a", **script(model, "abcd"), **options, **more)
        assert (out.text, len(out.token_ids), out.finish_reason) == ("ab", 3, "stop")
    assert model.generate("a", **script(model, "ab"), **options).token_ids[2:] == [END]


@pytest.mark.parametrize(
    "loading",
    [{"speculate": None}, {}, {"backend": "torch"}, {"backend": "torch", "overlap": True}],
    ids=str,
)
def test_min_tokens_equals_banning_the_end_until_then(loading, model_of):
    model = model_of(**loading)
    a, b = token(model, "a"), token(model, "b")
    options = {"logit_bias": {END: 100, b: 90, a: 80}, "stop_token_ids": [b], "temperature": 0}
    before = model.stats().accepted_tokens
    for least in (0, 1, 2, 9, 10, 11, 20):
        out = model.generate("a" * 12, min_tokens=least, **options)
        assert out.token_ids == [a] * least + [END]
    assert (model.stats().accepted_tokens > before) == ("speculate" not in loading)


def test_min_tokens_draws_what_a_processor_would(small):
    def ban(tokens, logits):
        if len(tokens) < 5 + 12:
            logits[list(model.config.eos_token_ids)] = -float("inf")

    with treadle.load(small("llama"), speculate=small("llama"), threads=1) as model:
        out = model.generate(ids(5), min_tokens=12, **EAGER)
        assert model.stats().accepted_tokens
        assert out.token_ids == model.generate(ids(5), logits_processor=ban, **EAGER).token_ids
    assert len(out.token_ids) == 13


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(("least", "text"), [(2, "x"), (3, "xabx"), (5, "xabx"), (6, "xabxabx")])
def test_a_stop_string_within_min_tokens_is_text(least, text, tools, model_of):
    model = model_of("hermes")
    options = {"stop": ["ab", "abc"], "min_tokens": least, "tools": tools}
    assert streamed(model, ASK, **script(model, "xabxabx"), **options).text == text


def test_min_tokens_holds_in_a_shaped_reply_as_far_as_its_grammar_lets_it(model_of):
    model = model_of("hermes")
    assert len(model.chat(ASK, TOOLS, min_tokens=7, **EAGER).token_ids) == 8
    model = model_of()  # which cannot spend them on thinking
    digits = {"type": "regex", "pattern": "[0-9]{1,9}"}
    for least, length in [(0, 1), (5, 5), (20, 9)]:
        out = model.chat(ASK, response_format=digits, min_tokens=least, **EAGER)
        assert (len(out.text), out.text.isdecimal(), out.finish_reason) == (length, True, "stop")


def test_min_tokens_must_fit(model_of):
    model = model_of()
    with pytest.raises(InputError, match="min_tokens is 5, but the reply may have at most 4"):
        model.generate("a", min_tokens=5, max_new_tokens=4)
    with pytest.raises(InputError, match="leave 2046 to reply, and min_tokens is 3000"):
        model.generate("a", min_tokens=3000)
    assert len(model.generate("a", min_tokens=200, **EAGER).token_ids) == 201


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    ("stop", "text", "found"),
    [
        (["<|im_start|>"], "a\n", "<|im_start|>"),
        (["\n<|im_start|>user"], "a", "\n<|im_start|>user"),
        (["<|im_start|>system"], "a\nuser b", None),
        (["<|im_start|>system", "<", "im", "start|>user"], "a\nuser b", None),
        (["<|im_start|>system", "\nuser"], "a", "\nuser"),
    ],
)
def test_a_stop_string_may_hold_a_control_token(stop, text, found, tools, model_of):
    model = model_of("hermes")
    out = streamed(model, ASK, tools=tools, stop=stop, **script(model, "a\n<|im_start|>user b"))
    assert (out.text, out.stop_string, out.finish_reason) == (text, found, "stop")


def test_a_control_token_that_is_shown_stops_too_and_otherwise_stays(model_of):
    model = model_of()
    for stop, text in [("<|im_start|>", "a"), ("<|im_start|>c", "a<|im_start|>b")]:
        options = script(model, "a<|im_start|>b") | {"stop": stop, "skip_special_tokens": False}
        assert streamed(model, "a", **options).text == text


def test_a_control_token_stops_in_any_part_of_a_reply(model_of):
    model = model_of("hermes")
    out = streamed(model, ASK, stop="<|im_start|>", **script(model, "<think>a<|im_start|>b"))
    assert (out.reasoning, out.stop_string) == ("a", "<|im_start|>")
    out = streamed(model, ASK, tools=TOOLS, stop="</tool_call>", **script(model, CALL * 2))
    [call] = out.tool_calls
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
    assert out.finish_reason == "tool_calls"
