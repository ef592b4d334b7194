"""`/api/chat`, and the options that `/api/generate` shares with it."""

import base64
import json
import time

import httpx
import jsonschema
import pytest

from tests.support.commands import user
from tests.support.exchanges import HELLO, WEATHER, WEATHER_TOOL, lines, refusal
from tests.support.pictures import encoded, noise
from treadle.server.api_error import ApiError
from treadle.server.protocols.ollama.chat import OllamaChatFormatter, OllamaChatRequest


def post(server, messages=HELLO, options=(), **fields):
    options = {"seed": 3, "num_predict": 12, **dict(options)}
    body = {"model": "thinker:latest", "stream": False, "think": False, "options": options}
    return server.http.post("/api/chat", json=body | {"messages": messages} | fields)


def chat(server, *arguments, **fields):
    response = post(server, *arguments, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def direct(model, messages=HELLO, **options):
    same = {"seed": 3, "max_new_tokens": 12, "thinking_budget": 0, "penalty_window": 64}
    return model.chat(messages, **same | options)


def is_same(reply, out):
    counts = reply["prompt_eval_count"], reply["eval_count"]
    return (reply["message"]["content"], *counts) == (
        out.text,
        out.prompt_tokens,
        len(out.token_ids),
    )


def test_a_reply_is_the_engines_own(served, thinker):
    sampling = {"temperature": 1.2, "top_p": 0.9, "min_p": 0.01, "presence_penalty": 0.5}
    began = time.monotonic_ns()
    reply = chat(served, options=sampling | {"top_k": 40.0, "frequency_penalty": 1})
    waited = time.monotonic_ns() - began
    assert is_same(reply, direct(thinker, **sampling, top_k=40, frequency_penalty=1))
    assert (reply["model"], reply["done"], reply["done_reason"]) == (
        "thinker:latest",
        True,
        "length",
    )
    parts = sum(reply[f"{part}_duration"] for part in ("load", "prompt_eval", "eval"))
    assert 10_000 < parts <= reply["total_duration"] <= waited


@pytest.mark.parametrize("window", [None, 4, -1, 0])
def test_a_penalty_has_a_window(served, thinker, window):
    long = [user("The quick brown fox jumps over the lazy dog, 0123456789 TIMES! " + "a" * 70)]
    options = {"repeat_penalty": 50, "repeat_last_n": window, "num_predict": 40, "temperature": 0}
    same = {"repetition_penalty": 50, "max_new_tokens": 40, "temperature": 0}
    outs = {size: direct(thinker, long, **same, penalty_window=size) for size in (64, 4, -1, 0)}
    reply = chat(served, long, options)
    assert [size for size, out in outs.items() if is_same(reply, out)] == [
        64 if window is None else window
    ]


def test_it_streams_by_default_and_the_parts_add_up(served, thinker):
    asked = {"logprobs": True, "top_logprobs": 2}
    whole, out = chat(served, **asked), direct(thinker, logprobs=2)
    *parts, last = lines(post(served, **asked, stream=None))
    assert not any(part["done"] for part in parts)
    assert "".join(part["message"]["content"] for part in parts) == out.text
    assert (last["done"], last["message"]["content"], last["eval_count"]) == (True, "", 12)
    assert [score for part in parts for score in part.get("logprobs", ())] == whole["logprobs"]
    for score, own in zip(whole["logprobs"], out.logprobs, strict=True):
        assert bytes(score["bytes"]) == thinker.tokenizer.token_bytes(own.token_id)
        assert score["logprob"] == own.logprob
        assert [each["logprob"] for each in score["top_logprobs"]] == [p for _, p in own.top]


def test_a_stop_string_ends_the_reply(served, thinker):
    text = direct(thinker).text
    stop = next(char for char in text[2:] if char.isascii())
    reply = chat(served, options={"stop": [stop], "num_predict": -1})
    assert (reply["message"]["content"], reply["done_reason"]) == (text.split(stop)[0], "stop")


def test_what_apps_send_beside_the_options_changes_nothing(served, thinker):
    unset = dict.fromkeys(("temperature", "top_k", "stop", "repeat_penalty", "mirostat_eta"))
    loading = {"num_ctx": 2048, "num_thread": 8, "num_gpu": 1, "use_mmap": True, "numa": False}
    off = {"mirostat": 2, "mirostat_tau": 5.0, "tfs_z": 2.0, "typical_p": 1, "num_keep": 4}
    message = HELLO[0] | {"role": "User", "images": None, "tool_calls": None}
    others = {"tools": None, "format": "", "keep_alive": "5m", "shift": True, "user": "u"}
    assert is_same(chat(served, [message], unset | loading | off, **others), direct(thinker))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"typical_p": 0.7}}, "options.typical_p is not supported unless it is 1"),
        ({"model": "m" * 513}, "512 characters"),
        ({"options": {"temperature": "hot"}}, "options.temperature"),
        ({"options": {"temperature": -1}, "stream": True}, "temperature"),
        ({"options": {"stop": ["a"] * 65}}, "64 stop strings"),
        ({"format": "yaml"}, "format"),
        ({"think": "hard"}, "think"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "role"),
        ({"messages": [user("a") | {"images": ["/tmp/a.png"]}]}, "base64"),
        ({"messages": [user("a") | {"images": ["AAAA"] * 33}]}, "the limit is 32"),
    ],
)
def test_a_refusal_names_its_cause(served, fields, named):
    assert named in refusal(post(served, **fields))


@pytest.mark.parametrize("think", [None, True, "low"])
def test_a_model_that_can_thinks_unless_told_not_to(served, thinker, think):
    out = direct(thinker, thinking_budget=None, chat_template_kwargs={"enable_thinking": True})
    assert out.reasoning
    assert chat(served, think=think)["message"]["thinking"] == out.reasoning
    parts = lines(post(served, think=think, stream=True))
    assert "".join(part["message"].get("thinking", "") for part in parts) == out.reasoning
    assert "thinking" not in chat(served)["message"]


def test_a_format_is_followed(served):
    reply = chat(served, options={"num_predict": 300}, format=WEATHER)
    jsonschema.validate(json.loads(reply["message"]["content"]), WEATHER)
    assert chat(served, format="json")["message"]["content"].startswith("{")


def test_images_come_before_their_text(served, thinker):
    image = noise(64, 96)
    reply = chat(served, [user("Look") | {"images": [base64.b64encode(encoded(image)).decode()]}])
    assert is_same(reply, direct(thinker, [user("Look")], images=[image]))


def test_a_last_answer_is_continued_unless_it_is_empty(served, thinker):
    begun = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert is_same(chat(served, begun), direct(thinker, begun, continue_final_message=True))
    assert is_same(chat(served, [*HELLO, {"role": "assistant"}]), direct(thinker))
    assert chat(served, begun, format="json")["message"]["content"].startswith("{")


def test_tools_and_their_results_reach_the_prompt(served, thinker):
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo", "days": 1}}}
    caller = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "Rain."}
    sent = [*HELLO, caller | {"thinking": "Hm."}, result | {"tool_name": "weather"}]
    same = [*HELLO, caller | {"reasoning_content": "Hm."}, result]
    reply = chat(served, sent, tools=[WEATHER_TOOL])
    assert is_same(reply, direct(thinker, same, tools=[WEATHER_TOOL]))
    apart = [*HELLO, {"role": "thinking", "content": "Hm."}, caller, result]  # as Continue sends it
    assert chat(served, apart, tools=[WEATHER_TOOL])["message"] == reply["message"]


def test_a_result_finds_its_call_by_id_or_name_or_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "abc"]
    calls[2]["id"] = "own"
    marks = {"tool_call_id": "own"}, {"tool_name": "b"}, {}
    messages = [{"role": "assistant", "tool_calls": calls}, *({"role": "tool"} | m for m in marks)]
    body = OllamaChatRequest(messages=messages)
    caller, *results = body.to_request().messages
    made = [(call["id"], call["function"]["name"]) for call in caller["tool_calls"]]
    assert [(result["tool_call_id"], result["name"]) for result in results] == made[::-1]
    assert body.to_request().messages == [caller, *results]  # or no prefix would be cached


def test_a_silence_and_a_failure_in_a_stream_are_lines_that_clients_parse():
    formatter = OllamaChatFormatter("m")
    filler = json.loads(formatter.keep_alive())
    assert (filler["message"], filler["done"]) == ({"role": "assistant", "content": ""}, False)
    assert formatter.stream_error(ApiError("it broke", 500)) == '{"error":"it broke"}\n'


def test_a_long_history_loses_its_oldest_turns(guarded):
    system = {"role": "system", "content": "Be kind."}
    turns = [[user(f"{n}?" * 40), {"role": "assistant", "content": f"{n}!" * 40}] for n in range(9)]
    whole = [system, *(message for turn in turns for message in turn), *HELLO]
    kept = [system, *turns[-2], *turns[-1], *HELLO]
    long, short = (chat(guarded, each, model="llama") for each in (whole, kept))
    assert long["prompt_eval_count"] == short["prompt_eval_count"]
    assert long["message"] == short["message"]
    assert "the context is 512" in refusal(post(guarded, whole, model="llama", truncate=False))


def test_curl_needs_no_content_type_but_a_foreign_page_cannot_call(served):
    data = json.dumps({"messages": HELLO, "options": {"num_predict": 1}})
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert lines(served.http.post("/api/chat", content=data, headers=form))[-1]["done"]
    foreign = form | {"Origin": "https://other.test"}
    assert "origin" in refusal(served.http.post("/api/chat", content=data, headers=foreign), 403)


def test_the_servers_guards_answer_in_ollamas_shape(served, guarded):
    assert "API key" in refusal(httpx.get(f"{guarded.url}/api/tags", trust_env=False), 401)
    assert "not found" in refusal(post(guarded, model="absent", stream=True), 404)
    assert "not valid JSON" in refusal(served.http.post("/api/chat", content="{"))
    assert "--max-body-mib" in refusal(post(served, [user("a" * 2**21)]), 413)
    assert "no route" in refusal(served.http.get("/api/absent"), 404)
