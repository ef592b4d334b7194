"""A converted file is the same model as its source, for llama.cpp and for our reader."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.peer import mean_kl, open_peer, peer_logits
from tests.support.tiny import tiny_llama
from treadle.architectures.loading import open_checkpoint
from treadle.checkpoints import locate
from treadle.conversion import convert, encoding
from treadle.errors import InputError, ModelError

SCALED = {"factor": 4.0, "rope_theta": 500.0}
SHORT = {"original_max_position_embeddings": 32}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide_heads": {"head_dim": 32, "max_shard_size": "100KB"},
    "linear": {"rope_parameters": {"rope_type": "linear", **SCALED}},
    "yarn": {
        "rope_parameters": {"rope_type": "yarn", **SCALED, **SHORT},
        "max_position_embeddings": 128,
    },
    "llama3": {
        "rope_parameters": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **SCALED,
            **SHORT,
        }
    },
}


def read(path):
    return open_checkpoint(locate(path))


def edit_weights(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_gives_transformers_logits_on_f16(variant, tmp_path, output, llama_cpp):
    model, ids = tiny_llama(tmp_path, **VARIANTS[variant]), list(range(3, 283, 3))
    logits = peer_logits(convert(tmp_path, output, "f16"), ids)
    assert mean_kl(model(torch.tensor([ids])).logits[0], logits) < 1e-4


def test_llama_cpp_gives_transformers_ids_and_logits_on_smollm2(smol, output, llama_cpp):
    text = "In 1851, Isaac Singer's machine was driven by a treadle, which left both hands free."
    ids = AutoTokenizer.from_pretrained(smol)(text).input_ids
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
        expected = model(torch.tensor([ids])).logits[0]
    assert mean_kl(expected, peer_logits(convert(smol, output, "f16"), ids)) < 1e-4
    assert open_peer(output, vocab_only=True).tokenize(text.encode()) == ids
    output.unlink()


@pytest.mark.parametrize("variant", VARIANTS)
def test_our_reader_gets_the_same_config(variant, tmp_path, output):
    tiny_llama(tmp_path, **VARIANTS[variant])
    before, after = read(tmp_path).config, read(convert(tmp_path, output, "f16")).config
    assert replace(after, rope=before.rope, weight_types=before.weight_types) == before
    assert after.rope.interleaved
    np.testing.assert_array_equal(after.rope.frequencies(), before.rope.frequencies())
    assert after.rope.magnitude == pytest.approx(before.rope.magnitude)


@pytest.mark.parametrize("variant", ["biases", "yarn"])
def test_a_float_gguf_converts_as_its_source_does(variant, tmp_path, output):
    tiny_llama(tmp_path, **VARIANTS[variant])
    exact = convert(tmp_path, output.with_name("exact.gguf"), "f32")
    direct = convert(tmp_path, output, "q4_k_m").read_bytes()
    assert convert(exact, output, "q4_k_m").read_bytes() == direct


def test_pytorch_weights_convert_as_safetensors_do(source, output):
    expected = convert(source, output, "q8_0").read_bytes()
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    assert convert(source, output, "q8_0").read_bytes() == expected


def test_a_foreign_gguf_keeps_its_keys_but_not_its_layout(source, output, llama_cpp):
    exact = gguf.GGUFReader(convert(source, output, "f32"))
    writer = gguf.GGUFWriter(source / "foreign.gguf", "llama", split_max_tensors=8)
    for key, field in exact.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_license("mit")
    writer.add_tags(["a", "b"])
    writer.add_int32("custom.negative", -5)
    for tensor in exact.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    joined = convert(source / "foreign-00001-of-00003.gguf", output.with_name("joined"), "f32")
    keys = {key: field.contents() for key, field in gguf.GGUFReader(joined).fields.items()}
    assert keys["general.license"] == "mit"
    assert keys["general.tags"] == ["a", "b"]
    assert keys["custom.negative"] == -5
    np.testing.assert_array_equal(peer_logits(joined, [5, 6, 7]), peer_logits(output, [5, 6, 7]))


def test_bytes_do_not_depend_on_threads_or_chunks(tmp_path, output, monkeypatch):
    tiny_llama(tmp_path, hidden_size=256, attention_bias=True)
    expected = convert(tmp_path, output, "q4_k_m", threads=1).read_bytes()
    monkeypatch.setattr(encoding, "CHUNK_WEIGHTS", 800)
    assert convert(tmp_path, output, "q4_k_m", threads=5).read_bytes() == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1},
        {"do_sample": False},
        {},
    ],
)
def test_generation_defaults_are_kept(settings, source, output):
    (source / "generation_config.json").write_text(json.dumps(settings))
    assert read(convert(source, output, "q8_0")).generation == read(source).generation


def test_end_ids_reach_llama_cpp(source, output, llama_cpp):
    (source / "generation_config.json").unlink()
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"eos_token_id": [0, 2, 280, 281]}))
    peer = open_peer(convert(source, output, "f16"))
    vocabulary = llama_cpp.llama_model_get_vocab(peer.model)
    assert [i for i in range(288) if llama_cpp.llama_vocab_is_eog(vocabulary, i)] == [
        0,
        2,
        280,
        281,
    ]


def test_more_end_ids_than_standard_keys_are_kept(source, output):
    ids = [2, 280, 281, 282, 283]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    with pytest.warns(UserWarning, match="end tokens beyond the third.*Treadle only"):
        metadata = locate(convert(source, output, "f16")).metadata
    assert metadata["tokenizer.ggml.eos_token_ids"].tolist() == ids


@pytest.mark.parametrize("context", [100, 4096])
def test_context_sets_the_declared_length(context, source, output):
    assert read(convert(source, output, "f16", context=context)).config.trained_context == context


def test_progress_counts_the_sources_bytes(source, output):
    calls = []
    convert(source, output, "q4_0", progress=lambda *call: calls.append(call))
    total = sum(tensor.nbytes for tensor in load_file(source / "model.safetensors").values())
    assert (calls[0], calls[-1]) == (("quantize", 0, total), ("quantize", total, total))
    assert calls == sorted(set(calls))


def test_a_quantised_source_is_refused(source, output):
    with pytest.raises(ModelError, match=r"already quantised .* is Q8_0"):
        convert(convert(source, output, "q8_0"), output.with_name("again.gguf"), "q4_0")


@pytest.mark.parametrize("recipe", ["f32", "bf16", "f16", "q4_0"])
@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_nan_is_refused_by_its_tensor(recipe, name, source, output):
    edit_weights(source, lambda tensors: tensors[name][3].fill_(torch.nan))
    with pytest.raises(ModelError, match=f"{name} holds a NaN"):
        convert(source, output, recipe)
    assert not list(output.parent.iterdir())


def test_a_weight_beyond_float16_needs_a_wider_type(source, output):
    edit_weights(source, lambda tensors: tensors["lm_head.weight"][3].fill_(-(2.0**17)))
    for recipe in ("f16", "q8_0"):
        with pytest.raises(ModelError, match=r"size 131072, but \w+ reaches only 65504"):
            convert(source, output, recipe)
    assert read(convert(source, output, "bf16")).tensors["head"].floats().min() == -(2.0**17)


def test_a_missing_tensor_is_refused(source, output):
    edit_weights(source, lambda tensors: tensors.pop("model.layers.1.mlp.gate_proj.weight"))
    with pytest.raises(ModelError, match=r"layers\.1\.gate"):
        convert(source, output, "f16")


def test_a_folder_without_a_tokenizer_is_refused(source, output):
    shutil.move(source / "tokenizer.json", source.parent)
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        convert(source, output, "f16")


@pytest.mark.parametrize("option", ["context", "threads"])
@pytest.mark.parametrize("value", [0, -1, 2.5, "4", True, 2**40])
def test_bad_counts_are_refused(option, value, output):
    with pytest.raises(InputError, match=f"{option} must be a whole number"):
        convert("never/looked-for", output, "f16", **{option: value})
