"""What a manifest carries reaches the reply, whichever way it is asked for."""

import json

import gguf
import pytest
from transformers import AutoTokenizer

import treadle
from tests.support import towers
from tests.support.adapters import as_gguf_adapter, write_adapter
from tests.support.commands import treadle_command, user
from tests.support.families import IDS, logits_of
from tests.support.pictures import noise
from tests.support.references import reference_greedy, reference_logits, relative_error
from tests.support.server import Server
from tests.support.stores import write_json

PRESETS = [user("Hi"), {"role": "assistant", "content": "Ho"}]
GREEDY = {"temperature": 0, "num_predict": 12}


def system(text):
    return {"role": "system", "content": text}


def stored(home, file, parameters=GREEDY, **texts):
    home.add_to_ollama("m:latest", file, params=json.dumps(parameters), **texts)
    return "m"


def add_layer(home, kind, file):
    path = home.ollama / "manifests/registry.ollama.ai/library/m/latest"
    manifest = json.loads(path.read_text())
    manifest["layers"].append(home._blob(f"application/vnd.ollama.image.{kind}", file.read_bytes()))
    write_json(path, manifest)


def expected_reply(tiny, messages, **options):
    prompt = AutoTokenizer.from_pretrained(tiny.folder).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    return reference_greedy(tiny.reference, prompt, 12, **options)


def test_the_system_prompt_and_the_presets_begin_every_chat(home, tiny, tiny_gguf):
    name = stored(home, tiny_gguf, system="Be brief.", messages=json.dumps(PRESETS))
    before, question = home.state(), user("Why?")
    with treadle.load(name, threads=1, kv_type="f32") as model:
        usual = expected_reply(tiny, [system("Be brief."), *PRESETS, question])
        assert model.chat([question]).token_ids == usual
        assert model.session().chat([question]).token_ids == usual
        own = expected_reply(tiny, [system("Be long."), *PRESETS, question])
        assert model.chat([system("Be long."), question]).token_ids == own != usual
        assert model.generate(IDS).token_ids == reference_greedy(tiny.reference, IDS, 12)
    assert home.state() == before


@pytest.mark.extended
def test_the_commands_and_every_protocol_honour_it(home, tiny, tiny_gguf):
    parameters = GREEDY | {"repeat_penalty": 1.5, "repeat_last_n": -1}
    name = stored(home, tiny_gguf, parameters, system="Be brief.", messages=json.dumps(PRESETS))
    ids = expected_reply(
        tiny, [system("Be brief."), *PRESETS, user("Why?")], repetition_penalty=1.5
    )
    text = treadle.load_tokenizer(name).decode(ids)
    flags = "-m", name, "--kv-type", "f32"
    assert treadle_command("run", *flags, "--threads", 1, "Why?").stdout.strip() == text.strip()
    with Server(*flags) as server:

        def post(route, **body):
            response = server.http.post(route, json={"model": "m:latest", "stream": False} | body)
            assert response.is_success, response.text
            return response.json()

        chat = {"messages": [user("Why?")]}
        assert post("/v1/chat/completions", **chat)["choices"][0]["message"]["content"] == text
        assert post("/v1/messages", **chat, max_tokens=12)["content"][0]["text"] == text
        assert post("/v1/responses", input="Why?")["output"][0]["content"][0]["text"] == text
        assert post("/api/chat", **chat)["message"]["content"] == text
        assert post("/api/generate", prompt="Why?")["response"] == text


@pytest.mark.parametrize(
    ("parameters", "options"),
    [
        ({}, {}),
        (
            {"temperature": 1.4, "top_k": -1, "top_p": 0.99, "min_p": 0.02},
            {"temperature": 1.4, "top_k": 0, "top_p": 0.99, "min_p": 0.02},
        ),
        (
            {"repeat_penalty": 3, "repeat_last_n": 5, "presence_penalty": 2, "num_gpu": 99},
            {"repetition_penalty": 3, "penalty_window": 5, "presence_penalty": 2},
        ),
        ({"repeat_penalty": 0, "top_p": 1.5}, {"top_p": 1}),
        ({"top_p": 0}, {"top_k": 1}),
    ],
)
def test_parameters_are_defaults_over_ollamas_own(home, tiny_gguf, parameters, options):
    name = stored(home, tiny_gguf, parameters | {"seed": 7, "num_predict": 60})
    ollamas = {"top_k": 40, "top_p": 0.9, "penalty_window": 64, "seed": 7, "max_new_tokens": 60}
    with treadle.load(name, threads=1) as model, treadle.load(tiny_gguf, threads=1) as plain:
        for asked in ({}, {"temperature": 0.3, "max_new_tokens": 70}):
            expected = plain.generate(IDS, ignore_eos=True, **ollamas | options | asked)
            assert model.generate(IDS, ignore_eos=True, **asked).token_ids == expected.token_ids


def test_stop_strings_end_a_reply_even_if_they_spell_a_control_token(home, tiny_gguf):
    name = stored(home, tiny_gguf, GREEDY | {"stop": ["<|im_start|>", "aa", ""]})
    with treadle.load(name, threads=1) as model:
        for text, length in ("<|im_start|>", 1), ("a", 2), ("b", 12):
            reply = model.generate(IDS, logit_bias={model.tokenizer.token_to_id(text): 100})
            assert len(reply.token_ids) == length


@pytest.mark.parametrize(
    ("stated", "asked", "context"), [(100, None, 100), (100, 300, 300), (8192, None, 512)]
)
def test_num_ctx_is_the_default_context(home, tiny_gguf, stated, asked, context):
    name = stored(home, tiny_gguf, {"num_ctx": stated})
    with treadle.load(name, threads=1, context=asked) as model:
        assert model.config.context == context


def test_a_sampler_that_we_lack_is_named(home, tiny_gguf, caplog):
    treadle.load(stored(home, tiny_gguf, {"mirostat": 2, "typical_p": 1}), threads=1).close()
    assert caplog.messages == ["m:latest sets mirostat, which Treadle does not have and leaves off"]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("window", [0, 4, 12])
def test_penalties_see_only_their_window(tiny, backend, window):
    ids, prompt = IDS[:20], 20
    for _ in range(16):
        logits = reference_logits(tiny.reference, ids)[-1]
        start = max(len(ids) - window, 0)
        for token in set(ids[start:]):
            logits[token] = logits[token] / 3 if logits[token] > 0 else logits[token] * 3
        for token in ids[max(start, prompt) :]:
            logits[token] += 1.5
        ids = [*ids, int(logits.argmax())]
    penalties = {"repetition_penalty": 3, "frequency_penalty": -1.5, "penalty_window": window}
    more = {"device_sampling": True} if backend == "torch" else {}
    with treadle.load(tiny.folder, threads=1, kv_type="f32", backend=backend, **more) as model:
        out = model.generate(
            IDS[:20], max_new_tokens=16, temperature=0, ignore_eos=True, **penalties
        )
    assert out.token_ids == ids[prompt:]


@pytest.mark.parametrize(
    "setup", [{}, {"backend": "torch", "device_sampling": True}], ids=["native", "torch"]
)
def test_drafts_and_preemption_keep_the_penalty_window(tiny, setup):
    options = {"repetition_penalty": 3, "frequency_penalty": -1.5, "penalty_window": 5}
    options |= {"max_new_tokens": 30, "temperature": 0, "ignore_eos": True}
    prompts, setup = [IDS[:20], IDS[5:22], IDS[9:30]], setup | {"threads": 1, "kv_type": "f32"}
    with treadle.load(tiny.folder, speculate=None, **setup) as model:
        expected = [model.generate(ids, **options).token_ids for ids in prompts]
        assert model.session().generate(prompts[0], **options).token_ids == expected[0]
    crowded = {"speculate": tiny.folder, "kv_cache_pages": 24, "page_size": 4}
    with treadle.load(tiny.folder, **crowded, **setup) as model:
        assert [each.token_ids for each in model.generate_batch(prompts, **options)] == expected
        assert model.stats().preemptions
        assert model.stats().accepted_tokens


def test_a_projector_that_we_lack_leaves_text_alone(home, tiny, tiny_gguf, tmp_path):
    name, writer = stored(home, tiny_gguf), gguf.GGUFWriter(tmp_path / "llava", "clip")
    writer.add_bool("clip.has_llava_projector", True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    add_layer(home, "projector", tmp_path / "llava")
    with treadle.load(name, threads=1, kv_type="f32") as model:
        assert model.generate(IDS).token_ids == reference_greedy(tiny.reference, IDS, 12)
        with pytest.raises(treadle.TreadleError, match="images"):
            model.generate(IDS, images=[noise(9, 9)])


def test_conversions_and_sessions_write_nothing_to_the_store(home, tiny_gguf, tmp_path):
    name = stored(home, tiny_gguf)
    before = home.state()
    with treadle.load(name, threads=1, quantize="f16", mmap=True) as model:
        session = model.session()
        session.generate(IDS)
        session.save(tmp_path / "session")
    assert home.state() == before


def test_its_adapter_is_part_of_the_model(home, tiny, tiny_gguf, tmp_path):
    skip = ("lm_head", "q_proj", "k_proj")  # whose rows GGUF reorders
    merged = write_adapter(tmp_path / "lora", tiny.reference, skip=skip)
    name, adapter = stored(home, tiny_gguf), as_gguf_adapter(tmp_path / "lora", "llama")
    add_layer(home, "adapter", adapter)
    expected = reference_greedy(merged, IDS, 12)
    assert expected != reference_greedy(tiny.reference, IDS, 12)
    with treadle.load(name, threads=1, kv_type="f32") as model:
        assert relative_error(model.logits(IDS), reference_logits(merged, IDS)) < 1e-4
        for asked in (model, model.session()):
            assert asked.generate(IDS, ignore_eos=True).token_ids == expected
        with pytest.raises(treadle.InputError, match="has an adapter of its own"):
            model.add_adapter("other", adapter)
    converted = treadle.convert(name, tmp_path / "merged.gguf", "f32", threads=1)
    assert relative_error(logits_of(converted), reference_logits(merged, IDS)) < 1e-4


def test_its_projector_takes_images(home, tmp_path):
    model, images = towers.idefics3(tmp_path / "model"), [noise(45, 70)]
    name = stored(home, model.gguf())
    add_layer(home, "projector", model.gguf().with_name(f"mmproj-{model.gguf().name}"))
    _, expected = model.expected("See @", images)
    with treadle.load(name, threads=1, kv_type="f32") as loaded:
        ids = loaded.tokenizer.encode(f"See {model.mark}", False)
        assert relative_error(loaded.logits(ids, images=images), expected) < 1e-4
