"""Fill-in-the-middle, in `/v1/completions` and `/api/generate`."""

import shutil

import pytest
from tokenizers import Tokenizer

import treadle
from tests.support.asgi import serving
from tests.support.exchanges import lines, refusal

PREFIX, SUFFIX, MIDDLE = TOKENS = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
OPENAI = {"prompt": "def f(", "seed": 1, "max_tokens": 6}
OLLAMA = {"prompt": "def f(", "options": {"seed": 1, "num_predict": 6}}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny.folder, tmp_path_factory.mktemp("coder") / "coder")
    text = (folder / "tokenizer.json").read_text()
    for index, token in enumerate(TOKENS):
        text = text.replace(f"<filler{280 + index}>", token)
    tokenizer = Tokenizer.from_str(text)
    tokenizer.add_special_tokens([*TOKENS])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_the_reply_lies_between_the_prompt_and_the_suffix(folder):
    with serving(folder) as http, treadle.load(folder, threads=1) as model:

        def spelled(suffix):
            out = model.generate(
                f"{PREFIX}def f({SUFFIX}{suffix}{MIDDLE}", seed=1, max_new_tokens=6
            )
            return out.text, out.prompt_tokens

        for suffix in ("): pass", ""):
            reply = http.post("/v1/completions", json=OPENAI | {"suffix": suffix}).json()
            assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == spelled(suffix)
        parts = lines(http.post("/api/generate", json=OLLAMA | {"suffix": "): pass"}))
        text = "".join(part["response"] for part in parts)
        assert (text, parts[-1]["prompt_eval_count"]) == spelled("): pass")
        shown = http.post("/api/show", json={}).json()
        assert "insert" in shown["capabilities"]
        assert ".Suffix" in shown["template"].removeprefix(model.chat_template)


def test_a_model_that_cannot_refuses_all_but_an_empty_suffix(guarded):
    def post(**fields):
        return guarded.http.post("/v1/completions", json=OPENAI | fields)

    assert post(suffix="").json()["choices"] == post().json()["choices"]
    assert "cannot fill in the middle" in refusal(post(suffix=")"))
    assert "echo" in refusal(post(suffix=")", echo=True))
    assert "bytes are too many" in refusal(post(suffix=")" * 2**21))
    response = guarded.http.post("/api/generate", json=OLLAMA | {"suffix": ")"})
    assert "cannot fill in the middle" in refusal(response)
