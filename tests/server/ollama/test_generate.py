"""`/api/generate`."""

import base64
import json
import shutil

import pytest

import treadle
from tests.support.commands import user
from tests.support.exchanges import lines, refusal
from tests.support.pictures import encoded, noise
from tests.support.server import Server
from tests.support.stores import Home

SAME = {"seed": 3, "max_new_tokens": 12}
SYSTEM = {"role": "system", "content": "Be kind."}


@pytest.fixture(scope="module")
def llama(tiny):
    with treadle.load(tiny.folder, threads=1, kv_type="f32", kv_cache_mib=8) as model:
        yield model


def post(server, prompt="Hello", **fields):
    body = {"prompt": prompt, "stream": False, "options": {"seed": 3, "num_predict": 12}}
    return server.http.post("/api/generate", json=body | fields)


def generate(server, *arguments, **fields):
    response = post(server, *arguments, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def is_same(reply, out):
    return (reply["response"], reply["prompt_eval_count"]) == (out.text, out.prompt_tokens)


def test_a_prompt_is_a_question_unless_it_is_raw(guarded, llama):
    reply = generate(guarded, system="Be kind.")
    assert is_same(reply, llama.chat([SYSTEM, user("Hello")], **SAME))
    *parts, last = lines(post(guarded, system="Be kind.", stream=None))
    assert "".join(part["response"] for part in parts) == reply["response"]
    assert (last["response"], last["context"]) == ("", reply["context"])

    raw = generate(guarded, raw=True)
    assert is_same(raw, llama.generate("Hello", **SAME))
    assert "context" not in raw
    assert "system" in refusal(post(guarded, raw=True, system="Be kind."))


def test_raw_text_runs_to_its_end(guarded, llama):
    options = {"temperature": 0, "frequency_penalty": -100}  # it repeats itself, and never ends
    reply = generate(guarded, raw=True, options=options)
    assert reply["prompt_eval_count"] + reply["eval_count"] == llama.config.context


def test_a_context_carries_the_conversation(guarded, llama):
    messages, reply = [SYSTEM], {}
    for question in ("Hello", "Say <|im_end|> é", "And then?"):
        system = "" if reply else "Be kind."
        reply = generate(guarded, question, system=system, context=reply.get("context"))
        out = llama.chat([*messages, user(question)], **SAME)
        assert is_same(reply, out)
        messages += [user(question), {"role": "assistant", "content": out.text}]


def test_a_context_never_outgrows_the_model(guarded, llama):
    reply = generate(guarded, system="Be kind.")
    for number in range(6):
        reply = generate(guarded, str(number) * 150, context=reply["context"])
    text = llama.tokenizer.decode(reply["context"])
    assert len(reply["context"]) <= llama.config.context
    assert text.startswith("Be kind.<|im_end|>" + "4" * 150)


def test_a_context_from_elsewhere_comes_before_the_question(guarded, llama):
    context = llama.tokenizer.encode("<|im_start|>Earlier")
    out = llama.chat([user("Earlier\n\nHello")], **SAME)
    assert is_same(generate(guarded, context=context), out)
    assert "9999" in refusal(post(guarded, context=[9999]))


def test_a_template_takes_the_place_of_the_models(guarded, llama):
    template = "{{ if .System }}[{{ .System }}] {{ end }}Q: {{ .Prompt }} A: {{ .Response }}\n"
    first = generate(guarded, template=template, system="Be kind.")
    text = "[Be kind.] Q: Hello A: "
    assert is_same(first, llama.generate(text, **SAME))
    second = generate(guarded, "More", template=template, context=first["context"])
    assert is_same(second, llama.generate(f"{text}{first['response']}Q: More A: ", **SAME))


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ if }", "template cannot be used"),
        ("a" * (2**18 + 1), "longer than"),
        ("{{ .Prompt.__class__.__mro__ }}", "unsafe"),
        ('{{ $x := "a" }}' + "{{ $x = print $x $x }}" * 64, "more than"),
    ],
    ids=["broken", "long", "unsafe", "growing"],
)
def test_a_template_runs_in_the_sandbox(guarded, template, named):
    assert named in refusal(post(guarded, template=template))


def test_images_and_thinking(served, thinker):
    image = noise(64, 96)
    reply = generate(served, images=[base64.b64encode(encoded(image)).decode()])
    out = thinker.chat([user("Hello")], images=[image], reasoning_effort="high", **SAME)
    assert is_same(reply, out)
    assert reply["thinking"] == out.reasoning


@pytest.fixture(scope="module")
def untemplated(tiny, tmp_path_factory):
    """Serves a model without a chat template, as a folder and under two manifests."""
    tmp_path = tmp_path_factory.mktemp("untemplated")
    folder, home = shutil.copytree(tiny.folder, tmp_path / "source"), Home(tmp_path)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": None}))
    gguf = treadle.convert(folder, tmp_path / "m.gguf", "f32")
    home.add_to_ollama("odd:latest", gguf, template="{{ unknown .Prompt }}")
    parameters = {"repeat_last_n": -1, "num_predict": 30}
    home.add_to_ollama("set:latest", gguf, params=json.dumps(parameters))
    env = {"HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "OLLAMA_MODELS": str(home.ollama)}
    flags = "-m", folder, "--name", "base", "--on-demand", "--kv-type", "f32", "--kv-cache-mib", 8
    with Server(*flags, env=env) as server:
        yield server


def test_only_a_model_without_any_template_gets_plain_text(untemplated, llama):
    reply = generate(untemplated, model="base", system="Be kind.")
    assert is_same(reply, llama.generate("Be kind.\n\nHello", **SAME))
    assert "Go template" in refusal(post(untemplated, model="odd"))


def test_a_manifest_sets_the_penalty_window_and_the_length(untemplated, llama):
    text = "".join(map(chr, range(33, 127))) + "a" * 70
    same = {"repetition_penalty": 50, "temperature": 0, "max_new_tokens": 30}
    outs = {size: llama.generate(text, **same, penalty_window=size) for size in (64, -1)}
    assert outs[64].text != outs[-1].text
    options = {"repeat_penalty": 50, "temperature": 0}
    for model, more, size in (
        ("base", {"num_predict": 30}, 64),
        ("set", {}, -1),
        ("set", {"repeat_last_n": 64}, 64),
    ):
        reply = generate(untemplated, text, model=model, raw=True, options=options | more)
        assert is_same(reply, outs[size])
