import json

import jsonschema
import pytest

from tests.support.commands import user
from tests.support.exchanges import HELLO, WEATHER, WEATHER_FUNCTION, WEATHER_TOOL, refusal, valid
from tests.support.pictures import data_url, noise

TOOL = {"type": "function", **WEATHER_FUNCTION}
CALLING = {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 300}
PLAIN = {"model": "m", "max_output_tokens": 12, "reasoning": {"effort": "none"}}


def both_ways(server, given="Hello there", extra=None, **options):
    """The response, which must be the same when it is streamed."""
    options = PLAIN | {"input": given, "extra_body": {"seed": 3, **(extra or {})}} | options
    whole = valid(server.openai.responses.create(**options))
    stream = [valid(event) for event in server.openai.responses.create(**options, stream=True)]
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    assert (stream[0].type, stream[-1].type) == ("response.created", f"response.{whole.status}")
    done = [event.item for event in stream if event.type == "response.output_item.done"]
    assert done == stream[-1].response.output
    for item, same in zip(whole.output, done, strict=True):
        fields = item.to_dict()
        assert same.to_dict() == fields | {"id": same.id}
        deltas = [e.delta for e in stream if e.type.endswith(".delta") and e.item_id == same.id]
        grown = fields["content"][0]["text"] if "content" in fields else fields.get("arguments")
        assert "".join(deltas) == (fields["input"] if grown is None else grown)
    return whole


def direct(model, messages=HELLO, **options):
    return model.chat(
        messages, **{"max_new_tokens": 12, "seed": 3, "thinking_budget": 0, **options}
    )


def test_a_response_is_the_engines_own(served, thinker):
    image = noise(64, 64)
    parts = [
        {"type": "input_image", "image_url": data_url(image)},
        {"type": "input_text", "text": "What?"},
    ]
    response = both_ways(served, [user(parts)], instructions="Be kind.", top_logprobs=1)
    messages = [{"role": "system", "content": "Be kind."}, user("What?")]
    out = direct(thinker, messages, images=[image], logprobs=1)
    assert (response.output_text, response.usage.input_tokens) == (out.text, out.prompt_tokens)
    assert response.incomplete_details.reason == "max_output_tokens"
    scores = response.output[0].content[0].logprobs
    assert [score.logprob for score in scores] == [score.logprob for score in out.logprobs]


def test_the_clients_own_stream_helper_follows_reasoning_and_a_format(served):
    shape = {"format": {"type": "json_schema", "name": "weather", "schema": WEATHER}}
    extra = {"seed": 3, "thinking_budget": 8}
    with served.openai.responses.stream(
        model="m", input="Hi", text=shape, extra_body=extra
    ) as stream:
        response = stream.get_final_response()
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert response.usage.output_tokens_details.reasoning_tokens >= 8
    jsonschema.validate(json.loads(response.output_text), WEATHER)


def test_output_items_go_back_in_as_one_message(served, thinker):
    first = both_ways(served, tools=[TOOL], **CALLING, reasoning=None, extra={"thinking_budget": 8})
    thought, call = first.output
    jsonschema.validate(json.loads(call.arguments), WEATHER)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    second = both_ways(served, [*HELLO, thought, call, result], tools=[TOOL])
    function = {"name": "weather", "arguments": call.arguments}
    said = {
        "role": "assistant",
        "reasoning_content": thought.content[0].text,
        "tool_calls": [{"id": call.call_id, "type": "function", "function": function}],
    }
    out = direct(
        thinker, [*HELLO, said, {"role": "tool", "content": "Rain."}], tools=[WEATHER_TOOL]
    )
    assert (second.output_text, second.usage.input_tokens) == (out.text, out.prompt_tokens)


def test_a_request_shaped_like_codexs(served):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
        {"type": "namespace", "name": "mcp__sky__", "description": "", "tools": [TOOL]},
        {"type": "web_search", "external_web_access": False},
    ]
    history = [
        {
            "type": "message",
            "role": "developer",
            "content": [{"type": "input_text", "text": "Go."}],
        },
        user([{"type": "input_text", "text": "Fix it."}]),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
        {"type": "custom_tool_call", "call_id": "c1", "name": "apply_patch", "input": "+ a"},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done."},
    ]
    options = CALLING | {
        "instructions": "You write code.",
        "tools": tools,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "session",
        "reasoning": {"effort": "none", "summary": "auto"},
        "text": {"verbosity": "low"},
        "extra": {"client_metadata": {"installation": "1"}},
    }
    options["tool_choice"] = {"type": "function", "name": "weather", "namespace": "mcp__sky__"}
    [call] = both_ways(served, history, **options).output
    assert (call.type, call.name, call.namespace) == ("function_call", "weather", "mcp__sky__")
    options |= {"tool_choice": {"type": "custom", "name": "apply_patch"}, "max_output_tokens": 80}
    [call] = both_ways(served, history, **options).output
    assert (call.type, call.name) == ("custom_tool_call", "apply_patch")
    assert call.input
    assert not call.input.startswith('{"input"')


@pytest.mark.parametrize(
    "parameter",
    [
        {"background": True},
        {"reasoning": {"mode": "pro"}},
        {"truncation": "auto"},
        {"tools": [{"type": "web_search"}]},
        {"tools": [TOOL, {"type": "code_interpreter"}]},
    ],
    ids=lambda parameter: next(iter(parameter)),
)
def test_what_cannot_be_honoured_is_refused_by_name(served, parameter):
    response = served.http.post("/v1/responses", json={"input": "Hi", **parameter})
    assert next(iter(parameter)) in refusal(response)
