import dataclasses
import json
import sys
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import treadle
from tests.support.features import ids
from treadle.backends.cpu import CpuBackend
from treadle.engine.view import CACHED, FREE, MAX_CELLS, MAX_ROWS, SHARED, view_of


class Bare:
    """A scheduler without a model, which a test steps by hand."""

    def __init__(self, **limits):
        self.scheduler = treadle.Scheduler(**{"page_size": 4, "prefix_cache": True} | limits)
        self.recent = deque(maxlen=128)

    def step(self):
        batch = self.scheduler.schedule()
        self.recent.append(batch)
        self.scheduler.complete_batch(batch, {row.request_id: 1 for row in batch.rows})
        return batch

    def view(self):
        return view_of(SimpleNamespace(engine=self))


def counts(pool):
    return pool.owned, pool.shared, pool.cached, pool.free


def test_pages_are_owned_then_shared_then_cached():
    engine = Bare(pages=8)
    assert engine.view().pool.cells == (FREE,) * 8
    engine.scheduler.submit(7, range(10))
    engine.step()
    assert engine.view().pool.cells == (7, 7, 7, *[FREE] * 5)

    engine.scheduler.submit(9, [*range(8), 50, 51, 52, 53, 54])
    engine.step()
    view = engine.view()
    assert view.pool.cells == (SHARED, SHARED, 7, 9, 9, FREE, FREE, FREE)
    assert counts(view.pool) == (3, 2, 0, 3)
    assert [dataclasses.astuple(request) for request in view.running] == [
        (7, "decode", 10, 0, 11, 2, 3),
        (9, "decode", 13, 8, 13, 1, 4),
    ]
    assert [dataclasses.astuple(step) for step in view.steps] == [
        (1, 1, 10, 0, ((7, 10),)),
        (2, 2, 5, 1, ((7, 1), (9, 5))),
    ]

    engine.scheduler.cancel(7)
    pool = engine.view().pool
    assert pool.cells == (9, 9, CACHED, 9, 9, FREE, FREE, FREE)
    assert counts(pool) == (4, 0, 1, 3)


def test_pages_behind_a_window_belong_to_nobody():
    engine = Bare(pages=8, window=4, prefix_cache=False)
    engine.scheduler.submit(5, range(14))
    engine.step()
    view = engine.view()
    assert view.pool.cells == (FREE, FREE, 5, 5, *[FREE] * 4)
    assert view.running[0].pages == 2


def test_a_half_computed_prompt_and_the_queue():
    engine = Bare(pages=64, max_active=1, max_batch_tokens=16)
    for request in range(3):
        engine.scheduler.submit(request, range(40))
    engine.step()
    view = engine.view()
    assert [(r.phase, r.computed_tokens) for r in view.running] == [("prefill", 16)]
    assert view.waiting == 2


def test_a_huge_pool_gives_a_small_view_with_exact_counts():
    engine = Bare(pages=500_000, page_size=1, max_batch_tokens=10**5, prefix_cache=False)
    engine.scheduler.submit(0, range(10))
    engine.step()
    pool = engine.view().pool
    assert (pool.stride, pool.cells.count(0)) == (1, 10)  # a little use is still seen in full

    for request in range(1, 100):
        engine.scheduler.submit(request, range(100 + request))
    batch = engine.step()
    view = engine.view()
    owners = {page: row.request_id for row in batch.rows for page in row.block_table}
    assert view.pool.stride > 1
    assert max(owners) < len(view.pool.cells) * view.pool.stride
    assert len(view.pool.cells) <= MAX_CELLS
    for index, cell in enumerate(view.pool.cells):
        assert cell == owners.get(index * view.pool.stride, FREE)
    assert counts(view.pool) == (len(owners), 0, 0, 500_000 - len(owners))
    assert view.steps[-1].requests == 100
    assert [request for request, _ in view.steps[-1].rows] == list(range(100 - MAX_ROWS, 100))


def test_cached_pages_are_all_counted_when_only_some_are_shown():
    engine = Bare(pages=10_000, page_size=1, max_batch_tokens=3000)
    engine.scheduler.submit(0, range(3000), 1)
    engine.step()
    pool = engine.view().pool
    assert counts(pool) == (0, 0, 3000, 7000)
    assert (pool.stride, pool.cells.count(CACHED)) == (2, 1500)


def test_views_agree_with_themselves_while_the_engine_runs():
    """No two prompts begin alike, so a page that changes hands must never look shared."""
    engine, enough = Bare(pages=24), threading.Event()

    def churn():
        request = 0
        while not enough.is_set():
            if len(engine.scheduler) < 8:
                request += 1
                engine.scheduler.submit(request, [request] * (5 + request % 20), 1 + request % 9)
            engine.step()
            engine.scheduler.pop_finished()

    interval, steps_seen = sys.getswitchinterval(), set()
    with ThreadPoolExecutor(1) as other:
        work = other.submit(churn)
        sys.setswitchinterval(1e-5)
        try:
            while len(steps_seen) < 100 and not work.done():
                view = engine.view()
                steps_seen.update(step.id for step in view.steps[-1:])
                held = Counter(cell for cell in view.pool.cells if cell >= 0)
                assert held == Counter({request.id: request.pages for request in view.running})
                marked = map(view.pool.cells.count, (SHARED, CACHED, FREE))
                assert counts(view.pool) == (held.total(), *marked)
        finally:
            enough.set()
            sys.setswitchinterval(interval)
        work.result()


def test_a_view_does_not_wait_for_a_step_and_holds_no_tokens(tiny, monkeypatch):
    inside, go_on, forward = threading.Event(), threading.Event(), CpuBackend.forward

    def held(*arguments):
        inside.set()
        assert go_on.wait(60)
        return forward(*arguments)

    def view_in_a_step(prompt):
        inside.clear()
        go_on.clear()
        with treadle.load(tiny.folder, threads=1) as model, ThreadPoolExecutor(1) as other:
            reply = other.submit(model.generate, prompt, max_new_tokens=1)
            assert inside.wait(60)
            view = model.view()
            assert not reply.done()
            go_on.set()
            reply.result()
            assert model.view().pool.cached == model.stats().cached_pages == 3
        return view

    def without_ids(view):
        (request,), (step,) = view.running, view.steps
        cells = [min(cell, 0) for cell in view.pool.cells]
        parts = vars(view.pool) | {"cells": cells}, vars(request) | {"id": 0}, step.rows[0][1]
        return json.dumps([*parts, vars(step) | {"rows": 0}, sorted(vars(view))])

    monkeypatch.setattr(CpuBackend, "forward", held)
    first, second = view_in_a_step(ids(40, seed=1)), view_in_a_step(ids(40, seed=2))
    assert (first.running[0].phase, first.running[0].pages) == ("prefill", 3)
    assert first.steps[0].prefill_tokens == 40
    assert without_ids(first) == without_ids(second)
