"""Adapters from the command line and over HTTP."""

import json

import pytest

import treadle
from tests.support.adapters import write_adapter
from tests.support.commands import json_lines, treadle_command
from tests.support.server import Server
from treadle.cli.batch.inputs import read_input, read_requests
from treadle.cli.flags import PromptFlags

PROMPT = "Wool comes from"
GREEDY = "--temperature", 0, "--max-new-tokens", 12, "--threads", 1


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
    flags = "--raw", "--json", *GREEDY
    done = treadle_command("run", "-m", tiny.folder, "--adapter", root / "first", *flags, PROMPT)
    assert replies["first"] in [line.get("text") for line in json_lines(done.stdout)]


def test_chat_answers_with_its_adapter(tiny, shelf):
    adapter, options = shelf[0] / "first", {"max_new_tokens": 12, "temperature": 0}
    with treadle.load(tiny.folder, threads=1, kv_cache_mib=4, adapters={"a": adapter}) as model:
        hello = [{"role": "user", "content": "Hi"}]
        base, reply = (model.chat(hello, adapter=name, **options).text for name in (None, "a"))
    done = treadle_command("chat", "-m", tiny.folder, "--adapter", adapter, *GREEDY, input=b"Hi\n")
    assert done.stdout.strip() == reply.strip() != base.strip()


def batch(tiny, shelf, path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    adapters = "--adapter", shelf[0] / "first", "--adapter", shelf[0] / "second"
    raw = ["--raw"] * ("prompt" in rows[0])
    done = treadle_command("batch", path, "-o", "-", "-m", tiny.folder, *adapters, *GREEDY, *raw)
    return json_lines(done.stdout)


def test_a_batch_row_picks_its_adapter(tiny, shelf, tmp_path):
    rows = [{"prompt": PROMPT, "adapter": name} for name in shelf[1]]
    assert [row["text"] for row in batch(tiny, shelf, tmp_path / "in.jsonl", rows)] == [
        *shelf[1].values()
    ]


def test_an_openai_batch_names_its_adapter_as_the_model(tiny, shelf, tmp_path):
    body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "echo": True, "logprobs": 0}
    rows = [
        {"custom_id": str(name), "url": "/v1/completions", "body": body | {"model": name or "base"}}
        for name in shelf[1]
    ]
    answers = batch(tiny, shelf, tmp_path / "in.jsonl", rows)
    choices = [row["response"]["body"]["choices"][0] for row in answers]
    assert [choice["text"] for choice in choices] == [PROMPT + text for text in shelf[1].values()]
    assert len({choice["logprobs"]["token_logprobs"][1] for choice in choices}) == 3


@pytest.mark.parametrize("column", ["adapter", "Adapter", "adapters"])
def test_without_adapters_such_a_column_is_data(tmp_path, column):
    (tmp_path / "in.csv").write_text(f"prompt,{column}\nHi,USB-C\n")
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "Hi", column: "USB-C"}))
    for name in ("in.csv", "in.jsonl"):
        [row] = read_requests(read_input(tmp_path / name, None, None), PromptFlags(), None)
        assert (row.error, row.options, row.cells[column]) == (None, {}, "USB-C")
        assert row.has_own_columns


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
