import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.errors import InputError
from treadle.scheduling import Limits, Scheduler


def scheduler(**limits):
    defaults = {"max_active": 8, "max_batch_tokens": 8, "page_size": 4, "pages": 100}
    return Scheduler(Limits(**defaults | limits))


def submit(s, request_id, length):
    s.submit(request_id, range(length), length - 1)


def step(s):
    """Runs a step, and gives (request, start, tokens) for each row."""
    batch = s.schedule()
    s.complete_batch(batch, {row.request_id: 0 for row in batch.rows if row.logit_count})
    return [(row.request_id, row.start, len(row.tokens)) for row in batch.rows]


def test_a_long_prompt_is_chunked_beside_a_decode():
    s = scheduler()
    submit(s, "a", 3)
    assert step(s) == [("a", 0, 3)]
    submit(s, "b", 16)
    submit(s, "c", 2)
    assert step(s) == [("a", 3, 1), ("b", 0, 7)]
    assert step(s) == [("a", 4, 1), ("b", 7, 7)]
    assert step(s) == [("a", 5, 1), ("b", 14, 2), ("c", 0, 2)]
    assert step(s) == [("a", 6, 1), ("b", 16, 1), ("c", 2, 1)]
    assert (s.stats.peak_active, s.stats.largest_decode_batch, s.stats.admission_waits) == (3, 3, 0)


def test_a_small_request_does_not_overtake_one_that_waits():
    s = scheduler(pages=5, max_batch_tokens=64)
    for request_id, length in [("a", 6), ("b", 12), ("c", 1)]:
        submit(s, request_id, length)
    assert step(s) == [("a", 0, 6)]
    assert step(s) == [("a", 6, 1)]
    s.remove("a")
    assert step(s) == [("b", 0, 12), ("c", 0, 1)]
    assert s.stats.admission_waits == 2


def test_the_youngest_makes_way_and_is_recomputed():
    s = scheduler(pages=3, page_size=2)
    submit(s, "a", 2)
    submit(s, "b", 2)
    assert step(s) == [("a", 0, 2), ("b", 0, 2)]
    assert step(s) == [("a", 2, 1)]
    s.remove("a")
    assert step(s) == [("b", 0, 3)]
    assert s.stats.preemptions == 1


def test_a_request_that_could_never_fit_is_refused():
    with pytest.raises(InputError, match="1 to 8 tokens, not 9"):
        submit(scheduler(pages=2), "a", 9)


def next_token(history):
    return hash(tuple(history)) % 1000


@given(
    limits=st.builds(
        Limits,
        max_active=st.integers(1, 6),
        max_batch_tokens=st.integers(1, 20),
        page_size=st.integers(2, 7),
        pages=st.integers(12, 20),
    ),
    # prompt length, reply length, step of arrival, step of cancelling
    jobs=st.lists(
        st.tuples(st.integers(1, 10), st.integers(1, 14), st.integers(0, 9), st.integers(10, 200)),
        min_size=4,
        max_size=12,
    ),
)
def test_every_request_reads_its_own_history_and_pages_are_conserved(limits, jobs):
    s, cache, live, size = Scheduler(limits), {}, {}, limits.page_size
    for now in range(2000):
        for job, (length, _, arrival, cancelling) in enumerate(jobs):
            if now == arrival:
                live[job] = [1000 * job + i for i in range(length)]
                s.submit(job, live[job], length - 1)
            if now == cancelling and live.pop(job, None):
                s.remove(job)
        if not live and now >= 10:
            break
        batch, drawn = s.schedule(), {}
        pages = [page for row in batch.rows for page in row.block_table]
        assert len(set(pages)) == len(pages) == limits.pages - s.pool.free
        assert all(0 <= page < limits.pages for page in pages)
        assert sum(len(row.tokens) for row in batch.rows) <= limits.max_batch_tokens
        assert bool(live) <= len(batch.rows) <= limits.max_active
        for row in batch.rows:
            assert row.tokens
            slots = [
                (row.block_table[i // size], i % size) for i in range(row.start + len(row.tokens))
            ]
            cache.update(zip(slots[row.start :], row.tokens, strict=True))
            if row.logit_count:
                assert [cache[slot] for slot in slots] == live[row.request_id]
                drawn[row.request_id] = next_token(live[row.request_id])
        s.complete_batch(batch, drawn)
        for job, token in drawn.items():
            live[job].append(token)
            if len(live[job]) == jobs[job][0] + jobs[job][1]:
                del live[job]
                s.remove(job)
    assert not live
    assert s.pool.free == limits.pages
