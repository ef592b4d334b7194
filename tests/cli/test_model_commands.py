"""convert, inspect and compare."""

import copy
import json

import gguf
import numpy as np
import pytest

import treadle
from tests.support.commands import json_lines, treadle_command, user
from tests.support.references import reference_logprobs
from tests.support.tiny import tiny_llama

TEXT = "The shuttle carries the weft in and out of the warp, all the day long. " * 3


def test_convert_writes_a_file_that_inspect_describes(tiny, tmp_path):
    path = tmp_path / "model.gguf"
    treadle_command(
        "convert", "-m", tiny.folder, "--type", "q8_0", "--output", path, "--context", 256
    )
    reader = gguf.GGUFReader(path)
    assert reader.fields["llama.context_length"].contents() == 256

    found = json.loads(treadle_command("inspect", "-m", path, "--context", 100, "--json").stdout)
    quantised = sum(t.n_bytes for t in reader.tensors if t.tensor_type.name == "Q8_0")
    assert found["config"]["weight_types"]["Q8_0"] == found["weight_bytes"] == quantised
    assert found["parameters"] == tiny.reference.num_parameters()
    assert found["kv_bytes"] == 100 * 2 * 2 * 2 * 16 * 2  # layers, K and V, heads, size, bytes

    shown = treadle_command("inspect", "-m", path).stdout
    kernels = treadle.load(path).stats().kernels
    assert all(fact in shown for fact in ("llama", "Q8_0", "256 tokens", kernels, "<|im_start|>"))


def test_a_flag_that_is_a_load_option_fails_as_it_does_in_python(tiny):
    with pytest.raises(treadle.InputError) as refusal:
        treadle.load(tiny.folder, context=0)
    done = treadle_command("inspect", "-m", tiny.folder, "--context", 0, status=1)
    assert done.stderr == f"treadle: {refusal.value}\n"


def test_convert_names_the_recipes(tiny, tmp_path):
    done = treadle_command(
        "convert", "-m", tiny.folder, "--type", "q9", "-o", tmp_path / "x", status=1
    )
    assert "q4_k_m" in done.stderr
    assert not any(tmp_path.iterdir())


def test_compare_measures_as_transformers_does(tiny, tmp_path):
    other = copy.deepcopy(tiny.reference)
    other.model.layers[1].mlp.down_proj.weight *= 0.7
    tiny_llama(tmp_path / "other")
    other.save_pretrained(tmp_path / "other")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-16")
    arguments = ["compare", "-m", tiny.folder, "-m", tmp_path / "other", "--kv-type", "f32"]
    arguments += ["--text", tmp_path / "text.txt", "--window", 70, "hello", "--max-new-tokens", 5]
    first, second, replies = json_lines(treadle_command(*arguments, "--json").stdout)

    ids = treadle.load_tokenizer(tiny.folder).encode(TEXT, add_special_tokens=False)
    windows = [[0, *ids[at : at + 69]] for at in range(0, len(ids), 69)]
    p, q = (
        np.concatenate([reference_logprobs(m, w)[:-1] for w in windows])
        for m in (tiny.reference, other)
    )
    for row, logprobs in ((first, p), (second, q)):
        assert row["tokens"] == len(ids)
        assert row["perplexity"] == pytest.approx(
            np.exp(-logprobs[range(len(ids)), ids].mean()), rel=1e-4
        )
        assert row["kl"] == pytest.approx((np.exp(p) * (p - logprobs)).sum(-1).mean(), rel=1e-3)
        assert row["top_token_agreement"] == (p.argmax(-1) == logprobs.argmax(-1)).mean()
    models = [treadle.load(folder, kv_type="f32") for folder in (tiny.folder, tmp_path / "other")]
    texts = [m.chat([user("hello")], temperature=0, max_new_tokens=5).text for m in models]
    assert replies["texts"] == texts
    assert f"{second['kl']:.6f}" in treadle_command(*arguments).stdout


def test_compare_quantises_all_but_the_first_and_notes_other_vocabularies(tiny, tmp_path):
    tiny_llama(tmp_path / "other", vocab_size=320)
    (tmp_path / "text.txt").write_text(TEXT)
    models = ["-m", tiny.folder, "-m", tiny.folder, "-m", tmp_path / "other"]
    done = treadle_command(
        "compare", *models, "--quantize", "q4_0", "--text", tmp_path / "text.txt", "--json"
    )
    first, second, third = json_lines(done.stdout)
    assert first["kl"] == 0 < second["kl"]
    assert third["kl"] is None
    assert third["perplexity"] > 1


def test_compare_gives_every_sample(tiny):
    flags = "hi --json --n 2 --temperature 1 --seed 3 --max-new-tokens 5"
    done = treadle_command("compare", "-m", tiny.folder, "-m", tiny.folder, *flags.split())
    reply = treadle.load(tiny.folder).chat(
        [user("hi")], n=2, temperature=1, seed=3, max_new_tokens=5
    )
    assert [(row["sample"], row["texts"]) for row in json_lines(done.stdout)] == [
        (number, [sample.text] * 2) for number, sample in enumerate(reply.samples)
    ]
