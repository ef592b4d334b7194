"""Look-up drafts: what is guessed, and whose replies it may come from."""

import random

import pytest

import treadle
from tests.engine.test_speculator import FakeRequest
from tests.support.features import essence, ids
from treadle.engine.speculation.lookup import LookupProposer, follow
from treadle.engine.speculation.proposer import Draft
from treadle.text.grammar.masks import mask_of

OPTIONS = {"max_new_tokens": 40, "ignore_eos": True, "seed": 5, "temperature": 5}


def guess(text, allowed=None):
    found, _ = follow(text, allowed and mask_of(list(map(ord, allowed)), 256))
    return found and chr(found.token)


def test_the_longest_suffix_wins_then_the_most_frequent_follower_then_the_latest():
    assert guess("abcX bcY bcY abc") == "X"
    assert guess("1bcX 2bcX 3bcY 4bc") == "X"
    assert guess("1bcX 2bcY 3bc") == "Y"
    assert guess("abc") is None


def test_a_guess_obeys_the_mask():
    assert guess("abcX bcY abc", "YZ") == "Y"
    assert guess("abcX bcY abc", "Z") is None


def test_confidence_grows_with_the_match_and_falls_with_rivals():
    texts = "1cX 2cY 3c", "1cX 3c", "1bcX 3bc", "1bcX 2bcX 3bc"
    confidences = [follow(text)[0].confidence for text in texts]
    assert confidences == sorted(set(confidences))


def test_the_guess_follows_a_longest_suffix_in_random_texts():
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices("abc", k=generator.randrange(2, 80)))
        matches = [
            (length, text[end])
            for end in range(1, len(text))
            for length in range(1, min(end, 16) + 1)
            if text[:end].endswith(text[-length:])
        ]
        longest = [follower for length, follower in matches if length == max(matches)[0]]
        assert guess(text) in (longest or [None])


def test_a_passage_goes_on_after_a_changed_token():
    proposer, request = LookupProposer(prefix_cache=True), FakeRequest(0, None)
    request.tokens.extend(b"abcdefgh abcd")
    guesses = [proposer.propose([Draft(request, list(d))])[0] for d in (b"", b"X", b"Xf", b"XY")]
    assert [each and chr(each.token) for each in guesses] == ["e", "f", "g", None]


@pytest.mark.parametrize(
    ("loading", "salt", "is_shared"),
    [({}, "a", True), ({}, "b", False), ({}, None, False), ({"prefix_cache": False}, "a", False)],
)
def test_an_earlier_reply_is_a_source_only_within_its_salt(tiny, loading, salt, is_shared):
    with treadle.load(tiny.folder, threads=1, **loading) as model:
        first, alone = model.generate(ids(9), cache_salt="a", **OPTIONS), model.stats()
        again, both = model.generate(ids(9), cache_salt=salt, **OPTIONS), model.stats()
    assert essence(again) == essence(first)
    if is_shared:
        assert both.steps - alone.steps < alone.steps / 3
    else:
        assert (both.steps, both.drafted_tokens) == (2 * alone.steps, 2 * alone.drafted_tokens)
