"""What a pool holds when the layers' windows differ."""

import pytest

from treadle import InputError, Scheduler
from treadle.scheduling import CacheGroup, Limits, TrimPool

# The bytes of a token in f16, from the published shapes: layers * KV heads * head size * 4.
GEMMAS = {
    "3 1B": (CacheGroup(None, 4 * 256 * 4), CacheGroup(512, 22 * 256 * 4)),
    "3 4B": (CacheGroup(None, 5 * 4 * 256 * 4), CacheGroup(1024, 29 * 4 * 256 * 4)),
    "two head sizes": (CacheGroup(None, 5 * 2 * 512 * 4), CacheGroup(1024, 25 * 8 * 256 * 4)),
}
MIXED = CacheGroup(None, 1), CacheGroup(8, 5)


def run(scheduler):
    """The batches up to the end of every request."""
    batches = []
    while batch := scheduler.schedule():
        scheduler.complete_batch(batch, {row.request_id: 1 for row in batch.rows})
        batches.append(batch)
    assert not len(scheduler)
    return batches


def cached(scheduler, prompt):
    scheduler.submit("probe", prompt, 1)
    run(scheduler)
    return scheduler.pop_finished()[-1].cached_tokens


@pytest.mark.parametrize("groups", GEMMAS.values(), ids=GEMMAS)
@pytest.mark.parametrize("admission", ["preempt", "reserve"])
def test_32k_tokens_fit_in_little_more_than_the_layers_need(groups, admission):
    (_, full), (window, windowed) = groups
    pages = int(1.01 * (32_768 * full + window * windowed) / (16 * (full + windowed)))
    scheduler = Scheduler(pages=pages, cache_groups=groups, prefix_cache=True, admission=admission)
    scheduler.submit(0, range(32_700), 68)
    run(scheduler)
    [done] = scheduler.pop_finished()
    assert (done.finish_reason, len(done.token_ids)) == ("length", 68)
    assert scheduler.stats()["preemptions"] == 0


@pytest.mark.parametrize("groups", GEMMAS.values(), ids=GEMMAS)
def test_as_many_short_requests_run_as_with_one_group_even_after_a_long_one(groups):
    peaks = []
    for kind in (groups, ()):
        scheduler = Scheduler(pages=200, cache_groups=kind, prefix_cache=True, admission="reserve")
        scheduler.submit("long", range(scheduler.limits.pool_context), 0)
        run(scheduler)
        for request in range(80):
            scheduler.submit(request, [-1 - request] * 30, 35)  # four pages
        run(scheduler)
        peaks.append(scheduler.stats()["peak_active"])
    assert peaks == [50, 50]


def test_only_the_windowed_group_frees_pages():
    scheduler = Scheduler(pages=30, page_size=4, cache_groups=MIXED)
    scheduler.submit(0, range(40), 2)
    last = run(scheduler)[-1]
    full, windowed = last.rows[0].block_tables
    assert sorted(full) == list(range(11))
    assert (windowed[:8], len({*windowed[8:]})) == ((0,) * 8, 3)
    assert [list(last.block_tables(group=group)[0]) for group in (0, 1)] == [[*full], [*windowed]]


def test_a_hit_needs_the_whole_prefix_of_the_full_group_and_the_last_window_of_the_other():
    def after_a_long_prompt():
        scheduler = Scheduler(pages=8, page_size=4, cache_groups=MIXED, prefix_cache=True)
        assert cached(scheduler, range(102)) == 0
        return scheduler

    assert cached(after_a_long_prompt(), range(104)) == 102
    assert cached(after_a_long_prompt(), [*range(60), -1]) == 0  # that window has been evicted


def test_stale_pages_of_one_group_make_room_for_the_cache_of_another():
    scheduler = Scheduler(
        pages=60, page_size=4, cache_groups=MIXED, prefix_cache=True, max_batch_tokens=4
    )
    for request in range(30):  # these fill the pool, five parts in six with windowed pages
        cached(scheduler, [-1 - request] * 8)
    prompts = [range(160), range(1000, 1160)]  # more than the full group has had so far
    assert [cached(scheduler, prompt) for prompt in prompts] == [0, 0]
    assert [cached(scheduler, [*prompt, 0]) for prompt in prompts] == [160, 160]


def test_a_cached_page_that_is_taken_over_for_want_of_room_leaves_the_cache():
    scheduler = Scheduler(pages=2, page_size=4, cache_groups=MIXED, prefix_cache=True)
    assert cached(scheduler, range(7)) == 0
    scheduler.submit(0, [*range(5), -1, -1], 1)
    batch = scheduler.schedule()
    assert (batch.moves, batch.rows[0].start) == ((), 5)
    scheduler.fail_batch(batch)  # which may have overwritten the sixth token
    assert cached(scheduler, range(7)) == 5


def test_clearing_the_cache_repeats_trims_that_a_failed_batch_may_have_lost():
    scheduler = Scheduler(pages=8, page_size=4, cache_groups=MIXED, prefix_cache=True)
    cached(scheduler, range(32))
    scheduler.submit(0, range(100, 200), 1)
    while TrimPool not in map(type, (batch := scheduler.schedule()).moves):
        scheduler.complete_batch(batch, {})
    trims = [move for move in batch.moves if isinstance(move, TrimPool)]
    scheduler.fail_batch(batch)
    scheduler.clear_cache()
    scheduler.submit(1, [0], 1)
    assert trims[-1] in scheduler.schedule().moves


def test_a_lone_request_takes_shorter_steps_rather_than_stall():
    scheduler = Scheduler(pages=8, page_size=4, cache_groups=MIXED)
    scheduler.submit(0, range(132), 0)
    for _ in range(132):
        if batch := scheduler.schedule():
            assert len(batch.rows[0].tokens) <= 32
            scheduler.complete_batch(batch, {})
    assert [done.finish_reason for done in scheduler.pop_finished()] == ["length"]


def test_long_prompts_take_shorter_steps_rather_than_wait_or_preempt():
    """The pool has room for both and for a steady load, but not for a whole step in each layer."""
    groups = CacheGroup(None, 4), CacheGroup(128, 22)
    scheduler = Scheduler(pages=110, cache_groups=groups, policy="fair", max_batch_tokens=2048)
    ended = set()
    for step in range(100):
        if step % 5 == 0:
            scheduler.submit(step, range(40), 20)
        if step in (20, 21):
            scheduler.submit(f"long {step}", range(3000), 2)
        batch = scheduler.schedule()
        scheduler.complete_batch(batch, {row.request_id: 1 for row in batch.rows})
        ended |= {done.request_id for done in scheduler.pop_finished()}
    assert {"long 20", "long 21", *range(0, 80, 5)} <= ended
    assert scheduler.stats()["preemptions"] == 0


def test_a_prompt_beyond_the_pool_is_refused():
    scheduler = Scheduler(pages=8, page_size=4, cache_groups=MIXED)
    # Of 48 parts, three windowed pages take 15, and 33 full ones hold 132 tokens.
    with pytest.raises(InputError, match="1 to 132 tokens, not 133"):
        scheduler.submit(0, range(133))


@pytest.mark.parametrize("pages", [*range(1, 16), 10**30])
def test_the_pools_context_is_the_longest_that_fits(pages):
    groups = CacheGroup(None, 2), CacheGroup(30, 3), CacheGroup(6, 7)
    limits = Limits(pages=pages, page_size=4, cache_groups=groups)
    longest = limits.pool_context
    assert limits.pool_pages_for(longest) <= pages < limits.pool_pages_for(longest + 1)


def test_a_layer_uses_the_narrowest_group_that_covers_its_window():
    limits = Limits(pages=1, cache_groups=(CacheGroup(), CacheGroup(32), CacheGroup(8)))
    assert [*map(limits.group_of, [None, 33, 32, 9, 8, 1])] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cache_groups": MIXED[::-1]}, "widest first"),
        ({"cache_groups": (CacheGroup(4), CacheGroup(4))}, "different windows"),
        ({"cache_groups": MIXED, "window": 8}, "not both"),
        ({"cache_groups": (CacheGroup(0),)}, "window must be"),
        ({"cache_groups": (CacheGroup(4, 0),)}, "token_bytes must be"),
        ({"cache_groups": (None, 8)}, "tuple of CacheGroup"),
    ],
)
def test_bad_groups_are_refused(options, reason):
    with pytest.raises(InputError, match=reason):
        Scheduler(pages=8, **options)
