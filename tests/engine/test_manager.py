import asyncio
import threading
import time

import numpy as np
import pytest

import treadle
from tests.support.features import OPTIONS, cold, essence, ids

PROMPT = ids(40)


@pytest.fixture
def model(tiny):
    return treadle.load(tiny.folder)


@pytest.fixture(scope="module")
def alone(tiny):
    return cold(tiny.folder).generate(PROMPT, **OPTIONS)


def test_results_are_collected_by_id_or_as_they_end(model, alone):
    with model.manager() as manager:
        with manager.pause():
            before = time.time()
            manager.add_request(PROMPT, "mine", record_timestamps=True, **OPTIONS)
            [long], [short] = (
                manager.add_requests(["a"], max_new_tokens=n, ignore_eos=True) for n in (9, 2)
            )
            assert manager.get_result("mine", timeout=0.01) is None
            with pytest.raises(treadle.InputError, match="already a request 'mine'"):
                manager.add_request(PROMPT, "mine")
        out = manager.get_result("mine")
        assert (out.request_id, essence(out)) == ("mine", essence(alone))
        assert sorted([before, *out.timestamps, time.time()])[1:-1] == out.timestamps
        assert len(out.timestamps) == 24
        assert [manager.get_result().request_id for _ in range(2)] == [short, long]
        assert manager.get_result() is None
        with pytest.raises(treadle.InputError, match="collected"):
            manager.get_result("mine")


@pytest.mark.parametrize("streaming", [True, False])
def test_iterating_gives_the_reply(model, alone, streaming):
    manager = model.manager()
    deltas = list(
        manager.request_id_iter(manager.add_request(PROMPT, "it", streaming=streaming, **OPTIONS))
    )
    assert len(deltas) == (24 if streaming else 1)
    assert "".join(delta.text for delta in deltas) == alone.text
    assert essence(deltas[-1].result) == essence(alone)
    with pytest.raises(treadle.InputError, match="collected"):
        manager.get_result("it")


def test_a_handler_runs_on_the_callers_loop_and_a_failing_one_harms_nobody(model, alone):
    manager, calls, failures = model.manager(), [], []

    async def main():
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        loop.set_exception_handler(lambda _, context: failures.append(context["exception"]))

        def handle(delta):
            calls.append((threading.current_thread(), delta.token_id))
            if delta.result:
                done.set()

        with manager.pause():
            manager.register_result_handler(
                manager.add_request("a", max_new_tokens=1), lambda d: 1 / 0
            )
            manager.register_result_handler(
                manager.add_request(PROMPT, streaming=True, **OPTIONS), handle
            )
        await asyncio.wait_for(done.wait(), 60)

    asyncio.run(main())
    assert calls == [(threading.current_thread(), token) for token in alone.token_ids]
    assert [type(failure) for failure in failures] == [ZeroDivisionError]
    assert manager.join(60)
    assert manager.get_result() is None  # the handlers have collected both


def test_a_logits_processor_steers_only_its_own_request(model, alone):
    def count_up(token_ids, logits):
        logits[token_ids[-1] + 1] = 1e4

    processors = [count_up, lambda *_: 1 / 0, lambda *_: np.zeros(3), None]
    outs = model.generate_batch(
        [[30], [30], [30], PROMPT], [{"logits_processor": p} for p in processors], **OPTIONS
    )
    assert outs[0].token_ids == list(range(31, 55))
    assert [entry.logprob for entry in outs[0].logprobs] == model.score(
        [[30]], [outs[0].token_ids]
    )[0].tolist()
    assert "ZeroDivisionError" in outs[1].error
    assert "logits processor failed: ValueError" in outs[2].error
    assert essence(outs[3]) == essence(alone)
    assert model.stats().free_pages == model.stats().pool_pages


def test_cancelling_keeps_what_was_generated(model, alone, permits):
    manager = model.manager()
    request = manager.add_request(PROMPT, streaming=True, **OPTIONS)
    deltas = manager.request_id_iter(request)
    permits.release(3)
    assert [next(deltas).token_id for _ in range(3)] == alone.token_ids[:3]
    assert manager.cancel_request(request)
    permits.release()
    out = list(deltas)[-1].result
    assert out.finish_reason == "cancelled"
    assert out.token_ids in (alone.token_ids[:3], alone.token_ids[:4])
    assert not manager.cancel_request(request)


def test_stopping_drains_and_starting_again_keeps_the_cache(model, alone, permits):
    manager = model.manager()
    request = manager.add_request(PROMPT, **OPTIONS)
    assert not manager.stop(block=False)
    assert not manager.stop(timeout=0.01)
    assert not manager.join(0.01)
    assert manager.is_running()
    with pytest.raises(treadle.TreadleError, match="stopped"):
        manager.add_request(PROMPT)
    permits.release(1000)
    assert manager.stop()
    assert not manager.is_running()
    assert essence(manager.get_result(request)) == essence(alone)
    manager.start()
    manager.warmup()
    assert manager.get_result(manager.add_request(PROMPT, **OPTIONS)).cached_tokens == 39
    assert model.stats().peak_pages == 32


def test_a_hard_stop_fails_what_is_pending_and_destroy_is_final(model):
    manager = model.manager()
    with manager.pause():
        request = manager.add_request(PROMPT)
        assert manager.stop(hard_stop=True)
    out = manager.get_result(request)
    assert (out.finish_reason, out.error) == ("error", "the manager was stopped")
    manager.destroy()
    manager.destroy()
    with pytest.raises(treadle.TreadleError, match="destroyed"):
        manager.start()
    assert model.generate(PROMPT).token_ids


def test_several_threads_can_hold_a_pause(model, alone):
    manager, entered, leave = model.manager(), threading.Event(), threading.Event()

    def hold():
        with manager.pause():
            entered.set()
            leave.wait(60)

    other = threading.Thread(target=hold)
    with manager.pause():
        other.start()
        assert entered.wait(60)
        request = manager.add_request(PROMPT, **OPTIONS)
        for wait in (lambda: model.generate(PROMPT), manager.join):
            with pytest.raises(treadle.TreadleError, match="paused"):
                wait()
    assert manager.get_result(request, timeout=0.1) is None
    assert model.stats().steps == 0
    leave.set()
    assert essence(manager.get_result(request)) == essence(alone)


def test_the_queue_is_bounded(tiny):
    manager = treadle.load(tiny.folder, max_queue_size=2).manager()
    with manager.pause():
        manager.add_request("a")
        with pytest.raises(treadle.QueueFullError, match="max_queue_size=2"):
            manager.add_requests(["b", "c"])
        manager.add_request("b")
    assert manager.join()
    assert len(manager.add_requests(["b", "c"])) == 2


@pytest.mark.parametrize("where", ["forward", "copy"])
def test_a_failed_step_fails_only_its_batch(tiny, alone, monkeypatch, where):
    model = treadle.load(tiny.folder, max_active=1)
    model.generate(PROMPT, **OPTIONS)
    target = (
        (model.runner.backend, "forward")
        if where == "forward"
        else (model.runner.backend.caches, "write_tokens")
    )

    def fail_once(*arguments):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(*target, fail_once)
    failed, fine = model.generate_batch([PROMPT, PROMPT], **OPTIONS)
    assert "MemoryError" in failed.error
    assert essence(fine) == essence(alone)
    assert model.stats().free_pages == model.stats().pool_pages


def test_closing_the_model_leaves_no_waiter(model):
    manager = model.manager()
    with manager.pause():
        request = manager.add_request(PROMPT)
        model.close()
    assert manager.get_result(request).error == "the model has been closed"
    assert not manager.is_running()


def test_a_batch_shows_progress(model, capsys):
    model.generate_batch(["a", "b", ""], progress_bar=True, max_new_tokens=2)
    assert "3/3" in capsys.readouterr().err
