"""Under the fair policy a short request starts within a few steps, whatever else is there."""

import itertools
import random

import pytest

from treadle import Scheduler
from treadle.scheduling.admission import PATIENCE, TURN


class Run:
    """Notes the steps in which each request drew a token, and counts the tokens computed."""

    def __init__(self, **limits):
        defaults = {"policy": "fair", "pages": 10**5, "prefix_cache": True}
        self.scheduler = Scheduler(**defaults | limits)
        self.steps = self.work = 0
        self.drew, self.ended, self._tokens = {}, {}, itertools.count()

    def tokens(self, count):
        return list(itertools.islice(self._tokens, count))

    def submit(self, name, length, new=None, **more):
        self.scheduler.submit(name, self.tokens(length), new, **more)

    def many(self, name, count, length, new=None, *, same=False):
        prompt = self.tokens(length)
        for i in range(count):
            own = prompt if same else self.tokens(length)
            self.scheduler.submit((name, i), own, new, group=name)

    def step(self, count=1):
        for _ in range(count):
            if not (batch := self.scheduler.schedule()):
                assert not len(self.scheduler)
                return
            self.steps += 1
            self.work += sum(len(row.tokens) for row in batch.rows)
            drawing = [row.request_id for row in batch.rows if row.logit_count]
            self.scheduler.complete_batch(batch, dict.fromkeys(drawing, 0))
            for name in drawing:
                self.drew.setdefault(name, []).append(self.steps)
            self.ended |= {done.request_id: self.steps for done in self.scheduler.pop_finished()}

    def delay_of(self, name, length=40, new=20):
        """The steps that a new request takes beyond those that it would take alone."""
        self.submit(name, length, new)
        start = self.steps
        while name not in self.ended and self.steps < start + 200:
            self.step()
        return self.ended.get(name, self.steps) - start - new


def samples(run):
    run.many("hog", 128, 30, same=True)


def prompts(run):
    run.many("hog", 1024, 100, 400)


def tiny_prompts(run):
    run.many("hog", 1024, 2, 1)


def one(length):
    return lambda run: run.submit("hog", length)


def several(count, length, new=None):
    return lambda run: [run.submit(i, length, new) for i in range(count)]


HOGS = {
    "samples fill the pool": (samples, {"pages": 256}, 60),
    "samples fill the seats": (samples, {"max_active": 8}, 5),
    "samples fill the state slots": (samples, {"state_slots": 4}, 5),
    "samples fill each step": (samples, {"max_batch_tokens": 64}, 30),
    "samples have the only seat": (samples, {"max_active": 1}, 5),
    "prompts fill the queue": (prompts, {}, 3),
    "prompts fill the seats": (prompts, {}, 90),
    "prompts fill the pool": (prompts, {"pages": 200, "swap_pages": 50}, 30),
    "prompts come and go": (tiny_prompts, {"max_active": 4}, 3),
    "prompts reserve the pool": (tiny_prompts, {"pages": 8, "admission": "reserve"}, 3),
    "a huge prefill": (one(100_000), {}, 2),
    "huge prefills": (several(9, 20_000), {}, 2),
    "a prefill has the whole pool": (one(15_990), {"pages": 1000}, 2),
    "a reply has the whole pool": (one(1500), {"pages": 100}, 50),
    "a reply has the only state": (one(30), {"state_slots": 1}, 5),
    "replies have the seats": (several(4, 30), {"max_active": 4}, 5),
    "a prompt waits for the pool": (several(2, 1000), {"pages": 120}, 5),
    "replies outgrow the pool": (several(64, 30), {"pages": 400}, 150),
    "replies queue for the seats": (several(300, 30), {"max_active": 8}, 20),
    "replies queue for the state slots": (several(8, 30), {"state_slots": 4}, 20),
    "replies queue for the pool": (several(100, 400, 500), {"pages": 200}, 20),
}


@pytest.mark.parametrize("case", HOGS)
def test_a_short_request_loses_only_a_few_steps(case):
    begin, limits, steps = HOGS[case]
    delays = {}
    for policy in ("fair", "fifo"):
        run = Run(policy=policy, **limits)
        begin(run)
        run.step(steps)
        delays[policy] = run.delay_of("short")
    assert delays["fair"] <= 4
    assert delays["fifo"] > 25


# Nobody makes way in a reserved pool, and the reply that has the whole pool must soon end.
@pytest.mark.parametrize(
    "case", sorted(HOGS.keys() - {"prompts reserve the pool", "a reply has the whole pool"})
)
def test_a_prompt_of_a_few_steps_is_short_too(case):
    begin, limits, steps = HOGS[case]
    run = Run(**limits)
    begin(run)
    run.step(steps)
    assert run.delay_of("short", 600) <= 600 // (run.scheduler.limits.max_batch_tokens // 4) + 4


def test_a_long_history_that_is_cached_makes_a_short_prompt():
    run = Run(max_active=2)
    history = run.tokens(9000)
    run.scheduler.submit("turn", history, 1)
    run.step(20)
    several(30, 30)(run)
    run.step(100)
    run.scheduler.submit("next turn", history + run.tokens(30), 5)
    run.step(5)
    assert "next turn" in run.ended


def test_a_burst_of_separate_requests_keeps_its_order():
    run = Run(max_active=2)
    several(30, 600, 200)(run)
    run.step(10**4)
    assert list(run.ended) == list(range(30))
    assert not run.scheduler.stats()["preemptions"]


def test_short_requests_go_on_starting_beside_a_queue_of_long_ones():
    run = Run(pages=400)
    several(100, 30)(run)
    run.step(150)
    assert max(run.delay_of(("short", i)) for i in range(10)) <= 1


def test_short_requests_go_on_starting_beside_many_samples():
    run = Run(pages=256)
    samples(run)
    run.step(60)
    assert max(run.delay_of(i) for i in range(30)) <= 1


def test_a_long_prompt_gets_half_of_each_step_beside_a_longer():
    run = Run()
    run.submit("hog", 100_000)
    run.step()
    assert run.delay_of("long", 2560) == 2560 // 256 - 1


@pytest.mark.parametrize(("length", "steps"), [(100, 1), (700, 3)])
def test_a_short_request_does_not_wait_for_a_prefix_that_a_stalled_prompt_shares(length, steps):
    run = Run()
    run.submit("oldest", 100_000)
    run.submit("least", 20_000)
    run.scheduler.submit("stalled", [7] * 50_000)
    run.step()
    run.scheduler.submit("short", [7] * length, 1)
    run.step(steps)
    assert "short" in run.ended


def test_groups_come_to_equal_numbers_and_then_stay_there():
    run = Run(max_active=12)
    for name in "abc":
        run.many(name, 50, 5)
        run.step(5)
    preemptions = run.scheduler.stats()["preemptions"]
    run.step(50)
    running = [name for (name, _), steps in run.drew.items() if steps[-1] == run.steps]
    assert sorted(running) == sorted("abc" * 4)
    assert run.scheduler.stats()["preemptions"] == preemptions == 6 + 4


def test_groups_take_turns_in_a_single_seat():
    run = Run(max_active=1)
    for name in "ab":
        run.many(name, 3, 600, 5)
    run.step(100)
    assert [name for name, _ in run.ended] == list("ababab")


@pytest.mark.parametrize("limits", [{"pages": 100}, {"state_slots": 1}, {"max_active": 1}], ids=str)
def test_short_requests_without_end_do_not_starve_a_long_one(limits):
    run = Run(**limits)
    run.submit("long", 1500, 90)
    for i in range(40 * PATIENCE):
        if len(run.scheduler) < 4:
            run.submit(i, 40, 25 + i % 9)
        run.step()
        if "long" in run.ended:
            break
    assert len(run.drew["long"]) == 90
    assert len(run.ended) > 1


def test_a_newcomer_that_turns_out_long_gives_the_place_back():
    run = Run(max_active=1)
    run.submit("first", 30, 100)
    run.step(5)
    run.submit("second", 30, 1000)
    run.step(2000)
    assert run.ended == {"first": 100 + PATIENCE, "second": 1100}
    assert run.work == 2 * 30 + 1100 - 2


def test_a_reply_that_is_about_to_end_keeps_its_place():
    run = Run(max_active=1)
    run.submit("first", 30, TURN)
    run.step()
    assert run.delay_of("second") == TURN - 1
    assert not run.scheduler.stats()["preemptions"]


@pytest.mark.parametrize("limits", [{"pages": 200}, {"state_slots": 3}], ids=str)
def test_an_overload_costs_about_what_it_does_in_order_of_arrival(limits):
    def cost(policy):
        run, chance = Run(policy=policy, **limits), random.Random(0)
        for i in range(400):
            while len(run.scheduler) >= 16:
                run.step()
            run.submit(i, chance.randint(100, 700), chance.randint(20, 60))
        run.step(10**5)
        return run.work, run.steps

    assert cost("fair") == pytest.approx(cost("fifo"), rel=0.05)


def test_one_group_runs_in_order_of_arrival():
    runs = [Run(policy=policy, pages=40, max_batch_tokens=64) for policy in ("fair", "fifo")]
    for run in runs:
        run.many("all", 30, 50, 100)
        run.step(10**4)
    assert runs[0].drew == runs[1].drew
    assert runs[0].scheduler.stats()["preemptions"]


def test_a_pool_gives_up_only_pages_that_nothing_has_used_or_may_need():
    run = Run(pages=100, max_sequence_length=64)
    run.many("all", 3, 20)
    run.scheduler.resize(1)
    assert run.scheduler.limits.pages == 4
    run.scheduler.resize(100)
    run.step(100)
    run.scheduler.resize(5)
    assert run.scheduler.limits.pages == run.scheduler.stats()["free_pages"] == 12
