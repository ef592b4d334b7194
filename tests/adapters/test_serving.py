"""Adapters from the command line and over HTTP."""

import pytest

import treadle
from tests.support.adapters import write_adapter
from tests.support.commands import json_lines, treadle_command
from tests.support.server import Server

PROMPT = "Wool comes from"


@pytest.fixture(scope="module")
def shelf(tiny, tmp_path_factory):
    """A folder of adapters, and the reply with each. One more lies outside it."""
    root = tmp_path_factory.mktemp("served") / "shelf"
    for seed, name in enumerate(("first", "second", "../outside")):
        write_adapter(root / name, tiny.reference, seed=seed)
    write_adapter(root / "dora", tiny.reference, use_dora=True)
    adapters = {name: root / name for name in ("first", "second")}
    with treadle.load(tiny.folder, threads=1, kv_cache_mib=4, adapters=adapters) as model:
        options = {"max_new_tokens": 12, "temperature": 0}
        replies = {n: model.generate(PROMPT, adapter=n, **options).text for n in (None, *adapters)}
    assert len(set(replies.values())) == 3
    return root, replies


def test_a_lone_adapter_answers_on_the_command_line(tiny, shelf):
    root, replies = shelf
    flags = "--raw", "--json", "--temperature", 0, "--max-new-tokens", 12, "--threads", 1
    done = treadle_command("run", "-m", tiny.folder, "--adapter", root / "first", *flags, PROMPT)
    assert replies["first"] in [line.get("text") for line in json_lines(done.stdout)]


def test_adapters_are_models_that_come_and_go(tiny, shelf):
    root, replies = shelf
    flags = "--name", "base", "--adapter", f"one={root / 'first'}", "--adapter-dir", root
    with Server("-m", tiny.folder, *flags, "--kv-cache-mib", 4, key="sesame") as server:

        def complete(model):
            body = {"model": model, "prompt": PROMPT, "max_tokens": 12, "temperature": 0}
            return server.http.post("/v1/completions", json=body)

        def text(model):
            reply = complete(model).json()
            assert reply["model"] == model
            return reply["choices"][0]["text"]

        def manage(verb, name, **headers):
            return server.http.post(f"/admin/adapters/{verb}", json={"name": name}, headers=headers)

        assert [text("base"), text("one")] == [replies[None], replies["first"]]
        assert complete("second").status_code == 404
        assert manage("add", "second", authorization="Bearer wrong").status_code == 401
        for path in ("../outside", str(root / "second"), "second/", ".", "*"):
            assert manage("add", path).status_code == complete(path).status_code == 404
        refused = manage("add", "dora")
        assert refused.status_code == 409
        assert "DoRA" in refused.text
        assert str(root) not in refused.text

        assert manage("add", "second").json()["parent"] == "base"
        assert manage("remove", "one").json()["deleted"]
        assert server.http.post("/admin/reload", json={}).status_code == 200
        cards = server.http.get("/v1/models").json()["data"]
        assert [card["id"] for card in cards] == ["base", "second"]
        assert text("second") == replies["second"]
        assert manage("remove", "second").status_code == 200
        assert complete("second").status_code == manage("remove", "second").status_code == 404
