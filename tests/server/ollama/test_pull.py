"""`/api/pull` from a mock hub, and then loading and unloading what it brought."""

import asyncio
import threading
from datetime import UTC, datetime

import pytest

import treadle
from tests.checkpoints.mock_hub import REPO, MockHub, publish
from tests.support.asgi import begin, client_of, loaded_model
from tests.support.exchanges import HELLO, lines, refusal
from tests.support.server import PATIENCE, Server
from treadle.server import ServerSettings, create_app
from treadle.server.protocols.ollama.managing import MAX_PULLS

NAME = f"hf.co/{REPO}"


@pytest.fixture(scope="module")
def hub(tiny):
    with MockHub() as hub:
        publish(hub, tiny.folder)
        del hub.files["m-Q8_0.gguf"]
        thread = threading.Thread(target=hub.serve_forever, args=[0.01])
        thread.start()
        yield hub
        hub.shutdown()
        thread.join()


@pytest.fixture(scope="module")
def server(hub, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    env = {"HOME": home, "HF_HOME": home, "HF_HUB_CACHE": home / "hub", "OLLAMA_MODELS": home / "o"}
    env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_TELEMETRY": 1}
    flags = "--on-demand", "--kv-cache-mib", 8, "--allow-host", "models.test"
    with Server(*flags, env={name: str(value) for name, value in env.items()}) as server:
        yield server


def post(server, route, **body):
    return server.http.post(f"/api/{route}", json={"model": NAME, **body})


def listed(server, route):
    return server.http.get(f"/api/{route}").json()["models"]


def test_a_model_is_pulled_loaded_and_unloaded(server, hub):
    assert listed(server, "tags") == []
    for route in ("show", "generate", "chat", "embed"):
        assert "not found" in refusal(post(server, route), 404)
    assert hub.requests == 0

    *_, progress, last = lines(post(server, "pull"))
    assert progress["completed"] == progress["total"] >= len(hub.files["model.safetensors"])
    assert last == post(server, "pull", stream=False).json() == {"status": "success"}
    [entry] = listed(server, "tags")
    assert post(server, "show").json()["details"] == entry["details"]
    assert listed(server, "ps") == []

    for route in ("generate", "chat"):
        reply = post(server, route, model=entry["name"], keep_alive="2h").json()
        [loaded] = listed(server, "ps")
        left = datetime.fromisoformat(loaded["expires_at"]) - datetime.now(UTC)
        assert (reply["done_reason"], round(left.total_seconds() / 3600)) == ("load", 2)
        assert post(server, route, keep_alive=0).json()["done_reason"] == "unload"
        assert listed(server, "ps") == []

    asked = {"messages": HELLO, "options": {"num_predict": 1}, "keep_alive": -1}
    cold, warm = (lines(post(server, "chat", **asked))[-1] for _ in range(2))
    assert cold["total_duration"] > cold["load_duration"] > 0
    assert cold["message"] == warm["message"]
    assert datetime.fromisoformat(listed(server, "ps")[0]["expires_at"]).year > 2200


def test_only_an_operator_pulls_and_only_from_the_hub(server, hub, tiny):
    before, outside = hub.requests, {"Host": "models.test"}
    for name in ("llama3.2:3b", str(tiny.folder), ""):
        refusal(post(server, "pull", model=name))
    response = server.http.post("/api/pull", json={"model": NAME}, headers=outside)
    assert "--api-key" in refusal(response, 403)
    assert hub.requests == before
    assert "owner/absent" in refusal(post(server, "pull", model="owner/absent", stream=False))


def test_pulls_are_limited_and_stop_when_their_clients_leave(tiny, monkeypatch):
    stopped, fail = threading.Semaphore(0), threading.Event()

    def endless(name, progress):
        try:
            while not fail.wait(0.01):
                progress("download", 1, 2)
            raise treadle.ModelError("the hub hung up")
        finally:
            stopped.release()

    async def run():
        sent = [asyncio.Queue() for _ in range(MAX_PULLS)]
        leaving = [begin(app, "/api/pull", {"model": NAME}, each.put) for each in sent]
        assert {(await each.get())["status"] for each in sent} == {200}
        async with client_of(app) as client:
            assert "limit" in refusal(await client.post("/api/pull", json={"model": NAME}), 429)
        for leave in leaving[1:]:
            await leave()
            assert await asyncio.to_thread(stopped.acquire, timeout=PATIENCE)
        fail.set()
        while (message := await sent[0].get())["more_body"]:
            pass
        assert message["body"] == b'{"error":"the hub hung up"}\n'

    monkeypatch.setattr(treadle, "pull", endless, raising=False)
    options = {"threads": 1, "kv_cache_mib": 8}
    app = create_app(ServerSettings(sources=(str(tiny.folder),), load_options=options))
    try:
        asyncio.run(run())
    finally:
        fail.set()
        loaded_model(app).close()
