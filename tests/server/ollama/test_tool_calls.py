"""Calls in the replies of `/api/chat`. The model's weights are random, and it follows a script."""

from collections import deque
from types import SimpleNamespace

import pytest

from tests.support.asgi import loaded_model, serving
from tests.support.exchanges import HELLO, WEATHER_TOOL, lines
from tests.support.spellings import SPELLINGS, reply_in, said, save_spelling
from tests.support.tiny import tiny_llama
from treadle.engine import input_processor

TOOLS = [WEATHER_TOOL, {"type": "function", "function": {"name": "clock"}}]
CALLS = [("weather", {"city": "Oslo", "days": 3}), ("clock", {})]


@pytest.fixture(scope="module", params=["arg-key", "quote-token"])
def scripted(request, tmp_path_factory):
    folder, name, script = tmp_path_factory.mktemp("scripted"), request.param, deque()
    tiny_llama(folder, vocab_size=330, max_position_embeddings=4096, eos_token_id=0)

    def processor(tokens, logits):
        logits[script.popleft() if script else 0] += 1000

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(input_processor._DEFAULTS, "logits_processor", processor)
        client = serving(folder, {"tokenizer": save_spelling(tmp_path_factory.mktemp("t"), name)})
    with client as http:
        model = loaded_model(http.app).model

        def post(text, messages=HELLO, **fields):
            script.clear()
            script.extend(model.tokenizer.encode(text + SPELLINGS[name].ends.split()[-1], False))
            body = {"messages": messages, "tools": TOOLS, "think": False}
            return http.post("/api/chat", json=body | fields)

        calling = reply_in(model.render_chat, name, HELLO, said("", CALLS), TOOLS)
        yield SimpleNamespace(model=model, post=post, calling=calling.split("</think>")[-1])


def functions(calls):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


def test_calls_go_out_whole_and_come_back_with_their_results(scripted):
    reply = scripted.post(scripted.calling, stream=False).json()
    message = reply["message"]
    assert (functions(message["tool_calls"]), message["content"]) == (CALLS, "")
    assert [call["function"]["index"] for call in message["tool_calls"]] == [0, 1]
    assert len({call["id"] for call in message["tool_calls"]}) == 2
    assert reply["done_reason"] == "stop"

    results = [{"role": "tool", "content": text} for text in ("Wet", "Noon")]
    answer = scripted.post("Rain.", [*HELLO, message, *results], stream=False).json()
    assert answer["message"] == {"role": "assistant", "content": "Rain."}
    same = [*HELLO, said("", CALLS), *results]
    count = scripted.model.count_tokens(same, tools=TOOLS, thinking_budget=0)
    assert answer["prompt_eval_count"] == count


def test_a_stream_has_a_line_for_each_call(scripted):
    *parts, last = lines(scripted.post(scripted.calling))
    assert [functions(part["message"]["tool_calls"]) for part in parts] == [[c] for c in CALLS]
    assert (last["done_reason"], "tool_calls" in last["message"]) == ("stop", False)


def test_a_call_that_was_cut_short_is_text(scripted):
    begun = scripted.calling[: scripted.calling.index("slo")]
    options = {"num_predict": len(scripted.model.tokenizer.encode(begun, False))}
    whole = scripted.post(scripted.calling, options=options, stream=False).json()
    assert (whole["done_reason"], "tool_calls" in whole["message"]) == ("length", False)
    assert whole["message"]["content"].startswith('weather({"city"')
    parts = lines(scripted.post(scripted.calling, options=options))
    assert "".join(part["message"]["content"] for part in parts) == whole["message"]["content"]
