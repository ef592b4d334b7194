"""Settings and tensors that other tools put in published models, against Transformers' logits."""

import math

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import treadle
from tests.checkpoints.helpers import finish, gguf_tensors
from tests.support.awq import pack_awq
from tests.support.families import (
    IDS,
    QUANTIZABLE,
    check_conversion,
    check_logits,
    check_peer,
    check_refused,
    edit_config,
    edit_tensors,
    logits_of,
    tiny_model,
)
from tests.support.references import reference_logits, relative_error
from treadle.errors import InputError, ModelError

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}
USUAL = 1 + 0.1 * math.log(4)
# What a config says, and the same in the keys that Transformers knows.
YARNS = {
    "DeepSeek-R1-0528-Qwen3-8B": ({"attn_factor": 0.8782488562869419}, {"attention_factor": 1.0}),
    "a multiplier": ({"attn_factor": 0.95}, {"attention_factor": 0.95 * USUAL}),
    "vLLM's defaults": ({"attn_factor": 1.0, "extrapolation_factor": 1.0}, {}),
    "the usual magnitude": ({"attention_factor": USUAL}, {}),
    "a magnitude of one": ({"attention_factor": 1.0},) * 2,
    "both": ({"attention_factor": 1.3, "attn_factor": 0.5}, {"attention_factor": 1.3}),
    "no truncation": ({"truncate": False, "extrapolation_factor": 1.0}, {"truncate": False}),
}


def qwen3_with_yarn(folder, stated, meant):
    scaling = YARN | {"rope_theta": 1e4}
    model = tiny_model(
        folder, "qwen3", head_dim=32, num_key_value_heads=2, rope_parameters=scaling | meant
    )
    edit_config(folder, rope_parameters=..., rope_theta=1e4, rope_scaling=YARN | stated)
    return model


def write_as_llama_cpp(model, path, scaling):
    """With the keys that llama.cpp's converter gives to a Qwen3's settings."""
    config, writer = model.reference.config, gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(YARN["factor"])
    writer.add_rope_scaling_orig_ctx_len(YARN[ORIGINAL])
    if "truncate" in scaling:
        writer.add_bool("qwen3.rope.scaling.yarn_truncate", scaling["truncate"])
    if "extrapolation_factor" in scaling:
        writer.add_rope_scaling_yarn_ext_factor(scaling["extrapolation_factor"])
    if value := scaling.get("attention_factor") or scaling.get("attn_factor"):
        writer.add_rope_scaling_yarn_attn_factor(value)
    for name, values in gguf_tensors(model.reference, gguf.MODEL_ARCH.QWEN3).items():
        writer.add_tensor(name, values)
    finish(writer)
    return path


@pytest.mark.parametrize(("stated", "meant"), YARNS.values(), ids=YARNS)
def test_yarn_is_the_same_from_a_folder_and_its_gguf(tmp_path, stated, meant):
    model = qwen3_with_yarn(tmp_path / "m", stated, meant)
    path = write_as_llama_cpp(model, tmp_path / "theirs.gguf", stated)
    assert relative_error(logits_of(path, tokenizer=model.folder), model.logits) < 1e-4
    assert relative_error(logits_of(model.folder), model.logits) < 1e-4


def test_a_multiplier_survives_conversion_for_both_engines(tmp_path, llama_cpp):
    model = qwen3_with_yarn(tmp_path / "m", *YARNS["DeepSeek-R1-0528-Qwen3-8B"])
    assert treadle.describe(model.gguf()).config.rope.magnitude == pytest.approx(1, rel=1e-12)
    check_conversion(model)
    check_peer(model)


def test_our_own_file_keeps_a_whole_magnitude_below_one(tmp_path):
    check_conversion(qwen3_with_yarn(tmp_path / "m", *[{"attention_factor": 0.9}] * 2))


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_dual_chunk_attention_runs_as_far_as_it_is_plain(tmp_path, family):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes = experts if family == "qwen3_moe" else {}
    model = tiny_model(tmp_path / "m", family, num_key_value_heads=2, **sizes)
    published = {"chunk_size": 262144, "local_size": 8192, ORIGINAL: 262144}
    for chunks, context in [
        (published, 262144),
        (published | {ORIGINAL: 1000}, 1000),
        ({"chunk_size": 100, "local_size": 60}, 80),
    ]:
        edit_config(
            model.folder, dual_chunk_attention_config=chunks, max_position_embeddings=1_010_000
        )
        assert treadle.describe(model.folder).config.context == context
    assert relative_error(logits_of(model.folder), model.logits) < 1e-4
    with pytest.raises(InputError, match="context=81 exceeds the 80 positions"):
        treadle.load(model.folder, context=81)
    check_refused(
        model.folder, "local_size", dual_chunk_attention_config=published | {"chunk_size": 8}
    )


class ScaledActivation(torch.nn.Module):
    def __init__(self, act, scales):
        super().__init__()
        self.act, self.scales = act, torch.nn.Parameter(scales, requires_grad=False)

    def forward(self, x):
        return self.act(x) / self.scales


def with_activation_scales(folder, family, spread):
    """As AutoAWQ leaves a model before it rounds the weights: the same function, by other terms."""
    sizes = {"intermediate_size": ..., "ffn_hidden_size": 256} if family == "falcon" else {}
    model = tiny_model(folder, family, **QUANTIZABLE | sizes)
    assert model.logits is not None  # of the original
    generator, changed = torch.Generator().manual_seed(0), {}
    for name, mlp in list(model.reference.named_modules()):
        if name.endswith(".mlp"):
            scales = (spread * torch.randn(256, generator=generator)).exp()
            mlp.act = ScaledActivation(mlp.act, scales)
            mlp.dense_4h_to_h.weight.data *= scales
            changed[f"{name}.act.scales"] = scales
            changed[f"{name}.dense_4h_to_h.weight"] = mlp.dense_4h_to_h.weight.data
    edit_tensors(folder, lambda tensors: tensors | changed)
    return model


@pytest.mark.parametrize(("family", "spread"), [("gpt_neox", 0.7), ("falcon", 0.7), ("falcon", 0)])
def test_autoawqs_activation_scales(tmp_path, family, spread):
    model, packed = with_activation_scales(tmp_path / "m", family, spread), tmp_path / "awq"
    linears = ("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h")
    model.reference.load_state_dict(pack_awq(model.folder, packed, 64, also=linears), strict=False)
    expected, logits = reference_logits(model.reference, IDS), logits_of(packed)
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.05  # int8 activations
    assert relative_error(logits_of(packed, backend="torch"), expected) < 1e-4
    for options in ({"mmap": True}, {"max_batch_tokens": 7}):
        np.testing.assert_array_equal(logits_of(packed, **options), logits)
    stored = sum(w.nbytes for w in load_file(packed / "model.safetensors").values())
    assert treadle.describe(packed).weight_bytes < 1.1 * stored  # nothing is expanded


@pytest.mark.extended
def test_activation_scales_before_a_float_matrix_convert(tmp_path, llama_cpp):
    model = with_activation_scales(tmp_path / "m", "gpt_neox", 0.7)
    check_logits(model.folder, model.logits)
    check_conversion(model)
    check_peer(model)


@pytest.mark.parametrize(
    ("scales", "message"), [(torch.zeros(256), "positive numbers"), (torch.ones(7), "not use")]
)
def test_bad_activation_scales(tmp_path, scales, message):
    model = with_activation_scales(tmp_path / "m", "gpt_neox", 0)
    edit_tensors(model.folder, lambda old: old | {"gpt_neox.layers.1.mlp.act.scales": scales})
    with pytest.raises(ModelError, match=message):
        treadle.load(model.folder)
