"""The OpenAPI document says what every route really answers, and /docs shows it offline."""

import json
import threading
from collections import defaultdict

import pytest
from jsonschema import Draft202012Validator

from tests.checkpoints.mock_hub import REPO, MockHub, publish
from tests.support.adapters import write_adapter
from tests.support.encoders import tiny_encoder
from tests.support.exchanges import HELLO, WEATHER, WEATHER_FUNCTION, WEATHER_TOOL, events, lines
from tests.support.server import Server
from tests.support.storyteller import storyteller
from treadle.server.openapi.document import REPLIES
from treadle.server.openapi.shapes import schema_of

JSON, EVENTS, LINES = "application/json", "text/event-stream", "application/x-ndjson"


def closed(schema):
    """The schema, with no field allowed that it does not describe. Clients get the open one."""
    if isinstance(schema, list):
        return [*map(closed, schema)]
    if not isinstance(schema, dict):
        return schema
    rule = (
        {"additionalProperties": False}
        if schema.get("type") == "object" and "properties" in schema
        else {}
    )
    return rule | {key: closed(value) for key, value in schema.items()}


class Checker:
    """Sends requests, checks the answers against the document, and notes what it has seen."""

    def __init__(self, server):
        self._http, self.seen = server.http, defaultdict(set)
        self.document = closed(server.http.get("/openapi.json").json())

    def __call__(self, route, body=None, *, status=200, query=None, **parts):
        method, path = route.split()
        response = self._http.request(method, path.format(**parts), json=body, params=query)
        assert response.status_code == status, response.text
        kind = response.headers["content-type"].partition(";")[0]
        responses = self.document["paths"][path][method.lower()]["responses"]
        schema = responses["200" if status == 200 else "4XX"]["content"][kind]["schema"]
        values = {
            JSON: lambda: [response.json()],
            EVENTS: lambda: events(response),
            LINES: lambda: lines(response),
            "text/plain": lambda: [response.text],
        }[kind]()
        validator = Draft202012Validator(schema | {"components": self.document["components"]})
        for value in values:
            validator.validate(value)
        if status == 200:
            assert not validator.is_valid({"unheard": "of"})
            self.seen[route].add(kind)
        return values[-1]

    def both_ways(self, route, body):
        self(route, body | {"stream": True})
        return self(route, body | {"stream": False})


@pytest.fixture(scope="module")
def hub(tiny):
    with MockHub() as hub:
        publish(hub, tiny.folder)
        del hub.files["m-Q8_0.gguf"]
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture(scope="module")
def server(thinker_folder, tiny, hub, tmp_path_factory, private_cache):
    root = tmp_path_factory.mktemp("described")
    write_adapter(root / "adapters" / "tuned", tiny.reference)
    models = {
        "thinker": thinker_folder,
        "llama": tiny.folder,
        "story": storyteller(root / "story"),
        "encoder": tiny_encoder(root / "encoder").folder,
        "ranker": tiny_encoder(root / "ranker", labels=1).folder,
    }
    flags = [each for name, folder in models.items() for each in ("-m", folder, "--name", name)]
    flags += "--adapter-dir", root / "adapters", "--kv-cache-mib", 16
    env = {"HOME": str(root), "HF_HOME": str(root), "HF_HUB_CACHE": str(root / "hub")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with Server(*flags, key="sesame", env=env) as running:
        yield running


def use_openais_routes(ask):
    chat = {"messages": HELLO, "max_tokens": 200, "thinking_budget": 3, "seed": 0}
    counted = {"stream_options": {"include_usage": True}}
    scored = {"logprobs": True, "top_logprobs": 2, "max_tokens": 12, "n": 2}
    for more in (scored | counted, {"tools": [WEATHER_TOOL], "tool_choice": "required"}):
        ask.both_ways("POST /v1/chat/completions", chat | more)
    for more in (counted, {"echo": True, "logprobs": 2}):
        ask.both_ways("POST /v1/completions", {"prompt": "Hi", "max_tokens": 3} | more)
    for more in ({}, {"encoding_format": "base64", "truncate": True, "input": "a " * 999}):
        ask("POST /v1/embeddings", {"model": "encoder", "input": "a"} | more)
    for route in ("POST /v1/rerank", "POST /v2/rerank"):
        ask(route, {"model": "ranker", "query": "a", "documents": ["b", "c " * 999]})

    talk = ask("POST /v1/conversations", {"metadata": {"a": "b"}})["id"]
    function = {"type": "function", **WEATHER_FUNCTION}
    group = {"type": "namespace", "name": "sky", "tools": [function]}
    for more in (
        {"top_logprobs": 1, "max_output_tokens": 12, "conversation": talk},
        {"tools": [group], "tool_choice": "required"},
        {"tools": [{"type": "custom", "name": "shell"}], "tool_choice": "required"},
    ):
        body = {"input": "Hi", "max_output_tokens": 160, "thinking_budget": 3, "seed": 0} | more
        response = ask.both_ways("POST /v1/responses", body)["id"]
    for method in ("GET", "DELETE"):
        ask(f"{method} /v1/responses/{{response_id}}", response_id=response)
        ask(f"{method} /v1/conversations/{{conversation_id}}", conversation_id=talk)


def use_anthropics_routes(ask):
    chat = {"messages": HELLO, "thinking": {"type": "enabled", "budget_tokens": 3}, "seed": 0}
    tools = {
        "tools": [{"name": "weather", "input_schema": WEATHER}],
        "tool_choice": {"type": "any"},
    }
    for more in ({"max_tokens": 12}, {"max_tokens": 200} | tools):
        ask.both_ways("POST /v1/messages", chat | more)
    ask("POST /v1/messages/count_tokens", chat)


def use_ollamas_routes(ask):
    short = {"options": {"num_predict": 4}, "logprobs": True, "top_logprobs": 1}
    calling = {"model": "story", "tools": [WEATHER_TOOL]}
    for more in (short, calling):
        reply = ask.both_ways("POST /api/chat", {"messages": HELLO} | more)
    assert reply["message"]["tool_calls"]
    ask.both_ways("POST /api/generate", {"prompt": "Hi"} | short)
    for route in ("chat", "generate", "show"):
        ask(f"POST /api/{route}", {"model": "story"})
    ask("POST /api/embed", {"model": "encoder", "input": ["a", "b"]})
    ask("POST /api/embeddings", {"model": "encoder", "prompt": "a"})
    ask.both_ways("POST /api/pull", {"model": REPO})
    for route in ("version", "tags", "ps"):
        ask(f"GET /api/{route}")


def use_our_own_routes(ask):
    ask("POST /generate", {"prompt": "Hi", "max_tokens": 2})
    ask("POST /tokenize", {"prompt": "Hi"})
    ask("POST /detokenize", {"tokens": [20]})
    ask("POST /admin/adapters/add", {"model": "llama", "name": "tuned"})
    for path in ("/tokenizer_info", "/v1/models", "/health", "/metrics", "/engine/view"):
        ask(f"GET {path}")
    ask("GET /v1/models/{name}", name="llama")
    ask("POST /admin/adapters/remove", {"name": "tuned"})
    ask("POST /admin/reload", {"model": "llama"})


def test_every_kind_of_successful_reply_is_as_described(server):
    ask = Checker(server)
    for use in (use_openais_routes, use_anthropics_routes, use_ollamas_routes, use_our_own_routes):
        use(ask)
    assert ask.seen == {
        f"{method.upper()} {path}": set(operation["responses"]["200"]["content"])
        for path, operations in ask.document["paths"].items()
        for method, operation in operations.items()
    }


def test_errors_are_as_described(server):
    ask = Checker(server)
    for route in ("POST /v1/chat/completions", "POST /v1/messages", "POST /api/chat"):
        ask(route, {"messages": 1}, status=400)
    ask("GET /health", query={"deep": "perhaps"}, status=400)
    assert '"422"' not in json.dumps(ask.document)  # FastAPI's own, which we never send


def test_every_schema_is_sound_and_none_hides_another(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    Draft202012Validator.check_schema({"$defs": schemas})
    for route, reply in REPLIES.items():
        schema_of((reply.whole, reply.event, reply.line), own := {})
        assert {name: schemas[name] for name in own} == own, route


@pytest.mark.extended
def test_the_viewer_needs_no_other_host_and_asks_for_a_key_if_there_is_one(server, served):
    from tests.support.browser import chromium, expect, tab

    with chromium() as browser:
        with tab(browser, served.url) as page:
            page.goto(f"{served.url}/docs")
            expect(page.locator("main")).to_contain_text("/v1/messages")
            expect(page.locator("[name=key]")).to_be_hidden()
        with tab(browser, server.url) as page:
            page.goto(f"{server.url}/docs")
            for key, shown in (("wrong", "key is missing or wrong"), ("sesame", "/v1/messages")):
                page.fill("[name=key]", key)
                page.press("[name=key]", "Enter")
                expect(page.locator("body")).to_contain_text(shown)
            page.click("[data-path='/v1/models']")
            expect(page.locator(".responses-wrapper")).to_contain_text("max_model_len")
            page.click(".try-out__btn")
            page.click(".execute")
            expect(page.locator(".live-responses-table")).to_contain_text('"thinker"')
