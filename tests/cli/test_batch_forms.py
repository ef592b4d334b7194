"""Columns in, columns out, and what a job says of its failures."""

import json
from pathlib import Path

import pandas as pd
import pytest

import treadle
from tests.support.commands import json_lines, treadle_command, user
from tests.support.jobs import read_rows, write_rows

FLAGS = ["--seed", 1, "--max-new-tokens", 6]
TEMPLATE = ["--template", "Classify: {text}"]
TICKETS = pd.DataFrame(
    {"id": [f"{n:03}" for n in range(20)], "text": [f'Née "{n}",\nnext; line' for n in range(20)]}
)


@pytest.fixture(scope="module")
def replies(tiny):
    with treadle.load(tiny.folder) as model:
        chats = ([user(f"Classify: {text}")] for text in TICKETS.text)
        return [model.chat(chat, seed=1, max_new_tokens=6).text for chat in chats]


def sheet(name, **options):
    return pd.read_csv(name, dtype=str, keep_default_na=False, engine="python", **options)


def forcing(text):
    return {"response_format": {"type": "choice", "choices": [text]}}


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_each_ticket_gets_one_reply_beside_its_columns(batch, replies, kind):
    options = {"orient": "records"} if kind == "json" else {"index": False}
    getattr(TICKETS, f"to_{kind}")(f"in.{kind}", **options)
    batch(f"in.{kind}", "-o", "out.jsonl", *TEMPLATE, *FLAGS)
    rows = read_rows(Path("out.jsonl"))
    assert [row["text"] for row in rows] == replies
    assert [row["input"] for row in rows] == TICKETS.to_dict("records")
    assert [row["id"] for row in rows] == list(TICKETS.id)
    assert "20 answered, 0 failed" in batch.err


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.TSV", "\t")])
def test_an_output_named_as_a_table_is_one(batch, replies, name, separator):
    TICKETS.to_csv("in.csv", index=False, sep=";")
    batch("in.csv", "-o", name, *TEMPLATE, *FLAGS)
    table = sheet(name, sep=separator)
    assert table[["id", "text"]].equals(TICKETS)
    assert [reply.removeprefix("'") for reply in table.reply] == replies
    assert Path(name).read_bytes().startswith(b"\xef\xbb\xbf")


def test_no_cell_becomes_a_formula(batch):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t1", "-1+A1"]
    plain = ["-1.5", "a;=1", "1-1"]
    rows = [{"prompt": "x", "=note": text, **forcing(text)} for text in formulas + plain]
    write_rows(Path("in.jsonl"), rows)
    batch("in.jsonl", "-o", "out.csv")
    table = sheet("out.csv")
    assert list(table.reply) == list(table["'=note"]) == [f"'{text}" for text in formulas] + plain
    assert b',"a;=1",' in Path("out.csv").read_bytes()


def test_an_output_can_be_the_next_input_and_samples_get_columns(batch):
    Path("in.txt").write_text("one\ntwo")
    batch("in.txt", "-o", "first.csv", "--template", "Say {text}", *FLAGS)
    batch("first.csv", "-o", "second.csv", "--template", "{text}: {reply}", "--n", 2, *FLAGS)
    batch("first.csv", "-o", "second.jsonl", "--template", "{text}: {reply}", "--n", 2, *FLAGS)
    first, second = sheet("first.csv"), sheet("second.csv")
    assert list(second.input_reply) == list(first.reply)
    expected = [row["samples"][1]["text"] for row in read_rows(Path("second.jsonl"))]
    assert [reply.removeprefix("'") for reply in second.reply_2] == expected


def test_a_dash_is_standard_input_and_output(tiny, replies, tmp_path):
    arguments = ["batch", "-m", tiny.folder, "-", "-o", "-", *TEMPLATE, *FLAGS]
    done = treadle_command(*arguments, input=TICKETS.to_csv(index=False).encode(), cwd=tmp_path)
    assert [row["text"] for row in json_lines(done.stdout)] == replies
    assert list(tmp_path.iterdir()) == []


def test_own_columns_pass_through_but_a_slip_for_an_option_does_not(batch):
    own = {"Prompt": "a", "speed": 3, "max_new_tokens": 2, "ignore_eos": True}
    slips = [{"prompt": "b", name: 1} for name in ("max_tokens", "temprature", "image", "Seed")]
    write_rows(Path("in.jsonl"), [own, *slips])
    batch("in.jsonl", "-o", "out.jsonl", status=1)
    first, *others = read_rows(Path("out.jsonl"))
    assert (first["input"], len(first["generated_token_ids"])) == (own, 2)
    meant = ["max_new_tokens", "temperature", "images", "seed"]
    assert all(f"mean {name}?" in row["error"] for name, row in zip(meant, others, strict=True))


def test_with_a_template_every_column_is_data(batch):
    rows = [{"text": "a", "n": 3, "temperature": -5}, {"n": 1}, {"text": " "}]
    write_rows(Path("in.jsonl"), rows)
    batch("in.jsonl", "-o", "out.jsonl", *TEMPLATE, *FLAGS, status=1)
    assert batch.texts == ["Classify: a"]
    for said in ("set no option: n, temperature", "line 2: the row has no 'text'", "line 3: "):
        assert said in batch.err


@pytest.mark.parametrize(
    ("name", "text", "flags", "cause"),
    [
        ("in.csv", "id,text\n1,a", [], '--template "{text}"'),
        ("in.jsonl", '{"id": 1, "text": "a"}', [], '--template "{text}"'),
        ("in.jsonl", '{"body": "a"}', TEMPLATE, "no column 'text', but 'body'"),
        ("in.csv", "prompt,temperature\na,21", [], "could be data or an option"),
        ("in.csv", "prompt\na", ["-o", "out.xlsx"], "name it .csv"),
        ("in.csv", "prompt\na", ["-o", "in.csv", "--overwrite"], "a file of its own"),
    ],
)
def test_an_unclear_job_runs_nothing(batch, tmp_path, name, text, flags, cause):
    Path(name).write_text(text)
    batch(name, "-o", "out.csv", *flags, status=1)
    assert cause in batch.err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}


def test_an_empty_cell_is_no_prompt(batch):
    Path("in.csv").write_text("id,prompt\n1,\n2,a")
    batch("in.csv", "-o", "out.csv", *FLAGS, status=1)
    assert (batch.texts, "line 2: the row's 'prompt' is empty" in batch.err) == (["a"], True)


def test_failures_give_a_status_and_their_causes(batch):
    Path("in.txt").write_text("\n".join("x" * n for n in (600, 700, 800)))
    batch("in.txt", "-o", "out.csv", status=1)
    assert "treadle: line 1 and 2 more: the prompt has 6" in batch.err
    assert "0 answered, 3 failed" in batch.err
    assert all("the context is 512" in error for error in sheet("out.csv").error)


def test_a_row_that_is_nested_too_deeply_fails_alone(batch):
    lines = [f'{{"prompt": "a", "x": {"[" * depth}{"]" * depth}}}' for depth in (150, 900, 10**5)]
    Path("in.jsonl").write_text("\n".join(lines))
    batch("in.jsonl", "-o", "out.jsonl", *FLAGS, status=1)
    assert "line 2 and 1 more: JSON that is nested" in batch.err


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_a_schema_shapes_every_reply_and_cut_json_is_no_answer(batch, flags):
    Path("in.txt").write_text("one\ntwo")
    job = ["in.txt", "-o", "out.jsonl", "--json-schema", json.dumps({"const": "z" * 200}), *flags]
    batch(*job, "--max-new-tokens", 9, status=1)
    assert "line 1 and 1 more: the reply was cut before the end of its JSON" in batch.err
    batch(*job)
    assert [json.loads(row["text"]) for row in read_rows(Path("out.jsonl"))] == ["z" * 200] * 2


def test_a_cut_tool_call_or_pattern_is_no_answer(batch):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "string", "pattern": "^z{300}$"}},
        "required": ["a"],
    }
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    rows = [
        {"prompt": "a", "tools": [tool], "tool_choice": "required"},
        {"prompt": "a", "response_format": {"type": "regex", "pattern": "z{300}"}},
    ]
    write_rows(Path("in.jsonl"), rows)
    for limit in (3, 70):  # before the call has its name, and in its arguments
        batch("in.jsonl", "-o", "out.jsonl", "--max-new-tokens", limit, status=1)
        assert "line 1: the reply was cut before the end of a tool call" in batch.err
        assert "line 2: the reply was cut before the end of its regex" in batch.err


def test_overwrite_starts_again(batch):
    Path("in.txt").write_text("one\ntwo")
    Path("out.csv").write_text("my notes")
    batch("in.txt", "-o", "out.csv", *FLAGS, status=1)
    assert Path("out.csv").read_text() == "my notes"
    batch("in.txt", "-o", "out.csv", "--overwrite", "--top-p", 7, status=1)
    assert Path("out.csv").read_text() == "my notes"
    for _ in range(2):
        batch("in.txt", "-o", "out.csv", "--overwrite", *FLAGS)
        assert batch.texts == list(sheet("out.csv").text) == ["one", "two"]
