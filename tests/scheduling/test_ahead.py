import pytest

from treadle import InputError, Scheduler, TreadleError


def started(**lengths):
    scheduler = Scheduler(pages=8, page_size=2, prefix_cache=True)
    for name, new in lengths.items():
        scheduler.submit(name, [ord(name), 5], new, eos_token_ids=[9])
    scheduler.complete_ahead(scheduler.schedule(), list(lengths))
    return scheduler


def test_the_next_batch_names_the_draws_and_the_cache_holds_the_tokens():
    scheduler = started(a=3, b=3)
    batch = scheduler.schedule()
    assert [(row.tokens, row.start) for row in batch.rows] == [([~0], 2), ([~1], 2)]
    scheduler.fill_in([6, 9])
    scheduler.complete_batch(batch, {"a": 7})
    assert scheduler.pop_finished() == [("b", "stop", [9], 0)]
    scheduler.complete_batch(scheduler.schedule(), {"a": 8})
    assert scheduler.pop_finished() == [("a", "length", [6, 7, 8], 0)]
    scheduler.submit("again", [ord("a"), 5, 6, 7, 1])
    assert scheduler.schedule().rows[0].start == 4


def test_a_request_that_ends_is_held_back_until_its_last_token_is_known():
    scheduler = started(a=1, b=1)
    assert scheduler.schedule() is None
    assert scheduler.pop_finished() == []
    scheduler.fill_in([6, 9])
    assert scheduler.pop_finished() == [("a", "length", [6], 0), ("b", "stop", [9], 0)]


def test_calls_out_of_order_are_refused_and_change_nothing():
    scheduler = started(a=2)
    batch = scheduler.schedule()
    with pytest.raises(TreadleError, match="fill in"):
        scheduler.complete_batch(batch, {"a": 7})
    with pytest.raises(InputError, match="1 tokens are awaited, not 2"):
        scheduler.fill_in([1, 2])
    scheduler.fill_in([6])
    with pytest.raises(InputError, match="no request 'z'"):
        scheduler.complete_ahead(batch, ["z"])
    scheduler.complete_batch(batch, {"a": 7})
    assert scheduler.pop_finished() == [("a", "length", [6, 7], 0)]
