"""Which answers a second run keeps. What it ends with is always what a fresh run gives."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

import treadle
from tests.support.commands import killed_at_byte, user
from tests.support.jobs import read_rows, write_rows
from tests.support.pictures import encoded, noise
from tests.support.qwen3_5 import tiny_qwen3_5
from treadle.cli.batch.executor import ModelIdentity
from treadle.cli.batch.formats import CsvFormat
from treadle.cli.batch.inputs import BatchRequest
from treadle.cli.batch.job import common_identity

FLAGS = ["--seed", 1, "--ignore-eos"]
SHORT = [*FLAGS, "--max-new-tokens", 4]
# Written by version 0.1.0 with FLAGS and `--kv-cache-pages 4 --page-size 16`, on the tiny Llama.
VERSION_1 = Path(__file__).parent / "data/batch_version_1"


def resumed(batch, source, output, *flags, status=0):
    """How many prompts it computed."""
    fresh = Path(f"fresh-{output}")
    batch(source, "-o", fresh, *flags, "--overwrite", status=status)
    batch(source, "-o", output, *flags, status=status)
    assert Path(output).read_bytes() == fresh.read_bytes()
    return len(batch.prompts)


def test_a_touched_or_copied_model_is_the_same(batch):
    Path("in.txt").write_text("one\ntwo")
    batch("in.txt", "-o", "out.jsonl", *SHORT)
    batch.model = shutil.copytree(batch.model, "copy")
    os.utime("copy/model.safetensors", (1, 1))
    assert resumed(batch, "in.txt", "out.jsonl", *SHORT) == 0
    Path("copy/generation_config.json").write_text('{"do_sample": true, "temperature": 9}')
    batch("in.txt", "-o", "out.jsonl", *SHORT, status=1)
    assert "not from this job" in batch.err


def test_images_count_by_their_content_and_size(batch):
    tiny_qwen3_5("model", vision=True)
    batch.model = "model"
    for seed, name in enumerate("ab"):
        Path(f"{name}.png").write_bytes(encoded(noise(128, 128, seed)))
    part = {"type": "image", "image": "b.png"}
    write_rows(
        Path("in.jsonl"), [{"prompt": "a", "images": ["a.png"]}, {"messages": [user([part])]}]
    )
    job = ["in.jsonl", "out.jsonl", *SHORT, "--logprobs", 0]
    assert resumed(batch, *job) == 2
    os.utime("a.png", (1, 1))
    assert resumed(batch, *job) == 0
    for name in "ab":
        Path(f"{name}.png").write_bytes(encoded(noise(128, 128, 9)))
        assert resumed(batch, *job) == 1
    assert resumed(batch, *job, "--max-image-tokens", 4) == 2


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("small", [["--context", 64], ["--kv-cache-pages", 4, "--page-size", 16]])
def test_a_reply_that_lacked_room_is_done_again_with_more(batch, output, small):
    write_rows(Path("in.jsonl"), [{"prompt": "a", "max_new_tokens": n} for n in (3, 90, None)])
    batch("in.jsonl", "-o", output, *FLAGS, *small)
    assert "at 64 tokens: 2." in batch.err
    assert resumed(batch, "in.jsonl", output, *FLAGS, *small) == 0
    assert resumed(batch, "in.jsonl", output, *FLAGS, "--context", 128) == 2
    batch("in.jsonl", "-o", output, *FLAGS, *small)
    assert batch.prompts == []


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_another_token_limit_redoes_only_the_replies_that_it_changes(batch, output):
    formats = [{"type": "json_schema", "schema": {"const": "z" * n}} for n in (2, 20)]
    rows = [{"prompt": "a", "response_format": each} for each in formats]
    write_rows(Path("in.jsonl"), [*rows, {"prompt": "a", "ignore_eos": True}])
    job = ["in.jsonl", output, "--seed", 1, "--max-new-tokens"]
    assert resumed(batch, *job, 10, status=1) == 3
    assert resumed(batch, *job, 30) == 2
    assert resumed(batch, *job, 25) == 1
    assert resumed(batch, *job, 10, status=1) == 2


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_an_edit_to_a_column_that_no_prompt_uses_costs_nothing(batch, output):
    job = ["in.csv", output, "--template", "{text}", *SHORT]
    Path("in.csv").write_text("index,text\n1,a\n2,b\n3,c")
    assert resumed(batch, *job) == 3
    Path("in.csv").write_text("index,text,new\n1,a,x\n9,c,y\n2,d,z")
    assert resumed(batch, *job) == 1
    assert read_rows(Path(f"{output}.superseded"))[0]["input"] == {"index": "2", "text": "b"}


def test_a_table_that_was_saved_again_resumes_unless_it_has_gained_a_column(batch):
    Path("in.txt").write_text("one\ntwo\nthree")
    batch("in.txt", "-o", "out.csv", *SHORT)
    table = pd.read_csv("out.csv", dtype=str, keep_default_na=False, engine="python")
    table.assign(notes="mine").to_csv("out.csv", index=False)
    before = Path("out.csv").read_bytes()
    batch("in.txt", "-o", "out.csv", *SHORT, status=1)
    assert ("column 'notes'" in batch.err, Path("out.csv").read_bytes()) == (True, before)
    table.iloc[[2, 0]].replace("one", "my edit").to_csv("out.csv", index=False)
    assert resumed(batch, "in.txt", "out.csv", *SHORT) == 1
    assert [row["input"] for row in read_rows(Path("out.csv.superseded"))] == [{"text": "my edit"}]


@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_resumes_as_another_spreadsheet_saves_it(batch, separator):
    Path("in.txt").write_text('one\ncafé "two"')
    batch("in.txt", "-o", "out.csv", *SHORT)
    table = pd.read_csv("out.csv", dtype=str, keep_default_na=False, engine="python")
    text = table.assign(reply="mine").to_csv(index=False, sep=separator).rstrip()
    Path("out.csv").write_text(text, encoding="cp1252")
    batch("in.txt", "-o", "out.csv", *SHORT, status=1)
    assert "line 3 is not UTF-8" in batch.err
    Path("out.csv").write_text(text, encoding="utf-8")
    batch("in.txt", "-o", "out.csv", *SHORT)
    assert (batch.prompts, list(pd.read_csv("out.csv").reply)) == ([], ["mine", "mine"])


def test_a_table_that_is_cut_at_any_byte_gives_its_whole_rows(tmp_path):
    form = CsvFormat([BatchRequest(1, cells={"text": 'é,"\n'})] * 2, {}, ",")
    rows = [form.encode(n, f"digest{n}", {"text": '"\r\n'}) for n in range(2)]
    data = form.header + b"".join(rows)
    for size in range(len(data) + 1):
        (tmp_path / "out.csv").write_bytes(data[:size])
        whole = [f"digest{n}" for n in range(2) if f'"digest{n}"'.encode() in data[:size]]
        assert [saved.digest for saved in form.read(tmp_path / "out.csv")] == whole


@pytest.mark.parametrize("output", ["out.csv", "openai.jsonl"])
def test_every_form_resumes_after_a_kill(batch, output):
    def row(n):
        if output == "out.csv":
            return {"id": n, "prompt": f"a\n{n}"}
        body = {"messages": [user(str(n))]}
        return {"custom_id": str(n), "url": "/v1/chat/completions", "body": body}

    def replies(name):
        if output == "out.csv":
            return Path(name).read_bytes()
        return [(r["custom_id"], r["response"]["body"]["choices"]) for r in read_rows(Path(name))]

    write_rows(Path("in.jsonl"), map(row, range(40)))
    flags = [*FLAGS, "--max-new-tokens", 20]
    job = ["batch", "-m", batch.model, "in.jsonl", "-o", output, *flags]
    killed_at_byte(2000, *job, "--max-active", 1)
    written = Path(output).read_bytes().count(b'-cut"\r\n' if output == "out.csv" else b"\n")
    batch("in.jsonl", "-o", output, *flags)
    assert 0 < len(batch.prompts) <= 40 - written < 40
    batch("in.jsonl", "-o", f"fresh-{output}", *flags)
    assert replies(output) == replies(f"fresh-{output}")


@pytest.mark.parametrize(
    ("flags", "digest"),
    [
        ("", "a0564fd066a1f60b"),
        ('--ignore-eos --stop a --stop b --temperature 1 --logit-bias {"5":2}', "3190fd6a879cdd93"),
        (
            '--no-skip-special-tokens --stop-token-ids 7 --json-schema {"const":1}',
            "c53fc4e68064d858",
        ),
    ],
)
def test_flags_keep_their_digests_so_that_saved_outputs_resume(batch, monkeypatch, flags, digest):
    monkeypatch.setattr(treadle.Model, "digest", lambda model: "the same weights")
    write_rows(Path("in.jsonl"), [{"id": 1, "prompt": "a", "top_k": 1}])
    job = ["in.jsonl", "-o", "out.jsonl", "--chat-template", "chatml", "--max-new-tokens", 4]
    batch(*job, *flags.split())
    assert read_rows(Path("out.jsonl"))[0]["digest"].partition("-")[0] == digest


@pytest.fixture
def version_1(batch, monkeypatch):
    """Its digests cover the dates that the model's files had, so those are put back."""
    shutil.copytree(VERSION_1, ".", dirs_exist_ok=True)
    monkeypatch.setattr(treadle.Model, "fingerprint", Path("fingerprint.txt").read_text().strip())
    return read_rows(Path("out.jsonl")) + read_rows(Path("out.jsonl.pending"))


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_an_output_of_version_1_resumes(batch, version_1, monkeypatch, output):
    for suffix in ("", ".pending"):
        Path(f"out.jsonl{suffix}").rename(f"{output}{suffix}")
    batch("in.jsonl", "-o", output, *FLAGS, status=1)
    assert batch.texts == ["cut by the pool", "cut JSON", "unfinished"]
    rows = read_rows(Path(output))
    for old in version_1:
        if "cut" not in old["id"]:
            assert rows[old["index"]] | {"digest": ""} == old | {"digest": ""}
    assert [row["id"] for row in read_rows(Path(f"{output}.superseded"))] == ["cut", "cut JSON"]

    monkeypatch.setattr(treadle.Model, "fingerprint", "after a touch")
    batch("in.jsonl", "-o", output, *FLAGS, status=1)
    assert batch.texts == ["cut JSON"]


def test_an_output_of_version_1_from_another_model_is_refused(batch, version_1, monkeypatch):
    monkeypatch.setattr(treadle.Model, "fingerprint", "another")
    batch("in.jsonl", "-o", "out.jsonl", *FLAGS, status=1)
    assert "not from this job" in batch.err
    assert Path("out.jsonl").read_bytes() == (VERSION_1 / "out.jsonl").read_bytes()


def test_nodes_must_hold_the_same_model():
    one = ModelIdentity("weights", None, 512, "dates")
    assert (
        common_identity("m", {"a": one, "b": one._replace(room=64, fingerprint="later")}).room == 64
    )
    with pytest.raises(treadle.ModelError, match="not the same model on a and on b"):
        common_identity("m", {"a": one, "b": one._replace(digest="others")})
