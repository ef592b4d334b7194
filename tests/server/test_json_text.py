"""The counts that bound a body, and the encoder in pieces, against Python's own `json`."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.server import json_text
from treadle.server.api_error import ApiError
from treadle.server.settings import MAX_JSON_CONTAINERS

TEXTS = st.text('\\",:{[é\n', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=5),
    max_leaves=12,
)
QUICK = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def containers_in(value):
    inside = value.values() if isinstance(value, dict) else value
    return 1 + sum(map(containers_in, inside)) if isinstance(value, dict | list) else 0


@QUICK
@given(VALUES, st.integers(0, 12))
def test_strings_are_skipped_wherever_a_scan_pauses(value, offset):
    """The value lies across the first 64 KiB, and empty arrays bring the count to the limit."""
    head = " " * (2**16 - offset) + json.dumps(value, ensure_ascii=False)
    room = MAX_JSON_CONTAINERS - containers_in(value)
    json_text.refuse_crowded([head + "[]" * room], "it")
    with pytest.raises(ApiError, match="objects and arrays"):
        json_text.refuse_crowded([head + "[]" * (room + 1)], "it")


@QUICK
@given(VALUES, st.sampled_from([0, 1, 1024, 1025, 2049]))
def test_pieces_make_the_same_text(value, length):
    whole = [{"alone": value, "many": [value, *range(length)][:length]}, value]
    assert json_text.to_json_in_pieces(whole) == json.dumps(whole, separators=(",", ":"))


def test_marks_inside_text_are_not_counted():
    value = {"content": '{"a":[1,\\"' * 400_000}
    assert json_text.parse_json(json.dumps(value).encode(), "it") == value


def test_a_limit_is_exact():
    assert len(json_text.parse_json(json.dumps([[]] * 99_999), "it")) == 99_999
    with pytest.raises(ApiError, match="100,000"):
        json_text.parse_json(json.dumps([[]] * 100_000), "it")


def test_only_numbers_can_fill_a_wide_object():
    def members(count, value):
        return dict.fromkeys(map(str, range(count)), value)

    allowed = {"logit_bias": members(262_144, -1.5), "notes": [members(9, "")] * 100}
    assert json_text.parse_json(json.dumps(allowed), "it") == allowed
    assert len(json_text.parse_json(json.dumps(members(50_000, "")), "it")) == 50_000
    for wide in (members(50_001, 1), {"notes": {"first": {}, **members(50_001, "")}}):
        with pytest.raises(ApiError, match=r"in a row.*50,000"):
            json_text.parse_json(json.dumps(wide), "it")
