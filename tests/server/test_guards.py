import copy
import json
import pickle
import re
import socket
import subprocess
import sys

import anthropic
import httpx
import jsonschema
import openai
import pytest

from tests.support.commands import treadle_command, user
from tests.support.exchanges import HELLO, WEATHER, WEATHER_TOOL, refusal, valid
from tests.support.pictures import data_url, encoded, noise
from tests.support.server import PATIENCE
from treadle import InputError
from treadle.server import ServerSettings

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of completions
CHAT = "/v1/chat/completions"


def test_the_key_guards_all_but_health_and_the_page(guarded):
    with httpx.Client(base_url=guarded.url, trust_env=False, timeout=PATIENCE) as stranger:
        for path in ("/health", "/", "/page/index.html", "/docs", "/docs/viewer.js"):
            assert stranger.get(path).status_code == 200
        paths = guarded.http.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
        for method, path in [*routes, ("get", "/openapi.json")]:
            assert "API key" in refusal(stranger.request(method, path), 401)
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.with_options(api_key="sesam").models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic.with_options(api_key="sesam").models.list()


def test_several_models_answer_to_their_names(guarded):
    for client in (guarded.openai, guarded.anthropic):
        assert [valid(model).id for model in client.models.list()] == ["llama", "team/thinker"]
    assert guarded.openai.models.retrieve("team/thinker").max_model_len == 4096
    create = guarded.openai.chat.completions.create
    assert create(model="team/thinker", messages=HELLO, max_tokens=1).model == "team/thinker"
    with pytest.raises(openai.NotFoundError, match="llama, team/thinker"):
        create(model="gpt-5", messages=HELLO)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "models.test:8000", "Origin": "http://models.test:8000"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Origin": "https://friend.test"}, 200),
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_hosts_and_origins(guarded, headers, status):
    assert guarded.http.get("/v1/models", headers=headers).status_code == status


def test_the_log_describes_the_model(served):
    assert "thinker: context 4096, 1 thread, " in "".join(served.log)


def test_no_host_or_origin_is_allowed_by_default(served):
    assert served.url.startswith("http://127.0.0.1:")
    for headers in ({"Host": "models.test"}, {"Origin": "https://friend.test"}):
        assert "not allowed" in refusal(served.http.post(CHAT, headers=headers), 403)


def test_an_allowed_origin_passes_its_preflight_without_a_key(guarded):
    headers = {"Origin": "https://friend.test", "Access-Control-Request-Method": "POST"}
    response = httpx.options(guarded.url + CHAT, headers=headers, trust_env=False, timeout=PATIENCE)
    assert response.status_code == 200
    assert response.headers["access-control-allow-origin"] == "https://friend.test"


def test_an_image_is_never_read_or_fetched(served, tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(encoded(noise(64, 64)))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/picture.png"
        for place in (str(path), path.as_uri(), url):
            parts = [
                {"type": "image", "image": place},
                {"type": "image", "source": {"type": "url", "url": place}},
                {"type": "image_url", "image_url": {"url": place}, "path": place},
                {"type": "input_image", "image_url": place},
            ]
            for part in parts:
                refusal(served.http.post(CHAT, json={"messages": [user([part])]}))
                refusal(served.http.post("/v1/messages", json={"messages": [user([part])]}))
                refusal(served.http.post("/v1/responses", json={"input": [user([part])]}))
            refusal(served.http.post(CHAT, json={"messages": HELLO, "images": [place]}))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"n": 129}, "128"),
        ({"stop": ["x"] * 65}, "64 stop strings"),
        ({"stop": "x" * 257}, "256 characters"),
        ({"logprobs": True, "top_logprobs": 21}, "20"),
        ({"messages": [user([picture(data_url(noise(8, 8)))] * 33)]}, "limit is 32"),
        ({"messages": [user([picture("data:image/png;base64,AAAA")])]}, "PNG"),
        ({"messages": [user([picture("data:image/png;base64,é")])]}, "base64"),
        ({"messages": [user([{"type": "text"}])]}, "messages.0.content.0"),
        ({"chat_template_kwargs": {"messages": []}}, "messages"),
        ({"messages": [user([{"type": "text", "text": "x" * 2**19}] * 3)]}, "bytes are too many"),
        ({"messages": [{"role": "assistant", "function_call": {}}]}, "function_call"),
        ({"temperature": -1}, "temperature"),
        ({"seed": 1, "random_seed": 2}, "another name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_names_itself(served, change, words):
    assert words in refusal(served.http.post(CHAT, json={"messages": HELLO, **change}))


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_gives_both_sizes(served, stream):
    with pytest.raises(openai.BadRequestError, match=r"5000 tokens.*4096") as caught:
        served.openai.completions.create(model="m", prompt=[20] * 5000, stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[]", "object"),
        (b'{"temperature": NaN}', "finite"),
        (b'{"temperature": 1e999}', "finite"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"metadata":' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 50_000, "64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_no_request(served, body, words):
    for path in (CHAT, "/v1/messages"):
        assert words in refusal(served.http.post(path, content=body))


def test_a_large_body_is_refused_with_or_without_its_length(served):
    body = b" " * (2 * 2**20 + 1)
    for content in (body, iter([body])):
        assert "2,097,152" in refusal(served.http.post(CHAT, content=content), 413)


def test_routing_errors_have_the_protocols_shape(served):
    assert "/v1/nothing" in refusal(served.http.get("/v1/nothing"), 404)
    assert f"mean {CHAT}?" in refusal(served.http.post("/chat/completions"), 404)
    assert "mean /v1/messages?" in refusal(served.http.post("/v1/v1/messages"), 404)
    refusal(served.http.get("/v1/messages"), 405)
    assert "deep" in refusal(served.http.get("/health?deep=perhaps"))


CALL = {"id": "c", "function": {"name": "weather", "arguments": "{}"}}
SOUND = {
    CHAT: {
        "messages": [
            user([{"type": "text", "text": "a"}]),
            {"role": "assistant", "tool_calls": [CALL]},
            *HELLO,
        ],
        "tools": [
            {**WEATHER_TOOL, "function": {"name": "weather", "parameters": {"type": "object"}}}
        ],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "logit_bias": {"20": 1},
        "chat_template_kwargs": {"enable_thinking": False},
        "reasoning_effort": "low",
        "seed": 1,
        "max_tokens": 1,
    },
    "/v1/completions": {
        "prompt": [[20]],
        "echo": True,
        "logprobs": 1,
        "stop": ["x"],
        "cache_salt": "s",
        "max_tokens": 1,
    },
    "/v1/responses": {
        "input": [user("a"), {"type": "function_call_output", "call_id": "c", "output": "b"}],
        "text": {"format": {"type": "json_schema", "schema": {"required": WEATHER["required"]}}},
        "metadata": {"a": "b"},
        "instructions": "c",
        "max_output_tokens": 1,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [user([{"type": "tool_result", "tool_use_id": "c", "content": "b"}]), *HELLO],
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "max_tokens": 1,
    },
    "/tokenize": {"model": "m", "prompt": "a"},
    "/detokenize": {"tokens": [20]},
}


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize("route", SOUND)
def test_no_wrong_value_anywhere_gives_a_500(served, route):
    assert served.http.post(route, json=SOUND[route]).status_code == 200
    for *parents, last in places(SOUND[route]):
        if str(last).startswith("max_"):
            continue  # the reply would be long
        for wrong in (None, -1, 10**30, "", "\ud800", [], [[None]], {}, {"\ud800": 0.5}):
            body = holder = copy.deepcopy(SOUND[route])
            for key in parents:
                holder = holder[key]
            holder[last] = wrong
            response = served.http.post(route, content=json.dumps(body))
            if response.status_code != 200:
                refusal(response)


def test_openapi_describes_each_body(served):
    document = served.http.get("/openapi.json").json()
    for route, body in SOUND.items():
        content = document["paths"][route]["post"]["requestBody"]["content"]
        name = content["application/json"]["schema"]["$ref"].rpartition("/")[2]
        assert body.keys() <= document["components"]["schemas"][name]["properties"].keys()
    chat = SOUND[CHAT] | {"stop": "x", "store": False, "random_seed": 1}
    jsonschema.validate(chat, document | {"$ref": "#/components/schemas/ChatCompletionRequest"})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sources": ("a", "a")}, "same name"),
        ({"names": ("a", "b")}, "2 names"),
        ({"api_key": " "}, "empty"),
        ({"port": 70000}, "65535"),
        ({"max_queue_size": 0}, "max_queue_size"),
        ({"stored_responses_mib": -1}, "stored_responses_mib"),
    ],
)
def test_bad_settings(settings, words):
    with pytest.raises(InputError, match=words):
        ServerSettings(**{"sources": ("a",), **settings})


def test_settings_can_be_sent_to_a_replica():
    settings = ServerSettings(sources=("a",), api_key="k", allowed_hosts=("b",))
    assert pickle.loads(pickle.dumps(settings)) == settings


def test_the_settings_are_read_without_the_servers_libraries():
    script = (
        "import sys; from treadle.server import ServerSettings\n"
        "assert not {'fastapi', 'pydantic', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=PATIENCE)


def test_a_port_may_be_taken_before_or_during_the_load():
    """In a process of its own, since `serve` sets up signals, logging and the allocator."""
    script = """
import socket, treadle.server
rival = socket.socket()
rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
rival.bind(("127.0.0.1", 0))
settings = treadle.server.ServerSettings(sources=("a",), port=rival.getsockname()[1])
for when in ("during", "before"):
    try:
        treadle.server.serve(settings, lambda settings: rival.listen())
    except treadle.InputError as error:
        print(when, error)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=PATIENCE)
    assert re.findall(r"(\w+) cannot listen on 127.0.0.1 port \d+", said) == ["during", "before"]


def test_a_model_that_does_not_load_is_one_line(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(b"GGUF")
    done = treadle_command("serve", "-m", path, "--port", 0, "--watch", status=1)
    assert done.stderr.count("\n") == 1
    assert str(path) in done.stderr
