import base64

import anthropic
import jsonschema
import pytest

from tests.support.commands import user
from tests.support.exchanges import HELLO, WEATHER, WEATHER_TOOL, events, refusal, valid
from tests.support.pictures import encoded, noise

TOOL = {"name": "weather", "description": "The forecast.", "input_schema": WEATHER}
CALLING = {"tools": [TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 8}}


def both_ways(server, messages=HELLO, **options):
    """The message, which must be the same when it is streamed."""
    options = {"model": "claude", "max_tokens": 12, "extra_body": {"seed": 3}, **options}
    whole = valid(server.anthropic.messages.create(messages=messages, **options))
    with server.anthropic.messages.stream(messages=messages, **options) as stream:
        streamed = stream.get_final_message()
    assert (streamed.stop_reason, streamed.stop_sequence) == (
        whole.stop_reason,
        whole.stop_sequence,
    )
    for block, same in zip(whole.content, streamed.content, strict=True):
        assert block.to_dict().items() <= same.to_dict().items()
    assert prompt_tokens(streamed) == prompt_tokens(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def direct(model, messages=HELLO, **options):
    return model.chat(
        messages, **{"max_new_tokens": 12, "seed": 3, "thinking_budget": 0, **options}
    )


def test_a_message_and_its_count_are_the_engines_own(served, thinker):
    image = encoded(noise(64, 64))
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image).decode()}
    messages = [user([{"type": "image", "source": source}, {"type": "text", "text": "What?"}])]
    message = both_ways(served, messages, system="Be kind.")
    out = direct(
        thinker, [{"role": "system", "content": "Be kind."}, user("What?")], images=[image]
    )
    assert [block.text for block in message.content] == [out.text]
    assert (message.stop_reason, prompt_tokens(message)) == ("max_tokens", out.prompt_tokens)
    count = served.anthropic.messages.count_tokens(model="m", messages=messages, system="Be kind.")
    assert count.input_tokens == out.prompt_tokens


def test_stop_reasons(served, thinker):
    def forced(token):
        return {"logit_bias": {str(thinker.tokenizer.token_to_id(token)): 100}}

    stopped = both_ways(served, stop_sequences=["y", "xx"], extra_body=forced("x"))
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "xx")
    assert both_ways(served, extra_body=forced("<|im_end|>")).stop_reason == "end_turn"


def test_thinking_comes_before_a_call(served, thinker):
    message = both_ways(served, max_tokens=300, **CALLING, **THINKING)
    thought, call = message.content
    options = {"tools": [WEATHER_TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    out = direct(thinker, max_new_tokens=300, thinking_budget=8, **options)
    assert (thought.thinking, call.name, message.stop_reason) == (
        out.reasoning,
        "weather",
        "tool_use",
    )
    jsonschema.validate(call.input, WEATHER)


def test_a_call_cut_short_ends_with_max_tokens(served):
    whole = both_ways(served, max_tokens=300, **CALLING)
    short = served.anthropic.messages.create(
        model="m",
        messages=HELLO,
        max_tokens=whole.usage.output_tokens - 35,
        extra_body={"seed": 3},
        **CALLING,
    )
    assert (short.stop_reason, valid(short).content[-1].input) == ("max_tokens", {})


def test_a_last_assistant_message_is_continued(served, thinker):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    out = direct(thinker, messages, continue_final_message=True)
    assert both_ways(served, messages).content[0].text == out.text


def test_structured_output(served):
    schema = {"enum": ["warp", "weft"]}
    config = {"format": {"type": "json_schema", "schema": schema}}
    [block] = both_ways(served, max_tokens=100, output_config=config).content
    assert block.text.strip() in ('"warp"', '"weft"')


def test_a_request_shaped_like_claude_codes(served, thinker):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "abc"}
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "Down.", "is_error": True}
    body = {
        "model": "claude-sonnet-4-5",
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"},
            {"type": "text", "text": "You write code.", **cached},
        ],
        "messages": [
            user([{"type": "text", "text": "Fix it.", **cached}]),
            {"role": "assistant", "content": [thought, use]},
            user([result | cached, {"type": "text", "text": "Go on."}]),
            {"role": "system", "content": "The user is away."},
        ],
        "tools": [TOOL | cached],
        "metadata": {"user_id": "someone"},
        "fallbacks": "default",
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "medium"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "max_tokens": 10,
        "stream": True,
        "seed": 3,
    }
    stream = events(served.http.post("/v1/messages?beta=true", json=body))
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    calls = [{"id": "toolu_1", "type": "function", "function": function}]
    history = [
        {"role": "system", "content": "You write code."},
        user("Fix it."),
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Error: Down."},
        user("Go on."),
        {"role": "system", "content": "The user is away."},
    ]
    out = thinker.chat(
        history, [WEATHER_TOOL], max_new_tokens=10, seed=3, reasoning_effort="medium"
    )
    assert stream[0]["message"]["usage"]["input_tokens"] == out.prompt_tokens
    assert out.reasoning
    assert "".join(event.get("delta", {}).get("thinking", "") for event in stream) == out.reasoning
    assert [event["type"] for event in stream[-3:]] == [
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]


@pytest.mark.parametrize(
    "parameter",
    [
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
        {"container": "box"},
        {"output_config": {"task_budget": {"type": "tokens", "total": 9}}},
    ],
    ids=lambda parameter: next(iter(parameter)),
)
def test_what_cannot_be_honoured_is_refused_by_name(served, parameter):
    response = served.http.post("/v1/messages", json={"messages": HELLO, **parameter})
    assert next(iter(parameter)) in refusal(response)


def test_a_tools_examples_join_its_description(served):
    def count(**tool):
        counted = served.anthropic.messages.count_tokens
        return counted(model="m", messages=HELLO, tools=[TOOL | tool]).input_tokens

    shown = count(description='Rain.\nExample: {"city": "Oslo"}')
    assert count(description="Rain.", input_examples=[{"city": "Oslo"}]) == shown


def test_an_overlong_prompt_is_refused_but_counted(served):
    request = {"model": "m", "messages": [user("x" * 5000)]}
    count = served.anthropic.messages.count_tokens(**request).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long.*{count}.*4096"):
        served.anthropic.messages.create(**request, max_tokens=1, stream=True)
