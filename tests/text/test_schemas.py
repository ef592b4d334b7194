"""What a schema's grammar allows, judged by jsonschema and by Pydantic."""

import ipaddress
import itertools
import json
import random
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.support.grammars import allows, arguments_in, call_spec, json_format, matcher_for, walk
from treadle import InputError
from treadle.text.thinking import THINKING_TAGS
from treadle.text.tool_formats import TOOL_FORMATS
from treadle.text.tools import read_tools

ZOD = json.loads((Path(__file__).parent / "zod_schemas.json").read_text())
LONG = 2**53 + 1
TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
NOTATIONS = ["xml", "hermes", "quote-token", "python-list"]


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Node(BaseModel):
    kind: Literal["node"] = "node"
    child: "Annotated[Leaf | Node, Field(discriminator='kind')]"


def walks(wanted, count=4):
    texts = [text for seed in range(count) if (text := walk(wanted, seed)) is not None]
    assert texts
    return texts


def with_quote_tokens(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{with_quote_tokens(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(with_quote_tokens, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def written(form, arguments):
    """A call of `f`, as a model of this form writes it."""
    text = json.dumps(arguments)
    bare = [(k, v if isinstance(v, str) else json.dumps(v)) for k, v in arguments.items()]
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in bare)
    keys = "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in bare)
    keywords = ", ".join(f"{k}={v!r}" for k, v in arguments.items())
    return {
        "xml": f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>",
        "arg-key": f"<tool_call>f{keys}</tool_call>",
        "quote-token": f"<|tool_call>call:f{with_quote_tokens(arguments)}<tool_call|>",
        "harmony": f"<|channel|>commentary to=functions.f<|message|>{text}",
        "python-list": f"<|tool_call_start|>[f({keywords})]<|tool_call_end|>",
        "python-lines": f"<function_calls>f({keywords})</function_calls>",
        "json-list": f'<|tool_call|>[{{"name": "f", "arguments": {text}}}]',
        "closed-json-list": f'<TOOLCALL>[{{"name": "f", "arguments": {text}}}]</TOOLCALL>',
        "hermes": f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>',
        "llama": f'{{"name": "f", "parameters": {text}}}',
        "mistral-list": f'[TOOL_CALLS][{{"name": "f", "arguments": {text}}}]',
        "mistral-id": f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{text}",
        "mistral": f"[TOOL_CALLS]f[ARGS]{text}",
    }[form]


def check_calls(form, schema, candidates):
    """Exactly the valid ones can be written, and they read back."""
    spec, validator = call_spec(form, schema), jsonschema.Draft202012Validator(schema)
    for arguments in candidates:
        text = written(form, arguments)
        assert allows(spec, text) == validator.is_valid(arguments), text
        if validator.is_valid(arguments):
            assert arguments_in(spec, text) == [arguments]
    for text in walks(spec, 2):
        validator.validate(*arguments_in(spec, text))


@pytest.mark.parametrize(
    ("annotation", "example"),
    [
        (Path, "a/b.txt"),
        (bytes, "abc"),
        (pydantic.SecretStr, "abc"),
        (pydantic.UUID4, "6f1c1c7e-95a3-4f0b-8a57-0c7d4d3b2a19"),
        (pydantic.IPvAnyAddress, "::1"),
        (ipaddress.IPv6Interface, "1:2::3/64"),
        (dict[Colour, bool], {"blue": True, "red": False}),
        (dict[pydantic.UUID1, bool], {"6f1c1c7e-95a3-1f0b-8a57-0c7d4d3b2a19": True}),
        (dict[pydantic.constr(pattern="^a+$", max_length=2), bool], {"aa": True}),
        (pydantic.conlist(dict[Colour, bool], min_length=2, max_length=3), [{}, {}, {}]),
        (Annotated[dict[pydantic.constr(min_length=2), bool], Field(max_length=1)], {"ab": True}),
        (Node, {"child": {"kind": "node", "child": {"kind": "leaf"}}}),
        (pydantic.confloat(ge=-sys.float_info.max, le=sys.float_info.max), -2.5e300),
        (pydantic.confloat(ge=sys.float_info.min), 1.5e-07),
        (pydantic.conint(ge=-(2**63), le=2**63 - 1), 2**63 - 1),
        (tuple[Literal[LONG], bool], [LONG, True]),
    ],
)
def test_what_pydantic_writes(annotation, example):
    model = pydantic.create_model("Reply", value=(annotation, ...))
    wanted = json_format(model.model_json_schema() | {"additionalProperties": False})
    if annotation == dict[Colour, bool]:  # a format keeps to the schema's order
        example = dict(sorted(example.items(), reverse=True))
    assert allows(wanted, json.dumps({"value": example}))
    for text in walks(model, 3):
        model.model_validate_json(text)
    for form in ("xml", "hermes"):
        spec = call_spec(form, model)
        assert allows(spec, written(form, {"value": example}))
        for text in walks(spec, 2):
            model.model_validate_json(json.dumps(*arguments_in(spec, text)))


def test_a_class_can_be_a_tool_and_can_have_a_set():
    class Paint(BaseModel):
        """Paints the wall."""

        colours: set[Colour]

    assert read_tools([Paint])["Paint"].parameters["required"] == ["colours"]
    assert allows(Paint, '{"colours": ["red"]}')
    assert not allows(Paint, '{"colours": [], "more": 1}')


@pytest.mark.parametrize("name", ZOD)
def test_what_zod_writes(name):
    schema = ZOD[name]
    for text in walks(json_format(schema), 3):
        if "emoji" not in name:  # Python's regexes have no \p
            jsonschema.validate(json.loads(text), schema)
    if "union" in name or "base64" in name:  # Zod asks for more than its schema says
        assert not allows(json_format(schema), "{}" if "union" in name else '"z"')


@pytest.mark.parametrize("form", NOTATIONS)
@pytest.mark.parametrize("word", ["allOf", "anyOf", "oneOf"])
def test_a_union_at_the_root(word, form):
    parts = [
        {"properties": {"a": TEXT}, "required": ["a"]},
        {"properties": {"b": WHOLE}, "required": ["b"]},
    ]
    schema = {"type": "object", word: [parts[0], {"$ref": "#/$defs/b"}], "$defs": {"b": parts[1]}}
    both = [] if word == "anyOf" else [{"a": "1", "b": 2}, {"b": 2, "a": "1"}]
    check_calls(form, schema, [{}, {"a": "1"}, {"b": 2}, {"b": "x"}, *both])
    schema = {"properties": {"a": TEXT, "b": WHOLE}, word: [{"required": [k]} for k in "ab"]}
    check_calls(form, schema, [{}, {"a": "1"}, {"b": 2}, {"b": 2, "a": "1"}])


def test_a_tag_decides_the_types_of_other_xml_arguments():
    def kind(name, value):
        return {"properties": {"id": value, "kind": {"const": name}}, "required": ["id", "kind"]}

    candidates = [{"id": "5", "kind": "name"}, {"id": 5, "kind": "row"}, {"id": "x", "kind": "row"}]
    check_calls("xml", {"oneOf": [kind("name", TEXT), kind("row", WHOLE)]}, candidates)


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_arguments_come_in_any_order(form):
    inner = {"type": "object", "properties": {"x": FLAG, "y": FLAG}}
    schema = {"properties": {"a": TEXT, "b": WHOLE, "c": inner}, "required": ["b"]}
    values = {"a": "1", "b": 2, "c": {"y": True, "x": False}}
    orders = [keys for count in (1, 2, 3) for keys in itertools.permutations(values, count)]
    check_calls(form, schema, [{key: values[key] for key in keys} for keys in orders[::2]])
    twice = written(form, {"b": 1, "a": "1", "z": "1"}).replace("z", "a")
    assert not allows(call_spec(form, schema), twice)


@pytest.mark.parametrize("form", NOTATIONS)
def test_many_arguments_and_unlisted_ones(form):
    keys = [f"k{i}" for i in range(70)]
    schema = {"properties": dict.fromkeys(keys, WHOLE), "required": ["k69"]}
    assert allows(call_spec(form, schema), written(form, {"k68": 1, "k69": 1, "k0": 1}))
    assert not allows(call_spec(form, schema), written(form, {"k68": 1}))
    spec = call_spec(form, schema | {"required": keys})
    assert allows(spec, written(form, dict.fromkeys(keys[:6] + keys[:5:-1], 1)))
    assert not allows(spec, written(form, dict.fromkeys(keys[:-1], 1)))
    schema = {"properties": {"a": TEXT}, "additionalProperties": WHOLE}
    check_calls(form, schema, [{"z": 1, "a": "1", "y": 2}, {"z": "x"}])


@pytest.mark.parametrize("form", NOTATIONS)
def test_long_integers_stay_whole(form):
    for value in (LONG, -(10**30) - 1, [LONG], {"id": LONG}):
        assert set(map(repr, map(json.loads, walks(json_format({"enum": [value]}))))) == {
            repr(value)
        }
    schema = {"properties": {"id": {"type": "integer", "enum": [1, LONG, LONG + 2]}}}
    check_calls(form, schema, [{"id": n} for n in (1, *range(LONG - 1, LONG + 4))])


@pytest.mark.parametrize("form", ["quote-token", "python-list"])
def test_values_at_any_depth_keep_to_their_schemas(form):
    short = {"type": "string", "maxLength": 2, "pattern": "^a"}
    parts = {
        "s": {"type": "array", "items": short, "maxItems": 2},
        "e": {"enum": ["x y", None, 1.5, [True, "z"], {"k": "v"}]},
        "m": {"propertyNames": {"pattern": "^k[0-9]$"}, "additionalProperties": FLAG},
        "u": {"minimum": 3},
        "r": {"$ref": "#"},
    }
    values = {
        "s": [["a", "ab"], ["b"], ["abc"], ["a"] * 3],
        "e": ["x y", None, 1.5, [True, "z"], {"k": "v"}, "x", [True], 1],
        "m": [{"k1": True}, {"k": True}, {"k1": 1}],
        "u": [3, 2, "a", [{"b": None}]],
        "r": [{"r": {"u": 4}}, {"r": {"u": 1}}],
    }
    candidates = [{key: value} for key in values for value in values[key]]
    check_calls(form, {"properties": parts, "additionalProperties": False}, candidates)


@pytest.mark.parametrize("form", ["quote-token", "python-list", "arg-key"])
def test_formats_of_strings_that_are_not_json(form):
    examples = {  # of each, one that fits and one that does not
        "date": ("2024-02-29", "2023-02-29"),
        "time": ("23:59:01.5+02:00", "24:00:00Z"),
        "date-time": ("2000-12-31T00:00:00Z", "2000-11-31T00:00:00Z"),
        "duration": ("P1DT2H", "P1H"),
        "email": ("a.b@c.org", "a..b@c.org"),
        "hostname": ("a-b.c", "a-.c"),
        "ipv4": ("10.0.0.255", "10.0.0.256"),
        "ipv6": ("1::2", "1::2::3"),
        "uri": ("https://a.test/b?c=%20#d", "a b"),
        "uuid": ("6f1c1c7e-95a3-4f0b-8a57-0c7d4d3b2a19", "6f1c1c7e"),
    }
    spec = call_spec(form, {"properties": {name: TEXT | {"format": name} for name in examples}})
    for name, texts in examples.items():
        assert [allows(spec, written(form, {name: text})) for text in texts] == [True, False]


def test_an_enum_keeps_to_its_other_keywords():
    schema = {"properties": {"a": {"type": "string", "maxLength": 1, "enum": [1, "b", "cc"]}}}
    check_calls("xml", schema, [{"a": 1}, {"a": "b"}, {"a": "cc"}])


def test_wide_bounds_are_exact():
    chance = random.Random(0)
    for _ in range(12):
        low, high = sorted(chance.randint(-(10**n), 10**n) for n in (chance.randint(1, 30), 25))
        wanted = json_format({"type": "integer", "exclusiveMinimum": low, "maximum": high})
        for value in (low, low + 1, high, high + 1, 0, chance.randint(low, high)):
            assert allows(wanted, str(value)) == (low < value <= high)
    wanted = json_format(ZOD["4 float64"])
    assert [allows(wanted, text) for text in ("0.5", "-1e307", "2e308")] == [True, True, False]


@pytest.mark.parametrize("form", NOTATIONS)
def test_what_cannot_be_enforced_is_refused_only_if_strict(form):
    overlapping = {"oneOf": [{"type": "integer"}, {"type": "number"}]}
    for part, word in ((overlapping, "oneOf"), ({"type": "array", "uniqueItems": True}, "unique")):
        schema = {"properties": {"a": part}}
        with pytest.raises(InputError, match=word):
            matcher_for(call_spec(form, schema))
        tools = read_tools([{"name": "f", "parameters": schema}])
        assert allows(call_spec(form, {}, tools=tools), written(form, {}))


@pytest.mark.parametrize("form", ["xml", "hermes"])
def test_slips_under_a_grammar_are_held_to_the_schema(form):
    schema = {"properties": {"a": TEXT, "b": WHOLE}, "required": ["b"]}
    spec = call_spec(form, schema, must_call=False, thinking=THINKING_TAGS[0])
    good, bad = written(form, {"a": "1", "b": 2}), written(form, {"a": "1"})
    for slip in ("<tool_call>\n", "</parameter>\n"):
        assert allows(spec, good.replace(slip, ""))
        assert arguments_in(spec, good.replace(slip, "")) == [{"a": "1", "b": 2}]
        assert not allows(spec, bad.replace(slip, ""))
    assert not allows(spec, f"<think>{good}</think>\n\n")
    assert allows(spec, f"<think>{good}</think>\n\n{good}")
