"""What other servers' clients send, and what they look for in an answer."""

import json
import re

import jsonschema
import pytest

from tests.support.exchanges import HELLO, WEATHER, events, refusal

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
PROMPTS = {
    CHAT: {"messages": HELLO, "thinking_budget": 0},
    COMPLETIONS: {"prompt": "Hello"},
    RESPONSES: {"input": HELLO, "thinking_budget": 0},
    MESSAGES: {"messages": HELLO},
    "/generate": {"prompt": "Hello"},
}
# The defaults in llama.cpp's server documentation and in vLLM's request classes.
NEUTRAL = {
    "typical_p": 1.0,
    "dynatemp_range": 0.0,
    "dynatemp_exponent": 1.0,
    "min_keep": 0,
    "mirostat": 0,
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.1,
    "top_n_sigma": -1.0,
    "xtc_probability": 0.0,
    "xtc_threshold": 0.1,
    "repeat_last_n": 64,
    "repeat_penalty": 1.0,
    "dry_multiplier": 0.0,
    "dry_base": 1.75,
    "dry_sequence_breakers": ["\n"],
    "n_keep": 0,
    "grammar": "",
    "logit_bias": [],
    "lora": [],
    "id_slot": -1,
    "cache_prompt": True,
    "use_beam_search": False,
    "length_penalty": 1.0,
    "stop_token_ids": [],
    "min_tokens": 0,
    "include_stop_str_in_output": False,
    "spaces_between_special_tokens": True,
    "priority": 0,
    "bad_words": [],
    "truncate_prompt_tokens": None,
    "return_token_ids": False,
}


def post(server, route, **fields):
    return server.http.post(route, json={**PROMPTS[route], "seed": 3, "n_predict": 6, **fields})


def text(server, route, **fields):
    response = post(server, route, **fields)
    assert response.status_code == 200, response.text
    match response.json():
        case {"choices": [{"message": {"content": found}} | {"text": found}]}:
            return found
        case {"output": [{"content": [{"text": found}]}]} | {"content": [{"text": found}]}:
            return found
        case other:
            return other["text"] if route == "/generate" else ""


def favouring(thinker, *tokens):
    """The first of these that is allowed is drawn."""
    ids = [thinker.tokenizer.token_to_id(token) for token in tokens]
    return {"logit_bias": [[each, 300 - 100 * rank] for rank, each in enumerate(ids)]}


@pytest.mark.parametrize("route", PROMPTS)
def test_neutral_settings_change_nothing_and_others_are_named(served, route):
    assert text(served, route, **NEUTRAL) == text(served, route) != ""
    assert "typical_p is not supported unless it is 1" in refusal(
        post(served, route, typical_p=0.5)
    )


@pytest.mark.parametrize("route", PROMPTS)
def test_penalties_see_the_last_n_tokens(served, thinker, route):
    penalised = favouring(thinker, "x", "y", "z") | {"presence_penalty": 1000}
    assert text(served, route, **penalised, repeat_last_n=1) == "xyxyxy"
    assert text(served, route, **penalised, repeat_last_n=2) == "xyzxyz"


@pytest.mark.parametrize("route", PROMPTS)
def test_the_limits_of_a_reply(served, thinker, route):
    x, forced = thinker.tokenizer.token_to_id("x"), favouring(thinker, "x", "y")
    assert text(served, route, **forced) == "xxxxxx"
    assert text(served, route, **forced, stop_token_ids=[x]) == ""
    assert text(served, route, **forced, stop_token_ids=[x], min_tokens=3) == "yyy"
    banned = [[x, False], *forced["logit_bias"][1:]]
    assert text(served, route, logit_bias=banned) == "yyyyyy"
    unlimited = {"n_predict": -1, "stop_token_ids": [x], "min_tokens": 140}
    assert text(served, route, **forced, **unlimited) == "y" * 140


def test_max_tokens_of_minus_one_is_the_rest_of_the_context(served):
    body = {"prompt": [20] * 4000, "max_tokens": -1, "ignore_eos": True}
    assert served.http.post(COMPLETIONS, json=body).json()["usage"]["total_tokens"] == 4096


@pytest.mark.parametrize("route", PROMPTS)
def test_each_way_to_ask_for_a_format(served, route):
    def formatted(**fields):
        return text(served, route, n_predict=200, **fields)

    for fields in (
        {"guided_json": WEATHER},
        {"guided_json": json.dumps(WEATHER)},
        {"json_schema": WEATHER},
        {"structured_outputs": {"json": WEATHER, "disable_any_whitespace": False}},
    ):
        jsonschema.validate(json.loads(formatted(**fields)), WEATHER)
    gbnf = 'root ::= answer "!"\nanswer ::= "yes" | "no"'
    for name, value in (("choice", ["yes!", "no!"]), ("regex", "(yes|no)!"), ("grammar", gbnf)):
        assert formatted(**{f"guided_{name}": value}) in ("yes!", "no!")
        assert formatted(structured_outputs={name: value}) in ("yes!", "no!")
    assert formatted(grammar=gbnf) in ("yes!", "no!")
    assert "send one" in refusal(post(served, route, grammar=gbnf, guided_regex="a"))
    assert "structural_tag" in refusal(
        post(served, route, structured_outputs={"structural_tag": ""})
    )


def test_a_json_object_with_a_schema_keeps_to_it(served):
    shape = {"type": "json_object", "schema": WEATHER}
    jsonschema.validate(
        json.loads(text(served, CHAT, n_predict=200, response_format=shape)), WEATHER
    )


def test_vllms_way_to_continue_a_message(served):
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "Well"}]}
    begun["continue_final_message"] = True
    assert text(served, CHAT, **begun, add_generation_prompt=False) == text(served, CHAT, **begun)


@pytest.mark.parametrize("route", PROMPTS)
def test_an_overflow_has_the_words_that_clients_match(served, route):
    field = next(iter(PROMPTS[route]))
    long = "x1" * 5000 if field == "prompt" else [{"role": "user", "content": "x1" * 5000}]
    message = refusal(post(served, route, **{field: long}))
    assert re.fullmatch("prompt is too long: .*4096.*exceeds the context window", message)
    assert message.count("too long") == 1


def test_tokenizer_info_is_what_the_models_files_say(served, thinker, thinker_folder):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(thinker_folder)
    info = served.http.get("/tokenizer_info").json()
    for name in ("eos_token", "bos_token", "pad_token", "chat_template"):
        assert info[name] == getattr(reference, name)
    asked = {"prompt": info["eos_token"], "add_special_tokens": False}
    assert served.http.post("/tokenize", json=asked).json()["tokens"] == [reference.eos_token_id]


@pytest.mark.parametrize("gap", ["", "\n", "\n\n"])
def test_instructions_after_the_billing_line_stay(served, gap):
    def count(system):
        body = {"messages": HELLO, "system": system}
        return served.http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]

    said = "Answer in French; use x=1; be brief."
    billed = f"x-anthropic-billing-header: cc_version=2.1.101.e51; cch=a5145;{gap}{said}"
    assert count([{"type": "text", "text": billed}]) == count(billed) == count(said) > count("")


def test_thinking_between_tools_does_not_think_first(served):
    assert (
        text(served, MESSAGES, thinking={"type": "between_tools"}) == text(served, MESSAGES) != ""
    )


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_a_seed_of_minus_one_is_random(served, route):
    options = {"seed": -1, "temperature": 100, "top_k": 0, "top_p": 1, "n_predict": 16}
    assert len({text(served, route, **options, ignore_eos=True) for _ in range(2)}) == 2


def scored_text(server, route, stream, **fields):
    """A reply's text, and the bytes of its logprobs."""
    wanted = {"logprobs": True} if route == CHAT else {"top_logprobs": 1}
    response = post(server, route, stream=stream, **wanted, **fields)
    if route == CHAT:
        chunks = events(response) if stream else [response.json()]
        choices = [chunk["choices"][0] for chunk in chunks]
        said = [each.get("delta", each.get("message")).get("content") or "" for each in choices]
        scores = [each["logprobs"]["content"] for each in choices if each["logprobs"]]
    else:
        parts = (
            [each for each in events(response) if each["type"] == "response.output_text.delta"]
            if stream
            else response.json()["output"][-1]["content"]
        )
        said = [each.get("delta", each.get("text")) for each in parts]
        scores = [each["logprobs"] for each in parts]
    return "".join(said), b"".join(bytes(score["bytes"]) for each in scores for score in each)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_logprobs_leave_out_reasoning_the_stop_string_and_the_end_token(
    served, thinker, route, stream
):
    ending = favouring(thinker, "<|im_end|>", "y") | {"min_tokens": 3}
    assert scored_text(served, route, stream, **ending) == ("yyy", b"yyy")
    stopping = {"guided_regex": "abc STOP d", "stop": " STOP", "n_predict": 60}
    assert scored_text(served, route, stream, **stopping, thinking_budget=5) == ("abc", b"abc")


@pytest.mark.parametrize("stream", [False, True])
def test_text_offsets_stay_inside_the_text_after_skipped_control_tokens(served, thinker, stream):
    control = favouring(thinker, "<|im_start|>", "y") | {"presence_penalty": 150, "n_predict": 3}
    response = post(served, COMPLETIONS, **control, logprobs=0, echo=True, stream=stream)
    choices = [each["choices"][0] for each in (events(response) if stream else [response.json()])]
    assert "".join(each["text"] for each in choices) == "Helloy"
    offsets = [at for each in choices if each["logprobs"] for at in each["logprobs"]["text_offset"]]
    assert offsets[-3:] == [5, 5, 6]
