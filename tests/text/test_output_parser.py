import json
import random
from dataclasses import replace

import pytest

from treadle.text.output_parser import OutputParser
from treadle.text.output_spec import OutputSpec
from treadle.text.thinking import THINKING_TAGS
from treadle.text.tool_formats import MARKERS, TOOL_FORMATS
from treadle.text.tools import joined_calls, read_tools

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"$ref": "#/$defs/list"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"enum": ["1", "2"]},
    "mixed": {"enum": ["1", 2]},
    "same": {"$ref": "#/properties/maybe/anyOf/0"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"list": {"type": "array"}}}
TOOLS = read_tools([{"name": "f", "parameters": SCHEMA}, {"name": "g"}])
THINK = THINKING_TAGS[0]
ARGUMENTS = '{"text": "} \\" </tool_call> [ARGS] é\\\\", "items": [{"a": []}]}'
XML_F = "<tool_call>\n<function=f>\n{}</function>\n</tool_call>"
TWO_CALLS = [
    (
        "hermes",
        f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>{"name":"g"}</tool_call>',
    ),
    (
        "hermes",
        f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "f"}}</tool_call>'
        '<tool_call>{"name": "g", "arguments": "{}"}',
    ),
    (
        "xml",
        XML_F.format(
            '<parameter=text>\n} " </tool_call> [ARGS] é\\\n</parameter>\n'
            '<parameter=items>\n[{"a": []}]\n</parameter>\n'
        )
        + "\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ),
    (
        "llama",
        f'{{"name": "f", "parameters": {ARGUMENTS}}}; {{"name": "g", "parameters": {{}}}}',
    ),
    (
        "llama",
        f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {ARGUMENTS}}}\n'
        '{"name": "g"}',
    ),
    (
        "mistral-list",
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {ARGUMENTS}, "id": "abc"}}, '
        '{"name": "g", "arguments": {}}]',
    ),
    ("mistral", f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}"),
    ("mistral-id", f"[TOOL_CALLS]f[CALL_ID]a1[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]b[ARGS]{{}}"),
]


def shape_of(form, **more):
    return OutputSpec(thinking=THINK, tool_format=TOOL_FORMATS[form], tools=TOOLS, **more)


def parse(spec, chunks, is_cut=False, stop=()):
    parser, pieces = OutputParser(spec, stop), []
    for chunk in [chunks] if isinstance(chunks, str) else chunks:
        parser.push(chunk)
        pieces.append(parser.take())
    parser.finish(is_cut=is_cut)
    pieces.append(parser.take())
    deltas = [delta for piece in pieces for delta in piece.calls]
    calls = joined_calls(deltas)
    assert [d.index for d in deltas if d.name] == list(range(len(calls)))
    assert [d.id for d in deltas if d.id] == [call["id"] for call in calls]
    return {
        "reasoning": "".join(piece.reasoning for piece in pieces),
        "text": "".join(piece.text for piece in pieces),
        "calls": [tuple(call["function"].values()) for call in calls],
        "unfinished": parser.is_in_call,
    }


@pytest.mark.parametrize(("form", "output"), TWO_CALLS)
def test_each_form(form, output):
    lead = "" if output[0] == "{" else "On it.\n\n"
    whole = f"<think>\nA <tool_call>?\n\nYes.\n</think>\n\n{lead}{output}\n"
    expected = {"reasoning": "A <tool_call>?\n\nYes.", "text": lead.strip(), "unfinished": False}
    calls = [("f", ARGUMENTS), ("g", "{}")]
    assert parse(shape_of(form), list(whole)) == expected | {"calls": calls}
    assert parse(shape_of(form, parallel=False), whole) == expected | {"calls": calls[:1]}


@pytest.mark.parametrize(("form", "output"), TWO_CALLS)
def test_a_call_cut_anywhere_is_a_beginning_of_the_whole(form, output):
    seen_partial = False
    for end in range(len(output)):
        out = parse(shape_of(form), output[:end], is_cut=True)
        for (_, arguments), whole in zip(out["calls"], (ARGUMENTS, "{}"), strict=False):
            assert whole.startswith(arguments)
            assert out["unfinished"] or arguments == whole
            seen_partial |= 2 < len(arguments) < len(whole)
    assert seen_partial == ('{"arguments"' not in output)  # which must wait for their name


def test_any_split_of_any_output_gives_the_same_message():
    rng = random.Random(0)
    noise = [*sorted(MARKERS), *'{}[]",:;\\<>\n\n  aé', "</parameter>", "<parameter=count>", "null"]
    noise += ["<function=f>", "</function>", "`", '{"name": "g", "arguments": {']
    with_calls = 0
    for _ in range(1500):
        form, text = rng.choice(TWO_CALLS)
        text = rng.choice(["", "", " Hi \n", "<think> a\n</think>\n\n", "b</think>\n"]) + text
        for _ in range(rng.randrange(4)):
            place = rng.randrange(len(text) + 1)
            text = text[:place] + rng.choice(noise) + text[place + rng.choice([0, 0, 1, 20]) :]
        text = text[: rng.choice([None, rng.randrange(len(text))])]
        spec = shape_of(form, parallel=rng.random() < 0.8, is_thinking=rng.random() < 0.1)
        settings = {"is_cut": rng.random() < 0.5, "stop": rng.choice([(), (), ["i \n<"], ["\n"]])}
        cuts = sorted(rng.sample(range(len(text) + 1), rng.randrange(len(text) + 1)))
        chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = parse(spec, text, **settings)
        assert parse(spec, chunks, **settings) == whole, chunks
        with_calls += bool(whole["calls"])
    assert with_calls > 600


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "  two\n\tlines \n", "  two\n\tlines \n"),
        ("text", "", ""),
        ("text", "12", "12"),
        ("text", '{"a": true}', '{"a": true}'),
        ("text", "a</parameter>b\n</parameter>", "a</parameter>b\n</parameter>"),
        ("items", '["</parameter>"]', ["</parameter>"]),
        ("code", "1", "1"),
        ("mixed", "1", "1"),
        ("mixed", "2", 2),
        ("same", "3", "3"),
        ("count", " 12 ", 12),
        ("count", "3.0", 3),
        ("count", "many", "many"),
        ("ratio", "1e-3", 0.001),
        ("ratio", "NaN", "NaN"),
        ("flag", "True", True),
        ("flag", "false", False),
        ("items", '["\\ud800", 1]', ["\ud800", 1]),
        ("maybe", "None", None),
        ("maybe", "7", "7"),
        ("unlisted", "[1]", [1]),
        ("unlisted", "word", "word"),
    ],
)
def test_xml_arguments_take_their_types_from_the_schema(key, written, value):
    output = XML_F.format(f"<parameter={key}>\n{written}\n</parameter>\n")
    [(_, arguments)] = parse(shape_of("xml"), list(output))["calls"]
    assert repr(json.loads(arguments.encode())) == repr({key: value})


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", " Use <tool_call> and {braces}, or <tool_call>{1}\n"),
        ("hermes", "It ends with <tool_call>"),
        ("xml", "a <think> b </think> <tool_"),
        ("llama", ' {"name": "Ada", "parameters": {}} '),
        ("mistral", "[TOOL_CALLS] is a token"),
    ],
)
def test_what_is_no_call_stays_text(form, text):
    expected = {"reasoning": "", "text": text, "calls": [], "unfinished": False}
    assert parse(shape_of(form), list(text)) == expected


def test_stop_strings_look_only_at_the_answer():
    call = '<tool_call>{"name": "f", "arguments": {"text": "x"}}</tool_call>'
    out = parse(shape_of("hermes"), f"<think>x</think>a{call}bxc{call}", stop=["x"])
    assert (out["reasoning"], out["text"], out["calls"]) == ("x", "ab", [("f", '{"text": "x"}')])


def test_thinking_that_the_prompt_opened():
    spec = OutputSpec(thinking=THINKING_TAGS[1], is_thinking=True)
    assert list(parse(spec, "Hm.[/THINK]\nNo.").values())[:2] == ["Hm.", "\nNo."]
    assert list(parse(replace(spec, thinking=THINK), "Hm.</thi").values())[:2] == ["Hm.</thi", ""]
