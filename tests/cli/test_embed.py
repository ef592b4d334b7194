"""`treadle embed`."""

import json

import numpy as np
import pytest
from pyarrow import parquet

import treadle
from tests.support.commands import json_lines
from tests.support.encoders import SENTENCE, tiny_encoder
from treadle.cli.dispatch import dispatch

TEXTS = ["a loom", "Crème, brûlée", "", *(f"thread {i}" for i in range(1030))]  # two chunks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("encoder"), num_hidden_layers=1).folder


@pytest.fixture(scope="module")
def model(folder):
    with treadle.load(folder, threads=1) as model:
        yield model


@pytest.fixture
def embed(folder, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(name, content, *flags, status=0):
        (tmp_path / name).write_text(content, "utf-8")
        found = dispatch(["embed", name, "-m", str(folder), "--threads", "1", *flags])
        printed = capfd.readouterr()
        assert found == status, printed.err
        return printed

    return run


def test_every_format_has_the_vectors_that_python_gives(embed, model, tmp_path):
    rows = "".join(json.dumps({"id": f"r{i}", "text": t}) + "\n" for i, t in enumerate(TEXTS))
    for name in ("out.npy", "out.jsonl", "out.parquet"):
        assert "1,033 texts embedded" in embed("in.jsonl", rows, "-o", name).err
    expected = model.embed(TEXTS)
    np.testing.assert_array_equal(np.load("out.npy"), expected)
    tables = (
        json_lines((tmp_path / "out.jsonl").read_text("utf-8")),
        parquet.read_table("out.parquet").to_pylist(),
    )
    for records in tables:
        np.testing.assert_array_equal([record.pop("embedding") for record in records], expected)
        assert records[1] == {"line": 2, "id": "r1", "text": TEXTS[1], "truncated": False}


def test_a_template_and_the_options_apply(embed, model):
    flags = "--template", "{title}: {body}", "--prompt", "b ", "--dimensions", "4", "--no-normalize"
    [record] = json_lines(embed("in.csv", "Title;Body\nloom;weft\n", "-o", "-", *flags).out)
    expected = model.embed(["b loom: weft"], dimensions=4, normalize=False)
    np.testing.assert_array_equal([record["embedding"]], expected)


def test_a_long_text_is_refused_before_any_output_or_is_cut_and_marked(embed):
    lines = "a\n" * 1100 + SENTENCE * 50
    printed = embed("in.txt", lines, "-o", "-", status=1)
    assert "in.txt, line 1101, has over" in printed.err
    assert not printed.out
    printed = embed("in.txt", "a\n\n" + SENTENCE * 50, "-o", "-", "--truncate")
    assert [record["truncated"] for record in json_lines(printed.out)] == [False, True]
    assert "1 truncated, from line 3" in printed.err


@pytest.mark.parametrize(
    ("name", "content", "output", "cause"),
    [
        ("in.txt", "a", "out.csv", "must end in .npy, .jsonl or .parquet"),
        ("in.txt", "a", "nowhere/out.npy", "no folder"),
        ("in.txt", "a", "kept.npy", "give --overwrite"),
        ("in.jsonl", '{"text": "a"}', "in.jsonl", "a file of its own"),
        ("in.csv", "id,body\n1,a", "out.npy", '--template "{body}"'),
        ("in.jsonl", '{"text": "a"}\n{"id": 2}', "out.npy", "line 2: the row has no 'text'"),
        ("in.jsonl", '{"text": "a"}\n{"text": ', "out.npy", "line 2:"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(name, content, output, cause, embed, tmp_path):
    (tmp_path / "kept.npy").write_text("kept")
    assert cause in embed(name, content, "-o", output, status=1).err
    assert {path.name for path in tmp_path.iterdir()} == {name, "kept.npy"}
    assert (tmp_path / "kept.npy").read_text() == "kept"
