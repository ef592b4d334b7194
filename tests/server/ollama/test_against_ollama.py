"""The real Ollama and this server answer the same requests from the same store."""

import json

import numpy as np
import pytest

import treadle
from tests.support.commands import user
from tests.support.encoders import tiny_encoder
from tests.support.ollama_program import Ollama
from tests.support.server import Server

pytestmark = pytest.mark.extended

MODELFILE = '''FROM {}
SYSTEM Be kind.
LICENSE MIT
PARAMETER stop "a b"
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
'''
OPTIONS = {"num_predict": 4, "temperature": 0, "repeat_penalty": 1, "num_thread": 1}
CHAT = {"messages": [user("Hello")]}
SCORED = {"logprobs": True, "top_logprobs": 2}
WORDS = {"format": {"enum": ["yes", "no"]}, "options": OPTIONS | {"num_predict": 50}}
# These depend on the machine, on the clock, or on a choice of wording or of encoding.
FREE = {"created_at", "expires_at", "modified_at", "error", "context", "modelfile", "parent_model"}


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    with Ollama(home) as ollama:
        encoder = tiny_encoder(tmp_path_factory.mktemp("encoder")).folder
        ollama.create(
            "tiny", MODELFILE.format(treadle.convert(tiny.folder, home / "t.gguf", "f16"))
        )
        ollama.create("vectors", f"FROM {treadle.convert(encoder, home / 'v.gguf', 'f16')}")
        env = {"HOME": str(home), "HF_HUB_CACHE": str(home), "OLLAMA_MODELS": str(ollama.store)}
        with Server("--on-demand", "--kv-cache-mib", 8, env=env) as server:
            yield ollama, server


def answers(pair, route, **fields):
    """Ollama's objects and then ours, which came with the same status and media type."""
    body = {"model": "tiny", "options": OPTIONS} | fields
    method = "GET" if route in ("tags", "ps", "version") else "POST"
    responses = [each.http.request(method, f"/api/{route}", json=body) for each in pair]
    theirs, ours = ((r.status_code, r.headers["content-type"].split(";")[0]) for r in responses)
    assert ours == theirs, [response.text for response in responses]
    return [[*map(json.loads, response.content.splitlines())] for response in responses]


def shape(value):
    """The keys and types of a JSON value."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    if isinstance(value, list):
        return sorted({json.dumps(shape(item), sort_keys=True) for item in value})
    return type(value).__name__


def fixed(value):
    """A JSON value without what may rightly differ."""
    if not isinstance(value, dict):
        return value
    return {k: fixed(v) for k, v in value.items() if k not in FREE and "duration" not in k}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat", CHAT),
        ("chat", CHAT | SCORED),
        ("chat", CHAT | WORDS),
        ("chat", {}),
        ("chat", CHAT | {"model": "absent"}),
        ("chat", {"messages": 1}),
        ("generate", {"prompt": "Hello"}),
        ("generate", {"prompt": "Hello", "system": "Be brief.", "logprobs": True}),
        ("generate", {"prompt": "Hello", "raw": True}),
        ("generate", {"prompt": "Hello", "raw": True, "system": "Be brief."}),
        ("generate", {"prompt": "Hello", "template": "Q: {{ .Prompt }} A: {{ .Response }}."}),
        ("generate", {"prompt": "Hello", "suffix": "there"}),
        ("generate", {}),
    ],
)
@pytest.mark.parametrize("stream", [None, False])
def test_replies(pair, route, fields, stream):
    theirs, ours = answers(pair, route, **fields, stream=stream)
    assert shape(ours) == shape(theirs)
    for key in ("model", "done", "done_reason", "prompt_eval_count"):
        assert ours[-1].get(key) == theirs[-1].get(key), key
    if "format" not in fields:  # Ollama's grammar lets whitespace follow the value
        assert ours[-1].get("eval_count") == theirs[-1].get("eval_count")


def test_both_choose_the_same_tokens(pair):
    [theirs], [ours] = answers(pair, "chat", **CHAT, **SCORED, stream=False)
    mine, others = ([each["logprob"] for each in reply["logprobs"]] for reply in (ours, theirs))
    assert len(others) >= 2  # it leaves out the tokens of a last character that is unfinished
    np.testing.assert_allclose(mine[: len(others)], others, atol=0.01)  # all is in F16


def test_embeddings(pair):
    texts = ["the loom", "42 times"]
    [theirs], [ours] = answers(pair, "embed", model="vectors", input=texts, dimensions=16)
    assert shape(ours) == shape(theirs)
    assert ours["prompt_eval_count"] == theirs["prompt_eval_count"]
    np.testing.assert_allclose(ours["embeddings"], theirs["embeddings"], atol=0.01)
    [theirs], [ours] = answers(pair, "embeddings", model="vectors", prompt=texts[0])
    assert shape(ours) == shape(theirs)
    np.testing.assert_allclose(ours["embedding"], theirs["embedding"], atol=0.01)
    for route in ("embed", "embeddings"):
        theirs, ours = answers(pair, route, model="vectors")
        assert ours == theirs


@pytest.mark.parametrize("model", ["tiny", "vectors"])
def test_show(pair, model):
    [theirs], [ours] = answers(pair, "show", model=model)
    del theirs["tensors"]
    if model == "vectors":
        assert theirs.pop("template") == "{{ .Prompt }}"  # which stands for none
    their_info, our_info = theirs.pop("model_info"), ours.pop("model_info")
    assert shape(ours) == shape(theirs)
    assert fixed(ours) == fixed(theirs)
    assert our_info.keys() == their_info.keys()
    stated = {key: value for key, value in their_info.items() if value is not None}
    assert {key: our_info[key] for key in stated} == pytest.approx(stated)


def test_lists(pair):
    answers(pair, "generate")
    answers(pair, "embed", model="vectors")
    for route in ("tags", "ps"):
        [theirs], [ours] = answers(pair, route)
        assert shape(ours) == shape(theirs)
        mine, others = ({m["name"]: fixed(m) for m in r["models"]} for r in (ours, theirs))
        assert mine.keys() == others.keys()
        for name, entry in mine.items():
            sizes = entry.pop("size"), others[name].pop("size")
            assert entry == others[name]
            # On disk, Ollama counts the small layers beside the weights, and we the manifest.
            assert route == "ps" or abs(sizes[1] - sizes[0]) < 1000
    theirs, ours = answers(pair, "version")
    assert shape(ours) == shape(theirs)
    [theirs], [ours] = answers(pair, "generate", keep_alive=0)
    assert fixed(ours) == fixed(theirs)
