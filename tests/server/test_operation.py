"""A real server as its operator meets it: queues, clients that leave, metrics and shutdown."""

import json
import re
import signal
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import openai
import pytest

from tests.support.commands import user
from tests.support.exchanges import HELLO, refusal
from tests.support.server import PATIENCE, Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of completions
CHAT = "/v1/chat/completions"
ENDLESS = {"messages": HELLO, "ignore_eos": True, "stream": True}
LONG_PREFILL = ENDLESS | {"messages": [user("x " * 100_000)]}
SHORT = {"prompt": [20], "max_tokens": 2}
# The events of a chat's stream that show how far it has come.
QUEUED, RUNNING = rb'"role":"assistant"', rb'"content":"[^"]'


@pytest.fixture(scope="module")
def narrow(endless_folder):
    """Two requests run, and two wait."""
    flags = "--max-active", 2, "--max-queue-size", 2, "--kv-cache-mib", 256
    flags += "--keep-alive-seconds", 0.05, "--max-conversations", 2, "--policy", "fifo"
    with Server("-m", endless_folder, *flags) as server:
        yield server


def connect(server):
    return HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE)


@contextmanager
def streaming(server, body, until=None, path=CHAT):
    """Gives a response that has been read up to an event. At the end its client leaves."""
    with closing(connect(server)) as connection:
        connection.request("POST", path, json.dumps(body), {"X-Api-Key": server.key or ""})
        with connection.getresponse() as response:
            assert response.status == 200
            if until:
                read_until(response, until)
            yield response
    server.logged(response.headers["x-request-id"])  # the server has let go of it


def read_until(response, pattern):
    assert any(re.search(pattern, line) for line in response)


@pytest.mark.parametrize(
    ("body", "event"), [(ENDLESS, RUNNING), (LONG_PREFILL, QUEUED)], ids=["decode", "prefill"]
)
def test_a_client_that_leaves_frees_its_pages(narrow, body, event):
    before = narrow.metric("treadle_replies_total", finish_reason="cancelled")
    with streaming(narrow, body, event):
        assert event is QUEUED or not narrow.is_idle()  # no event says when a prefill takes pages
    assert narrow.is_idle()
    assert narrow.metric("treadle_replies_total", finish_reason="cancelled") == before + 1


def test_a_client_that_leaves_before_its_status_is_noticed(narrow):
    with closing(connect(narrow)) as connection:
        connection.request("POST", CHAT, json.dumps(ENDLESS | {"stream": False}))
        narrow.http.post("/generate", json=SHORT).raise_for_status()
    narrow.logged(f"POST {CHAT} 499 .* finish=cancelled")
    assert narrow.is_idle()


def test_a_full_queue_gives_429_until_a_waiting_client_leaves(narrow):
    short = ENDLESS | {"max_tokens": 2}
    with ExitStack() as running:
        for _ in range(2):
            running.enter_context(streaming(narrow, ENDLESS, RUNNING))
        with streaming(narrow, short, QUEUED), streaming(narrow, short, QUEUED):
            with pytest.raises(openai.RateLimitError) as caught:
                narrow.openai.chat.completions.create(model="m", messages=HELLO)
            assert caught.value.response.headers["retry-after"] == "1"
            refusal(narrow.http.post("/v1/messages", json={"messages": HELLO}), 429)
        with streaming(narrow, short, QUEUED) as patient:
            running.close()
            assert b'"finish_reason":"length"' in patient.read()
    assert narrow.is_idle()


@pytest.mark.parametrize(
    ("path", "field", "queued", "sign"),
    [
        (CHAT, "messages", QUEUED, b"^: keep-alive"),
        ("/v1/messages", "messages", b"^event: message_start", b"^event: ping"),
        ("/v1/responses", "input", b"^event: response.created", b"^event: response.in_progress"),
    ],
    ids=["chat", "messages", "responses"],
)
def test_a_long_prefill_sends_keep_alives_and_health_answers(narrow, path, field, queued, sign):
    before = narrow.metric("treadle_generated_tokens_total")
    replies = narrow.metric("treadle_replies_total")
    body = {field: LONG_PREFILL["messages"], "stream": True}
    with streaming(narrow, body, queued, path) as response:
        for _ in range(3):
            read_until(response, sign)
        assert narrow.http.get("/health").json() == {"status": "ok"}
    assert narrow.metric("treadle_replies_total") == replies + 1
    assert narrow.metric("treadle_generated_tokens_total") == before  # all of it was in the prefill


@pytest.mark.extended  # on real sockets; test_app.py has the quick form
def test_a_slow_reader_holds_nobody_up(narrow):
    """Its reply is several times what the sockets can hold."""
    body = ENDLESS | {"max_tokens": 5000, "n": 2, "logprobs": True, "top_logprobs": 20}
    letter = narrow.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"][-1]
    body["logit_bias"] = {letter: 100}  # only tokens that write text have logprobs
    with streaming(narrow, body, QUEUED) as slow:
        # Its samples take both places, so two more run only when both have ended.
        both = narrow.http.post("/v1/completions", json=SHORT | {"n": 2})
        assert both.status_code == 200
        stream = slow.read()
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
    body = ENDLESS | {"conversation": narrow.openai.conversations.create().id}
    short = body | {"max_tokens": 1, "stream_options": {"include_usage": True}}
    with ExitStack() as waiting:
        with streaming(narrow, body, RUNNING):
            # A keep-alive brings the headers, so each has arrived before the next is sent.
            replies = [waiting.enter_context(streaming(narrow, short)) for _ in range(2)]
            assert narrow.metric("treadle_requests_running") == 1
            assert narrow.metric("treadle_requests_waiting") == 0
            assert "2 requests are waiting" in refusal(narrow.http.post(CHAT, json=short), 429)
        first, second = (int(re.search(rb'"prompt_tokens":(\d+)', r.read())[1]) for r in replies)
    alone = narrow.openai.chat.completions.create(model="m", messages=HELLO, max_tokens=1)
    assert first == alone.usage.prompt_tokens < second  # the turn that was left is not kept

    assert "n must be 1" in refusal(narrow.http.post(CHAT, json=body | {"n": 2}))
    narrow.openai.conversations.create()
    assert "2 conversations" in refusal(narrow.http.post("/v1/conversations"), 429)


def test_sigterm_lets_requests_finish_and_takes_no_more(endless_folder):
    variables = {"TREADLE_MODEL": str(endless_folder), "TREADLE_API_KEY": "sesame"}
    flags = "--max-active", 1, "--kv-cache-mib", 128, "--policy", "fifo"
    with Server(*flags, env=variables) as server, ExitStack() as clients:
        idle = clients.enter_context(closing(connect(server)))
        idle.request("GET", "/v1/models")
        assert b"API key" in idle.getresponse().read()
        server.key = "sesame"
        with streaming(server, ENDLESS, RUNNING):
            short = ENDLESS | {"max_tokens": 2}
            waiting = clients.enter_context(streaming(server, short, QUEUED))
            server.process.send_signal(signal.SIGTERM)
            server.logged("Draining 2 requests")
            assert idle.sock.recv(1) == b""  # idle connections are closed after the port is
            with pytest.raises(ConnectionRefusedError):
                connect(server).connect()
        assert b'"finish_reason":"length"' in waiting.read()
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
