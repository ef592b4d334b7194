"""Models slip, and what they meant is plain. Each reply is read whole and a character at a time."""

import json

import pytest

from tests.text.test_output_parser import parse, shape_of

XML = "<function=f>\n<parameter=count>\n1\n</parameter>\n</function>"
JSON = '{"name": "f", "arguments": {"count": 1}}'
MARKED = {
    "xml": f"<tool_call>\n{XML}\n</tool_call>",
    "hermes": f"<tool_call>\n{JSON}\n</tool_call>",
    "mistral": '[TOOL_CALLS]f[ARGS]{"count": 1}',
}


def read(form, text, **settings):
    out = parse(shape_of(form), text, **settings)
    assert parse(shape_of(form), list(text), **settings) == out
    assert not out["unfinished"]
    return out["reasoning"], out["text"], [json.loads(arguments) for _, arguments in out["calls"]]


@pytest.mark.parametrize(
    "rest",
    [
        "\na b\n<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>",
        "\na b\n</parameter>\n<parameter=count>\n1\n</function>\n</tool_call>",
        "\na b\n<parameter=count>\n1\n</function>",
        "\na b\n<parameter=count>\n1\n</tool_call>\n",
        "\na b\n<parameter=count>\n1\n</parameter>",
        "a b<parameter=count>1</function></tool_call>",
    ],
)
def test_a_missing_end_tag(rest):
    text = f"<tool_call>\n<function=f>\n<parameter=text>{rest}"
    assert read("xml", text) == ("", "", [{"text": "a b", "count": 1}])


@pytest.mark.parametrize(
    ("key", "written", "arguments"),
    [
        ("items", "['a', 'b']", {"items": ["a", "b"]}),
        (
            "items",
            r"""('it\'s "1"', "\x41\d", True, null,)""",
            {"items": ['it\'s "1"', r"A\d", True, None]},
        ),
        ("items", "[{'a': None, 'b': -1e3}]", {"items": [{"a": None, "b": -1000}]}),
        ("items", "['a", {"items": "['a"}),
        ("text", "['a', 'b']", {"text": "['a', 'b']"}),
        ("items", "[1e999]", {"items": [float("inf")]}),
        ("count", "", {}),
        ("items", " ", {}),
        ("count", '"5"', {"count": 5}),
        ("flag", "TRUE", {"flag": True}),
        ("maybe", "", {"maybe": ""}),
        (
            "text",
            "a <parameter=count> b\n<parameter=other>",
            {"text": "a <parameter=count> b\n<parameter=other>"},
        ),
        ("text", "a\n</function>\nb</tool_call>c", {"text": "a\n</function>\nb</tool_call>c"}),
    ],
)
def test_values(key, written, arguments):
    value = f"<parameter={key}>\n{written}\n</parameter>\n"
    text = MARKED["xml"].replace("<parameter=count>\n1", f"{value}<parameter=ratio>\n1")
    assert read("xml", text)[2] == [arguments | {"ratio": 1}]


def test_an_empty_value_without_its_end_tag():
    text = MARKED["xml"].replace("<parameter=count>", "<parameter=text>\n<parameter=count>")
    assert read("xml", text)[2] == [{"text": "", "count": 1}]


@pytest.mark.parametrize("form", ["xml", "hermes"])
@pytest.mark.parametrize("call", [XML, JSON])
@pytest.mark.parametrize("end", ["", "\n</tool_call>"])
def test_a_call_without_its_marker(form, call, end):
    assert read(form, call + end) == ("", "", [{"count": 1}])
    assert read(form, f"On `it`.\n\n{call}{end}\n{call}") == ("", "On `it`.", [{"count": 1}] * 2)


@pytest.mark.parametrize(
    "text",
    [
        XML.replace("=f", "=other"),
        JSON.replace('"f"', '"other"'),
        '{"name": "f", "purpose": "counts"}',
        f"Write `{XML}`.",
        f"Like this:\n```json\n{JSON}\n```",
        f"You could send {JSON} to it.",
        "Use the <function=f> tag for that.",
        "Write <function=f>",
        '{"name": "f", "parameters": {"type": "object"}}',
        f'{{"examples": [\n  {JSON},\n  {JSON}\n]}}',
    ],
)
def test_what_only_looks_like_a_call_stays_text(text):
    assert read("xml", text) == ("", text, [])


@pytest.mark.parametrize("form", MARKED)
def test_calls_that_end_an_unanswered_thinking_part(form):
    call = MARKED[form]
    for end in ("", "\n", "\n</think>", "</think>\n\n"):
        text = f"<think>\nHm. {call} No.\n{call}\n{call}{end}"
        assert read(form, text) == (f"Hm. {call} No.", "", [{"count": 1}] * 2)
    assert read(form, f"<think>Hm. {call}\n</think>\n\nNo.") == (f"Hm. {call}", "No.", [])
    assert read(form, f"<think>{call}</think>\n\n{call}") == (call, "", [{"count": 1}])
    assert read(form, f"<think>{call}", is_cut=True) == (call, "", [])
    other = call.replace("=f", "=h").replace('"f"', '"h"').replace("]f[", "]h[")
    assert read(form, f"<think>{other}") == (other, "", [])
