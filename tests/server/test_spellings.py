"""Each family's spelling in a running model, through Python and the three protocols.

The model's weights are random. It follows a script, which is what its own template writes.
"""

import json
import re
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import jsonschema
import openai
import pytest
from starlette.testclient import TestClient

import treadle
from tests.support.asgi import loaded_model
from tests.support.spellings import NAMES, OWN, SPELLINGS, reply_in, said, save_spelling
from tests.support.tiny import tiny_llama
from treadle.engine import input_processor
from treadle.server import ServerSettings, create_app

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 4}, "days": {"enum": [1, 2]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASK = [{"role": "user", "content": "Weather?"}]
CALL, THOUGHT = ("weather", {"city": "Oslo", "days": 2}), "Ask it."


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    """Serves a model with a spelling. It writes the tokens in `script`, as far as it may."""
    folder = tmp_path_factory.mktemp("spellings")
    tiny_llama(folder, vocab_size=330, max_position_embeddings=8192, eos_token_id=0)

    @contextmanager
    def serve(name):
        script, ends = deque(), []

        def processor(tokens, logits):
            if script:
                logits[script.popleft()] += 1000
            else:  # a reply ends as soon as it may
                logits[ends] += 1000

        own = {"tokenizer": save_spelling(tmp_path_factory.mktemp("t"), name)}
        options = {"threads": 1, "kv_cache_mib": 16, **own}
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(input_processor._DEFAULTS, "logits_processor", processor)
            app = create_app(ServerSettings(sources=(str(folder),), load_options=options))
        with TestClient(app, base_url="http://localhost") as http:
            model = loaded_model(app).model

            ends += map(model.tokenizer.token_to_id, SPELLINGS[name].ends.split())

            def will_write(text, end=0):
                script.clear()
                script.extend(
                    model.tokenizer.encode(text + SPELLINGS[name].ends.split()[end], False)
                )

            yield SimpleNamespace(model=model, http=http, will_write=will_write)

    return serve


def through_python(served, is_streamed, **more):
    """Yields the reasoning, text and calls of each reply, and answers its calls."""
    history, options = [*ASK], {"tools": TOOLS, "reasoning_effort": "high", **more}
    while True:
        if is_streamed:
            out = list(served.model.stream(history, **options))[-1].result
        else:
            out = served.model.chat(history, **options)
        assert out.stopped_on_eos or "tool_choice" in more
        assert out.finish_reason == ("tool_calls" if out.tool_calls else "stop")
        calls = [tuple(call["function"].values()) for call in out.tool_calls]
        yield out.reasoning, out.text, calls
        message = {"content": out.text, "reasoning": out.reasoning, "tool_calls": out.tool_calls}
        history.append({"role": "assistant", **message})
        history.append({"role": "tool", "tool_call_id": out.tool_calls[0]["id"], "content": "Wet"})


def openai_of(served):
    return openai.OpenAI(base_url="http://localhost/v1", api_key="a", http_client=served.http)


def through_chat_completions(served, is_streamed, **more):
    api, history = openai_of(served).chat.completions, [*ASK]
    while True:
        options = {"model": "m", "messages": history, "tools": TOOLS, "reasoning_effort": "high"}
        if is_streamed:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in api.create(**options, **more, stream=True):
                state.handle_chunk(chunk)
            [choice] = state.current_completion_snapshot.choices
        else:
            [choice] = api.create(**options, **more).choices
        message = choice.message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        yield getattr(message, "reasoning_content", None), message.content, calls
        history.append(message.to_dict())
        history.append({"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Wet"})


def through_responses(served, is_streamed, **more):
    api, history = openai_of(served).responses, [*ASK]
    options = {"tools": [{"type": "function", **FUNCTION}], "reasoning": {"effort": "high"}}
    while True:
        response = api.create(model="m", input=history, stream=is_streamed, **options, **more)
        response = list(response)[-1].response if is_streamed else response
        calls = [item for item in response.output if item.type == "function_call"]
        thought = "".join(i.content[0].text for i in response.output if i.type == "reasoning")
        yield thought, response.output_text, [(call.name, call.arguments) for call in calls]
        history += [item.to_dict() for item in response.output]
        history.append(
            {"type": "function_call_output", "call_id": calls[0].call_id, "output": "Wet"}
        )


def through_messages(served, is_streamed, **more):
    client = anthropic.Anthropic(base_url="http://localhost", api_key="a", http_client=served.http)
    history, tools = [*ASK], [{"name": "weather", "input_schema": SCHEMA}]
    options = {"model": "m", "max_tokens": 500, "tools": tools, "messages": history}
    options |= {"thinking": {"type": "enabled", "budget_tokens": 400}, **more}
    while True:
        if is_streamed:
            with client.messages.stream(**options) as stream:
                blocks = stream.get_final_message().content
        else:
            blocks = client.messages.create(**options).content
        calls = [block for block in blocks if block.type == "tool_use"]
        thought, text = ("".join(getattr(b, k, "") for b in blocks) for k in ("thinking", "text"))
        yield thought, text, [(call.name, json.dumps(call.input)) for call in calls]
        result = {"type": "tool_result", "tool_use_id": calls[0].id, "content": "Wet"}
        history.append({"role": "assistant", "content": [block.to_dict() for block in blocks]})
        history.append({"role": "user", "content": [result]})


def scripted(model, name, message, history=ASK):
    """What the model writes for a message, after a prompt that may have opened its thinking."""
    text = reply_in(model.render_chat, name, ASK, message, TOOLS)
    prompt = model.render_chat(history, tools=TOOLS, enable_thinking=True).rstrip()
    for opener, closer in (("<think>", "</think>"), ("<|channel>thought", "<channel|>")):
        if prompt.endswith(opener):
            return text.removeprefix(opener) if closer in text else closer + text
    return text


def check_two_turns(served, name, protocols):
    call = said("", [CALL], reasoning=THOUGHT)
    history = [*ASK, call, {"role": "tool", "tool_call_id": "call00000", "content": "Wet"}]
    asking = scripted(served.model, name, call)
    answering = scripted(served.model, name, said("Rain.", reasoning=THOUGHT), history)
    for protocol in protocols:
        for is_streamed in (False, True):
            replies = protocol(served, is_streamed)
            for text, expected in ((asking, ("", [CALL])), (answering, ("Rain.", []))):
                served.will_write(text, end=-1 if text is asking else 0)
                thought, answer, calls = next(replies)
                assert (thought or "") == THOUGHT * (THOUGHT in text)
                assert (answer or "", [(n, json.loads(a)) for n, a in calls]) == expected


def check_demands(served, name, protocols):
    """With no script, only a grammar gives a reply its form."""
    for index, protocol in enumerate(protocols):
        demands, is_streamed = DEMANDS[protocol], index % 2 == 1
        served.will_write("")
        _, _, [(called, arguments)] = next(protocol(served, is_streamed, **demands["call"]))
        assert called == "weather"
        jsonschema.validate(json.loads(arguments), SCHEMA)
        served.will_write("")
        _, text, _ = next(protocol(served, not is_streamed, **demands["schema"]))
        jsonschema.validate(json.loads(text), SCHEMA)
        served.will_write(scripted(served.model, name, said("", [CALL])))
        assert next(protocol(served, is_streamed, **demands["no call"]))[2] == []


def demands(call, no_call, schema, brief):
    """A protocol's words for each demand. `brief` ends a thought, which a random model does not."""
    none = {"tool_choice": no_call, **brief}
    return {"call": none | {"tool_choice": call}, "no call": none, "schema": none | schema}


_FORMAT = {"type": "json_schema", "schema": SCHEMA}
_NAMED_FORMAT = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}
_CHOICE = {"type": "function", "function": {"name": "weather"}}
_BRIEF = {"thinking_budget": 3}
DEMANDS = {
    through_python: demands(_CHOICE, "none", {"response_format": _FORMAT}, _BRIEF),
    through_chat_completions: demands(
        _CHOICE, "none", {"response_format": _NAMED_FORMAT}, {"extra_body": _BRIEF}
    ),
    through_responses: demands(
        {"type": "function", "name": "weather"},
        "none",
        {"text": {"format": {"name": "w", **_FORMAT}}},
        {"extra_body": _BRIEF},
    ),
    through_messages: demands(
        {"type": "tool", "name": "weather"},
        {"type": "none"},
        {"output_config": {"format": _FORMAT}},
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
    ),
}


@pytest.mark.parametrize("name", NAMES)
def test_a_call_and_its_answer(name, serving):
    # Every spelling goes through every protocol. A published template repeats one of them.
    protocols = list(DEMANDS) if name in OWN else [through_python]
    with serving(name) as served:
        check_two_turns(served, name, protocols)
        check_demands(served, name, protocols)


def test_the_end_of_a_channel_ends_no_reply_even_if_the_files_say_so(tmp_path):
    tokenizer = treadle.load_tokenizer(save_spelling(tmp_path, "harmony") / "tokenizer.json")
    inner, last = map(tokenizer.token_to_id, ("<|end|>", "<|return|>"))
    tiny_llama(tmp_path / "model", vocab_size=330, eos_token_id=[inner, last])
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>No."
    )
    script = deque([*tokenizer.encode(text, False), last])

    def processor(tokens, logits):
        logits[script.popleft()] += 1000

    with treadle.load(tmp_path / "model", tokenizer=tokenizer, threads=1) as model:
        out = model.chat(ASK, logits_processor=processor)
    assert (out.reasoning, out.text) == ("Hm.", "No.")


@pytest.mark.parametrize(
    ("medium", "kinds"),
    [
        ("audio", ["audio", "audio_url", "input_audio"]),
        ("a video", ["video", "video_url", "input_video"]),
    ],
)
def test_audio_and_video_parts_are_refused_by_name(medium, kinds, serving):
    refusal = f"is {medium}, and .* not supported"
    with serving("quote-token") as served:
        for kind in kinds:
            parts = [{"type": kind, kind: {"data": "AAAA"}}]
            asked = [{"role": "user", "content": parts}]
            with pytest.raises(treadle.InputError, match=refusal):
                served.model.chat(asked)
            block = {"type": "tool_result", "tool_use_id": "a", "content": parts}
            item = {"type": "function_call_output", "call_id": "a", "output": parts}
            for route, body in (
                ("chat/completions", {"messages": asked}),
                ("responses", {"input": asked}),
                ("responses", {"input": parts}),
                ("responses", {"input": [item]}),
                ("messages", {"messages": asked, "max_tokens": 1}),
                ("messages", {"messages": [ASK[0] | {"content": [block]}], "max_tokens": 1}),
            ):
                reply = served.http.post(f"/v1/{route}", json=body)
                assert reply.status_code == 400
                assert re.search(refusal, reply.json()["error"]["message"]), (route, reply.text)


def test_a_budget_ends_a_thought_in_channels(serving):
    analysis, next_message = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
    with serving("harmony") as served:
        model = served.model
        served.will_write(analysis + "x" * 60)
        out = model.chat(ASK, thinking_budget=14)
        assert (out.reasoning, set(out.text), out.reasoning_tokens) == ("xxxx", {"x"}, 15)
        # With tools the channel is the model's choice, so it may try to think again.
        served.will_write(
            f"{analysis}xxxx{next_message}{analysis}{'y' * 11}<|channel|>final<|message|>z"
        )
        out = model.chat(ASK, TOOLS, thinking_budget=14)
        assert (out.reasoning, out.text) == ("xxxx", "z")
        served.will_write(" rain.")
        out = model.chat([*ASK, said("Some")], TOOLS, continue_final_message=True)
        assert out.text == " rain."


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("only-parts", " Rain."),
        ("arg-key-lines", "\nRain."),
        ("quote-token", "<|channel>thought\n<channel|>Rain."),
    ],
)
def test_a_plain_answer_has_no_markup(name, text, serving):
    with serving(name) as served:
        served.will_write(text)
        out = served.model.chat(ASK, reasoning_effort="none", logprobs=0)
        assert out.text == b"".join(token.data for token in out.text_tokens).decode() == "Rain."
