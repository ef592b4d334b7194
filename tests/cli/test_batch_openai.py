"""OpenAI's batch format, against the client's types and the server's own responses."""

from pathlib import Path

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support.commands import user
from tests.support.jobs import read_rows, write_rows
from treadle.server import ServerSettings, create_app

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
TYPES = {CHAT: ChatCompletion, TEXT: Completion, RESPONSES: Response}
HI = {"messages": [user("hi")], "seed": 1, "max_tokens": 5}
CALLS = [
    (CHAT, HI),
    (CHAT, HI | {"n": 2, "logprobs": True, "top_logprobs": 2}),
    (TEXT, {"prompt": ["a", "bb"], "seed": 1, "n": 2}),
    (RESPONSES, {"input": "hi", "temperature": 0, "max_output_tokens": 16}),
    (TEXT, {"prompt": "abc", "max_tokens": 0, "echo": True}),
    (CHAT, HI | {"temperature": "hot"}),
    (CHAT, HI | {"top_p": 7}),
    (CHAT, {"messages": [user("x" * 600)]}),
]


def write_calls(calls):
    rows = [
        {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body}
        for n, (url, body) in enumerate(calls)
    ]
    write_rows(Path("in.jsonl"), rows)
    return rows


def essence(body):
    texts = [part["text"] for item in body.get("output", []) for part in item["content"]]
    return body.get("choices"), texts, body.get("error"), body.get("usage", {}).get("total_tokens")


def test_each_response_is_the_servers(batch):
    write_calls(CALLS)
    batch("in.jsonl", "-o", "out.jsonl", status=1)
    rows = read_rows(Path("out.jsonl"))
    assert [row["custom_id"] for row in rows] == [f"r{n}" for n in range(len(CALLS))]
    assert all(row.keys() == {"id", "custom_id", "response", "error"} for row in rows)
    assert [row["response"]["status_code"] for row in rows] == [200] * 5 + [400] * 3
    app = create_app(ServerSettings(sources=[str(batch.model)]))
    with TestClient(app, base_url="http://localhost") as client:
        for (url, body), row in zip(CALLS, rows, strict=True):
            served, ours = client.post(url, json=body), row["response"]["body"]
            assert essence(ours) == essence(served.json())
            if served.is_success:
                assert TYPES[url].model_validate(ours).usage.total_tokens > 0
                assert row["error"] is None
            else:
                assert BatchError.model_validate(row["error"]).message == ours["error"]["message"]
    assert rows[-1]["error"]["code"] == "context_length_exceeded"

    batch("in.jsonl", "-o", "out.jsonl", status=1)
    assert "already has 5 of 8" in batch.err
    assert read_rows(Path("out.jsonl")) == rows


def test_a_malformed_request_and_cut_json_fail_alone(batch):
    schema = {"name": "x", "schema": {"const": "z" * 20}}
    cut = HI | {"response_format": {"type": "json_schema", "json_schema": schema}}
    rows = write_calls([(CHAT, HI | {"model": "gpt-4o"}), (CHAT, cut), ("/v1/nothing", HI)])
    write_rows(Path("in.jsonl"), [*rows, {"custom_id": "bare"}, []])
    batch("in.jsonl", "-o", "out.jsonl", status=1)
    assert "the requests name gpt-4o" in batch.err
    good, *bad = read_rows(Path("out.jsonl"))
    assert good["error"] is None
    causes = ["its JSON", "/v1/nothing", "needs a custom_id", "JSON object"]
    assert all(cause in row["error"]["message"] for cause, row in zip(causes, bad, strict=True))


def test_the_replies_can_go_to_a_table(batch):
    write_calls([(CHAT, HI | {"response_format": {"type": "choice", "choices": ["yes"]}})])
    batch("in.jsonl", "-o", "out.csv")
    assert pd.read_csv("out.csv")[["custom_id", "reply"]].to_numpy().tolist() == [["r0", "yes"]]


@pytest.mark.parametrize(
    ("copies", "flags", "cause"), [(2, [], "same custom_id"), (1, ["--raw"], "--raw")]
)
def test_an_unclear_job_runs_nothing(batch, copies, flags, cause):
    write_rows(Path("in.jsonl"), write_calls([(CHAT, HI)]) * copies)
    batch("in.jsonl", "-o", "out.jsonl", *flags, status=1)
    assert (cause in batch.err, Path("out.jsonl").exists()) == (True, False)
