"""`Model.embed` and `Model.rerank`: options, limits, errors, and sharing the engine."""

import asyncio
import threading

import numpy as np
import pytest

import treadle
from tests.support.encoders import SENTENCE, TEXTS, tiny_encoder
from treadle.backends import RowInput
from treadle.scheduling import Batch, Row

CONTEXT = 64


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("encoder"), pooling="mean_tokens")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("reranker"), labels=1)


@pytest.fixture
def model(saved):
    options = {"context": CONTEXT, "max_batch_tokens": 128, "kv_type": "f32"}
    with treadle.load(saved.folder, threads=1, **options) as model:
        yield model


@pytest.fixture
def reranker(pairs):
    with treadle.load(pairs.folder, threads=1, context=CONTEXT, kv_type="f32") as model:
        yield model


def test_dimensions_are_cut_before_normalising(model, saved):
    raw, short = model.embed(TEXTS[:3], normalize=False), model.embed(TEXTS[:3], dimensions=8)
    assert (type(raw), raw.dtype, short.shape) == (np.ndarray, np.float32, (3, 8))
    assert (np.linalg.norm(raw, axis=1) > 2).all()
    expected = raw[:, :8] / np.linalg.norm(raw[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(short, expected, atol=1e-6)
    np.testing.assert_allclose(model.embed(["b"], prompt="a "), saved.embed(["a b"]), atol=1e-5)
    assert model.embed([]).shape == (0, 64)


def test_a_long_text_is_refused_by_its_row_or_is_cut_and_marked(model):
    longest = "a " * (CONTEXT - 2)
    with pytest.raises(treadle.InputError, match=r"texts\[1\] has 65 tokens, .* limit is 64"):
        model.embed([longest, longest + "b"])
    assert model.stats().steps == 0
    vectors = model.embed([longest, longest + "b", " " * 5000 + "a " * 10**7], truncate=True)
    assert vectors.truncated == [1, 2]
    np.testing.assert_array_equal(vectors, model.embed([longest] * 3))
    assert type(vectors @ vectors.T) is np.ndarray
    assert type(vectors.sum()) is np.float32


@pytest.mark.parametrize(("asked", "given"), [(5, 70), (70, 5), (40, 50), (50, 40), (40, 40)])
def test_a_pair_is_cut_as_transformers_cuts_it(asked, given, reranker, pairs):
    query, document = "a " * asked, "b " * given
    with pytest.raises(treadle.InputError, match=r"the query and documents\[0\] have"):
        reranker.rerank(query, [document])
    pairs.tokenizer.enable_truncation(CONTEXT)
    scores = reranker.rerank(query, [document], truncate=True)
    assert scores.truncated == [0]
    np.testing.assert_allclose(scores, pairs.rerank(query, [document]), atol=1e-4)


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ("a", {}, "texts must be a list of strings"),
        (["a", None], {}, r"texts\[1\] must be a string"),
        ([[1, 2]], {}, r"texts\[0\] must be a string"),
        (["\ud800"], {}, r"texts\[0\] is not valid Unicode"),
        (["a"], {"dimensions": 65}, "dimensions must be an integer from 1 to 64"),
        (["a"], {"normalize": "yes"}, "normalize must be True or False"),
        (["a"], {"prompt_name": "query"}, "no prompt named 'query'"),
        (["a"], {"prompt_name": "query", "prompt": "a"}, "not both"),
        (["a"], {"batch_size": 8}, "no option 'batch_size'"),
    ],
)
def test_bad_input_names_its_cause(texts, options, cause, model):
    with pytest.raises(treadle.InputError, match=cause):
        model.embed(texts, **options)


def test_a_model_says_what_it_can_do(model, reranker, tiny):
    messages = [{"role": "user", "content": "a"}]
    for ask in (
        lambda: model.generate("a"),
        lambda: model.generate([1]),
        lambda: model.chat(messages),
        lambda: model.logits([1]),
        lambda: model.score(["a"], ["b"]),
        lambda: model.token_logprobs([1, 2]),
        lambda: model.generate_batch(["a"]),
        lambda: model.session(),
        lambda: model.rerank("a", ["b"]),
    ):
        with pytest.raises(treadle.InputError, match=r"bert model cannot \w+: it can embed"):
            ask()
    with pytest.raises(treadle.InputError, match="cannot embed: it can rerank"):
        reranker.embed(["a"])
    with (
        treadle.load(tiny.folder, threads=1) as generator,
        pytest.raises(treadle.InputError, match="cannot embed: it can generate"),
    ):
        generator.embed(["a"])


def test_an_encoder_keeps_no_cache_and_pads_nothing(model):
    batches = []
    model.runner.before_forward = batches.append
    model.embed(TEXTS[:6] * 4)
    lengths = [len(row.tokens) for batch in batches for row in batch.rows]
    assert sorted(lengths) == sorted(len(model.tokenizer.encode(t)) for t in TEXTS[:6] * 4)
    assert len(batches) < len(lengths) / 4
    assert model.stats().pool_mib == 0


@pytest.mark.parametrize("short", ["a", "a " * (CONTEXT - 2)], ids=["short", "longest"])
def test_a_long_call_queues_little_lets_others_by_and_can_be_cancelled(short, model):
    async def race():
        loop, reached, go_on = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
        steps_of_other, queued = [], []

        def watch(batch):
            stats = model.stats()
            queued.append(stats.waiting + stats.active)
            if any(len(row.tokens) != length for row in batch.rows):
                steps_of_other.append(stats.steps)
            if stats.steps == 3 or (steps_of_other and stats.steps == steps_of_other[0] + 1):
                loop.call_soon_threadsafe(reached.set)
                assert go_on.wait(60)
                go_on.clear()

        length, model.runner.before_forward = len(model.tokenizer.encode(SENTENCE)), watch
        long = asyncio.create_task(model.aembed([SENTENCE] * 1000))
        await reached.wait()
        reached.clear()
        other = asyncio.create_task(model.pooler("embed").embedding_job([short]).arun())
        await asyncio.sleep(0)  # it is queued
        go_on.set()
        vector = await other
        await reached.wait()
        long.cancel()
        await asyncio.wait([long])
        go_on.set()
        return vector, steps_of_other[0], max(queued)

    vector, step, most_queued = asyncio.run(asyncio.wait_for(race(), 60))
    assert step <= 5
    assert most_queued < 12
    model.runner.before_forward = None
    np.testing.assert_array_equal(model.embed([short]), vector)
    assert model.stats().steps <= step + 2
    assert model.stats().active == model.stats().waiting == 0


def test_a_failed_step_or_a_close_ends_the_call(model):
    model.runner.before_forward = lambda _: 1 / 0
    with pytest.raises(treadle.TreadleError, match="division"):
        model.embed([SENTENCE] * 20)
    model.runner.before_forward = None
    assert model.embed(["a"]).shape == (1, 64)
    model.close()
    with pytest.raises(treadle.TreadleError, match="closed"):
        model.embed(["a"])


def test_new_weights_reach_the_head(reranker):
    weights = {"classifier.weight": np.zeros((1, 64)), "classifier.bias": np.array([3.0])}
    reranker.update_weights(weights)
    assert reranker.rerank("a", ["b"]).tolist() == [3]
    reranker.update_weights({"classifier.bias": np.array([np.nan])})
    with pytest.raises(treadle.TreadleError, match="row 0 is not finite"):
        reranker.rerank("a", ["b"])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_input_that_the_trace_lacks_is_an_error(backend, pairs):
    batch, ones = Batch((Row(0, [1, 2], 0, ((0,),), 0),)), RowInput(rest=np.ones(1, np.float32))
    with (
        treadle.load(pairs.folder, threads=1, backend=backend) as model,
        pytest.raises(treadle.InputError, match="no input 'segmnet': it takes 'segment'"),
    ):
        model.runner.backend.forward(batch, {0: {"segmnet": ones}}, lambda: False)
