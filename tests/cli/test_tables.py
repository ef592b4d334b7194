"""Reading rows from files that pandas wrote, and from files as people type them."""

import datetime
import decimal
import json
import sys

import pandas as pd
import pytest

from treadle import InputError
from treadle.cli.tables import read_table
from treadle.cli.tables.table import PromptTemplate, TableRow

TICKETS = [
    {"id": "007", "text": 'It says "no", then stops.\n\nTwice; really', "team": "Zoë"},
    {"id": "2", "text": "a\tb|c", "team": ""},
    {"id": "3", "text": "=1+1", "team": "x,y"},
]
FRAME = pd.DataFrame(TICKETS)


@pytest.fixture
def read(tmp_path):
    def run(content, name="in.csv", wanted=("text",), format=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [row.cells for row in read_table(tmp_path / name, wanted, format).rows]

    return run


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["in.CSV", "in.txt"])
@pytest.mark.parametrize(
    "title", ["", 'Open tickets, May; "all"\n\n', "Text{0}{0}\n{0}{0}\n", "sep={0}\n"]
)
def test_a_sheet_reads_alike_however_it_was_saved(read, separator, encoding, name, title):
    text = title.format(separator) + FRAME.to_csv(sep=separator, index=False, lineterminator="\r\n")
    assert read(f"{text}{separator * 2}\r\n\r\n".encode(encoding), name) == TICKETS


@pytest.mark.parametrize("name", ["in.json", "in.jsonl", "in"])
@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_json(orient="records"),
        FRAME.to_json(orient="records", indent=2),
        FRAME.to_json(orient="records", lines=True),
        "\n".join(json.dumps(row, indent=2) for row in TICKETS),
    ],
)
def test_json_reads_alike_however_it_is_laid_out(read, name, text):
    assert read(text, name) == TICKETS


@pytest.mark.parametrize("name", ["in.parquet", "in"])
def test_parquet_gives_json_values(read, name):
    assert read(FRAME.to_parquet(), name) == TICKETS
    row = {
        "day": datetime.date(2024, 2, 1),
        "time": pd.Timestamp("2024-02-01 10:00:00.000000001"),
        "price": decimal.Decimal("1.10"),
        "score": float("nan"),
        "data": b"\xff",
        "tags": [{"a": 2**62}],
    }
    values = ["2024-02-01", "2024-02-01 10:00:00.000000001", "1.10", None, "/w==", [{"a": 2**62}]]
    assert read(pd.DataFrame([row]).to_parquet(), name) == [dict(zip(row, values, strict=True))]


def test_parquet_names_its_extra(read, monkeypatch):
    data = FRAME.to_parquet()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"treadle\[parquet\]"):
        read(data, "in.parquet")


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('text\nYes, no; maybe\n"a,\nb"', [{"text": "Yes, no; maybe"}, {"text": "a,\nb"}]),
        ('id, TEXT \n1, "a, b"', [{"id": "1", "TEXT": "a, b"}]),
        ("text\nemail, text, call", [{"text": "email, text, call"}]),
        ("id;text\n1;a,text,b", [{"id": "1", "text": "a,text,b"}]),
        ("id,text\n1, a", [{"id": "1", "text": " a"}]),
        ('id\ttext\n1\t"Hi" she said', [{"id": "1", "text": '"Hi" she said'}]),
        ("id,text,note\n1,a", [{"id": "1", "text": "a", "note": ""}]),
        (",text,,\n0,a,,", [{"column_1": "0", "text": "a"}]),
        ("x,text,x\n1,a,2", [{"x": "1", "text": "a", "x_3": "2"}]),
        ("id,text\n1,a\n\ufeffid,text\n2,b", [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]),
        ("id,text\n1,a\nID,Text\n2,b", [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]),
        ("Text,\nAll of May,\nid,text\n1,a", [{"id": "1", "text": "a"}]),
        ("Tickets, May\nSaved,2024-05-01\nid,text\n1,a", [{"id": "1", "text": "a"}]),
        ("text\n" + "a" * 200_000, [{"text": "a" * 200_000}]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_typed_tables(read, text, rows):
    assert read(text) == rows


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Thanks, friend"],
        ["Name a colour.", "Write a short, text, polite reply", "text"],
        ["[INST] Hi [/INST]", "{two"],
        ["Sum 1,2", "Why?"],
        ["Explain f(a,b)", "Hello, world", "Thanks, friend"],
        ["Name a colour.", "Write a short, text, polite reply", "Red, green, or blue?"],
        ["What is 1,000", "What is 2,000"],
        ["Explain the words token, text, context", "Name a colour."],
    ],
)
def test_prose_stays_lines(read, lines):
    assert read("\n".join(lines), "in.txt") == [{"text": line} for line in lines]


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ('Tickets\nid, text\n1, "a, b"', {"id": "1", "text": "a, b"}),
        ("Tickets\nSolved?,text\nno,a", {"Solved?": "no", "text": "a"}),
        ('Tickets\ntext\n"a\nb"', {"text": "a\nb"}),
    ],
)
def test_a_table_under_a_title_needs_no_suffix(read, text, row):
    assert read(text, "in") == [row]


def test_a_format_overrides_the_name(read):
    assert read("a,b\n1,2", format="lines") == [{"text": "a,b"}, {"text": "1,2"}]
    assert read('["a", "b"]', "in.json") == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("Title\nid;body\n1;a", "in.csv", "no column 'text', but 'id', 'body'"),
        ("id,body\n1,a", "in.txt", "no column 'text', but 'id', 'body'"),
        ('body\n"a\nb"\nc', "in.txt", "no column 'text', but 'body'"),
        ('id,What went wrong?\n1,"a\nb"\nTotal: 1', "in", "but 'id', 'What went wrong"),
        ("id\tWhat went wrong?\n1\ta\n2\tb\n3", "in", "but 'id', 'What went wrong"),
        ("id,body,kind\n1,a,text\n2,b,image", "in.csv", "line 1 could be the header"),
        ("body,kind\nHi,text\nBye,image", "in", "line 1 could be the header"),
        ("1,a,image\n2,b,text\n3,c,image", "in.csv", "line 1 could be the header"),
        ("id,text,\n1,Hello, you\n2,b,", "in.csv", "line 2: the row has 3 cells"),
        (FRAME.to_json(), "in.json", "one value or a whole column"),
        (json.dumps(FRAME.to_dict("list"), indent=1), "in.json", "one value or a whole column"),
        ("Name a colour.\nName a fabric.", "in.csv", "add a header row"),
        ("id,text\n1,a\n2,b, c", "in.csv", "line 3: the row has 3 cells, but the header has 2"),
        ("id,text\n1,a\nb", "in.csv", "line 3: the row has 1 cell"),
        ("id,text,x\n1,a\nb,c", "in.csv", "line 3: the row has 2 cells"),
        ('id,text\n1,"a\n2,b', "in.csv", "line 2: a cell that begins with a quote"),
        ("text,Text\na,b", "in.csv", "several columns named 'text'"),
        ("id,text\n1,café".encode("cp1252"), "in.csv", "line 2 is not valid text"),
        ("id,text\n", "in.csv", "no rows"),
        ("\n", "in.csv", "no rows"),
        ('// Tickets\n[\n{\n"text": "a"}]', "in.json", "line 1: not valid JSON"),
        ("[]", "in.json", "no rows"),
        ('[{"text": "a"},\n]', "in.json", "not valid JSON at line"),
        (b"PK\x03\x04\0", "in.xlsx", "save the sheet as CSV"),
        ("id,text", "in.parquet", "cannot be read as Parquet"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_cause(read, content, name, cause):
    with pytest.raises(InputError, match=cause):
        read(content, name)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{ticket text}: {N} {none}{tags}", '{n}: 1.5 ["é"]'),
        ('As {"a": {"b": 1}} or {}: {n}', 'As {"a": {"b": 1}} or {}: 1.5'),
        ("As {'a': 1}: {n}", "As {'a': 1}: 1.5"),
        ('As {{"a": {n}}} {{n}}', 'As {"a": 1.5} {n}'),
    ],
)
def test_a_template_takes_columns_and_keeps_other_braces(template, text):
    row = TableRow(1, {"Ticket_Text": "{n}", "n": 1.5, "none": None, "tags": ["é"]})
    assert PromptTemplate(template).fill(row) == text


@pytest.mark.parametrize("template", ["Classify:", "{{text}}", "{}"])
def test_a_template_needs_a_column(template):
    with pytest.raises(InputError, match="names no column"):
        PromptTemplate(template)
