"""The parser and the grammar of each spelling, judged by what chat templates write."""

import json
import random
import re
from dataclasses import replace
from functools import cache

import pytest

from tests.support.grammars import allows
from tests.support.spellings import NAMES, OWN, SPELLINGS, reply_in, said, save_spelling
from tests.text.test_output_parser import parse
from treadle import InputError
from treadle.text import ChatTemplate, load_tokenizer
from treadle.text.grammar.response_format import read_response_format
from treadle.text.output_spec import OutputSpec
from treadle.text.thinking import ANALYSIS_CHANNEL, THINK_AND_RESPONSE, THOUGHT_CHANNEL
from treadle.text.tool_formats import MARKERS, TOOL_FORMATS
from treadle.text.tools import read_tools

PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string", "pattern": "^[0-9]+$"},
    "days": {"type": "integer", "minimum": 1},
    "exact": {"type": "boolean"},
    "level": {"enum": [1, 2], "default": 1},
    "note": {"type": ["string", "null"]},
    "ratio": {"type": "number"},
    "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
    "where": {"type": "object"},
}
STOP = {"type": "object", "properties": {"at": {"enum": ["a", "b"]}, "late": {"type": "boolean"}}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["days"], "$defs": {"stop": STOP}}
TOOLS = [
    {"type": "function", "function": {"name": "get.weather", "parameters": SCHEMA, "strict": True}},
    {"name": "get"},
]
ARGUMENTS = {
    "city": ' Å "b", {c}: [d]\n(e=1) <f> ',
    "code": "12",
    "days": 3,
    "exact": False,
    "level": 2,
    "note": None,
    "ratio": -1.5e-07,
    "stops": [{"at": "a", "late": True}, {}],
    "where": {"a b": [1, [], "x", None], "c": {"d": 0.5}},
}
ASK = [{"role": "user", "content": "Weather?"}]
THOUGHT = "Hm, {so}."


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory):
    @cache
    def chat(name):
        return ChatTemplate(load_tokenizer(save_spelling(tmp_path_factory.mktemp("t"), name)))

    return chat


def spec_of(chat, **more):
    caps = chat.capabilities(TOOLS)
    settings = {"tool_format": caps.tool_format, "tools": read_tools(TOOLS)} | more
    return OutputSpec(thinking=caps.thinking, lead=caps.reply_lead, **settings)


def read(spec, text):
    """The reasoning, text and calls, which must not depend on how the reply is cut."""
    whole = parse(spec, text)
    assert parse(spec, list(text)) == whole
    assert not whole["unfinished"]
    calls = [(name, json.loads(arguments)) for name, arguments in whole["calls"]]
    return whole["reasoning"], whole["text"], calls


def calls_for(name):
    calls = [("get.weather", ARGUMENTS), ("get", {})]
    return calls[:1] if SPELLINGS[name].form == "harmony" else calls


@pytest.mark.parametrize("name", NAMES)
def test_calls_read_back_and_fit_the_grammar(name, chat_of):
    chat, calls = chat_of(name), calls_for(name)
    spec = spec_of(chat)
    assert spec.tool_format.name == SPELLINGS[name].form
    text = reply_in(chat.render, name, ASK, said("", calls, reasoning=THOUGHT), TOOLS)
    assert read(spec, text) == (THOUGHT * (THOUGHT in text), "", calls)
    required = replace(spec, must_call=True)
    assert allows(required, text)
    assert not allows(required, text.replace("days", "daze"))
    if name in OWN:  # each grammar takes a while
        assert allows(spec, text)
        assert not allows(spec, text.replace("12", "ab"))


@pytest.mark.parametrize("name", NAMES)
def test_an_answer_reads_back_and_fits_its_format(name, chat_of):
    chat = chat_of(name)
    message = said("Rain.", reasoning=THOUGHT)
    text = reply_in(chat.render, name, ASK, message, TOOLS)
    assert read(spec_of(chat), text) == (THOUGHT * (THOUGHT in text), "Rain.", [])
    if THOUGHT in text:
        wanted = read_response_format({"type": "choice", "choices": ["Rain."]})
        spec = spec_of(chat, tool_format=None, tools={}, response_format=wanted)
        assert allows(spec, text)
        assert not allows(spec, text.replace("Rain", "Snow"))
        assert read(spec, text) == (THOUGHT, "Rain.", [])


@pytest.mark.parametrize("name", NAMES)
def test_an_agents_history_renders(name, chat_of):
    calls = [("get.weather", {"city": "Oslo"}), ("get", {})]
    results = [
        {"role": "tool", "tool_call_id": f"call0000{i}", "content": content}
        for i, content in enumerate(["Rain", "Noon"])
    ]
    turn = [*ASK, said("Wait.", calls, reasoning=THOUGHT), *results]
    history = [{"role": "developer", "content": "Be brief."}, *turn, said("Wet."), *turn]
    history.append({"role": "system", "content": "In French."})
    text = chat_of(name).render(history, tools=TOOLS)
    each = "Weather.*get.weather.*Oslo.*Rain.*Noon"
    assert re.search(f"Be brief.*{each}.*Wet.*{each}.*In French", text, re.S)


def test_a_call_cut_anywhere_is_a_beginning_of_the_whole(chat_of):
    for name in ("quote-token", "harmony", "arg-key-lines", "python-list"):
        chat = chat_of(name)
        text = reply_in(chat.render, name, ASK, said("", calls_for(name)[:1]), TOOLS)
        [(_, whole)] = parse(spec := spec_of(chat), text)["calls"]
        seen = set()
        for end in range(len(text)):
            out = parse(spec, text[:end], is_cut=True)
            for _, arguments in out["calls"]:
                assert whole.startswith(arguments)
                assert out["unfinished"] or arguments == whole
                seen.add(arguments)
        assert len(seen) > 30  # so they stream


def test_any_split_of_a_damaged_reply_gives_the_same_message(chat_of):
    chance, noise = random.Random(0), [*sorted(MARKERS), *"{}[](),:='\"\\ \n", "\\u00", " to="]
    for name in OWN:
        chat = chat_of(name)
        message = said("Hi", calls_for(name), reasoning=THOUGHT)
        whole = reply_in(chat.render, name, ASK, message, TOOLS)
        for _ in range(60):
            text, spec = whole, spec_of(chat, tools=read_tools([{"name": "get"}]))
            spec = replace(spec, later_thinking=THOUGHT_CHANNEL, parallel=chance.random() < 0.8)
            for _ in range(chance.randrange(4)):
                at = chance.randrange(len(text))
                text = text[:at] + chance.choice(noise) + text[at + chance.choice([0, 1, 9]) :]
            text, is_cut = text[: chance.choice([None, chance.randrange(len(text))])], name > "j"
            out = parse(spec, text, is_cut)
            assert parse(spec, list(text), is_cut) == out, text
            if name.startswith(("quote", "python", "arg")) and not out["unfinished"]:
                assert all(isinstance(json.loads(each), dict) for _, each in out["calls"]), text


def loose(form, **more):
    return OutputSpec(tool_format=TOOL_FORMATS[form], tools=read_tools([{"name": "f"}]), **more)


@pytest.mark.parametrize(
    "source",
    [
        r"""f(a='it\'s', b="\x41\u00e9\U0001f600\n\\", c=(1, None,), d={'e': [True]},)""",
        "f( a = -1e3 , b = [ ] )",
    ],
)
def test_python_arguments_are_what_python_makes_of_them(source):
    expected = json.loads(json.dumps(eval(source, {"f": dict})))
    text = f"<|tool_call_start|>[{source}]<|tool_call_end|>Checking."
    assert read(loose("python-list"), text) == ("", "Checking.", [("f", expected)])


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        ("python-list", r"<|tool_call_start|>[f(a='it's \d')]", {"a": r"it's \d"}),
        ("python-list", '<|tool_call_start|>[f(a="b "c" d")]', {"a": 'b "c" d'}),
        ("python-list", '<|tool_call_start|>[{"name": "f", "arguments": {"a": 1}}]', {"a": 1}),
        ("quote-token", '<|tool_call>call:f{"a": "b", c: d}<tool_call|>', {"a": "b", "c": "d"}),
        ("quote-token", r'<|tool_call>call:f{a:<|"|>\n"<|"|>}', {"a": r'\n"'}),
        (
            "arg-key",
            "<tool_call>f<arg_key>a</arg_key><arg_value>\n</arg_value>b</arg_value>",
            {"a": "\n</arg_value>b"},
        ),
    ],
)
def test_slips(form, text, arguments):
    assert read(loose(form), text) == ("", "", [("f", arguments)])


@pytest.mark.parametrize("form", ["quote-token", "arg-key", "python-lines", "closed-json-list"])
def test_what_is_no_call_stays_text(form):
    text = "Put {} and then {} around (all) calls.".format(*TOOL_FORMATS[form].markers)
    assert read(loose(form), text) == ("", text, [])


def test_endless_nesting_is_an_unfinished_call():
    assert parse(loose("quote-token"), "<|tool_call>call:f{a:" + "[" * 5000)["unfinished"]


NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
REMARK = "<|channel|>commentary<|message|>"
CALL = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}a{NEXT}{REMARK}b{NEXT}{CALL}", ("a", "b", [("f", {})])),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL} c<|end|>d", ("a\n\nb", " c", [])),
        (f"{REMARK}a{NEXT}{FINAL}b", ("", "a\n\nb", [])),
        (f"{CALL}{NEXT}{CALL}", ("", "", [("f", {})] * 2)),
        ("<|channel|>analysis to=f<|message|>", ("", "", [("f", {})])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        (f"<|channel|>commentary to=assistant{ANALYSIS}a{NEXT}<|channel|>fin", ("a", "", [])),
        (" today", ("", " today", [])),
    ],
)
def test_channels(text, expected):
    assert read(loose("harmony", thinking=ANALYSIS_CHANNEL), text) == expected


def test_a_grammar_takes_a_remark_and_the_models_own_header():
    tools = read_tools([{"name": "f", "strict": True}])
    spec = replace(loose("harmony", thinking=ANALYSIS_CHANNEL), tools=tools)
    assert allows(spec, f"{ANALYSIS}a{NEXT}{REMARK}b{NEXT}{CALL}")
    assert allows(spec, f"{FINAL}b")
    assert not allows(spec, CALL.replace("{}", '{"a": 1}'))
    assert not allows(spec, f"{ANALYSIS}a")
    assert not allows(replace(spec, must_call=True), f"{FINAL}b")


def test_a_thought_channel_is_never_text():
    spec = loose("quote-token", later_thinking=THOUGHT_CHANNEL)
    assert read(spec, "<|channel>thought\n<channel|>Yes.<channel|>") == ("", "Yes.", [])
    text = "<|channel>thought\nHm.<|tool_call>call:f{}<tool_call|>"
    for each in (spec, replace(spec, thinking=THOUGHT_CHANNEL)):
        assert read(each, text) == ("Hm.", "", [("f", {})])


def test_response_tags_are_dropped_only_after_thinking(chat_of):
    spec, answer = OutputSpec(thinking=THINK_AND_RESPONSE), "<response>Yes.</response>"
    assert read(spec, f"<think>Hm.</think>{answer}") == ("Hm.", "Yes.", [])
    assert read(spec, answer) == ("", answer, [])
    assert chat_of("json-list").capabilities().thinking_arguments("low", 9)["thinking"] is True


@pytest.mark.parametrize("name", ["harmony", "openai-gpt-oss-120b"])
def test_results_follow_their_own_calls_and_efforts_are_known_ones(name, chat_of):
    chat = chat_of(name)
    results = [{"role": "tool", "tool_call_id": f"call0000{i}", "content": f"R{i}"} for i in (1, 0)]
    text = chat.render([*ASK, said("", [("a", {}), ("b", {})]), *results])
    assert re.findall(r"functions\.(\w)|(R\d)", text) == [
        *[("a", ""), ("a", ""), ("", "R0")],
        *[("b", ""), ("b", ""), ("", "R1")],
    ]
    asked = [("none", 0), (None, 0), ("minimal", 256), ("medium", 4096), ("max", None)]
    efforts = [chat.capabilities().thinking_arguments(*each)["reasoning_effort"] for each in asked]
    assert efforts == ["low", "low", "low", "medium", "high"]


@pytest.mark.parametrize("name", ["quote-token", "google-gemma-4-31B-it"])
def test_text_before_a_call_does_not_end_the_models_turn(name, chat_of):
    result = {"role": "tool", "tool_call_id": "call00000", "content": "Rain"}
    text = chat_of(name).render([*ASK, said("Wait.", [("get", {})]), result], tools=TOOLS)
    assert re.search(r"Wait\..*call:get.*Rain.*<tool_response\|>$", text, re.S)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("python-list", '<|tool_call_start|>[get(a="<|im_end|>", b=[True])]<|tool_call_end|>'),
        (
            "json-list",
            '<|tool_call|>[{"name": "get", "arguments": {"a": "<|im_end|>", "b": [true]}}]',
        ),
    ],
)
def test_calls_are_written_for_a_template_that_leaves_them_out(name, written, chat_of):
    chat = chat_of(name)
    history = [*ASK, said("", [("get", {"a": "<|im_end|>", "b": [True]})])]
    history.append({"role": "tool", "content": "Rain"})
    assert f"{written}<|im_end|><|im_start|>tool\nRain" in chat.render(history)
    ids, controls = chat.encode(history), chat._tokenizer.codec.controls
    assert ids.count(controls[TOOL_FORMATS[name].opener]) == 1
    assert ids.count(controls["<|im_end|>"]) == 3


def test_audio_is_refused(chat_of):
    audio = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}
    with pytest.raises(InputError, match="audio is not supported"):
        chat_of("quote-token").render([{"role": "user", "content": [audio]}])
