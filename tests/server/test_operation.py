import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection

import httpx
import openai
import pytest

from tests.support.commands import user
from tests.support.exchanges import HELLO, refusal
from tests.support.server import PATIENCE, Server, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of completions
ENDLESS = {"prompt": [20], "max_tokens": 10**6, "ignore_eos": True}
LONG_PREFILL = {"prompt": [20] * 200_000, "max_tokens": 1}
SHORT = {"prompt": [20], "max_tokens": 2}


@pytest.fixture(scope="module")
def narrow_server(endless_folder):
    """Two requests run, and two wait."""
    flags = "--max-active", 2, "--max-queue-size", 2, "--kv-cache-mib", 256
    flags += "--keep-alive-seconds", 0.05, "--max-conversations", 2, "--policy", "fifo"
    with Server("-m", endless_folder, *flags) as server:
        yield server


@pytest.fixture
def narrow(narrow_server):
    """With nothing of earlier tests left to count. Replies are counted in the order they end."""
    narrow_server.wait_until_idle()
    narrow_server.http.post("/generate", json=SHORT).raise_for_status()
    return narrow_server


@contextmanager
def sent(server, body, path="/v1/completions"):
    """A connection whose reply nobody has read yet."""
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE)
    try:
        connection.request("POST", path, json.dumps(body))
        yield connection
    finally:
        connection.close()


def wait_until(server, running, waiting=0):
    wait_for(
        lambda: (
            server.metric("treadle_requests_running") == running
            and server.metric("treadle_requests_waiting") == waiting
        )
    )


@pytest.mark.parametrize(
    ("body", "stream"), [(ENDLESS, True), (LONG_PREFILL, False)], ids=["decode", "prefill"]
)
def test_a_client_that_leaves_frees_its_pages(narrow, body, stream):
    before = narrow.metric("treadle_replies_total", finish_reason="cancelled")
    with sent(narrow, body | {"stream": stream}):
        wait_for(lambda: narrow.metric("treadle_pages_free") < narrow.metric("treadle_pages") - 2)
    narrow.wait_until_idle()
    wait_for(
        lambda: narrow.metric("treadle_replies_total", finish_reason="cancelled") == before + 1
    )


def test_a_full_queue_gives_429_until_a_waiting_client_leaves(narrow):
    with ExitStack() as clients:
        for count in (1, 2):
            clients.enter_context(sent(narrow, ENDLESS))
            wait_until(narrow, running=count)
        with sent(narrow, SHORT), sent(narrow, SHORT | {"stream": True}):
            wait_until(narrow, running=2, waiting=2)
            with pytest.raises(openai.RateLimitError) as caught:
                narrow.openai.chat.completions.create(model="m", messages=HELLO)
            assert caught.value.response.headers["retry-after"] == "1"
            refusal(narrow.http.post("/v1/messages", json={"messages": HELLO}), 429)
        wait_until(narrow, running=2)
        with sent(narrow, SHORT) as patient:
            wait_until(narrow, running=2, waiting=1)
            clients.close()
            assert patient.getresponse().status == 200
    narrow.wait_until_idle()


@pytest.mark.parametrize(
    ("path", "field", "sign"),
    [
        ("/v1/chat/completions", "messages", b": keep-alive"),
        ("/v1/messages", "messages", b"event: ping"),
        ("/v1/responses", "input", b"event: response.in_progress"),
    ],
)
def test_a_long_prefill_sends_keep_alives_and_health_answers(narrow, path, field, sign):
    before = narrow.metric("treadle_generated_tokens_total")
    replies = narrow.metric("treadle_replies_total")
    with sent(narrow, {field: [user("x " * 100_000)], "stream": True}, path) as connection:
        wait_until(narrow, running=1)
        response, seen = connection.getresponse(), 0
        while seen < 3:
            line = response.readline()
            assert line
            seen += line.startswith(sign)
        assert narrow.http.get("/health").json() == {"status": "ok"}
        assert narrow.metric("treadle_requests_running") == 1
    wait_for(lambda: narrow.metric("treadle_replies_total") == replies + 1)
    assert narrow.metric("treadle_generated_tokens_total") == before  # all of it was in the prefill


@pytest.mark.extended  # on real sockets; test_app.py has the quick form
def test_a_slow_reader_holds_nobody_up(narrow):
    """Its reply is several times what the sockets can hold."""
    body = {"messages": HELLO, "max_tokens": 5000, "ignore_eos": True, "stream": True, "n": 2}
    letter = narrow.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"][-1]
    body["logit_bias"] = {letter: 100}  # only tokens that write text have logprobs
    before = narrow.metric("treadle_generated_tokens_total")
    with sent(
        narrow, body | {"logprobs": True, "top_logprobs": 20}, "/v1/chat/completions"
    ) as slow:
        wait_for(lambda: narrow.metric("treadle_generated_tokens_total") == before + 10_000)
        narrow.wait_until_idle()
        assert narrow.http.post("/generate", json=SHORT).status_code == 200
        stream = slow.getresponse().read()
    assert stream.count(b'"top_logprobs"') == 10_000
    assert stream.endswith(b"data: [DONE]\n\n")


def test_deep_health_generates_a_token(narrow):
    before = narrow.metric("treadle_steps_total")
    assert narrow.http.get("/health").status_code == 200
    assert narrow.metric("treadle_steps_total") == before
    assert narrow.http.get("/health?deep=true").json() == {"status": "ok"}
    assert narrow.metric("treadle_steps_total") == before + 1


def test_metrics_and_the_log_count_a_request_without_its_text(narrow):
    growth = {
        "treadle_time_to_first_token_seconds_count": 2,
        "treadle_time_between_tokens_seconds_count": 8,
        "treadle_request_duration_seconds_count": 2,
        "treadle_generated_tokens_total": 10,
        "treadle_prompt_tokens_total": 2 * 37,
        "treadle_preemptions_total": 0,
    }
    before = {name: narrow.metric(name) for name in [*growth, "treadle_cached_tokens_total"]}
    body = {"prompt": "zyzzyva" * 5 + "!", "max_tokens": 5, "ignore_eos": True}
    responses = [narrow.http.post("/v1/completions", json=body) for _ in range(2)]
    growth["treadle_cached_tokens_total"] = sum(
        response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for response in responses
    )
    assert {name: narrow.metric(name) - before[name] for name in before} == growth
    assert growth["treadle_cached_tokens_total"] >= 32
    assert narrow.metric("process_cpu_seconds_total") > 0
    assert narrow.metric("process_resident_memory_bytes") > 2**20
    assert narrow.metric("treadle_http_requests_total", route="/v1/completions", status="200") >= 2

    request_id = responses[1].headers["x-request-id"]
    line = narrow.logged(f".*{request_id}.*")[0]
    assert re.search(r"POST /v1/completions 200 .* prompt=37 cached=\d+ output=5", line)
    log = "".join(narrow.log)
    assert log.count(request_id) == 1
    assert "zyzzyva" not in log


def test_a_conversation_is_the_same_as_its_history_in_any_protocol(served):
    client, extra = served.openai, {"seed": 1, "chat_template_kwargs": {"enable_thinking": False}}
    history = [{"role": "system", "content": "Be kind."}]
    conversation = client.conversations.create(items=history, metadata={"a": "b"})
    joined = {"model": "m", "extra_body": extra | {"conversation": conversation.id}}

    def by_chat(messages, **options):
        reply = client.chat.completions.create(messages=messages, max_tokens=6, **options)
        return reply.choices[0].message.content

    turns = [
        lambda new: by_chat(new, **joined),
        lambda new: client.responses.create(input=new, max_output_tokens=6, **joined).output_text,
        lambda new: (
            served.anthropic.messages.create(messages=new, max_tokens=6, **joined).content[0].text
        ),
    ]
    for number, turn in enumerate(turns):
        with pytest.raises(openai.BadRequestError):  # which must leave no trace
            by_chat([user("x" * 5000)], **joined)
        history.append(user(f"Question {number}"))
        answer = turn(history[-1:])
        assert answer == by_chat(history, model="m", extra_body=extra)
        history.append({"role": "assistant", "content": answer})

    assert client.conversations.retrieve(conversation.id).metadata == {"a": "b"}
    assert client.conversations.delete(conversation.id).deleted
    with pytest.raises(openai.NotFoundError, match=conversation.id):
        by_chat(HELLO, **joined)


def test_a_conversation_takes_its_turns_in_order(narrow):
    chat, conversation = "/v1/chat/completions", narrow.openai.conversations.create().id
    body = {"messages": HELLO, "conversation": conversation, "ignore_eos": True, "stream": True}
    short = body | {"max_tokens": 1, "stream_options": {"include_usage": True}}
    with ExitStack() as waiting:
        with sent(narrow, body, chat):
            wait_until(narrow, running=1)
            # A keep-alive brings the headers, so each has arrived before the next is sent.
            replies = [waiting.enter_context(sent(narrow, short, chat)).getresponse() for _ in "ab"]
            wait_until(narrow, running=1)
        first, second = (int(re.search(rb'"prompt_tokens":(\d+)', r.read())[1]) for r in replies)
    alone = narrow.openai.chat.completions.create(model="m", messages=HELLO, max_tokens=1)
    assert first == alone.usage.prompt_tokens < second  # the turn that was left is not kept

    assert "n must be 1" in refusal(narrow.http.post(chat, json=body | {"n": 2}))
    narrow.openai.conversations.create()
    assert "2 conversations" in refusal(narrow.http.post("/v1/conversations"), 429)


def test_an_idle_conversation_expires(guarded):
    path = f"/v1/conversations/{guarded.openai.conversations.create().id}"
    wait_for(lambda: guarded.http.get(path).status_code == 404)


def test_sigterm_lets_requests_finish_and_takes_no_more(endless_folder):
    variables = {"TREADLE_MODEL": str(endless_folder), "TREADLE_API_KEY": "sesame"}
    flags = "--max-active", 1, "--kv-cache-mib", 128, "--policy", "fifo"
    with Server(*flags, env=variables) as server, ThreadPoolExecutor(1) as thread:
        refusal(server.http.get("/v1/models"), 401)
        server.http.headers["x-api-key"] = "sesame"
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}):
            waiting = thread.submit(server.http.post, "/v1/completions", json=ENDLESS | SHORT)
            wait_until(server, running=1, waiting=1)
            server.process.send_signal(signal.SIGTERM)
            server.logged("Draining 2 requests")
            wait_for(lambda: is_refused(server))
        assert waiting.result().json()["usage"]["completion_tokens"] == 2
        assert server.process.wait(PATIENCE) == 0


def test_a_request_that_outlasts_the_drain_is_told(endless_folder):
    with Server("-m", endless_folder, "--kv-cache-mib", 128, "--drain-seconds", 0.1) as server:
        stream = server.openai.completions.create(
            model="m", prompt="a", max_tokens=10**6, stream=True, extra_body={"ignore_eos": True}
        )
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(PATIENCE) == 0


def is_refused(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(server.url).port)) != 0
