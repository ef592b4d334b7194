"""The native back end poses as a device here, so that overlap can be held to equal bits."""

import threading
from dataclasses import replace

import pytest

import treadle
from tests.support.engines import wait_until_pausing
from tests.support.features import cold, essence, ids
from treadle.backends import Backend
from treadle.backends.cpu import CpuBackend
from treadle.engine.engine import Engine
from treadle.engine.loading import load as loading

OPTIONS = {"max_new_tokens": 24, "ignore_eos": True, "seed": 5}
PROMPTS = [ids(length, seed) for seed, length in enumerate((40, 3, 17, 64, 1))]


class Device(Backend):
    """Stands between the engine and a back end, and counts the rows that ran ahead."""

    can_overlap, caches = True, None

    def __init__(self, backend):
        self._backend, self._drawn = backend, []
        self.caches, self.function, self.logits = backend.caches, backend.function, backend.logits
        self.sample, self.logprobs = backend.sample, backend.logprobs
        self.set_logits = backend.set_logits
        self.ahead = self.unfetched = 0
        self.on_fetch = lambda: None

    def forward(self, batch, *arguments):
        self.ahead += sum(row.tokens[-1] < 0 for row in batch.rows)
        rows = [
            row._replace(tokens=[t if t >= 0 else self._drawn[~t] or 0 for t in row.tokens])
            for row in batch.rows
        ]
        return self._backend.forward(replace(batch, rows=tuple(rows)), *arguments)

    def start_sampling(self, draws):
        assert not self.unfetched
        self._drawn, self.unfetched = self.sample(draws), 1

        def fetch():
            self.unfetched = 0
            self.on_fetch()
            return self._drawn

        return fetch


def overlapped(source, overlap=True, **options):
    def engine(runner, limits, **settings):
        runner.backend = Device(runner.backend)
        return Engine(runner, limits, **settings | {"overlap": overlap})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "Engine", engine)
        model = treadle.load(source, threads=1, **{"speculate": None} | options)
    return model, model.runner.backend


def answers(model, prompts=PROMPTS, **options):
    outs = model.generate_batch(prompts, **OPTIONS | options)
    return [(essence(out), out.finish_reason) for out in outs]


def is_empty(model):
    stats = model.stats()
    return stats.free_pages == stats.pool_pages


@pytest.mark.parametrize(
    "setup",
    [
        {},
        {"max_batch_tokens": 7, "page_size": 5, "policy": "prefill_first"},
        {"kv_cache_pages": 7, "admission_margin": 0},
        {"kv_cache_pages": 7, "admission_margin": 0, "swap_mib": 4},
    ],
    ids=["plain", "chunked", "preempted", "swapped"],
)
def test_replies_and_what_they_leave_in_the_cache_are_the_same(folder, setup):
    plain, (model, device) = cold(folder, threads=1), overlapped(folder, **setup)
    ends = {"eos_token_ids": list(range(30, 300, 17)), "ignore_eos": False}
    for options in ({"repetition_penalty": 1.3, "frequency_penalty": 0.5}, ends):
        expected = answers(plain, **options)
        assert answers(model, **options) == expected
        longer = [p + e[0][0][0] + [7] for p, e in zip(PROMPTS, expected, strict=True)]
        few = {"max_new_tokens": 2, "logprobs": 1}
        assert answers(model, longer, **few) == answers(plain, longer, **few)
    assert "stop" in [reason for _, reason in expected]
    assert device.ahead > 50
    assert is_empty(model)
    assert ("kv_cache_pages" in setup) == (model.stats().preemptions > 0)


@pytest.mark.parametrize(
    "options",
    [{"logprobs": 2}, {"logits_processor": lambda tokens, logits: logits[::-1]}],
    ids=["logprobs", "processor"],
)
def test_a_reply_that_needs_the_logits_waits_for_them(tiny, options):
    (model, device), plain = overlapped(tiny.folder), cold(tiny.folder, threads=1)
    assert answers(model, **options) == answers(plain, **options)
    assert not device.ahead


def test_such_a_reply_can_join_others_that_run_ahead(tiny):
    (model, device), plain = overlapped(tiny.folder, max_active=2), cold(tiny.folder, threads=1)
    each = [{"max_new_tokens": 9}, {}, {"max_new_tokens": 3, "logprobs": 1}, {"n": 2}, {}]
    got, expected = (m.generate_batch(PROMPTS, [OPTIONS | o for o in each]) for m in (model, plain))
    assert [*map(essence, got)] == [*map(essence, expected)]
    assert device.ahead


@pytest.mark.parametrize("why", ["overlap", "cache_dir"])
def test_nothing_runs_ahead_if_switched_off_or_saving(tiny, tmp_path, why):
    setup = {"overlap": False, "cache_dir": tmp_path}
    model, device = overlapped(tiny.folder, **{why: setup[why]})
    assert answers(model) == answers(cold(tiny.folder, threads=1))
    assert not device.ahead


def test_steps_run_ahead_until_a_draft_is_worth_waiting_for(folder):
    plain, (model, device) = cold(folder, threads=1), overlapped(folder, speculate="auto")
    varied = {"temperature": 5, "max_new_tokens": 40}
    expected = answers(plain, PROMPTS[:2], **varied)
    assert answers(model, PROMPTS[:2], **varied) == expected
    assert device.ahead > 60
    assert answers(model, PROMPTS[:2], **varied) == expected  # now from the earlier replies
    assert model.stats().accepted_tokens > 30
    assert is_empty(model)


def test_a_session_goes_on_as_it_would_have(small):
    def talk(model):
        session = model.session()
        first = session.chat("the", seed=1, max_new_tokens=30, stop=["e", "a"])
        return essence(first), essence(session.chat("in", **OPTIONS)), session.feed([9]).tobytes()

    assert talk(overlapped(small("hybrid"))[0]) == talk(treadle.load(small("hybrid"), threads=1))


def test_a_pause_leaves_no_step_half_done_and_a_cancel_keeps_the_tokens(tiny):
    model, device = overlapped(tiny.folder)
    manager, running = model.manager(), threading.Event()

    def hold_until_paused():
        if device.ahead == 3:
            running.set()
            wait_until_pausing(model)

    device.on_fetch = hold_until_paused
    request = manager.add_request(PROMPTS[0], **OPTIONS)
    assert running.wait(60)
    with manager.pause():
        assert (device.ahead, device.unfetched) == (3, 0)
        manager.cancel_request(request)
    out = manager.get_result(request)
    assert out.finish_reason == "cancelled"
    assert out.token_ids == model.generate(PROMPTS[0], **OPTIONS).token_ids[:4]
    assert is_empty(model)


@pytest.mark.parametrize("where", ["fetch", "forward"])
@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_failure_ends_the_steps_in_hand_and_no_other(small, monkeypatch, where, kind):
    model, device = overlapped(small(kind), max_active=1)
    forward = CpuBackend.forward

    def fail_once(*arguments):
        if device.ahead == 20:
            device.ahead += 1
            raise MemoryError
        return arguments and forward(*arguments)

    monkeypatch.setattr(
        *(device, "on_fetch") if where == "fetch" else (CpuBackend, "forward"), fail_once
    )
    failed, fine = model.generate_batch([PROMPTS[0]] * 2, **OPTIONS)
    assert "MemoryError" in failed.error
    assert essence(fine) == essence(cold(small(kind), threads=1).generate(PROMPTS[0], **OPTIONS))
    assert failed.token_ids == fine.token_ids[: 19 if where == "fetch" else 20]
    if where == "fetch":  # the failed step had been published
        assert fine.cached_tokens == 0
    assert is_empty(model)


def test_a_reply_with_no_token_to_draw_fails_alone(tiny):
    model, _ = overlapped(tiny.folder)
    banned = {"logit_bias": dict.fromkeys(range(288), -float("inf"))}
    failed, fine = model.generate_batch(PROMPTS[:2], [OPTIONS | banned, OPTIONS])
    assert "no token can be drawn" in failed.error
    assert essence(fine) == essence(cold(tiny.folder, threads=1).generate(PROMPTS[1], **OPTIONS))


def test_a_grammar_binds_each_token_though_the_steps_run_ahead(tiny):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3}
    shape = {"type": "json_schema", "json_schema": {"name": "flags", "schema": schema}}
    options = {"response_format": shape, "ignore_eos": False, "max_new_tokens": 60}
    model, device = overlapped(tiny.folder)
    assert answers(model, **options) == answers(cold(tiny.folder, threads=1), **options)
    assert device.ahead
