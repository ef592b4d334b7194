"""The counts that bound a body, and the writer in pieces, against Python's own `json`."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.server import json_text
from treadle.server.errors import ApiError

TEXTS = st.text('\\",:{[é\n', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=5),
    max_leaves=12,
)
QUICK = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def without_text(value):
    """Its JSON with every string left out."""
    if isinstance(value, dict):
        return "{" + ",".join(f":{without_text(each)}" for each in value.values()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(without_text, value)) + "]"
    return "" if isinstance(value, str) else json.dumps(value)


@QUICK
@given(VALUES, st.integers(1, 9))
def test_strings_are_skipped_wherever_a_piece_ends(value, piece):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_SCANNED", piece)
        assert "".join(json_text._outside_strings(json_text.to_json(value))) == without_text(value)


@QUICK
@given(VALUES)
def test_pieces_make_the_same_text(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_WRITTEN", 2)
        assert json_text.to_json_in_pieces(value) == json.dumps(value, separators=(",", ":"))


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
