import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from tests.support.awq import pack_awq
from tests.support.references import (
    random_ids,
    reference_greedy,
    reference_logits,
    relative_error,
    restore_weights,
)
from tests.support.tiny import tiny_llama

IDS = random_ids(150)
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "grouped queries": {},
    "one KV head": {"num_key_value_heads": 1},
    "a KV head each": {"num_key_value_heads": 4},
    "tied head": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "odd sizes": {"hidden_size": 300, "intermediate_size": 77, "head_dim": 22, "vocab_size": 301},
    "Llama 3 scaling": {"rope_parameters": LLAMA_3},
    "linear scaling": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "YaRN": {"rope_parameters": YARN},
    "f16 shards": {"dtype": torch.float16, "max_shard_size": "50KB"},
    "bf16": {"dtype": torch.bfloat16},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_from_either_format(tmp_path, variant):
    reference = tiny_llama(tmp_path / "model", **VARIANTS[variant])
    expected, reply = reference_logits(reference, IDS), reference_greedy(reference, IDS, 12)
    gguf = treadle.convert(tmp_path / "model", tmp_path / "model.gguf", "f32")
    for source in (tmp_path / "model", gguf):
        model = treadle.load(source, kv_type="f32")
        assert relative_error(model.logits(IDS), expected) < 1e-4
        out = model.generate(IDS, max_new_tokens=12, temperature=0, ignore_eos=True)
        assert out.token_ids == reply


def test_rope_scaling_at_load_extends_the_context(tmp_path):
    expected = reference_logits(tiny_llama(tmp_path / "scaled", rope_parameters=YARN), IDS)
    tiny_llama(tmp_path / "plain", max_position_embeddings=128)
    with pytest.raises(treadle.InputError, match=r"context=512 .* 128 .*rope_scaling"):
        treadle.load(tmp_path / "plain", context=512)
    with pytest.raises(treadle.InputError, match=r"context=513 .* 512 "):
        treadle.load(tmp_path / "plain", context=513, rope_scaling=YARN)
    model = treadle.load(tmp_path / "plain", context=512, rope_scaling=YARN, kv_type="f32")
    assert relative_error(model.logits(IDS), expected) < 1e-4


@pytest.mark.parametrize("recipe", ["q8_0", "q4_k_m", "q3_k_m", "q2_k"])
def test_a_file_of_mixed_types_runs_its_own_weights(tmp_path, recipe):
    reference = tiny_llama(tmp_path / "model", hidden_size=256, intermediate_size=288)
    path = treadle.convert(tmp_path / "model", tmp_path / "model.gguf", recipe)
    expected = reference_logits(restore_weights(reference, path), IDS)
    logits = treadle.load(path).logits(IDS)
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.05  # int8 activations
    np.testing.assert_array_equal(treadle.load(tmp_path / "model", recipe).logits(IDS), logits)


@pytest.mark.parametrize("group_size", [16, 32, 64, 128, -1])
def test_awq_runs_at_four_bits_mapped_or_not(tmp_path, group_size):
    reference = tiny_llama(tmp_path / "float", hidden_size=256, intermediate_size=384)
    weights = pack_awq(
        tmp_path / "float", tmp_path / "awq", group_size, skip=("0.self_attn.k_proj",)
    )
    reference.load_state_dict(weights)
    expected, logits = reference_logits(reference, IDS), treadle.load(tmp_path / "awq").logits(IDS)
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.05  # int8 activations
    np.testing.assert_array_equal(treadle.load(tmp_path / "awq", mmap=True).logits(IDS), logits)

    floats = 4 * 256 * (2 * 288 + 128)  # the embedding, the head and the skipped matrix
    found = treadle.describe(tmp_path / "awq")
    bits = 8 * (found.weight_bytes - floats) / (found.parameters - floats / 4)
    assert bits <= (5.6 if group_size == 16 else 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "no tensor for final_norm"),
        (lambda tensors: tensors.update(stray=torch.ones(2)), "does not use: stray"),
        (
            lambda tensors: tensors.update({"lm_head.weight": torch.ones(288, 63)}),
            r"lm_head.weight has shape \[288, 63\].*\[288, 64\]",
        ),
    ],
)
def test_a_missing_unused_or_misshapen_tensor_is_refused(tmp_path, change, message):
    tiny_llama(tmp_path)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(treadle.ModelError, match=message):
        treadle.load(tmp_path)


def test_another_architecture_is_refused_by_name(tmp_path):
    tiny_llama(tmp_path)
    assert treadle.load(tmp_path, architecture="llama").config.architecture == "llama"
    with pytest.raises(treadle.TreadleError, match=r"qwen2"):
        treadle.load(tmp_path, architecture="qwen2")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "mamba"}))
    with pytest.raises(treadle.ModelError, match=r"mamba.*llama"):
        treadle.load(tmp_path)
