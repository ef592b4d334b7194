"""`/v1/embeddings` and `/v1/rerank`."""

import json
import socket

import numpy as np
import pytest

import treadle
from tests.support.encoders import SENTENCE, TEXTS, tiny_encoder
from tests.support.server import Server, wait_for


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [tiny_encoder(tmp_path_factory.mktemp("m"), labels=n).folder for n in (0, 1)]


@pytest.fixture(scope="module")
def server(folders):
    models = "-m", folders[0], "--name", "vectors", "-m", folders[1], "--name", "scores"
    with Server(*models, "--max-queue-size", 1, key="sesame") as server:
        yield server


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openais_client_gets_the_vectors_that_python_does(form, server, folders):
    before = server.metric("treadle_prompt_tokens_total", model="vectors")
    reply = server.openai.embeddings.create(model="vectors", input=TEXTS, dimensions=16, **form)
    with treadle.load(folders[0], threads=1) as model:
        expected = model.embed(TEXTS, dimensions=16)
        tokens = sum(len(model.tokenizer.encode(text)) for text in TEXTS)
    np.testing.assert_array_equal([each.embedding for each in reply.data], expected)
    assert [each.index for each in reply.data] == list(range(len(TEXTS)))
    assert reply.usage.prompt_tokens == tokens
    assert server.metric("treadle_prompt_tokens_total", model="vectors") == before + tokens


def test_an_embedding_says_if_its_text_was_cut(server):
    body = {"input": ["a", SENTENCE * 50], "truncate": True, "normalize": False}
    first, second = server.http.post("/v1/embeddings", json=body).json()["data"]
    assert ("truncated" in first, second["truncated"]) == (False, True)
    assert np.linalg.norm(first["embedding"]) > 2


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_documents_come_back_by_relevance_and_are_cut_by_default(path, server, folders):
    texts = [*TEXTS[:3], SENTENCE * 50]
    with treadle.load(folders[1], threads=1) as model:
        scores = model.rerank("weft", texts, truncate=True).tolist()
        [short] = model.rerank("weft", ["a b"])
    body = {"model": "scores", "query": "weft", "documents": [{"text": texts[0]}, *texts[1:]]}
    results = server.http.post(path, json=body).json()["results"]
    assert [r["index"] for r in results] == sorted(range(4), key=lambda i: -scores[i])
    for result in results:
        index = result["index"]
        assert result["relevance_score"] == pytest.approx(1 / (1 + np.exp(-scores[index])))
        assert result["document"] == {"text": texts[index]}
        assert result.get("truncated", False) == (index == 3)
    body |= {"documents": ["a b c"] * 2, "top_n": 1, "max_tokens_per_doc": 2}
    results = server.http.post(path, json=body | {"return_documents": False}).json()["results"]
    relevance = pytest.approx(1 / (1 + np.exp(-short)))
    assert results == [{"index": 0, "relevance_score": relevance, "truncated": True}]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("embeddings", {"input": [[9906, 11]]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [5, 6]}, "input must be text"),
        ("embeddings", {"input": []}, "at least 1"),
        ("embeddings", {"input": ["a"] * 2049}, "the limit is 2,048"),
        ("embeddings", {"input": ["a", SENTENCE * 20]}, "input[1] has"),
        ("embeddings", {"input": "a", "prompt": "a " * 700, "truncate": True}, "prompt is too"),
        ("embeddings", {"input": "a", "prompt": " " * 20_000}, "prompt is too long"),
        ("embeddings", {"input": "a", "dimensions": 65}, "from 1 to 64"),
        ("embeddings", {"input": "a", "pooling": "cls"}, "pooling"),
        ("embeddings", {"input": "a", "model": "scores"}, "it can rerank"),
        ("rerank", {"query": "a", "documents": ["b"]}, "it can embed"),
        ("rerank", {"query": "a", "documents": [""] * 10_001}, "the limit is 10,000"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "it can embed"),
        ("completions", {"prompt": "a"}, "it can embed"),
    ],
)
def test_a_bad_request_is_a_400_with_its_cause(path, body, cause, server):
    reply = server.http.post(f"/v1/{path}", json=body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_the_key_and_the_health_check_cover_these_models(server):
    wrong = {"Authorization": "Bearer no"}
    assert server.http.post("/v1/embeddings", json={"input": "a"}, headers=wrong).status_code == 401
    assert server.http.get("/health", params={"deep": True}).status_code == 200


def test_a_full_queue_is_a_429_and_a_client_that_leaves_frees_it(server):
    def steps():
        return server.metric("treadle_steps_total", model="scores")

    before, count = steps(), 1500  # a step each
    body = json.dumps({"model": "scores", "query": SENTENCE * 12, "documents": ["a"] * count})
    head = "POST /v1/rerank HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as client:
        client.sendall((head + body).encode())
        wait_for(lambda: steps() > before)
        assert server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 429
    wait_for(lambda: server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 200)
    wait_for(server.is_idle)
    assert steps() < before + count
