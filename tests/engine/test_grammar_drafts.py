"""Drafts under a grammar obey its masks, and change no reply."""

import json

import pytest

import treadle
from tests.engine.test_overlap import overlapped
from tests.engine.test_tools import JSON
from tests.support.commands import user
from tests.support.features import cold, essence
from tests.text.test_grammar_limits import regex, workers
from treadle.engine import grammar_waitlist
from treadle.engine.speculation.grammar import GrammarProposer
from treadle.engine.speculation.proposer import Guess
from treadle.text.grammar.matcher import GrammarMatcher

SENTENCE = "The warp runs down, and the weft runs across"
FORMATS = [JSON, regex(f"[ab]{{3}}{SENTENCE}[0-9]"), regex("(ab|cd|ad){12}")]
ROWS = [{"response_format": each, "seed": seed} for seed in (0, 1) for each in FORMATS]
OPTIONS = {"max_new_tokens": 80, "temperature": 1}


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """However busy the machine, no mask counts as late."""
    monkeypatch.setattr(grammar_waitlist, "_SLOW", 60)


def replies(model, **options):
    return [essence(model.generate("abcdab", **OPTIONS | row | options)) for row in ROWS]


@pytest.mark.parametrize(("kind", "has_model"), [("llama", True), ("hybrid", False)])
def test_replies_and_logprobs_equal_those_without_drafts(small, kind, has_model):
    source, options = small(kind), {"logprobs": 2, "min_tokens": 5}
    with cold(source, threads=1) as plain:
        expected = replies(plain, **options)
    with treadle.load(source, threads=1, speculate=source if has_model else "auto") as model:
        assert replies(model, **options) == expected
        together = model.generate_batch(["abcdab"] * 3, ROWS[:3], **OPTIONS | options)
        assert [*map(essence, together)] == expected[:3]
        stats = model.stats()
    assert stats.drafted_tokens >= stats.accepted_tokens > 50


def test_a_guess_that_the_model_has_no_logit_for_fails_no_reply(tiny, monkeypatch):
    """A quoted value is tokenised anew, and a tokenizer may have more ids than its model."""
    expected = replies(cold(tiny.folder, threads=1), max_new_tokens=8)
    monkeypatch.setattr(GrammarProposer, "_guess", lambda *_: Guess(2**18, 0.9))
    assert replies(treadle.load(tiny.folder, threads=1), max_new_tokens=8) == expected


def test_so_do_those_of_overlapped_steps(tiny):
    model, device = overlapped(tiny.folder, speculate="auto")
    assert replies(model) == replies(cold(tiny.folder, threads=1))
    assert device.ahead
    assert model.stats().accepted_tokens > 50


def test_forced_tokens_take_no_step_of_their_own(tiny):
    with treadle.load(tiny.folder, threads=1) as model:
        out, stats = model.generate("Hi", response_format=regex(SENTENCE)), model.stats()
    assert out.text == SENTENCE
    assert len(out.token_ids) > 20
    assert stats.accepted_tokens == stats.drafted_tokens
    assert stats.drafting_steps == stats.steps - 1 <= 2


def test_a_worker_that_dies_over_a_draft_costs_no_reply(tiny, monkeypatch):
    row, submit_draft, killed = OPTIONS | ROWS[1], GrammarMatcher.submit_draft, []

    def kill_first(matcher, draft):
        if not killed:
            killed.extend(workers() - before)
            killed[0].kill()
        submit_draft(matcher, draft)

    expected = essence(cold(tiny.folder, threads=1).generate("Hi", **row))
    before = workers()
    monkeypatch.setattr(GrammarMatcher, "submit_draft", kill_first)
    with treadle.load(tiny.folder, threads=1) as model:
        assert essence(model.generate("Hi", **row)) == expected
    assert killed


def test_masks_that_come_too_late_for_a_draft_change_no_reply(tiny, monkeypatch):
    from treadle.text.grammar import matcher

    masks_after = matcher.masks_after
    monkeypatch.setattr(matcher, "masks_after", lambda drafts, _: masks_after(drafts, 0))
    with treadle.load(tiny.folder, threads=1) as model:
        assert replies(model) == replies(cold(tiny.folder, threads=1))


def test_json_that_quotes_its_prompt_takes_a_few_steps(smol):
    fields = {"name": {"type": "string"}, "city": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    wanted = {"type": "json_schema", "schema": schema | {"additionalProperties": False}}
    ask = [user("As JSON: Sigourney Keller lives in Rotterdam.")]
    with treadle.load(smol, threads=1) as model:
        out = model.chat(ask, response_format=wanted, temperature=0)
        assert json.loads(out.text) == {"name": "Sigourney Keller", "city": "Rotterdam"}
        assert model.stats().steps <= len(out.token_ids) / 3
