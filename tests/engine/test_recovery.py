"""Interrupts, forks and failures in odd places leave no waiter hanging and no wrong data cached."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors.torch import load_file

import treadle
from tests.support.engines import wait_until_pausing
from tests.support.features import OPTIONS, cold, essence, ids
from treadle.backends.cpu import CpuBackend
from treadle.engine.loading.traced import TracedModel
from treadle.engine.saving import session_file
from treadle.engine.saving.disk_cache import DiskCache
from treadle.scheduling import Scheduler

PROMPT = ids(100)


@pytest.fixture
def other_weights(small):
    return load_file(small("llama", seed=1) / "model.safetensors")


def assert_works(model, folder):
    assert essence(model.generate(PROMPT, **OPTIONS)) == essence(
        cold(folder).generate(PROMPT, **OPTIONS)
    )
    assert model.stats().free_pages == model.stats().pool_pages
    model.close()


def fail(*arguments, **options):
    raise MemoryError


def test_a_session_read_before_an_update_brings_nothing_old_in(
    small, other_weights, tmp_path, monkeypatch
):
    model, read = treadle.load(small("llama")), session_file.read
    session = model.session()
    session.feed(PROMPT)
    session.save(tmp_path / "saved")
    monkeypatch.setattr(
        session_file, "read", lambda *a: (read(*a), model.update_weights(other_weights))[0]
    )
    model.load_session(tmp_path / "saved")
    assert_works(model, small("llama", seed=1))


def test_an_interrupted_update_changes_nothing(small, other_weights, tmp_path, monkeypatch):
    model = treadle.load(small("llama"), cache_dir=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(TracedModel, "numerics", fail)
        with pytest.raises(MemoryError):
            model.update_weights(other_weights)
    assert_works(model, small("llama"))


def test_logits_that_span_an_update_are_all_new(small, other_weights, monkeypatch):
    model, forward = treadle.load(small("llama"), max_batch_tokens=16), CpuBackend.forward
    updater = threading.Thread(target=model.update_weights, args=[other_weights])

    def update_after_this_step(*arguments):
        monkeypatch.undo()
        updater.start()
        wait_until_pausing(model)
        return forward(*arguments)

    monkeypatch.setattr(CpuBackend, "forward", update_after_this_step)
    np.testing.assert_array_equal(model.logits(PROMPT), cold(small("llama", seed=1)).logits(PROMPT))


def test_the_vision_tower_is_refused_and_not_ignored(small):
    with pytest.raises(treadle.InputError, match="vision tower"):
        treadle.load(small("hybrid")).update_weights(
            {"model.visual.merger.norm.weight": np.ones(3)}
        )


def test_a_callback_that_exits_fails_only_its_request(small):
    model = treadle.load(small("llama"))
    with pytest.raises(treadle.TreadleError, match="SystemExit"):
        model.session().generate(PROMPT, on_token=sys.exit)
    assert_works(model, small("llama"))


def test_a_callback_can_destroy_its_manager(small):
    manager = treadle.load(small("llama")).manager()
    request = manager.add_request(PROMPT, logits_processor=lambda *_: manager.destroy(), **OPTIONS)
    assert manager.get_result(request, timeout=60).error == "the manager was stopped"


def test_reading_a_stream_inside_ones_own_pause_is_refused(small):
    model, in_second_step = treadle.load(small("llama")), threading.Event()

    def hold_the_second_step(token_ids, logits):
        if len(token_ids) == len(PROMPT) + 1:
            in_second_step.set()
            wait_until_pausing(model)

    stream = model.stream(PROMPT, ignore_eos=True, logits_processor=hold_the_second_step)
    next(stream)
    assert in_second_step.wait(60)
    with model.manager().pause(), pytest.raises(treadle.TreadleError, match="paused"):
        list(stream)


def test_a_failing_disk_or_draft_model_costs_no_reply(small, tmp_path, monkeypatch):
    model = treadle.load(small("llama"), cache_dir=tmp_path, speculate=small("llama"))
    monkeypatch.setattr(DiskCache, "_queue", fail)
    # Only the draft model's back end is left to fail.
    model.runner.backend.forward = model.runner.backend.forward
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "forward", lambda *_: calls.append(1) or fail())
        out = model.generate(PROMPT, **OPTIONS)
    assert essence(out) == essence(cold(small("llama")).generate(PROMPT, **OPTIONS))
    assert calls
    assert_works(model, small("llama"))


def test_the_engine_recovers_from_a_failure_with_a_batch_in_flight(small, monkeypatch):
    model = treadle.load(small("llama"))
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "complete_batch", fail)
        with pytest.raises(treadle.TreadleError, match="the engine failed: MemoryError"):
            model.generate(PROMPT)
    assert_works(model, small("llama"))


def run_script(folder, text):
    script = f"import os, signal, sys, treadle\nmodel = treadle.load({str(folder)!r})\n{text}"
    line = [sys.executable, "-W", "ignore", "-c", script]
    return subprocess.run(line, capture_output=True, text=True, timeout=120, check=True).stdout


def test_a_child_forked_in_mid_reply_gets_an_error(small):
    script = """
stream = model.stream([30], n=999, ignore_eos=True, max_new_tokens=400)
next(stream)
if os.fork():
    sys.exit(os.wait()[1])
try:
    model.generate([30])
except treadle.TreadleError as error:
    print(error)
"""
    assert "forked" in run_script(small("llama"), script)


def test_interrupts_at_any_moment_leave_the_model_usable(small):
    script = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
expected = model.generate([30], seed=1).token_ids
for microseconds in range(5, 800, 2):
    try:
        signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
        model.generate([30], max_new_tokens=400, ignore_eos=True)
    except (KeyboardInterrupt, RuntimeError):  # `threading` turns a few into the latter
        pass
    signal.setitimer(signal.ITIMER_REAL, 0)
print(model.generate([30], seed=1).token_ids == expected)
"""
    assert run_script(small("hybrid"), script) == "True\n"
