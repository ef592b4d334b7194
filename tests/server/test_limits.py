"""Requests that could exhaust the server: they are refused early, or wait in their own pool."""

import asyncio
import json
import re
import threading
import tracemalloc
from itertools import accumulate

import pytest

from tests.support.asgi import background_tasks, begin, client_of, loaded_model
from tests.support.commands import user
from tests.support.exchanges import HELLO, refusal
from tests.support.server import PATIENCE
from treadle.server import ServerSettings, api, create_app, thread_pools
from treadle.server.protocols import native
from treadle.server.protocols.openai_chat import ChatCompletionRequest

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SHORT = {"messages": HELLO, "max_tokens": 1}


@pytest.fixture(scope="module")
def app(endless_folder):
    options = {"threads": 1, "kv_cache_mib": 128}
    app = create_app(ServerSettings(sources=(str(endless_folder),), load_options=options))
    yield app
    loaded_model(app).close()


def post(app, path, data):
    async def main():
        async with client_of(app) as client:
            return await client.post(path, content=data)

    return asyncio.run(main())


def repeated(field, item, count):
    return b'{"%s":[%s]}' % (field, b",".join([item] * count))


def keys(count):
    return b"{%s}" % b",".join(b'"%d":0' % number for number in range(count))


def body(**fields):
    return json.dumps(fields).encode()


def calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return body(messages=[*HELLO, {"role": "assistant", "tool_calls": [call]}])


@pytest.mark.parametrize(
    ("path", "make", "words"),
    [
        (CHAT, lambda: repeated(b"messages", b"{}", 10**6), "objects and arrays.*100,000"),
        (MESSAGES, lambda: repeated(b"messages", b"[]", 10**6), "objects and arrays.*100,000"),
        (RESPONSES, lambda: keys(400_000), "keys.*300,000"),
        ("/detokenize", lambda: b'{"tokens":[' + b"1," * 10**7 + b"1]}", "values.*1,500,000"),
        (CHAT, lambda: calling("[" + "{}," * 10**6 + "1]"), "arguments of the tool calls"),
    ],
    ids=["messages", "turns", "keys", "ids", "arguments"],
)
def test_crowded_json_is_refused_before_it_is_built(app, path, make, words):
    data = make()
    post(app, path, b"{}")  # the first builds its validator
    tracemalloc.start()
    try:
        response = post(app, path, data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert re.search(words, refusal(response))
    assert peak < 5 * len(data)


@pytest.mark.parametrize(
    ("path", "make", "words"),
    [
        (CHAT, lambda: body(messages=HELLO * 20_001), "messages: there are 20,001.*20,000"),
        (MESSAGES, lambda: body(messages=[user([{}] * 20_001)]), "content: there are 20,001"),
        (RESPONSES, lambda: body(input=HELLO * 20_001), "input: there are 20,001"),
        ("/v1/conversations", lambda: body(items=HELLO * 20_001), "items: there are 20,001"),
        (CHAT, lambda: body(messages=HELLO, tools=[{}] * 2049), "tools: there are 2,049.*2,048"),
        (MESSAGES, lambda: body(messages=HELLO, tools=[{}] * 2049), "tools: there are 2,049"),
        (RESPONSES, lambda: body(input="a", tools=[{}] * 2049), "tools: there are 2,049"),
        (CHAT, lambda: keys(40_000), "40,000 fields.*1,000"),
        (CHAT, lambda: body(**SHORT, stop=[0] * 50_000), "stop: there are 50,000"),
        (
            CHAT,
            lambda: body(**SHORT, chat_template_kwargs={"x" * 2**24: 1}),
            "bytes are too many",
        ),
        ("/tokenize", lambda: body(prompt="織" * 1_400_000), "4,200,000 bytes.*4,194,304"),
        (
            MESSAGES + "/count_tokens",
            lambda: body(messages=[user("織" * 4_300_000)]),
            "bytes are too many",
        ),
        (
            "/v1/completions",
            lambda: body(prompt=[20] * 1000, n=128, echo=True, logprobs=20, max_tokens=0),
            "2,097,152",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_holds_in_every_protocol(app, path, make, words):
    assert re.search(words, refusal(post(app, path, make())))


def test_no_list_in_any_body_describes_more_than_its_first_fault(app):
    def lists(schema):
        if isinstance(schema, dict):
            if schema.get("type") == "list":
                yield schema
            schema = [value for key, value in schema.items() if "json_schema" not in key]
        for each in schema if isinstance(schema, list | tuple) else ():
            yield from lists(each)

    posts = {path for path, methods in app.openapi()["paths"].items() if "post" in methods}
    assert app.body_types.keys() == posts
    found = []
    for kind in app.body_types.values():
        kind.model_rebuild()
        found += lists(kind.__pydantic_core_schema__)
    assert found
    assert all(each.get("fail_fast") for each in found)


def test_detokenizing_is_bounded_by_its_text(app, monkeypatch):
    monkeypatch.setattr(native, "MAX_DETOKENIZED_BYTES", 100)
    token = loaded_model(app).model.tokenizer.token_to_id("x")
    assert post(app, "/detokenize", body(tokens=[token] * 100)).json()["text"] == "x" * 100
    assert "101 bytes" in refusal(post(app, "/detokenize", body(tokens=[token] * 101)))


def test_large_requests_hold_up_no_other_and_end_with_their_clients(app, monkeypatch):
    begun, has_begun, release = [], threading.Event(), threading.Event()
    convert = ChatCompletionRequest.to_request

    def held(self):
        if self.cache_salt == "large":
            assert threading.current_thread() is not threading.main_thread()
            begun.append(self)
            has_begun.set()
            release.wait(PATIENCE)
        return convert(self)

    async def main():
        large = body(**SHORT, cache_salt="large", user="x" * 2**20)
        leavers = [begin(app, CHAT, large) for _ in range(40)]
        assert await asyncio.to_thread(has_begun.wait, PATIENCE)
        async with client_of(app) as client:
            assert (await client.get("/health?deep=true")).status_code == 200
            for padding in (0, 2**17):
                reply = await client.post(CHAT, json=SHORT | {"user": "x" * padding})
                assert reply.status_code == 200
            for leave in leavers:
                await leave()
            release.set()
            assert (await client.post(CHAT, json=SHORT | {"user": "x" * 2**20})).status_code == 200

    monkeypatch.setattr(ChatCompletionRequest, "to_request", held)
    try:
        asyncio.run(main())
    finally:
        release.set()
    assert len(begun) == 1


def test_large_bodies_are_not_all_parsed_before_the_first_is_answered(app, monkeypatch):
    steps, release, convert, parse = (
        [],
        threading.Event(),
        ChatCompletionRequest.to_request,
        api.parse_body,
    )
    sizes, all_waiting, offload = [], asyncio.Event(), thread_pools.offload

    def parsing(*arguments):
        release.wait(PATIENCE)
        steps.append("parse")
        return parse(*arguments)

    def converting(self):
        steps.append("convert")
        return convert(self)

    async def counted(size, work, *arguments):
        def run():
            # As a long step does, it ends after the loop has heard of the step before.
            asyncio.run_coroutine_threadsafe(settle(), loop).result(PATIENCE)
            return work(*arguments)

        loop = asyncio.get_running_loop()
        sizes.append(size)
        if len(sizes) == 12:
            all_waiting.set()
        return await offload(size, run)

    async def settle():
        for _ in range(10):
            await asyncio.sleep(0)

    async def main():
        async with client_of(app) as client:
            large = body(**SHORT, user="x" * 2**19)
            replies = asyncio.gather(*(client.post(CHAT, content=large) for _ in range(12)))
            await asyncio.wait_for(all_waiting.wait(), PATIENCE)
            release.set()
            assert all(reply.status_code == 200 for reply in await replies)

    monkeypatch.setattr(api, "parse_body", parsing)
    monkeypatch.setattr(ChatCompletionRequest, "to_request", converting)
    monkeypatch.setattr(thread_pools, "offload", counted)
    asyncio.run(main())
    assert len(steps) == 24
    assert max(accumulate(1 if step == "parse" else -1 for step in steps)) <= 2


def test_the_rest_of_many_prompts_is_not_built_once_the_client_has_left(app, monkeypatch):
    version = loaded_model(app)
    built, has_begun, release = [], threading.Event(), threading.Event()
    encode = version.model.tokenizer.encode

    def held(text, *flags):
        built.append(text)
        has_begun.set()
        release.wait(PATIENCE)
        return encode(text, *flags)

    async def main():
        leave = begin(app, "/v1/completions", body(prompt=["Hello"] * 100))
        assert await asyncio.to_thread(has_begun.wait, PATIENCE)
        await leave()
        release.set()
        await background_tasks()

    monkeypatch.setattr(version.model.tokenizer, "encode", held)
    steps = version.model.stats().steps
    asyncio.run(main())  # which also waits for the loop's threads
    assert (len(built), version.model.stats().steps) == (1, steps)
