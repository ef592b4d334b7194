"""No step ends among tokens that see each other, and every request still gets to its end."""

import random

import pytest

from treadle import InputError, Scheduler
from treadle.scheduling import CacheGroup


@pytest.mark.parametrize("policy", ["fifo", "fair", "prefill_first"])
@pytest.mark.parametrize("groups", [(), (CacheGroup(None, 1), CacheGroup(6, 5))])
def test_spans_are_never_cut_however_short_the_steps_and_the_pool(policy, groups):
    preemptions = resumed_within = 0
    for seed in range(15):
        draw = random.Random(seed)
        scheduler = Scheduler(
            pages=draw.choice([8, 14, 17] if groups else [19, 26]),
            page_size=4,
            max_batch_tokens=draw.choice([20, 23, 64]),
            cache_groups=groups,
            policy=policy,
            prefix_cache=True,
            admission_margin=0,
            swap_pages=draw.choice([0, 30]),
        )
        spans = {}
        for _ in range(2000):
            while len(spans) < 8 and (draw.random() < 0.3 or not len(scheduler)):
                kind = draw.randrange(3)  # prompts of one kind share their start
                own = spans[len(spans)] = [range(kind, kind + 20), range(22, 41)][
                    : draw.randrange(3)
                ]
                prompt = [kind + 3 * len(own)] * 42 + [draw.randrange(9)]
                first = draw.choice([None, 10])  # a hit may then end within a span
                scheduler.submit(
                    len(spans) - 1, prompt, draw.randrange(1, 70), spans=own, logits_from=first
                )
            if not len(scheduler):
                break
            batch = scheduler.schedule(prefill_tokens=draw.choice([None, 1]))
            assert len(batch.token_ids()) <= scheduler.limits.max_batch_tokens
            for row in batch.rows:
                for span in spans[row.request_id]:
                    assert row.context_length not in span[1:]
                    resumed_within += row.start in span[1:]
            scheduler.complete_batch(batch, {row.request_id: 1 for row in batch.rows})
        assert [done.finish_reason for done in scheduler.pop_finished()] == ["length"] * 8
        preemptions += scheduler.stats()["preemptions"]
    assert preemptions
    assert resumed_within


def test_a_span_goes_before_decodes_that_leave_it_no_room():
    scheduler = Scheduler(pages=50, max_batch_tokens=20)
    for request in range(5):
        scheduler.submit(request, [1], 100)
    scheduler.submit("image", range(20), 1, spans=[range(1, 19)])
    for _ in range(2):
        batch = scheduler.schedule()
        scheduler.complete_batch(batch, {row.request_id: 1 for row in batch.rows})
    sizes = {row.request_id: len(row.tokens) for row in batch.rows}
    assert sizes == {0: 1, 1: 1, "image": 18}


def test_a_span_that_no_step_could_hold_is_refused():
    groups = CacheGroup(None, 1), CacheGroup(6, 5)
    scheduler = Scheduler(pages=6, page_size=4, max_batch_tokens=30, cache_groups=groups)
    for span, message in [
        (range(31), "max_batch_tokens is 30"),
        (range(10, 40), "pool has no room"),
        (range(39, 41), "does not fit 40 tokens"),
    ]:
        with pytest.raises(InputError, match=message):
            scheduler.submit(0, range(40), spans=[span])
    assert not len(scheduler)
