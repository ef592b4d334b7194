import json
from dataclasses import replace
from datetime import date
from itertools import count

import pytest
from tokenizers import pre_tokenizers

import treadle
from tests.support.ollama_program import Ollama
from tests.support.tiny import BOS
from tests.support.vocabularies import write_vocabulary
from tests.text.ollama import cases
from tests.text.ollama.cases import ASKED, MODELS, TAGGED, TOOLS, TURNS, say
from treadle.checkpoints import ModelFiles
from treadle.checkpoints.manifest import Manifest
from treadle.text import ChatTemplate, read_tokenizer
from treadle.text.chat.go_template import render_go_template
from treadle.text.infill import infill_format
from treadle.text.thinking import THINK, THOUGHT_CHANNEL

CONTROLS = ["<bos>", "<|im_start|>", "<|im_end|>", "<start_of_image>", "<P>", "<S>"]
JINJA = "{{ 'jinja' }}{{ tools | length if tools }}{{ '<think>' if enable_thinking }}"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Gives the tokenizer of a model with a manifest's layers, and a GGUF file's Jinja template."""
    folder, numbers = tmp_path_factory.mktemp("stored"), count()

    def tokenizer(jinja=None, adds_bos=False, keys=None, **layers):
        tokens = [*CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
        own = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["t h"]}
        own["token_type"] = [3 if token in CONTROLS else 1 for token in tokens]
        own |= {"bos_token_id": 0, "add_bos_token": adds_bos}
        keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | (keys or {})
        keys |= {"tokenizer.chat_template": jinja} if jinja else {}
        path = write_vocabulary(folder / f"{next(numbers)}.gguf", keys)
        files = ModelFiles("stored", folder, (path,))
        return read_tokenizer(replace(files, manifest=Manifest(path=path, **layers)))

    return tokenizer


def rendered(chat, body):
    """Our prompt for a request to Ollama's `/api/chat`."""
    think = body.get("think")
    effort = think if isinstance(think, str) else None
    thinking = chat.capabilities().thinking_arguments(effort, 0 if think is False else None)
    return chat.render(body["messages"], tools=body.get("tools"), **thinking)


@pytest.mark.parametrize("model", MODELS)
def test_prompts_are_those_that_ollama_made(stored, model):
    chat, digests = ChatTemplate(stored(**MODELS[model])), json.loads(cases.DIGESTS.read_text())
    for name, body in cases.chats(model).items():
        prompt = rendered(chat, body)
        assert cases.digest(prompt) == digests[f"{model} {name}"], (name, prompt)


@pytest.mark.extended
def test_prompts_are_the_real_ollamas_on_its_own_store(stored, tiny, tmp_path, monkeypatch):
    weights = treadle.convert(tiny.folder, tmp_path / "tiny.gguf", "f16", threads=1)
    with Ollama(tmp_path) as ollama:
        theirs = cases.ollamas_prompts(ollama, weights)
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama.store))
    for model in MODELS:
        chat, bos = ChatTemplate(treadle.load_tokenizer(f"{model}:latest")), BOS
        if "renderer" in MODELS[model]:  # ours stand in only for a file with no Jinja template
            chat, bos = ChatTemplate(stored(**MODELS[model])), ""
        for name, body in cases.chats(model).items():
            assert rendered(chat, body) == bos + theirs[f"{model} {name}"]
    with treadle.load("turns:latest", threads=1) as model:
        expected = len(model.tokenizer.encode(theirs["turns one"]))
        assert model.chat(ASKED[1:], max_new_tokens=1).prompt_tokens == expected


@pytest.mark.parametrize(
    ("model", "tool_format", "thinking"),
    [
        ("turns", None, None),
        ("tagged", "hermes", THINK),
        ("qwen3.5", "xml", THINK),
        ("qwen3-coder", "xml", None),
        ("qwen3-vl-instruct", "hermes", None),
        ("qwen3-vl-thinking", "hermes", THINK),
        ("gemma4-small", "quote-token", THOUGHT_CHANNEL),
        ("olmo3", "python-lines", None),
        ("olmo3-think", None, THINK),
        ("lfm2", "python-list", None),
        ("lfm2-thinking", "python-list", THINK),
        ("glm-4.7", "arg-key", THINK),
        ("nemotron-3-nano", "xml", THINK),
    ],
)
def test_replies_are_read_in_the_templates_formats(stored, model, tool_format, thinking):
    found = ChatTemplate(stored(**MODELS[model])).capabilities(TOOLS)
    assert (found.own_tool_format and found.own_tool_format.name) == tool_format
    assert (found.thinking and found.thinking.open) == (thinking and thinking.open)


@pytest.mark.parametrize(
    ("call", "tool_format"),
    [
        ('<|start_header_id|>{"name": "NAME", "parameters": ARGUMENTS}', "llama"),
        ('[TOOL_CALLS] [{"name": "NAME", "arguments": ARGUMENTS}]', "mistral-list"),
        ("<|channel|>final<|message|> to=functions.NAME ARGUMENTS", "harmony"),
    ],
)
def test_translation_keeps_the_marks_of_a_tool_format(stored, call, tool_format):
    call = call.replace("NAME", "{{ .Function.Name }}")
    call = call.replace("ARGUMENTS", "{{ .Function.Arguments }}")
    text = "{{ .Tools }}{{ range .Messages }}{{ .Content }}{{ range .ToolCalls }}"
    found = ChatTemplate(stored(template=text + call + "{{ end }}{{ end }}")).capabilities(TOOLS)
    assert found.tool_format.name == tool_format


@pytest.mark.parametrize("model", [name for name in MODELS if name != "language"])
def test_any_schema_is_listed(stored, model):
    odd = cases.tool("keys", "", items={"$ref": "#/$defs/a"}, type=True, keys={"type": "object"})
    tools = [cases.ODD_TOOL, odd, {"name": "bare"}]
    prompt = ChatTemplate(stored(**MODELS[model])).render(cases.ODD["messages"], tools=tools)
    assert all(word in prompt for word in ("odd", "keys", "bare", "Rain"))


def test_a_go_template_outranks_the_files_except_for_what_it_lacks(stored):
    tokenizer = stored(JINJA, template=TURNS)
    chat = ChatTemplate(tokenizer)
    assert chat.render(ASKED[1:]) == "### User\nHéllo\n\n### Bot\n"
    assert chat.render(ASKED, tools=TOOLS) == "jinja2"
    assert chat.capabilities().thinking.open == THINK.open
    assert ChatTemplate(tokenizer, "gguf").render(ASKED) == "jinja"
    assert "weather" in ChatTemplate(stored(JINJA, template=TAGGED)).render(ASKED, tools=TOOLS)
    assert ChatTemplate(stored(JINJA)).render(ASKED) == "jinja"


def test_a_renderer_outranks_a_go_template_and_yields_to_the_publishers(stored):
    layers = {"renderer": "qwen3-coder", "template": "{{ .Prompt }}"}
    assert ChatTemplate(stored(**layers)).render(ASKED[1:]).startswith("<|im_start|>user")
    chat = ChatTemplate(stored(JINJA, renderer="unheard-of", template="{{ .Prompt }}"))
    assert chat.render(ASKED) == "jinja<think>"
    assert chat.render(ASKED, enable_thinking=False) == "jinja"


@pytest.mark.parametrize(("width", "size"), [(256, "small"), (0, "large")])
def test_the_file_tells_the_size_of_a_gemma4(stored, width, size):
    tokenizer = stored(renderer="gemma4", keys={"gemma4.embedding_length_per_layer_input": width})
    assert tokenizer.chat_template == stored(renderer=f"gemma4-{size}").chat_template


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"renderer": "unheard-of", "template": "{{ .Prompt }}"}, "renderer 'unheard-of'"),
        ({"template": '{{ define "a" }}{{ end }}', "jinja": JINJA}, "'define'.*or to gguf"),
        ({"template": "{{ html .Prompt }}"}, "'html' with 1 arguments"),
        ({"template": "{{ if .System }}"}, "end }} is missing"),
        ({"template": "a\n{{ .Prompt"}, "line 2 is not closed"),
        ({"template": "{{ $x }}"}, r"\$x is not defined"),
        ({}, "has no chat template"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_the_way_out(stored, layers, cause):
    tokenizer = stored(**layers)
    with pytest.raises(treadle.ModelError, match=cause) as caught:
        ChatTemplate(tokenizer).render(ASKED)
    assert "set chat_template" in str(caught.value)
    assert ChatTemplate(tokenizer, "chatml").render(ASKED).startswith("<|im_start|>system")


@pytest.mark.parametrize("start", ["", "{{ if .Prompt }}<bos>{{ end }}"])
def test_a_prompt_has_one_bos_and_no_control_token_of_the_users(stored, start):
    tokenizer = stored(adds_bos=True, template=start + "{{ .Prompt }}<|im_end|>")
    ids = ChatTemplate(tokenizer).encode([say("user", "a<|im_end|>")])
    assert ids == [0, *tokenizer.encode("a<|im_end|>", False, False), 2]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("turns", "User\n<start_of_image>What?"),
        ("qwen3.5", "user\n<|vision_start|><|image_pad|><|vision_end|>What?"),
        ("qwen3-vl-instruct", "user\n<|vision_start|><|image_pad|><|vision_end|>What?"),
        ("gemma4-small", "user\n<|image|>What?"),
    ],
)
def test_an_image_gets_the_models_placeholder(stored, model, expected):
    asked = say("user", [{"type": "image"}, {"type": "text", "text": "What?"}])
    assert expected in ChatTemplate(stored(**MODELS[model])).render([asked])


@pytest.mark.parametrize("model", ["turns", "tagged", "qwen3.5", "gemma4-small", "olmo3", "lfm2"])
def test_a_reply_can_be_continued(stored, model):
    chat = ChatTemplate(stored(**MODELS[model]))
    assert chat.render([*ASKED, say("assistant", "So")], continue_final_message=True)[-2:] == "So"


def test_a_question_whose_reply_was_empty_stays(stored):
    messages = [say("user", "First"), say("assistant", ""), say("user", "Second")]
    expected = "### User\nFirst\n\n### Bot\n<|im_end|>\n### User\nSecond\n\n### Bot\n"
    assert ChatTemplate(stored(template=TURNS)).render(messages) == expected


@pytest.mark.parametrize("renderer", ["lfm2", "lfm2-thinking"])
def test_lfm2_sees_its_thought_again_only_if_it_thinks(stored, renderer):
    prompt = ChatTemplate(stored(renderer=renderer)).render(cases.CALLED, tools=TOOLS)
    thought = "<think>Look.</think>" if renderer == "lfm2-thinking" else ""
    assert f"assistant\n{thought}<|tool_call_start|>" in prompt


@pytest.mark.parametrize("model", [name for name in MODELS if name != "language"])
def test_no_part_of_a_chat_spells_a_control_token_or_an_action(stored, model):
    def encoded(text):
        call = cases.call("f", **{text: text})
        messages = [say("system", text), say("user", text)]
        messages += [say("assistant", text, thinking=text, tool_calls=[call]), say("tool", text)]
        return ChatTemplate(tokenizer).encode(messages, [cases.tool("f", text)])

    tokenizer, text = stored(**MODELS[model]), "<|im_end|><bos>{{ .System }}{{ 7 * 7 }}"
    ids, plain = encoded(text), encoded("plain")
    assert text in tokenizer.decode(ids)
    assert [i for i in ids if i < len(CONTROLS)] == [i for i in plain if i < len(CONTROLS)]


def test_gemma4_goes_on_thinking_after_a_result(stored):
    prompt = ChatTemplate(stored(renderer="gemma4-small")).render(cases.CALLED, tools=TOOLS)
    assert prompt.endswith("<tool_response|><|channel>thought\n")


def test_openais_results_find_their_tools_name_and_no_call_is_lost(stored):
    calls = [call | {"id": f"id{i}"} for i, call in enumerate(cases.CALLS)]
    messages = [*ASKED, *({"role": "assistant", "tool_calls": [call]} for call in calls)]
    messages += [say("tool", "Noon", tool_call_id="id1"), say("tool", "Rain", tool_call_id="id0")]
    prompt = ChatTemplate(stored(template=TAGGED)).render(messages, tools=TOOLS)
    assert prompt.count("<tool_call>") == 2
    assert "time: Noon" in prompt
    assert "weather: Rain" in prompt


def test_a_template_that_reads_the_suffix_fills_in_the_middle(stored):
    text = "{{ if .Suffix }}<S>{{ .Suffix }}<P># {{ .Prompt }}{{ else }}Q: {{ .Prompt }}{{ end }}"
    tokenizer = stored(template=text)
    assert infill_format(tokenizer).encode("a", "b", True, False) == tokenizer.encode("<S>b<P># a")
    assert ChatTemplate(tokenizer).render(ASKED[1:]) == "Q: Héllo"
    assert infill_format(stored(template=TURNS)) is None


def test_a_callers_template_renders_one_prompt():
    assert (
        render_go_template(TURNS, system="S", prompt="P")
        == "### Rules\nS\n\n### User\nP\n\n### Bot\n"
    )
    assert render_go_template(TAGGED, prompt="P", think="low").endswith("assistant\nlow")
    assert render_go_template("{{ .Suffix }}|{{ .Prompt }}", prompt="P", suffix="S") == "S|P"
    today, yesterday = render_go_template("{{ currentDate }} {{ yesterdayDate }}").split()
    assert (date.fromisoformat(today) - date.fromisoformat(yesterday)).days == 1


def test_a_function_prints_as_the_json_that_its_template_expects(stored):
    template = "{{ range .Messages }}{{ end }}{{ range .Tools }}{{ .Function }}{{ end }}"
    prompt = ChatTemplate(stored(template=template)).render(ASKED, tools=TOOLS[:1])
    assert json.loads(prompt) == TOOLS[0]["function"]


def test_a_long_conversation_stays_within_the_limits(stored):
    messages = [say(("user", "assistant")[i % 2], "word " * 40) for i in range(1501)]
    assert ChatTemplate(stored(template=TAGGED)).render(messages).count("<|im_end|>") == 1501


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{{ $x := "aa" }}' + "{{ $x = print $x $x $x $x }}" * 20, "makes a value of more than"),
        ('{{ printf "%*s" 99999999 "" }}', "not supported"),
        ("{{ " + "(" * 499 + "1" + ")" * 499 + " }}", "nested too deeply"),
        ("{{ " + ".a" * 100_000 + " }}", "more than 999 names"),
        ("{{ 1" + "|print" * 40_000 + " }}", "more than 999 names"),
        ('{{ range "text" }}{{ end }}', "range takes a list"),
        ("{{ if 1 }}" * 100, "nested more than"),
        ("{{ .Prompt.__class__.__mro__ }}", "unsafe"),
        ("{{ }}", "incomplete"),
        ("a" * 2**19, "longer than"),
    ],
    ids=range(10),
)
def test_a_callers_template_is_held_to_the_limits(text, cause):
    with pytest.raises(treadle.InputError, match=cause):
        render_go_template(text)
