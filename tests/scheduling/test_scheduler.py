import runpy
from pathlib import Path

import pytest

from treadle import InputError, Scheduler, TreadleError
from treadle.scheduling import CopyPage, SwapIn, SwapOut


def scheduler(**limits):
    return Scheduler(
        **{"max_active": 8, "max_batch_tokens": 8, "page_size": 4, "pages": 100} | limits
    )


def complete(s, batch):
    s.complete_batch(batch, {row.request_id: 0 for row in batch.rows if row.logit_count})
    return [(row.request_id, row.start, len(row.tokens)) for row in batch.rows]


def step(s, *arguments):
    """Runs a step, and gives (request, start, tokens) for each row."""
    return complete(s, s.schedule(*arguments))


def drain(s):
    while batch := s.schedule():
        complete(s, batch)
    return {done.request_id: done for done in s.pop_finished()}


def test_a_long_prompt_is_chunked_beside_a_decode():
    s = scheduler()
    s.submit("a", range(3))
    assert step(s) == [("a", 0, 3)]
    s.submit("b", range(16))
    s.submit("c", range(2))
    assert step(s) == [("a", 3, 1), ("b", 0, 7)]
    assert step(s) == [("a", 4, 1), ("b", 7, 7)]
    assert step(s) == [("a", 5, 1), ("b", 14, 2), ("c", 0, 2)]
    assert step(s) == [("a", 6, 1), ("b", 16, 1), ("c", 2, 1)]


def test_a_batch_describes_itself_in_arrays():
    s = scheduler()
    s.submit("a", [5, 6, 7, 8, 9])
    first = s.schedule()
    s.complete_batch(first, {"a": 3})
    s.submit("b", [1, 2])
    batch = s.schedule()
    assert batch.token_ids().tolist() == [3, 1, 2]
    assert batch.positions().tolist() == [5, 0, 1]
    assert batch.row_offsets().tolist() == [0, 1, 3]
    assert batch.start_positions().tolist() == [5, 0]
    assert batch.context_lengths().tolist() == [6, 2]
    assert [table.tolist() for table in batch.block_tables()] == [[0, 1], [2, -1]]
    complete(s, batch)
    assert [(b.id, b.kind) for b in (first, batch, s.schedule())] == [
        (1, "prefill"),
        (2, "mixed"),
        (3, "decode"),
    ]


def test_the_prefill_budget_applies_only_beside_decodes_and_is_at_least_16():
    s = scheduler(max_batch_tokens=100)
    s.submit("a", range(50))
    assert step(s, 1) == [("a", 0, 50)]
    s.submit("b", range(200))
    assert step(s, 1) == [("a", 50, 1), ("b", 0, 16)]
    assert step(s, 30) == [("a", 51, 1), ("b", 16, 30)]


def test_prefill_first_holds_decodes_back():
    s = scheduler(policy="prefill_first")
    s.submit("a", range(3))
    step(s)
    s.submit("b", range(10))
    assert [step(s) for _ in range(3)] == [
        [("b", 0, 8)],
        [("b", 8, 2)],
        [("a", 3, 1), ("b", 10, 1)],
    ]


def test_a_static_group_starts_when_the_last_has_ended():
    s = scheduler(batching="static", max_active=2)
    for name, count in [("a", 1), ("b", 3), ("c", 1)]:
        s.submit(name, [1], count)
    assert [[row[0] for row in step(s)] for _ in range(4)] == [["a", "b"], ["b"], ["b"], ["c"]]


def test_a_small_request_does_not_overtake_one_that_waits():
    s = scheduler(pages=5, max_batch_tokens=64)
    for name, length in [("a", 6), ("b", 12), ("c", 1)]:
        s.submit(name, range(length))
    assert [step(s), step(s)] == [[("a", 0, 6)], [("a", 6, 1)]]
    s.cancel("a")
    assert step(s) == [("b", 0, 12), ("c", 0, 1)]
    assert s.stats()["admission_waits"] == 2


@pytest.mark.parametrize(("margin", "admitted"), [(2, 2), (3, 1)])
def test_admission_leaves_the_margin_free(margin, admitted):
    s = scheduler(pages=4, admission_margin=margin)
    s.submit("a", [1])
    s.submit("b", [1])
    assert len(step(s)) == admitted


@pytest.mark.parametrize(("new_tokens", "admitted"), [(6, 2), (7, 1)])
def test_reserve_admits_by_credit_and_takes_pages_lazily(new_tokens, admitted):
    s = scheduler(pages=4, admission="reserve")
    s.submit("a", range(3), 6)  # 3 + 6 - 1 tokens are exactly two pages
    s.submit("b", range(3), new_tokens)
    assert len(step(s)) == admitted
    assert s.stats()["free_pages"] == 4 - admitted
    assert [len(done.token_ids) for done in drain(s).values()] == [6, new_tokens]
    assert (s.stats()["preemptions"], s.stats()["free_pages"]) == (0, 4)


@pytest.mark.parametrize("swap_pages", [0, 1])
def test_the_youngest_makes_way_and_is_recomputed_or_swapped(swap_pages):
    s = scheduler(pages=3, page_size=2, swap_pages=swap_pages)
    s.submit("a", range(2))
    s.submit("b", range(2))
    assert step(s) == [("a", 0, 2), ("b", 0, 2)]
    out = s.schedule()
    assert complete(s, out) == [("a", 2, 1)]
    s.cancel("a")
    back = s.schedule()
    assert complete(s, back) == [("b", 2, 1) if swap_pages else ("b", 0, 3)]
    assert [type(move) for move in out.moves + back.moves] == [SwapOut, SwapIn] * swap_pages


def test_pages_behind_a_window_are_freed():
    s = scheduler(window=6)
    s.submit("a", range(100), 100)
    drain(s)
    assert s.stats()["peak_pages"] == 4  # the window and one chunk


def test_requests_end_by_token_length_cancel_or_failure():
    s = scheduler(max_sequence_length=6, max_batch_tokens=64)
    s.submit("failed", range(5))
    s.fail_batch(s.schedule())
    assert s.stats()["free_pages"] == 100
    s.submit("stopped", [1], eos_token_ids=[0])
    s.submit("long", range(4), 100)
    s.submit("cancelled", [1])
    batch = s.schedule()
    assert (s.cancel("cancelled"), s.cancel("nobody")) == (True, False)
    complete(s, batch)
    assert {name: done[1:3] for name, done in drain(s).items()} == {
        "failed": ("error", []),
        "stopped": ("stop", [0]),
        "cancelled": ("cancelled", []),
        "long": ("length", [0, 0]),
    }


def test_max_in_flight():
    s = scheduler(max_in_flight=2, max_batch_tokens=4)
    s.submit("a", range(4))
    s.submit("b", range(4))
    first, second = s.schedule(), s.schedule()
    with pytest.raises(TreadleError, match="max_in_flight is 2"):
        s.schedule()
    assert [complete(s, second), complete(s, first)] == [[("b", 0, 4)], [("a", 0, 4)]]
    with pytest.raises(TreadleError, match="not in flight"):
        s.fail_batch(first)


@pytest.mark.parametrize(
    "name",
    [
        "pages",
        "page_size",
        "max_active",
        "max_batch_tokens",
        "max_sequence_length",
        "max_in_flight",
        "policy",
    ],
)
def test_limits_must_be_positive(name):
    with pytest.raises(InputError, match=name):
        scheduler(**{name: 0})


def test_bad_calls_change_nothing():
    s = scheduler(pages=2)
    with pytest.raises(InputError, match="1 to 8 tokens, not 9"):
        s.submit("a", range(9))
    s.submit("a", [1], 2)
    with pytest.raises(InputError, match="already"):
        s.submit("a", [1])
    batch = s.schedule()
    with pytest.raises(InputError, match="one token"):
        s.complete_batch(batch, {})
    complete(s, batch)
    assert drain(s)["a"].token_ids == [0, 0]


def test_a_hit_shares_whole_pages_and_copies_the_last():
    s = scheduler(prefix_cache=True, max_batch_tokens=64)
    s.submit("a", range(11))
    [first] = (batch := s.schedule()).rows
    complete(s, batch)
    s.submit("b", [*range(10), 99])
    batch = s.schedule()
    hit = batch.rows[1]
    assert (hit.start, hit.block_table[:2]) == (10, first.block_table[:2])
    assert batch.moves == (CopyPage(first.block_table[2], hit.block_table[2], 2),)
    assert s.stats()["free_pages"] == 96


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    s = scheduler(prefix_cache=True, pages=7, max_batch_tokens=64)

    def cached(first):
        s.submit(first, range(first, first + 9), 0)
        return drain(s)[first].cached_tokens

    assert [cached(100), cached(200), cached(100), cached(300)] == [0, 0, 8, 0]
    assert cached(200) == 4


def test_the_example_drives_it(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_executor.py"))
    printed = capsys.readouterr().out
    assert "long: [45, 90, 80, 60], 0 cached" in printed
    assert "same start: [86, 72, 44, 88], 9 cached" in printed
