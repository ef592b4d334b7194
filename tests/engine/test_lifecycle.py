"""Cancelling, closing, failing and leaving."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref

import pytest

import treadle
from tests.support.engines import wait_until_closing, wait_until_idle
from treadle.backends.cpu import CpuBackend, backend


@pytest.fixture
def model(tiny):
    return treadle.load(tiny.folder)


def wait_until_empty(model):
    wait_until_idle(model)
    assert model.stats().free_pages == model.stats().pool_pages


def test_closing_a_stream_cancels_within_a_step(model, permits):
    stream = model.stream([5], ignore_eos=True)
    permits.release()
    next(stream)
    stream.close()
    permits.release()
    wait_until_empty(model)
    assert model.stats().steps <= 2


def test_an_interrupt_abandons_the_step_in_hand(model, monkeypatch):
    expected = model.generate([5], seed=1).token_ids
    interrupted, completed, forward = threading.Event(), [], CpuBackend.forward

    def interrupting(*args):
        os.kill(os.getpid(), signal.SIGINT)
        assert interrupted.wait(60)
        completed.append(forward(*args))
        return completed[-1]

    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "forward", interrupting)
        patch.setattr(backend, "SLICE_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            model.generate([5] * 100)
        interrupted.set()
        wait_until_empty(model)
    assert completed == [False]
    assert model.generate([5], seed=1).token_ids == expected


def with_a_manager(wait):
    def waiting(model):
        manager = model.manager()
        try:
            wait(manager, manager.add_request([5]))
        finally:
            manager.stop(block=False, hard_stop=True)

    return waiting


WAITS = {
    "generate": lambda model: model.generate([5]),
    "get_result": with_a_manager(lambda manager, name: manager.get_result(name)),
    "request_id_iter": with_a_manager(lambda manager, name: list(manager.request_id_iter(name))),
    "join": with_a_manager(lambda manager, _: manager.join(timeout=600)),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_an_interrupt_that_does_not_wake_the_caller_ends_its_wait(model, monkeypatch, wait):
    interrupted, in_time, forward = threading.Event(), [], CpuBackend.forward
    asleep, waits = threading.Event(), []

    def interrupting(*args):
        if not in_time:
            assert asleep.wait(60)  # a caller that is still awake would see the signal anyway
            signal.raise_signal(signal.SIGINT)  # at this thread
            in_time.append(interrupted.wait(60))
        return forward(*args)

    def notice_sleep(frame, event, function):
        """Sees Treadle enter a wait, where it will give up the GIL."""
        is_get = event == "c_call" and function.__qualname__ == "SimpleQueue.get"
        is_wait = event == "c_call" and function.__qualname__ == "lock.acquire"
        if is_get or (is_wait and frame.f_back.f_globals["__name__"].startswith("treadle")):
            waits.append(function)
            # A Condition takes its waiter's lock once at no cost, and sleeps on the second try.
            if is_get or len(waits) == 2:
                asleep.set()

    monkeypatch.setattr(CpuBackend, "forward", interrupting)
    sys.setprofile(notice_sleep)
    try:
        with pytest.raises(KeyboardInterrupt):
            wait(model)
    finally:
        sys.setprofile(None)
    interrupted.set()
    wait_until_empty(model)
    assert in_time == [True]


def test_a_failed_step_fails_its_requests_and_the_engine_goes_on(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "sample", lambda *_: 1 / 0)
        with pytest.raises(treadle.TreadleError, match="a step failed: ZeroDivisionError"):
            model.generate([5])
    wait_until_empty(model)
    assert len(model.generate([5], max_new_tokens=3, ignore_eos=True).token_ids) == 3


def test_a_closed_model_fails_what_runs_and_what_comes(model, permits):
    stream = model.stream([5], ignore_eos=True)
    permits.release()
    next(stream)

    def permit_once_closed():
        wait_until_closing(model)
        permits.release()

    threading.Thread(target=permit_once_closed).start()
    with model:
        pass
    model.close()
    for call in (lambda: list(stream), lambda: model.generate([5])):
        with pytest.raises(treadle.TreadleError, match="closed"):
            call()


def test_a_dropped_model_is_freed(tiny):
    model = treadle.load(tiny.folder)
    model.generate([5])
    wait_until_empty(model)
    native = weakref.ref(model.runner.backend)
    del model
    gc.collect()
    assert native() is None


def run_script(tiny, text):
    script = (
        f"import os, sys, treadle\nmodel = treadle.load({str(tiny.folder)!r}, threads=2)\n{text}"
    )
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_the_interpreter_can_exit_in_mid_reply(tiny):
    script = "stream = model.stream([5], n=200, ignore_eos=True); print(next(stream).sample)"
    assert run_script(tiny, script) == ["0"]


def test_warming_up_runs_a_full_step_and_a_decode_and_caches_nothing(tiny, computed):
    model = treadle.load(tiny.folder, max_batch_tokens=40)
    for owner in (model, model.manager()):
        owner.warmup()
    assert [len(row.tokens) for row in computed] == [40, 1, 40, 1]
    assert model.stats().cached_pages == 0


def test_a_model_says_what_it_is(tiny):
    shown = f"<treadle.Model {tiny.folder.name!r}, context 64, on cpu>"
    assert repr(treadle.load(tiny.folder, context=64)) == shown


def test_a_forked_child_can_use_the_model(tiny):
    script = (
        # The engine's thread lingers after its answer until the fork begins, as on a busy machine.
        "import threading\n"
        "from treadle.engine.engine import Engine\n"
        "forking, step = threading.Event(), Engine.step\n"
        "os.register_at_fork(before=forking.set)\n"
        "Engine.step = lambda engine: (step(engine), engine.requests or forking.wait(60))\n"
        "show = lambda: print(model.generate([5] * 99, seed=1).token_ids, flush=True)\n"
        "show()\n"
        "if os.fork(): sys.exit(os.wait()[1])\n"
        "show()"
    )
    parent, child = run_script(tiny, script)
    assert parent == child


def test_the_product_imports_neither_torch_nor_transformers(tiny):
    script = "model.chat([{'role': 'user', 'content': 'a'}]); print(*sys.modules, sep='\\n')"
    unneeded = {
        "torch",
        "transformers",
        "llama_cpp",
        "gguf",
        "llguidance",
        "treadle.text.output_parser",
    }
    assert not unneeded & set(run_script(tiny, script))
