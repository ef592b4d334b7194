import json

import jsonschema
import openai
import pytest

from tests.support.commands import user
from tests.support.exchanges import HELLO, WEATHER, WEATHER_TOOL, events, refusal, valid
from tests.support.pictures import data_url, noise

PLAIN = {"seed": 3, "reasoning_effort": "none"}


def create(server, messages=HELLO, **options):
    options = {"model": "any name", "max_tokens": 12, **PLAIN, **options}
    return server.openai.chat.completions.create(messages=messages, **options)


def direct(model, messages=HELLO, **options):
    return model.chat(messages, **{"max_new_tokens": 12, **PLAIN, **options})


def test_a_reply_is_the_engines_own(served, thinker):
    sampling = {"temperature": 1.2, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 1}
    extra = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.1}
    reply = valid(create(served, **sampling, extra_body=extra))
    out = direct(thinker, **sampling, **extra)
    assert (reply.model, reply.choices[0].message.content) == ("thinker", out.text)
    assert reply.choices[0].finish_reason == out.finish_reason
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (out.prompt_tokens, len(out.token_ids))


def test_streamed_samples_add_up_to_the_unstreamed(served):
    options = {"n": 3, "logprobs": True, "top_logprobs": 2}
    whole = valid(create(served, **options))
    *chunks, last = map(
        valid, create(served, **options, stream=True, stream_options={"include_usage": True})
    )
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own if each.finish_reason] == [choice.finish_reason]
        scores = [score for each in own if each.logprobs for score in each.logprobs.content]
        assert scores == choice.logprobs.content
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_logprobs_carry_the_bytes_of_each_token(served, thinker):
    [choice] = create(served, logprobs=True, top_logprobs=3, temperature=0).choices
    out, scores = direct(thinker, logprobs=3, temperature=0), choice.logprobs.content
    written = [token.logprob for token in out.text_tokens if token.data]
    assert [score.logprob for score in scores] == [score.logprob for score in written]
    for score, own in zip(scores, written, strict=True):
        assert len(score.top_logprobs) == 3
        assert bytes(score.top_logprobs[0].bytes) == thinker.tokenizer.token_bytes(own.token_id)
    assert b"".join(bytes(score.bytes) for score in scores).decode() == choice.message.content


def test_logit_bias_stop_and_both_limits(served, thinker):
    forced = {"logit_bias": {str(thinker.tokenizer.token_to_id("x")): 100}}
    assert create(served, **forced, max_completion_tokens=5).choices[0].message.content == "xxxxx"
    stopped = create(served, **forced, stop=["", "xxx"])
    assert (stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ("stop", 3)


def test_a_top_p_of_zero_is_greedy(served, thinker):
    assert create(served, top_p=0).choices[0].message.content == direct(thinker, temperature=0).text


def test_an_oversized_max_tokens_is_clamped(guarded):
    reply = create(guarded, model="llama", max_tokens=10**12, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_usage_counts_cached_tokens(served):
    messages = [user("A prompt that no other test sends. " * 4)]
    first, second = (create(served, messages).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 16
    assert 100 < second.prompt_tokens_details.cached_tokens < second.prompt_tokens


def test_parts_images_and_the_developer_role(served, thinker):
    image = noise(64, 96)
    parts = [
        {"type": "text", "text": "Look: "},
        {"type": "image_url", "image_url": {"url": data_url(image)}},
    ]
    reply = create(served, [{"role": "developer", "content": "Be kind."}, user(parts)])
    same = [parts[0], {"type": "image", "image": image}]
    out = direct(thinker, [{"role": "system", "content": "Be kind."}, user(same)])
    assert reply.choices[0].message.content == out.text
    assert reply.usage.prompt_tokens == out.prompt_tokens


def test_template_arguments_and_verbosity_reach_the_prompt(served, thinker):
    arguments = {"chat_template_kwargs": {"enable_thinking": False}}
    reply = create(served, reasoning_effort=None, extra_body=arguments)
    assert reply.choices[0].message.content == direct(thinker).text
    told = direct(thinker, [{"role": "system", "content": "Keep your replies brief."}, *HELLO])
    assert create(served, verbosity="low").choices[0].message.content == told.text


@pytest.mark.parametrize(
    "budget",
    [
        {"thinking_budget": 8},
        {"reasoning": {"max_tokens": 8}},
        {"thinking": {"type": "enabled", "budget_tokens": 8}},
    ],
)
def test_reasoning_has_its_own_field_and_a_budget(served, thinker, budget):
    options = {"reasoning_effort": "high", "max_tokens": 30, "extra_body": budget}
    reply = create(served, **options)
    out = direct(thinker, reasoning_effort="high", max_new_tokens=30, thinking_budget=8)
    message = reply.choices[0].message
    assert out.reasoning
    assert out.text
    assert (message.reasoning_content, message.content) == (out.reasoning, out.text)
    assert reply.usage.completion_tokens_details.reasoning_tokens == out.reasoning_tokens
    deltas = [chunk.choices[0].delta for chunk in create(served, **options, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == out.reasoning


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "weather"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WEATHER_TOOL]}},
    ],
)
def test_a_tool_is_called_and_answered(served, choice):
    options = {"tools": [WEATHER_TOOL], "tool_choice": choice, "parallel_tool_calls": False}
    options |= {"max_tokens": 300}
    [reply] = valid(create(served, **options)).choices
    [call] = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)

    chunks = map(valid, create(served, **options, stream=True))
    first, *rest = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert (first.id, first.function.name) == (call.id, "weather")
    assert "".join(part.function.arguments for part in [first, *rest]) == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
    answer = create(served, [*HELLO, reply.message, result], tools=[WEATHER_TOOL])
    assert (
        answer.usage.prompt_tokens > create(served, tools=[WEATHER_TOOL]).usage.prompt_tokens + 60
    )


def test_structured_output(served):
    schema = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    reply = create(served, response_format=schema, max_tokens=300)
    jsonschema.validate(json.loads(reply.choices[0].message.content), WEATHER)
    digits = create(served, response_format={"type": "regex", "pattern": "[0-9]{4}"})
    assert digits.choices[0].message.content.isdecimal()
    schema["json_schema"]["schema"] = {"type": "no such type"}
    with pytest.raises(openai.BadRequestError):
        create(served, response_format=schema, stream=True)


def test_a_request_shaped_like_an_agents(served, thinker):
    """As opencode, Cline and aider send them."""
    marked = {"type": "text", "text": "Fix it.", "cache_control": {"type": "ephemeral"}}
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Hm."},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain."},
        {"role": "system", "content": "The user is away."},
    ]
    body = {
        "model": "gpt-5",
        "messages": [user([marked]), *history],
        "tools": [WEATHER_TOOL],
        "tool_choice": "auto",
        "max_tokens": 8,
        "stream": True,
        "stream_options": {"include_usage": True, "include_obfuscation": False},
        "store": False,
        "prompt_cache_key": "session",
        "metadata": {"a": "b"},
        "user": "u",
        "stop": None,
        "audio": None,
        **PLAIN,
    }
    chunks = events(served.http.post("/v1/chat/completions", json=body))
    out = direct(thinker, [user("Fix it."), *history], tools=[WEATHER_TOOL], max_new_tokens=8)
    assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks[:-1]) == out.text
    assert chunks[-1]["usage"]["prompt_tokens"] == out.prompt_tokens


@pytest.mark.parametrize(
    "parameter",
    [
        {"modalities": ["text", "audio"]},
        {"web_search_options": {}},
        {"functions": [{"name": "f"}]},
        {"mirostat": 2},
        {"chat_template": "{{ 1 }}"},
        {"top_logprobs": 2},
        {"tool_choice": "required"},
    ],
    ids=lambda parameter: next(iter(parameter)),
)
def test_what_cannot_be_honoured_is_refused_by_name(served, parameter):
    response = served.http.post("/v1/chat/completions", json={"messages": HELLO, **parameter})
    assert next(iter(parameter)) in refusal(response)
