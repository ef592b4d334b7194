"""Tools, thinking and formats in a running model. Its weights are random, so a grammar alone gives
its replies their form, and a script where the model must choose."""

import asyncio
import json
import re
from functools import cache
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers

import treadle
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.tiny import save_tokenizer, tiny_llama
from tests.support.tool_templates import TEMPLATES
from treadle import InputError
from treadle.text.tool_formats import MARKERS

ASK = [{"role": "user", "content": "Weather?"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean"},
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"type": ["string", "null"], "pattern": "^[0-9]{2}$"},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "required": ["city", "days", "unit", "code"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "1"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
JSON = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}
WEATHER = {"type": "function", "function": {"name": "weather"}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """By form. The vocabulary is larger than the tokenizer's, and markers may be control tokens."""
    folder, models = tmp_path_factory.mktemp("tools"), []
    tiny_llama(folder, vocab_size=330, max_position_embeddings=2048)

    @cache
    def tokenizer(special):
        place = tmp_path_factory.mktemp("tokenizer")
        save_tokenizer(place, 270)
        backend = tokenizers.Tokenizer.from_file(str(place / "tokenizer.json"))
        backend.add_special_tokens(sorted(MARKERS) if special else [])
        backend.save(str(place / "tokenizer.json"))
        return place

    @cache
    def load(form=None, special=True, **options):
        own = {"tokenizer": tokenizer(special), "chat_template": TEMPLATES.get(form)}
        models.append(treadle.load(folder, threads=1, kv_cache_mib=8, **own, **options))
        return models[-1]

    yield load
    for model in models:
        model.close()


def script(model, text):
    """Options that make the model write this text and end, as far as it is allowed to."""
    ids = [*model.tokenizer.encode(text, add_special_tokens=False), model.config.eos_token_ids[0]]
    starts = []

    def processor(tokens, logits):
        starts.append(len(tokens))
        logits[ids[min(len(tokens) - starts[0], len(ids) - 1)]] += 1000

    return {"logits_processor": processor, "temperature": 0}


def streamed(model, prompt, **options):
    """The result of a stream, once its pieces are seen to add up to it."""
    deltas = list(model.stream(prompt, **options))
    out, calls = deltas[-1].result, []
    for part in (part for delta in deltas for part in delta.tool_calls):
        if part.index == len(calls):
            function = {"name": part.name, "arguments": ""}
            calls.append({"id": part.id, "type": "function", "function": function})
        else:
            assert part.id is part.name is None
        calls[part.index]["function"]["arguments"] += part.arguments
    assert calls == out.tool_calls
    assert "".join(delta.text for delta in deltas) == out.text
    assert "".join(delta.reasoning for delta in deltas) == (out.reasoning or "")
    return out


def check_call(call):
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
    jsonschema.validate(arguments, {"weather": SCHEMA, "time": {"const": {}}}[name])
    assert re.fullmatch("[a-zA-Z0-9]{9}", call["id"])


@pytest.mark.parametrize(
    ("form", "special"),
    [(form, True) for form in (*TEMPLATES, None)] + [("hermes", False), ("xml", False)],
)
def test_a_required_call_is_enforced(form, special, model_of):
    model = model_of(form, special)
    options = {"tools": TOOLS, "thinking_budget": 5, "seed": 1, "max_new_tokens": 1000}
    named = streamed(model, ASK, tool_choice=WEATHER, **options)
    assert [call["function"]["name"] for call in named.tool_calls] == ["weather"]
    assert model.chat(ASK, tool_choice=WEATHER, **options).tool_calls == named.tool_calls
    ending = {2: 3, model.tokenizer.token_to_id("]"): 3}  # so that the calls are few
    outs = model.chat(ASK, tool_choice="required", n=2, logit_bias=ending, **options).samples
    for out in (named, *outs):
        assert (out.finish_reason, out.text, bool(out.tool_calls)) == ("tool_calls", "", True)
        for call in out.tool_calls:
            check_call(call)
    ids = [call["id"] for out in outs for call in out.tool_calls]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_call_reads_back_as_its_template_writes_it(form, model_of):
    model, arguments = model_of(form), {"city": " 12\n", "days": 3, "exact": True, "hours": ["C"]}
    call = {"id": "a", "function": {"name": "weather", "arguments": json.dumps(arguments)}}
    history = [*ASK, {"role": "assistant", "tool_calls": [call]}]
    arguments_for = {"tools": TOOLS, "enable_thinking": False}
    prompt = model.render_chat(ASK, **arguments_for).removesuffix("<think>\n\n</think>\n\n")
    written = model.render_chat(history, False, **arguments_for).removeprefix(prompt)
    written = re.sub(r"^<think>\s*</think>\s*|(<\|im_end\|>\n|<\|eot_id\|>|</s>)$", "", written)
    out = streamed(model, ASK, tools=TOOLS, reasoning_effort="none", **script(model, written))
    assert (out.finish_reason, out.text, out.stopped_on_eos) == ("tool_calls", "", True)
    assert [json.loads(c["function"]["arguments"]) for c in out.tool_calls] == [arguments]


def test_a_call_cut_short_ends_with_length(model_of):
    model = model_of("hermes")
    for limit, text in ((48, CALL), (None, CALL[:55])):
        out = streamed(model, ASK, tools=TOOLS, max_new_tokens=limit, **script(model, text))
        assert out.finish_reason == "length"
        assert re.fullmatch(r'\{"city": "[Oslo]*', out.tool_calls[0]["function"]["arguments"])


def test_choices_among_calls(model_of):
    model, text = model_of("hermes"), f"Wait.\n{CALL}\n{CALL}"
    out = model.chat(ASK, TOOLS, **script(model, text))
    assert (out.text, len(out.tool_calls)) == ("Wait.", 2)
    out = model.chat(ASK, TOOLS, parallel_tool_calls=False, **script(model, text))
    assert (len(out.tool_calls), out.finish_reason, out.stopped_on_eos) == (1, "tool_calls", False)
    out = model.chat(ASK, TOOLS, tool_choice="none", **script(model, text))
    assert model.tokenizer.token_to_id("<tool_call>") not in out.token_ids
    assert (out.tool_calls, out.prompt_tokens) == ([], model.count_tokens(ASK, tools=TOOLS))
    llama = model_of("llama")
    assert llama.count_tokens(ASK, tools=TOOLS, tool_choice="none") == llama.count_tokens(ASK)
    raw = model.generate("a", skip_special_tokens=False, **script(model, CALL))
    assert (raw.text, raw.tool_calls) == (CALL, [])


@pytest.mark.parametrize("form", ["hermes", "xml", "llama", "mistral-list"])
def test_strict_tools_and_formats_leave_the_choice_to_the_model(form, model_of):
    model = model_of(form)
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    opener = {"llama": "<|python_tag|>", "mistral-list": "[TOOL_CALLS]"}.get(form, "<tool_call>")
    options = {"reasoning_effort": "none", "parallel_tool_calls": False, "max_new_tokens": 400}
    assert model.chat(ASK, strict, **options, **script(model, "No.")).text == "No."
    for more in ({"tools": strict}, {"tools": TOOLS, "response_format": JSON}):
        out = model.chat(ASK, **more, **options, **script(model, opener))
        assert out.finish_reason == "tool_calls"
        check_call(out.tool_calls[0])
    answer = '{"city": "a", "days": 1, "unit": "C", "code": null}'
    out = model.chat(ASK, TOOLS, response_format=JSON, **options, **script(model, answer))
    assert (out.tool_calls, json.loads(out.text)) == ([], json.loads(answer))


@pytest.mark.parametrize("form", ["hermes", "xml", "llama", "mistral", "mistral-list"])
def test_schemas_as_generators_write_them(form, model_of):
    point = {"properties": {"x": {"enum": [1, "1"]}}, "required": ["x"], "type": "object"}
    properties = {
        "at": point | {"additionalProperties": False},
        "path": {"type": "array", "items": {"$ref": "#/properties/at"}, "maxItems": 2},
        "pattern": {"type": "string", "maxLength": 2, "pattern": "^(?!\\.)"},
    }
    wanted = {"type": "object", "properties": properties, "required": [*properties]}
    tool = {"name": "weather", "parameters": wanted}
    options = {"tool_choice": WEATHER, "reasoning_effort": "none", "seed": 0, "n": 2}
    for out in model_of(form).chat(ASK, [tool], response_format=JSON, **options).samples:
        [call] = out.tool_calls
        jsonschema.validate(json.loads(call["function"]["arguments"]), wanted)
    with pytest.raises(InputError, match="look-around"):
        model_of(form).chat(ASK, [tool | {"strict": True}], **options)


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_with_slips_is_a_call(strict, model_of):
    hours = '["C"]' if strict else "['C']"  # a grammar leaves no choice
    values = {"unit": "C", "hours": hours, "code": "12", "days": 3, "city": "Oslo"}
    call = "".join(f"<parameter={key}>\n{value}\n" for key, value in values.items())
    call = f"<function=weather>\n{call}</function>\n</tool_call>"
    model, tools = model_of("xml"), [TOOLS[0]["function"] | {"strict": strict}]
    text = f"Hm.</think>\n\n{call}" if strict else f"Hm.\n<tool_call>\n{call}"
    out = streamed(model, ASK, tools=tools, **script(model, text))
    assert (out.reasoning, out.text, out.finish_reason) == ("Hm.", "", "tool_calls")
    assert json.loads(out.tool_calls[0]["function"]["arguments"]) == values | {"hours": ["C"]}


def test_a_pydantic_class_as_a_format_or_a_tool(model_of):
    class Row(pydantic.BaseModel):
        id: Literal[9007199254740993]

    model = model_of("hermes")
    options = {"reasoning_effort": "none", "parallel_tool_calls": False}
    assert Row.model_validate_json(model.chat(ASK, response_format=Row, **options).text)
    [call] = model.chat(ASK, [Row], tool_choice="required", **options).tool_calls
    assert Row.model_validate_json(call["function"]["arguments"])


def test_a_strict_call_cannot_pass_for_prose(model_of):
    model, call = model_of("llama"), '{"name": "time", "parameters": {"a": 1}}'
    for lead in (" ", "So <|python_tag|>"):
        out = model.chat(ASK, [{"name": "time", "strict": True}], **script(model, lead + call))
        assert out.tool_calls == []


@pytest.mark.parametrize("special", [True, False])
def test_free_text_does_not_swallow_the_thinking(special, model_of):
    model = model_of("hermes", special)
    anything = {"response_format": {"type": "regex", "pattern": ".{1,12}"}}
    for more in (anything, {"tools": [{"name": "time", "strict": True}]}):
        out = model.chat(ASK, **more, **script(model, "<think>\nA <tool_call>?\n</think>\n\nNo."))
        assert (out.reasoning, out.text, out.tool_calls) == ("A <tool_call>?", "No.", [])


def test_a_format_with_samples_logprobs_stops_and_a_session(model_of):
    model, pattern = model_of(), r"[a-c]{4}-\d{3}"
    options = {"response_format": {"type": "regex", "pattern": pattern}, "seed": 3}
    outs = model.chat(ASK, n=3, logprobs=1, **options).samples
    assert len({re.fullmatch(pattern, out.text)[0] for out in outs}) == 3
    assert all([entry.token_id for entry in out.logprobs] == out.token_ids for out in outs)
    assert model.chat(ASK, stop="-", **options).text == outs[0].text[:4]
    session = model.session()
    assert session.chat(ASK, **options).text == outs[0].text
    assert re.fullmatch(pattern, session.generate("Again", **options).text)
    with pytest.raises(InputError, match="tools go with messages"):
        session.generate("Again", tools=TOOLS)


def test_formats_in_one_batch_equal_those_alone_and_with_drafts(model_of):
    formats = [
        JSON,
        {"type": "regex", "pattern": r"( ab/\d){8}\né+!"},
        {"type": "choice", "choices": ["yes", "no", 'not "so"']},
        {"type": "json_object"},
        {"type": "text"},
    ]
    rows = [{"response_format": f, "seed": i, "max_new_tokens": 150} for i, f in enumerate(formats)]
    prompts = [ASK, " ab/1" * 9, ASK, ASK, ASK]
    outs = model_of().generate_batch(prompts, rows)
    jsonschema.validate(json.loads(outs[0].text), SCHEMA)
    assert re.fullmatch(formats[1]["pattern"], outs[1].text)
    assert outs[2].text in formats[2]["choices"]
    assert outs[3].text.startswith("{")
    assert [out.finish_reason for out in outs[:3]] == ["stop"] * 3
    for model in (model_of(), model_of(speculate=None)):
        for prompt, row, out in zip(prompts, rows, outs, strict=True):
            assert model.generate(prompt, **row).token_ids == out.token_ids


def test_json_mode_and_end_tokens(model_of):
    model, digits = model_of(), {"type": "regex", "pattern": r"\d{2,5}"}
    out = model.chat(ASK, response_format={"type": "json_object"}, **script(model, '{"a": [1]}x'))
    assert (out.text, out.finish_reason) == ('{"a": [1]}', "stop")
    out = model.chat(ASK, response_format=digits, **script(model, "1"))
    assert (len(out.text), out.stopped_on_eos) == (2, True)
    assert len(model.chat(ASK, response_format=digits, ignore_eos=True).text) == 5
    assert model.chat(ASK, response_format=JSON, max_new_tokens=3).finish_reason == "length"


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(("form", "opening"), [("hermes", "<think>\n"), ("xml", "")])
def test_thinking(form, opening, special, model_of):
    model, thought = model_of(form, special), f"{opening}Not {{JSON}}.\n</think>"
    for more in ({}, {"response_format": {"type": "choice", "choices": ["yes", "no"]}}):
        out = streamed(model, ASK, **more, **script(model, f"{thought}\n\nno"))
        assert (out.reasoning, out.text) == ("Not {JSON}.", "no")
        assert out.reasoning_tokens == len(model.tokenizer.encode(thought, False))
    out = model.chat(ASK, thinking_budget=12, **script(model, opening + "x" * 40))
    close = model.tokenizer.encode("</think>", False)
    assert out.token_ids[12 : out.reasoning_tokens] == close
    assert set(out.reasoning) == set(out.text) == {"x"}
    out = model.chat(ASK, reasoning_effort="none", **script(model, "no"))
    assert (out.reasoning, out.reasoning_tokens, out.text) == (None, 0, "no")


def test_an_effort_is_a_budget_with_or_without_drafts(model_of):
    letter = model_of("xml").tokenizer.token_to_id("x")
    options = {"reasoning_effort": "minimal", "max_new_tokens": 270, "logit_bias": {letter: 100}}
    drafting = model_of("xml", speculate="ngram")
    for model in (model_of("xml", speculate=None), drafting):
        out = model.chat(ASK, **options)
        assert (out.reasoning, out.text) == ("x" * 256, "x" * 13)
    assert drafting.stats().accepted_tokens > 100
    assert model_of().chat(ASK, **options).text == "x" * 270


def test_stop_strings_and_a_prefill(model_of):
    model, begun = model_of("xml"), [*ASK, {"role": "assistant", "content": "It is"}]
    out = model.chat(begun, continue_final_message=True, stop=["z", "."], **script(model, " wet."))
    assert (out.text, out.reasoning, out.stop_string) == (" wet", None, ".")
    out = streamed(model, ASK, stop=".", **script(model, "A.</think>B.C"))
    assert (out.reasoning, out.text, out.stop_string, out.finish_reason) == ("A.", "B", ".", "stop")
    assert model.chat(ASK, max_new_tokens=1).stop_string is None
    session = model.session()
    session.chat(begun, continue_final_message=True, **script(model, " wet."))
    assert session.messages == [*ASK, {"role": "assistant", "content": "It is wet."}]


def test_sessions_and_managers_carry_calls(model_of):
    model, text = model_of("hermes"), f"<think>\nHm.\n</think>\n\n{CALL}"
    session = model.session()
    first = session.chat("Weather?", TOOLS, **script(model, text))
    result = {"role": "tool", "content": "Rain", "tool_call_id": first.tool_calls[0]["id"]}
    second = session.chat(result, TOOLS, **script(model, ""))
    assert text in model.tokenizer.decode(session.token_ids)
    assert second.cached_tokens > first.prompt_tokens
    with model.manager() as manager:
        request = manager.add_request(ASK, tools=TOOLS, **script(model, text))
        [delta] = manager.request_id_iter(request)
    assert (delta.reasoning, delta.tool_calls[0].arguments) == ("Hm.", '{"city": "Oslo"}')
    assert delta.result.finish_reason == "tool_calls"


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (schema({"type": "foo"}), "response_format cannot be compiled: .*Invalid type: foo$"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"$ref": "#"}), "no text fits it"),
        (schema({"$ref": "#/nowhere"}), "does not exist"),
        (schema(None), "must be a JSON schema"),
        ({"response_format": {"type": "regex", "pattern": "(a"}}, "unclosed group"),
        ({"response_format": {"type": "choice", "choices": []}}, "list of strings"),
        ({"response_format": "json"}, "whose type is text, json_object"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS[1:], "tool_choice": WEATHER}, "'weather', which is not among"),
        ({"tools": TOOLS * 2}, "two functions named"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] must be a function"),
        ({"reasoning_effort": "some"}, "reasoning_effort must be"),
        ({"thinking_budget": -1}, "thinking_budget must be"),
    ],
)
def test_bad_demands_fail_when_the_request_is_made(options, message, model_of):
    with pytest.raises(InputError, match=message) as caught:
        model_of().stream(ASK, **options)
    assert "\n" not in str(caught.value)


def test_token_logprobs_equal_transformers(tiny):
    import torch

    ids = np.random.default_rng(0).integers(288, size=50).tolist()
    expected = tiny.reference(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()
    with treadle.load(tiny.folder, threads=1, kv_type="f32", max_batch_tokens=16) as model:
        model.generate(ids, max_new_tokens=1)  # a cached prefix must not hide any position
        found = model.token_logprobs(ids, top=2)
        assert asyncio.run(model.atoken_logprobs(ids, 2)) == found
        assert model.token_logprobs(ids[:1]) == []
    assert [entry.token_id for entry in found] == ids[1:]
    np.testing.assert_allclose([e.logprob for e in found], expected[range(49), ids[1:]], atol=1e-4)
    assert [entry.top[0][0] for entry in found] == expected[:-1].argmax(-1).tolist()


def test_counting_needs_no_room(model_of):
    model = model_of()
    for prompt, more in (("Hi", {}), ([1, 2], {}), (ASK, {"tools": TOOLS})):
        out = model.generate(prompt, max_new_tokens=1, **more)
        assert model.count_tokens(prompt, **more) == out.prompt_tokens
    assert model.count_tokens("x" * 200_000) == 200_001
    with pytest.raises(InputError, match=r"about 2000\d\d tokens: the context is 2048"):
        model.generate("x" * 200_000)


def test_counting_includes_images(tmp_path):
    tiny_qwen3_5(tmp_path, vision=True)
    picture = np.zeros((96, 128, 3), np.uint8)
    with treadle.load(tmp_path, threads=1, context=128) as model:
        one = model.chat(ASK, images=[picture], max_new_tokens=1).prompt_tokens
        each = one - model.count_tokens(ASK)
        assert model.count_tokens(ASK, images=[picture] * 40) == one + 39 * each > 128


def test_a_real_model_without_tools_in_its_template_calls_one(smol):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": city}}]
    question = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with treadle.load(smol, threads=2, kv_cache_mib=32) as model:
        out = model.chat(question, tools, tool_choice="required", temperature=0, max_new_tokens=60)
    assert out.finish_reason == "tool_calls"
    assert json.loads(out.tool_calls[0]["function"]["arguments"]) == {"city": "Oslo"}


@pytest.mark.parametrize(
    "options",
    [
        {"response_format": {"type": "regex", "pattern": "a{1000000000}"}},
        {"response_format": {"type": "regex", "pattern": "[ab]((c{999}){999}){999}"}},
        schema({"type": "string", "pattern": "^a{1000000000}$"}),
    ],
)
def test_endless_forced_text_runs_to_the_limit(options, model_of):
    assert model_of().chat(ASK, max_new_tokens=9, **options).finish_reason == "length"


def test_a_grammar_that_outgrows_its_limits_fails_alone(model_of, monkeypatch):
    monkeypatch.setattr("treadle.text.grammar.builder._NO_FORCING", "")
    rows = [{"response_format": {"type": "regex", "pattern": "[ab]c{1000000000}"}}, {}]
    failed, plain = model_of().generate_batch([ASK, ASK], rows, max_new_tokens=9, ignore_eos=True)
    assert (failed.finish_reason, plain.finish_reason) == ("error", "length")
    assert "grammar cannot be followed" in failed.error
