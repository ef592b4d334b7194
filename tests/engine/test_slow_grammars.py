"""A reply whose masks are late holds up no other, and ends as it would have."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import treadle
from tests.engine.test_overlap import is_empty, overlapped
from tests.support.features import essence
from tests.text.test_grammar_limits import regex, workers
from treadle.engine import grammar_waitlist
from treadle.text.grammar.worker_pool import GrammarWorker

PLAIN = {"max_new_tokens": 20, "ignore_eos": True, "seed": 1}
SHAPED = {"response_format": regex("([ab][cd]){4}"), "seed": 2}


@contextmanager
def stalled(model, pool, **options):
    """Starts a reply whose worker stands still inside the block."""
    before = workers()
    expected = model.generate("Hi", **SHAPED, **options)
    [worker] = workers() - before
    stepped = threading.Event()
    model.runner.before_forward = lambda batch: stepped.set()
    worker.suspend()
    try:
        reply = pool.submit(model.generate, "Hi", **SHAPED, **options)
        assert stepped.wait(60)
        yield reply, expected
    finally:
        worker.resume()


@pytest.mark.parametrize("length", [1, 30])
def test_others_go_on_while_a_mask_is_late(tiny, length):
    with ThreadPoolExecutor() as pool, treadle.load(tiny.folder, threads=1) as model:
        with stalled(model, pool, max_new_tokens=length) as (reply, expected):
            assert len(pool.submit(model.generate, "Oh", **PLAIN).result(30).token_ids) == 20
            assert not reply.done()
        assert essence(reply.result(30)) == essence(expected)
        assert is_empty(model)


@pytest.mark.parametrize("length", [1, 30])
def test_a_model_closes_while_a_mask_is_late(tiny, length):
    with ThreadPoolExecutor() as pool:
        model = treadle.load(tiny.folder, threads=1)
        with stalled(model, pool, max_new_tokens=length) as (reply, _):
            pool.submit(model.close).result(30)
            assert "closed" in str(reply.exception(30))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("slow", [0, 10])
def test_late_masks_change_no_reply(tiny, monkeypatch, overlap, slow):
    model, _ = overlapped(tiny.folder, overlap)
    each = [PLAIN] + [SHAPED | {"seed": i, "max_new_tokens": i} for i in range(1, 12)]

    def answers():
        outs = model.generate_batch(["Hi"] * len(each), each)
        return [(essence(out), out.finish_reason) for out in outs]

    def every_fifth_time(worker, *, wait):
        looks.append(worker)
        return answer(worker, wait=wait) if len(looks) % 5 == 0 else None

    with model:
        expected, answer, looks = answers(), GrammarWorker.answer, []
        assert {reason for _, reason in expected} == {"length", "stop"}
        monkeypatch.setattr(GrammarWorker, "answer", every_fifth_time)
        monkeypatch.setattr(grammar_waitlist, "_SLOW", slow)
        monkeypatch.setattr(grammar_waitlist, "_LEAST_PATIENCE", 0)
        assert answers() == expected
        assert is_empty(model)


def test_a_step_asks_a_worker_once(tiny, monkeypatch):
    ask, sizes = GrammarWorker.ask, []

    def counting(worker, moves, *rest):
        if threading.current_thread().name == "treadle-engine":
            sizes.append(len(moves))
        ask(worker, moves, *rest)

    monkeypatch.setattr(GrammarWorker, "ask", counting)
    with treadle.load(tiny.folder, threads=1) as model:
        model.generate_batch(["Hi"] * 16, **SHAPED)
    assert max(sizes) == 16
