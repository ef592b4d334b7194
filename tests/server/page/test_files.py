"""The routes of page_routes.py, without a browser."""

import asyncio
import re
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.server import wait_for
from treadle.server import page_routes
from treadle.server.api_error import ApiError
from treadle.server.markdown_worker import MAX_WAITING, MarkdownWorker

FILES = sorted(Path(page_routes.__file__).with_name("page").iterdir())
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg"}


def test_the_files_need_no_key_and_the_view_does(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=server.http.timeout) as keyless:
        for file in FILES:
            response = keyless.get("/" if file.suffix == ".html" else f"/page/{file.name}")
            assert response.content == file.read_bytes()
            assert response.headers["content-type"].startswith(TYPES[file.suffix])
            policy = response.headers["content-security-policy"]
            assert policy.startswith("default-src 'none';")
            assert not re.search(r"unsafe|\*|http", policy)
        assert keyless.get("/engine/view").status_code == 401


def test_only_the_pages_files_are_served(server):
    for name in ("missing.js", "page_routes.py", "..%2Flive.py", "%2E%2E", "%00"):
        assert server.http.get(f"/page/{name}").status_code == 404


def test_no_file_parses_markup_or_names_another_host():
    for file in FILES:
        source = file.read_text().replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"(inner|outer|Adjacent)HTML|DOMParser|https?://\w", source), file


def test_the_view_is_of_the_model_that_is_named(server):
    def last_step(**params):
        return server.http.get("/engine/view", params=params).json()["steps"][-1]

    wait_for(server.is_idle)  # a browser's request may be ending, and nothing here knows its id
    before = last_step()
    messages = [{"role": "user", "content": "Which view is this in?"}]
    request = {"model": "vision", "messages": messages, "max_tokens": 1}
    usage = server.http.post("/v1/chat/completions", json=request).json()["usage"]
    steps = server.http.get("/engine/view?model=vision").json()["steps"]
    latest = steps[-1]["rows"][0][0]
    computed = sum(tokens for step in steps for owner, tokens in step["rows"] if owner == latest)
    assert computed == usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    assert last_step() == last_step(model="llama") == before
    assert server.http.get("/engine/view?model=other").status_code == 404


def test_too_many_waiting_texts_are_refused():
    async def flood(worker):
        texts = map(worker.parse, map(str, range(MAX_WAITING + 1)))
        return await asyncio.gather(*texts, return_exceptions=True)

    *trees, refusal = asyncio.run(flood(MarkdownWorker()))
    assert all(f'"{index}"'.encode() in tree for index, tree in enumerate(trees))
    assert refusal.status == 429


def test_a_parser_that_cannot_start_is_refused_and_one_that_ends_leaks_nothing(monkeypatch):
    def status(program):
        monkeypatch.setattr(sys, "executable", program)
        with pytest.raises(ApiError, match="Markdown parser") as caught:
            asyncio.run(worker.parse("a"))
        return caught.value.status

    worker, before = MarkdownWorker(), psutil.Process().num_fds()
    assert status(__file__) == 501  # which may not be run
    assert [status("true") for _ in range(10)] == [503] * 10
    assert psutil.Process().num_fds() <= before
