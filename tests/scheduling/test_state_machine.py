"""Whatever happens around it, a request gets the tokens that it would get alone.

The fake model's cache entries and states are rolling hashes of everything before them, so a page
or a state that is wrong, stale or overwritten changes the tokens that follow.
"""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from treadle import Scheduler
from treadle.scheduling import CacheGroup, CopyPage, CopyState, SwapIn, SwapOut, TrimPool, admission

BLOCK = 2
FAIR = "fair", "preempt", "continuous"
GROUPS = [
    (CacheGroup(),),
    (CacheGroup(),),
    (CacheGroup(2),),
    (CacheGroup(7),),
    (CacheGroup(None, 1), CacheGroup(2, 5)),
    (CacheGroup(None, 4), CacheGroup(1, 22)),
    (CacheGroup(None, 3), CacheGroup(7, 2)),
    (CacheGroup(None, 2), CacheGroup(7, 3), CacheGroup(3, 7)),
    (CacheGroup(9, 1), CacheGroup(4, 1)),
]
LIMITS = st.fixed_dictionaries(
    {
        "pages": st.integers(6, 12),
        "page_size": st.integers(3, 5),
        "max_active": st.integers(2, 5),
        "max_batch_tokens": st.integers(3, 20),
        "max_in_flight": st.sampled_from([1, 1, 2]),
        "batching": st.sampled_from(["continuous", "continuous", "static"]),
        "admission": st.sampled_from(["preempt", "preempt", "reserve"]),
        "admission_margin": st.sampled_from([0, None]),
        "policy": st.sampled_from(["fair", "fair", "fair", "fifo", "prefill_first"]),
        "prefix_cache": st.sampled_from([True, True, False]),
        "cache_groups": st.sampled_from(GROUPS),
        "state_slots": st.sampled_from([0, 0, 2, 6]),
        "swap_pages": st.sampled_from([0, 3, 50]),
    }
)


@pytest.fixture(autouse=True)
def brief_turns(monkeypatch):
    """So that requests as short as these come to trade places, and to shorten their steps."""
    monkeypatch.setattr(admission, "TURN", 1)
    monkeypatch.setattr(admission, "PATIENCE", 3)
    monkeypatch.setattr(admission, "_GUEST_TURN", 1)
    monkeypatch.setattr("treadle.scheduling.kv_cache._SHORT_STEP", 2)


def hashes(tokens):
    rolling = [0]
    for token in tokens:
        rolling.append(hash((rolling[-1], token)))
    return rolling


def alone(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(hashes(tokens)[-1] % 3)
    return tokens


class Machine(RuleBasedStateMachine):
    @initialize(limits=LIMITS)
    def start(self, limits):
        self.scheduler = Scheduler(**limits, restore=self.restore)
        self.limits = self.scheduler.limits
        self.cache, self.states, self.swapped = {}, {}, {}
        self.extents = Counter()
        self.expected, self.live, self.flights = [], {}, []

    def slot(self, group, table, position):
        page, offset = divmod(position, self.limits.page_size)
        return group, table[page], offset

    def write(self, entries):
        """A group's memory reaches to the highest page that it has written since its last trim."""
        for (group, page, offset), value in entries:
            self.cache[group, page, offset] = value
            self.extents[group] = max(self.extents[group], page + 1)
        taken = sum(self.extents[i] * g.token_bytes for i, g in enumerate(self.limits.groups))
        assert taken <= self.limits.pages * self.limits.page_cost

    def restore(self, request_id, have):
        """Every third request has a file, in blocks that need not end where pages do."""
        end = (self.live[request_id] - 1) // BLOCK * BLOCK
        if request_id % 3:
            return None
        size, groups = self.limits.page_size, range(len(self.limits.groups))
        starts = [self.limits.first_page_seen(end, g) * size // BLOCK * BLOCK for g in groups]
        return [range(start, end) for start in starts]

    @rule(data=st.data(), count=st.integers(1, 3), salt=st.sampled_from([None, None, "other"]))
    def arrive(self, data, count, salt):
        group = data.draw(st.sampled_from([None, "a", "b"]))
        for _ in range(count):
            earlier = data.draw(st.sampled_from([[], *self.expected]))
            prompt = earlier[: data.draw(st.integers(0, 12))]
            prompt += data.draw(st.lists(st.integers(0, 2), min_size=not prompt, max_size=5))
            new = min(data.draw(st.integers(0, 16)), self.limits.pool_context + 1 - len(prompt))
            marks = data.draw(st.lists(st.integers(1, 12), max_size=2))
            self.scheduler.submit(
                len(self.expected), prompt, new, cache_salt=salt, checkpoints=marks, group=group
            )
            self.live[len(self.expected)] = len(prompt)
            self.expected.append(alone(prompt, new))

    @precondition(lambda self: len(self.flights) < self.limits.max_in_flight)
    @rule(right=st.integers(0, 3), wrong=st.integers(0, 2))
    def schedule(self, right, wrong):
        drafts = {}
        for request_id, s in self.scheduler.running.items():
            coming = self.expected[request_id][len(s.tokens) :]
            drafts[request_id] = coming[:right] + [9] * wrong
        if batch := self.scheduler.schedule(drafts=drafts):
            assert sum(len(row.tokens) for row in batch.rows) <= self.limits.max_batch_tokens
            for move in batch.moves:
                self.apply(move)
            self.flights.append((batch, {row.request_id: self.compute(row) for row in batch.rows}))

    def apply(self, move):
        match move:
            case CopyPage(source, target, tokens, group):
                copied = [self.cache.get((group, source, i)) for i in range(tokens)]
                self.write(((group, target, i), entry) for i, entry in enumerate(copied))
            case TrimPool(group, pages):
                self.cache = {k: v for k, v in self.cache.items() if k[0] != group or k[1] < pages}
                self.extents[group] = min(self.extents[group], pages)
            case CopyState(source, target):
                self.states[target] = self.states[source]
            case SwapOut(request_id, table, start, end, slot, group):
                entries = [self.cache[self.slot(group, table, i)] for i in range(start, end)]
                self.swapped[request_id, group] = entries, self.states.get(slot)
            case SwapIn(request_id, table, start, end, slot, group):
                truth = hashes(self.expected[request_id])
                from_file = truth[start + 1 : end + 1], truth[end]
                entries, self.states[slot] = self.swapped.pop((request_id, group), from_file)
                slots = (self.slot(group, table, i) for i in range(start, end))
                self.write(zip(slots, entries, strict=True))

    def slots(self, row, position):
        return [self.slot(group, table, position) for group, table in enumerate(row.block_tables)]

    def compute(self, row):
        truth = hashes(self.expected[row.request_id])
        for group, table in enumerate(row.block_tables):
            first = max(0, row.start - (self.limits.groups[group].window or row.start + 1) + 1)
            seen = [self.cache[self.slot(group, table, i)] for i in range(first, row.start)]
            assert seen == truth[first + 1 : row.start + 1]
        rolling, known = truth[row.start], len(row.tokens) - row.drafts
        if self.limits.state_slots and row.start:
            assert self.states[row.state_slot] == rolling
        drawn = []
        for i, token in enumerate(row.tokens):
            rolling = hash((rolling, token))
            self.write((slot, rolling) for slot in self.slots(row, row.start + i))
            if i < known:
                self.states[row.state_slot] = rolling
            if i == known - 1 or (i >= known and drawn == row.tokens[known : i + 1]):
                drawn.append(rolling % 3)
        return drawn

    @precondition(lambda self: self.flights)
    @rule(newest=st.booleans())
    def complete(self, newest):
        self.scheduler.complete_batch(*self.flights.pop(-newest))

    @rule(count=st.integers(1, 8), right=st.integers(0, 3), wrong=st.integers(0, 2))
    def run(self, count, right, wrong):
        for _ in range(count):
            while self.flights:
                self.complete(False)
            self.schedule(right, wrong)
            assert self.flights or not len(self.scheduler)  # nothing deadlocks
            self.pages_and_slots_are_conserved()

    def sequences(self):
        return [*self.scheduler.waiting, *self.scheduler.running.values()]

    def one_group_has_it_all(self):
        limits, sequences = self.limits, self.sequences()
        is_fair = (limits.policy, limits.admission, limits.batching) == FAIR
        groups = {s.group for s in sequences}
        return is_fair and not self.flights and [group.active > 1 for group in groups] == [True]

    @precondition(one_group_has_it_all)
    @rule()
    def a_newcomer_starts_beside_it(self):
        [oldest, *_] = self.scheduler.running.values()
        has_room = self.limits.pages - self.limits.pages_for(len(oldest.tokens) + 1) >= 3
        number = len(self.expected)
        self.scheduler.submit(number, [1], 4, cache_salt=number)
        self.live[number] = 1
        self.expected.append(alone([1], 4))
        self.schedule(0, 0)
        assert number in self.scheduler.running or not has_room
        assert oldest.request_id in self.scheduler.running or not has_room

    @precondition(lambda self: self.flights)
    @rule()
    def fail(self):
        batch, _ = self.flights.pop()  # the newest, whose tables no later batch has renumbered
        for row in batch.rows:
            self.states[row.state_slot] = "ruined"
            for i in range(row.start, row.context_length):
                self.cache.update(dict.fromkeys(self.slots(row, i), "ruined"))
        self.scheduler.fail_batch(batch)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def cancel(self, data):
        self.scheduler.cancel(data.draw(st.sampled_from(sorted(self.live))))

    @precondition(lambda self: not self.flights and len(self.expected) % 5 == 4)
    @rule()
    def clear_cache(self):
        self.scheduler.clear_cache()
        self.cache, self.states, self.swapped = {}, {}, {}

    @invariant()
    def replies_are_those_of_a_lone_run(self):
        for done in self.scheduler.pop_finished():
            expected = self.expected[done.request_id][self.live.pop(done.request_id) :]
            assert (
                done.token_ids
                == expected[: None if done.finish_reason == "length" else len(done.token_ids)]
            )

    @invariant()
    def pages_and_slots_are_conserved(self):
        kv_cache, active = self.scheduler.kv_cache, self.scheduler.running.values()
        for group, pool in enumerate(kv_cache.pages.pools):
            assert pool.references == Counter(p for s in active for p in s.held_pages(group))
            for s in active:
                assert s.first_pages[group] == self.limits.first_page_seen(s.computed, group)
        assert kv_cache.states.references == Counter(
            s.state_slot for s in active if self.limits.state_slots
        )
        for pool in (*kv_cache.pages.pools, kv_cache.states):
            empty = [*pool._returned, *range(pool._untouched, pool.size)]
            assert sorted([*pool.references, *pool.idle, *empty]) == list(range(pool.size))
        swapped = sum(s.swapped for s in self.scheduler.waiting)
        assert kv_cache.swapped == swapped <= self.limits.swap_pages * self.limits.page_cost
        assert self.limits.admission == "preempt" or not self.scheduler.stats()["preemptions"]

    @invariant()
    def the_queue_has_those_that_do_not_run(self):
        line, active = self.scheduler.waiting, self.scheduler.running.values()
        assert len(line) == len({*line}) == len(self.scheduler) - len(active)
        assert {*line.newcomers, *line.latest} <= {*line}
        assert {*line.groups.values()} == {s.group for s in (*line, *active)}
        for group in line.groups.values():
            own = [s for s in active if s.group is group]
            assert group.active == len(own)
            tickets = [s.ticket for s in (*own, *group.waiting) if s.ticket]
            assert tickets == sorted(set(tickets))

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for _ in range(2000):
            if len(self.scheduler):
                self.run(1, 0, 0)
        while self.flights:
            self.complete(False)
        self.replies_are_those_of_a_lone_run()
        assert not self.live
        assert self.scheduler.stats()["free_pages"] == self.limits.pages
        self.scheduler.clear_cache()
        assert not any(tree.root.children for tree in self.scheduler.kv_cache._trees)


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=300, stateful_step_count=40)
