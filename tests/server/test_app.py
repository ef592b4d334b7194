"""The app in this process, where a test can hold the engine still, or break it."""

import asyncio
import json
import tempfile
import threading

import pytest

import treadle
from tests.support.asgi import background_tasks, begin, client_of, loaded_model
from tests.support.engines import backend_of
from tests.support.exchanges import HELLO, refusal
from tests.support.server import PATIENCE
from treadle.server import ServerSettings, create_app
from treadle.text.grammar.matcher import GrammarMatcher

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": [20], "max_tokens": 10**6, "ignore_eos": True}
SHORT = {"prompt": [20], "max_tokens": 1}


@pytest.fixture
def app(endless_folder):
    options = {"threads": 1, "kv_cache_mib": 128, "max_active": 1, "max_batch_tokens": 64}
    options["policy"] = "fifo"  # so that a second request waits
    app = create_app(ServerSettings(sources=(str(endless_folder),), load_options=options))
    yield app
    loaded_model(app).close()


def opened_streams(app, monkeypatch):
    """A queue that gets the engine's stream of each request, once that request is queued."""
    manager, streams = loaded_model(app).manager, asyncio.Queue()
    open_stream = manager.open_stream

    async def recording(*prompts, **options):
        streams.put_nowait(stream := await open_stream(*prompts, **options))
        return stream

    monkeypatch.setattr(manager, "open_stream", recording)
    return streams


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_a_client_that_leaves_is_dropped_before_the_next_step(app, monkeypatch, phase, stream):
    loaded, streams = loaded_model(app), opened_streams(app, monkeypatch)
    stats, steps = loaded.model.stats, threading.Semaphore(0)
    backend = type(backend_of(loaded.model))
    forward = backend.forward

    def counted(*arguments):
        steps.release()
        return forward(*arguments)

    async def two_steps():
        """The second is scheduled after this call, so it has taken in all that came before."""
        while steps.acquire(blocking=False):
            pass
        for _ in range(2):
            assert await asyncio.to_thread(steps.acquire, timeout=PATIENCE)

    async def main():
        body = ENDLESS if phase == "decode" else SHORT | {"prompt": [21] * 100_000}
        leavers = []
        for each in (body, SHORT):
            leavers.append(begin(app, COMPLETIONS, each | {"stream": stream}))
            await streams.get()
            await two_steps()
        running, queued = leavers
        with loaded.manager.pause():
            before = stats()
            assert [each.phase for each in loaded.model.view().running] == [phase]
            assert before.waiting == 1
            assert before.free_pages < before.pool_pages
            await queued()
            assert (stats().active, stats().waiting) == (1, 0)
            await running()
            assert (stats().free_pages, stats().steps) == (before.pool_pages, before.steps)

    monkeypatch.setattr(backend, "forward", counted)
    asyncio.run(main())


def test_a_reader_that_stalls_holds_no_page_and_loses_nothing(app, monkeypatch):
    stats, streams = loaded_model(app).model.stats, opened_streams(app, monkeypatch)

    async def main():
        sent = asyncio.Queue(1)  # the headers fill it
        body = ENDLESS | {"max_tokens": 300, "stream": True, "logprobs": 0}
        leave = begin(app, COMPLETIONS, body, sent.put)
        await (await streams.get()).results()
        assert stats().free_pages == stats().pool_pages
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
    model = loaded_model(app).model

    def fail(*arguments):
        raise RuntimeError("the device is lost")

    async def health_after_its_probe(client):
        await client.get("/health")
        await background_tasks()
        return await client.get("/health")

    async def main():
        async with client_of(app) as client:
            with monkeypatch.context() as broken:
                broken.setattr(type(backend_of(model)), "forward", fail)
                assert "is lost" in refusal(await client.post("/generate", json=SHORT), 500)
                response = await health_after_its_probe(client)
                assert response.status_code == 503
                assert "is lost" in response.json()["error"]
                assert (await client.get("/health?deep=true")).status_code == 503
            assert (await health_after_its_probe(client)).status_code == 200

            model.close()
            assert "has stopped" in (await client.get("/health")).json()["error"]
            assert (await client.post("/admin/reload")).status_code == 200
            assert (await client.get("/health")).status_code == 200

    asyncio.run(main())


def test_a_stream_that_fails_ends_with_the_error(app, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("the device is lost")

    async def main():
        body = {"messages": HELLO, "stream": True, "n": 2}
        async with client_of(app) as client:
            return await client.post("/v1/chat/completions", json=body)

    monkeypatch.setattr(type(backend_of(loaded_model(app).model)), "forward", fail)
    *roles, last, _ = asyncio.run(main()).text.split("\n\n")
    assert len(roles) == 2
    assert "is lost" in json.loads(last.removeprefix("data: "))["error"]["message"]


class SkippingLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock a test can put forward."""

    skipped = 0

    def time(self):
        return super().time() + self.skipped

    async def skip(self, seconds):
        """Returns after the timers that fall due have run."""
        later = asyncio.Event()
        self.call_later(seconds, later.set)
        self.skipped += seconds
        await later.wait()


def test_a_conversation_expires_after_an_hour_without_a_turn(app):
    async def main():
        skip = asyncio.get_running_loop().skip
        async with client_of(app) as client:
            name = (await client.post("/v1/conversations")).json()["id"]
            path = f"/v1/conversations/{name}"
            turn = {"messages": HELLO, "conversation": name, "max_tokens": 1}
            await skip(3000)
            assert (await client.post("/v1/chat/completions", json=turn)).status_code == 200
            await skip(3000)
            assert (await client.get(path)).json()["id"] == name
            await skip(601)
            assert "expired" in refusal(await client.get(path), 404)

    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        runner.run(main())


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

    monkeypatch.setattr(GrammarMatcher, "advance", give_up)
    assert "too many states" in refusal(asyncio.run(main()))
    assert not loaded_model(app).is_suspect
