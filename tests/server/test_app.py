"""The app in this process, where a test can hold the engine still, or break it."""

import asyncio
import json
import tempfile

import httpx
import pytest

import treadle
from tests.support.exchanges import HELLO, refusal
from tests.support.server import wait_for
from treadle.server import ServerSettings, create_app
from treadle.text.constraining.guidance import Guide

ENDLESS = {"prompt": [20], "max_tokens": 10**6, "ignore_eos": True}
SHORT = {"prompt": [20], "max_tokens": 1}


@pytest.fixture
def app(endless_folder):
    options = {"threads": 1, "kv_cache_mib": 128, "max_active": 1, "max_batch_tokens": 64}
    options["policy"] = "fifo"  # so that a second request waits
    app = create_app(ServerSettings(sources=(str(endless_folder),), load_options=options))
    yield app
    version_of(app).close()


def version_of(app):
    return app.service.host.find(None).current


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


async def until(condition):
    await asyncio.to_thread(wait_for, condition)


def begin(app, body, send=None):
    """Gives a function that makes the client leave."""
    received = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    scope["headers"] = [(b"host", b"localhost")]
    answering = asyncio.create_task(app(scope, received.get, send or asyncio.Queue().put))

    async def leave():
        received.put_nowait({"type": "http.disconnect"})
        await answering

    return leave


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_dropped_before_the_next_step(app, stream):
    version = version_of(app)
    stats, view = version.model.stats, version.model.view

    async def main():
        for phase, body in (("decode", ENDLESS), ("prefill", SHORT | {"prompt": [21] * 100_000})):
            running = begin(app, body | {"stream": stream})
            await until(lambda phase=phase: [each.phase for each in view().running] == [phase])
            queued = begin(app, SHORT | {"stream": stream})
            await until(lambda: stats().waiting == 1)
            with version.manager.pause():
                before = stats()
                assert before.free_pages < before.pool_pages
                await queued()
                await until(lambda: stats().waiting == 0)
                await running()
                await until(lambda: stats().free_pages == stats().pool_pages)
                assert stats().steps == before.steps

    asyncio.run(main())


def test_a_reader_that_stalls_holds_no_page_and_loses_nothing(app):
    stats = version_of(app).model.stats

    async def main():
        sent, before = asyncio.Queue(1), stats().steps  # the headers fill it
        leave = begin(app, ENDLESS | {"max_tokens": 300, "stream": True, "logprobs": 0}, sent.put)
        await until(lambda: stats().steps >= before + 300)
        await until(lambda: stats().free_pages == stats().pool_pages)
        async with client_of(app) as client:
            assert (await client.post("/generate", json=SHORT)).status_code == 200
        stream = b""
        while not stream.endswith(b"data: [DONE]\n\n"):
            stream += (await sent.get()).get("body", b"")
        await leave()
        return stream

    chunks = [json.loads(event[6:]) for event in asyncio.run(main()).split(b"\n\n")[:-2]]
    scores = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    assert sum(len(each["tokens"]) for each in scores if each) == 300


def test_health_follows_an_engine_that_breaks_and_mends(app, monkeypatch):
    version = version_of(app)

    def fail(*arguments):
        raise RuntimeError("the device is lost")

    async def main():
        async with client_of(app) as client:
            with monkeypatch.context() as broken:
                broken.setattr(type(version.model._core.engine.stepper.backend), "forward", fail)
                assert "is lost" in refusal(await client.post("/generate", json=SHORT), 500)
                await client.get("/health")
                await until(lambda: version.fault)
                response = await client.get("/health")
                assert response.status_code == 503
                assert "is lost" in response.json()["error"]
                assert (await client.get("/health?deep=true")).status_code == 503
            await client.get("/health")
            await until(lambda: not version.fault)
            assert (await client.get("/health")).status_code == 200

            version.model.close()
            assert "has stopped" in (await client.get("/health")).json()["error"]
            assert (await client.post("/admin/reload")).status_code == 200
            assert (await client.get("/health")).status_code == 200

    asyncio.run(main())


def test_a_reload_needs_nowhere_to_write(app, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))

    async def main():
        async with client_of(app) as client:
            assert (await client.post("/admin/reload")).json()["version"] == 2
            assert (await client.post("/generate", json=SHORT)).status_code == 200

    asyncio.run(main())


def test_a_grammar_that_fails_in_mid_reply_is_the_clients_fault(app, monkeypatch):
    def give_up(*arguments):
        raise treadle.InputError("too many states")

    async def main():
        body = {"messages": HELLO, "response_format": {"type": "json_object"}}
        async with client_of(app) as client:
            return await client.post("/v1/chat/completions", json=body)

    monkeypatch.setattr(Guide, "advance", give_up)
    assert "too many states" in refusal(asyncio.run(main()))
    assert not version_of(app).is_suspect
