"""Other projects' clients, at their defaults, get from the server what the Python API gives.

They need `pip install ".[clients]"`, and `npm install` in tests/clients/vercel.
"""

import json
import shutil
import socket
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from tests.support.clients import CLIENTS

pytestmark = pytest.mark.extended
CHATS = ["chat", "usage", "stream", "call", "streamed_call", "after_call", "structured"]
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason="needs the clients extra")


def check(got, expected, names=(*CHATS, "embeddings")):
    assert len([*filter(None, got["stream"])]) > 1
    got = got | {"stream": "".join(got["stream"]), "embeddings": np.array(got.get("embeddings"))}
    assert {name: got[name] for name in names} == {name: expected[name] for name in names}


@needs("ollama")
def test_ollamas_package(sandbox, expected):
    got = sandbox.python("use_ollama.py")
    check(got, expected)
    assert got["generate"] == expected["chat"]
    assert {"story:latest", "encoder:latest"} <= {*got["listed"]} & {*got["loaded"]}
    assert (got["capabilities"], got["missing"]) == (["completion", "tools"], 404)


@needs("langchain_openai")
@pytest.mark.parametrize("protocol", ["openai", "ollama"])
def test_langchain(protocol, sandbox, expected):
    check(sandbox.python("use_langchain.py", protocol), expected)


@needs("litellm")
def test_litellm(sandbox, expected):
    got = sandbox.python("use_litellm.py")
    for provider in ("openai", "vllm", "ollama"):
        check(got[provider], expected)


@needs("instructor")
def test_instructor(sandbox, expected):
    got = sandbox.python("use_instructor.py")
    assert got["extracted"] == got["streamed"] == expected["extracted"]
    assert got["structured"] == expected["structured"]


@needs("agents")
def test_openais_agents_sdk(sandbox, expected):
    got = sandbox.python("use_agents.py")
    for api in ("responses", "chat"):
        check(got[api], expected | expected["strict"], CHATS)


@needs_node
@pytest.mark.skipif(not (CLIENTS / "vercel/node_modules").exists(), reason="needs npm install")
def test_vercels_ai_sdk(sandbox, expected):
    got = json.loads(sandbox.node(CLIENTS / "vercel/use_ai.js"))
    for provider in ("responses", "compatible"):
        check(got[provider], expected)


@needs("lm_eval")
def test_lm_eval_scores_as_with_transformers(sandbox, folders):
    got = sandbox.python("use_lm_eval.py", folders["random"])
    for served, reference in got.values():
        assert served["write"] == reference["write"]
        for task in ("choose", "perplexity"):
            assert np.array(served[task]) == pytest.approx(np.array(reference[task]), abs=1e-3)
        assert served["scores"] == pytest.approx(reference["scores"], rel=1e-5)
        assert all(served["scores"].values())
    assert got["with_bos"][0]["write"] != got["without_bos"][0]["write"]


@pytest.mark.parametrize("way", ["python", pytest.param("node", marks=needs_node), "proxy"])
def test_a_client_that_tries_another_address_fails(way, sandbox):
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{(port := other.getsockname()[1])}"
        code = f"import urllib.request as web\ntry: web.urlopen({url!r})\nexcept OSError: pass"
        attempts = {
            "python": lambda: sandbox.run(sys.executable, "-c", code),
            "node": lambda: sandbox.node("-e", f"fetch('{url}').catch(() => {{}})"),
            # Isolated, Python runs without the guard, as a program in another language does.
            "proxy": lambda: sandbox.run("env", "no_proxy=", sys.executable, "-I", "-c", code),
        }
        with pytest.raises(AssertionError, match=rf"tried other addresses:\s.*{port}"):
            attempts[way]()
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
