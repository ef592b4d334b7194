"""Under the fair policy a request ends within a bound, however many later ones arrive."""

import itertools
import random
from collections import Counter, deque

import pytest

from treadle import Scheduler
from treadle.scheduling import CacheGroup, Limits

GRACE = 1024  # steps, as docs/scheduling.md states
MIXED = CacheGroup(None, 4), CacheGroup(128, 22)


class Load:
    """Keeps a number of short requests under way, and counts each request's steps."""

    def __init__(self, clients, prompts=(20, 60), replies=(17, 40), **limits):
        self.scheduler = Scheduler(policy="fair", **limits)
        self.clients, self.prompts, self.replies = clients, prompts, replies
        self.steps, self.ran, self.ended, self.shorts = 0, Counter(), {}, set()
        self._chance, self._tokens, self._flights = random.Random(0), itertools.count(), deque()

    def submit(self, name, length, new, **more):
        self.scheduler.submit(name, itertools.islice(self._tokens, length), new, **more)

    def step(self):
        if len(self.shorts) < self.clients:
            self.shorts.add(self.steps)
            sizes = self._chance.randint(*self.prompts), self._chance.randint(*self.replies)
            self.submit(self.steps, *sizes)
        self.steps += 1
        if batch := self.scheduler.schedule(prefill_tokens=64):
            self._flights.append(batch)
            self.ran.update(row.request_id for row in batch.rows)
        if not batch or len(self._flights) == self.scheduler.limits.max_in_flight:
            batch = self._flights.popleft()
            self.scheduler.complete_batch(batch, {row.request_id: 0 for row in batch.rows})
        for done in self.scheduler.pop_finished():
            self.ended[done.request_id] = self.steps
            self.shorts.discard(done.request_id)

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def check_bound(self, name):
        """Once the earlier requests have ended, it sits out at most GRACE more than it runs."""
        earlier, start = set(self.shorts), self.steps
        while earlier & self.shorts:
            self.step()
            assert self.steps < start + GRACE
        start, before = self.steps, self.ran[name]
        while name not in self.ended:
            self.step()
            ran = self.ran[name] - before
            assert self.steps - start - ran <= ran + GRACE


@pytest.mark.parametrize("groups", [(), MIXED], ids=["one group", "two groups"])
@pytest.mark.parametrize("kept", [{}, {"prefix_cache": True}, {"swap_pages": 999}], ids=str)
@pytest.mark.parametrize("spare", [12, 24])
def test_a_request_that_needs_nearly_the_whole_pool(groups, kept, spare):
    pages = Limits(pages=1, cache_groups=groups).pool_pages_for(3000) + spare
    load = Load(8, pages=pages, cache_groups=groups, **kept)
    load.run(20)
    load.submit("long", 2990, 10)
    load.check_bound("long")
    assert load.ran["long"] < 2 * 3000 / 32  # half of each step, and the prompt twice at most


@pytest.mark.parametrize(
    "limits",
    [
        {"pages": 999, "max_active": 1, "prefix_cache": True},
        {"pages": 999, "state_slots": 1, "swap_pages": 999},
        {"pages": 190, "swap_pages": 999},
    ],
    ids=str,
)
def test_a_long_reply_and_short_requests_take_turns(limits):
    load = Load(4, **limits)
    load.submit("long", 1500, 1500)
    load.check_bound("long")
    assert load.ran["long"] < 1600
    ends = sorted([0, *load.ended.values()])
    assert max(b - a for a, b in itertools.pairwise(ends)) < 600  # its turn is at most 512 steps


def test_a_long_prompt_starts_though_short_ones_are_always_being_read():
    load = Load(12, prompts=(300, 500), replies=(1, 2), pages=9999)
    load.run(20)
    load.submit("long", 5000, 10)
    load.check_bound("long")


def test_a_request_starts_though_later_ones_are_always_in_flight():
    load = Load(6, pages=192, swap_pages=999, max_in_flight=2)
    load.run(20)
    load.submit("long", 2900, 100)
    load.check_bound("long")


def test_samples_get_rows_though_lone_requests_fill_each_step():
    load = Load(29, prompts=(26, 30), replies=(85, 95), pages=9999, max_batch_tokens=32)
    for name in "ab":
        load.submit(name, 8, 1000, group="samples")
    load.check_bound("a")
