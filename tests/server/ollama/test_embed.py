"""`/api/embed` and `/api/embeddings`."""

import numpy as np
import pytest

import treadle
from tests.support.asgi import serving
from tests.support.encoders import SENTENCE, TEXTS, tiny_encoder
from tests.support.exchanges import HELLO, refusal


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("vectors")).folder


@pytest.fixture(scope="module")
def model(folder):
    with treadle.load(folder, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def post(folder):
    with serving(folder) as http:
        yield lambda route, **body: http.post(f"/api/{route}", json={"model": "m", **body})


def test_vectors_have_unit_length(post, model):
    reply = post("embed", input=TEXTS, dimensions=16, options={"num_ctx": 8192}).json()
    expected = model.embed(TEXTS, dimensions=16, normalize=True)
    np.testing.assert_array_equal(reply["embeddings"], expected)
    assert reply["prompt_eval_count"] == sum(len(model.tokenizer.encode(text)) for text in TEXTS)
    assert reply["model"] == "m"
    assert 0 < reply["load_duration"] < reply["total_duration"]


def test_a_long_text_is_cut_unless_that_is_forbidden(post, model):
    text = SENTENCE * 50
    expected = model.embed([text], truncate=True, normalize=True)
    np.testing.assert_array_equal(post("embed", input=text).json()["embeddings"], expected)
    assert "input[0]" in refusal(post("embed", input=text, truncate=False))


def test_the_older_route_normalises_as_the_model_does(post, model):
    reply = post("embeddings", prompt=SENTENCE, options=None).json()
    np.testing.assert_array_equal(reply["embedding"], model.embed([SENTENCE])[0])


def test_no_input_gives_no_vectors_and_bad_input_is_refused(post):
    assert post("embed", input=[]).json() == {"model": "m", "embeddings": []}
    assert post("embeddings").json() == {"embedding": []}
    assert "input" in refusal(post("embed", input=[1, 2]))
    assert "the limit is 2,048" in refusal(post("embed", input=["a"] * 2049))
    assert "embed" in refusal(post("chat", messages=HELLO))
    assert post("show").json()["capabilities"] == ["embedding"]
