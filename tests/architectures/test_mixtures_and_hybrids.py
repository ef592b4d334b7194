"""Families with experts, windows or recurrent layers, against Transformers and llama.cpp."""

import copy
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import treadle
from tests.support import families
from tests.support.experts import check_as_near_as_peer, edit_gguf, typical_error
from tests.support.families import edit_config, edit_tensors, logits_of
from tests.support.peer_converter import peer_convert
from tests.support.references import relative_error

ORIGINAL = "original_max_position_embeddings"
# llama.cpp's converter pads some vocabularies to a multiple of 8, but not their embeddings.
COMMON = {"num_key_value_heads": 2, "vocab_size": 304}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 1.7}
MULTIPLIERS |= {"attention_multiplier": 0.1, "tie_word_embeddings": True}
ROUTED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
ROUTED |= {"routed_scaling_factor": 1.8}
GRANITE_EXPERTS = MULTIPLIERS | {"num_local_experts": 5, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 16.0, ORIGINAL: 32}
SLIDING_FIRST = {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"]}
CONVOLVING = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
GRANITE_4 = MULTIPLIERS | {"shared_intermediate_size": 77, "num_local_experts": 0}
GRANITE_4 |= {"num_experts_per_tok": 0, "mamba_n_heads": 12, "mamba_d_state": 14}
GRANITE_MAMBA = {"layer_types": ["linear_attention", "full_attention"], "mamba_chunk_size": 16}
NEMOTRON = {"num_hidden_layers": ..., "head_dim": 22, "chunk_size": 16, "ssm_state_size": 14}
NEMOTRON |= {"mamba_num_heads": 16, "mamba_head_dim": 12, "n_groups": 2}
GPT_OSS = {"head_dim": 24, "sliding_window": 19, "num_local_experts": 5, "num_experts_per_tok": 2}

# A name starts with the `model_type`.
VARIANTS = {
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 24,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 12,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 19,
        "shared_expert_intermediate_size": 23,
    },
    "glm4_moe": ROUTED
    | {"head_dim": 24, "use_qk_norm": True, "attention_bias": True, "n_group": 3, "topk_group": 2},
    "glm4_moe_lite": ROUTED
    | {"num_key_value_heads": 6, "kv_lora_rank": 22, "q_lora_rank": 26, "v_head_dim": 18}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 14},
    "granitemoe": GRANITE_EXPERTS,
    "olmo3": SLIDING_FIRST
    | {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default"}}},
    "gpt_oss": GPT_OSS | {"rope_parameters": YARN | {"truncate": True}},
    "ministral3": {
        "head_dim": 22,
        "rope_parameters": YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
        | {"rope_theta": 1e4, "max_position_embeddings": 512},
    },
    "lfm2": CONVOLVING | {"block_multiple_of": 7},
    "lfm2_moe": CONVOLVING
    | {"num_dense_layers": 1, "num_experts": 5, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 19},
    "granitemoehybrid": GRANITE_4
    | GRANITE_MAMBA
    | GRANITE_EXPERTS
    | {"intermediate_size": 19, "position_embedding_type": "nope"},
    "granitemoehybrid without Mamba": GRANITE_4
    | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M-*M"},
    "nemotron_h with experts": NEMOTRON
    | ROUTED
    | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 26}
    | {"moe_shared_expert_intermediate_size": 23},
}
# Settings that llama.cpp lacks. With them, it must refuse our file.
BEYOND_LLAMA_CPP = {
    "gpt_oss with other clamps": GPT_OSS
    | {"rope_parameters": YARN | {"truncate": False}, "swiglu_limit": 1.5, "swiglu_alpha": 1.2},
    "lfm2 with biases": CONVOLVING | {"conv_bias": True, "block_auto_adjust_ff_dim": False},
    "granitemoehybrid with limited steps": GRANITE_4
    | GRANITE_MAMBA
    | {"time_step_limit": (0.4, 1.1), "mamba_n_groups": 3, "position_embedding_type": "rope"}
    | {"mamba_conv_bias": False, "mamba_proj_bias": True},
}
RECURRENT = ["qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h with experts"]
NEMOTRON_AS_PUBLISHED = {"layers_block_type": ..., "num_hidden_layers": 4, "time_step_limit": ...}
# What the published config.json has in the place of what Transformers now writes.
PUBLISHED = {
    "qwen3_next": {"layer_types": ..., "full_attention_interval": 2, "rope_parameters": ...}
    | {"rope_theta": 10_000, "rope_scaling": None, "use_sliding_window": False},
    "glm4_moe": {"rope_parameters": ..., "rope_theta": 10_000, "partial_rotary_factor": 0.5}
    | {"num_mtp_layers": ..., "num_nextn_predict_layers": 0},
    "glm4_moe_lite": {"mlp_layer_types": ..., "first_k_dense_replace": 1, "rope_interleave": ...}
    | {"topk_method": "noaux_tc", "partial_rotary_factor": 1.0},
    "olmo3": {"rope_parameters": ..., "rope_theta": 500_000}
    | {"rope_scaling": YARN | {"attention_factor": 1.2772588722239782, "beta_fast": 32}},
    "gpt_oss": {"rope_parameters": ..., "rope_theta": 150_000, "swiglu_alpha": ...}
    | {"rope_scaling": YARN | {"truncate": True}},
    "lfm2": {"block_ff_dim": 77, "intermediate_size": ..., "tie_word_embeddings": ...}
    | {"rope_parameters": ..., "rope_theta": 1e6, "tie_embedding": True},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "time_step_limit": ...},
    "granitemoehybrid without Mamba": {"layer_types": ["attention"] * 2},
    "nemotron_h": NEMOTRON_AS_PUBLISHED
    | {"hybrid_override_pattern": "M-*M", "head_dim": ..., "attention_head_dim": 22}
    | {"n_routed_experts": ..., "num_experts_per_tok": ...},
    "nemotron_h with experts": NEMOTRON_AS_PUBLISHED | {"hybrid_override_pattern": "ME*E"},
}


def build(folder, variant, **changes):
    settings = COMMON | copy.deepcopy((VARIANTS | BEYOND_LLAMA_CPP)[variant]) | changes
    reference = families.tiny_model(folder, variant.split()[0], **settings).reference
    generator = torch.Generator().manual_seed(1)
    for name, tensor in reference.state_dict().items():
        if name.endswith(("e_score_correction_bias", "expert_bias")):  # buffers, and so still zero
            tensor += 0.2 * torch.randn(tensor.shape, generator=generator)
        elif name.endswith("A_log"):  # a state then lasts for tens of tokens
            tensor -= 3
        elif variant.startswith("gpt_oss") and name.endswith("gate_up_proj"):  # to reach the clamps
            tensor *= 3
    return families.save_model(folder, reference)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda variant: build(tmp_path_factory.mktemp("family") / "model", variant))


@pytest.fixture(scope="module")
def published(model_of, tmp_path_factory):
    def copied(variant):
        folder = shutil.copytree(model_of(variant).folder, tmp_path_factory.mktemp("as") / "model")
        edit_config(folder, **PUBLISHED.get(variant, {}))
        return folder

    return copied


@pytest.fixture(scope="module")
def peer_files(published):
    return dict(zip(VARIANTS, peer_convert([published(name) for name in VARIANTS]), strict=True))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_from_either_format(model_of, variant):
    model = model_of(variant)
    families.check_logits(model.folder, model.logits)
    families.check_conversion(model)


@pytest.mark.parametrize("variant", BEYOND_LLAMA_CPP)
def test_settings_that_llama_cpp_lacks_work_and_make_it_refuse(llama_cpp, model_of, variant):
    model = model_of(variant)
    for source in (model.folder, model.gguf()):
        assert relative_error(logits_of(source), model.logits) < 1e-4
    families.check_peer_refuses(model)


@pytest.mark.parametrize("variant", PUBLISHED)
def test_the_published_spelling_of_a_config(model_of, published, variant):
    assert relative_error(logits_of(published(variant)), model_of(variant).logits) < 1e-4


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_gives_transformers_logits_from_our_file(llama_cpp, model_of, variant):
    families.check_peer(model_of(variant))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_from_llama_cpps_converter(peer_files, model_of, variant):
    assert relative_error(logits_of(peer_files[variant]), model_of(variant).logits) < 1e-4


@pytest.mark.extended
@pytest.mark.parametrize("variant", VARIANTS)
def test_results_are_exact(model_of, variant):
    families.check_exactness(model_of(variant).folder)


@pytest.mark.parametrize("variant", RECURRENT)
def test_reusing_a_state_keeps_the_bits(model_of, variant, tmp_path):
    families.check_reuse(model_of(variant).folder, tmp_path / "saved.session")


@pytest.mark.parametrize("variant", [*RECURRENT, "gpt_oss", "olmo3", "ministral3"])
def test_preemption_keeps_the_bits(model_of, variant):
    families.check_preemption(model_of(variant).folder)


@pytest.mark.parametrize("variant", VARIANTS | BEYOND_LLAMA_CPP)
def test_a_registration_like_the_family_loses_nothing_in_gguf(model_of, variant, tmp_path):
    families.check_registration(model_of(variant), tmp_path / "model.gguf")


@pytest.mark.parametrize("variant", ["lfm2", "granitemoehybrid", "gpt_oss"])
def test_a_quantised_file_runs_in_both_engines(llama_cpp, tmp_path, variant):
    model = build(tmp_path / "model", variant, **families.QUANTIZABLE)
    check_as_near_as_peer(model.gguf("q8_0"), model.logits)


@pytest.mark.parametrize(
    ("variant", "stored", "ours"),
    [
        ("glm4_moe", "e_score_correction_bias", "choice_bias"),
        ("nemotron_h with experts", "e_score_correction_bias", "choice_bias"),
        ("lfm2_moe", "expert_bias", "choice_bias"),
        ("nemotron_h", "conv1d.bias", "convolution.bias"),
        ("gpt_oss", "down_proj_bias", "down.bias"),
    ],
)
def test_a_missing_bias_is_refused(published, variant, stored, ours):
    folder = published(variant)
    edit_tensors(folder, lambda tensors: {n: w for n, w in tensors.items() if stored not in n})
    families.check_refused(folder, f"no tensor for .*{ours}")


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """gpt-oss with random blocks for experts, and the reference as Transformers decodes those."""
    folder = tmp_path_factory.mktemp("mxfp4") / "model"
    model = build(folder, "gpt_oss", hidden_size=96, intermediate_size=64)
    generator = torch.Generator().manual_seed(2)

    def packed(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape, options = (experts, outputs, inputs // 32), {"dtype": torch.uint8}
            blocks = torch.randint(256, (*shape, 16), generator=generator, **options)
            scales = torch.randint(120, 123, shape, generator=generator, **options)
            decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            model.reference.get_parameter(name).copy_(decoded)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        return tensors

    edit_tensors(folder, packed)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return model


def test_mxfp4_stays_as_it_is_published_in_memory_and_in_gguf(llama_cpp, mxfp4):
    logits = logits_of(mxfp4.folder)
    assert typical_error(logits, mxfp4.logits) < 0.02  # int8 activations
    np.testing.assert_array_equal(logits_of(mxfp4.folder, mmap=True), logits)
    np.testing.assert_array_equal(logits_of(mxfp4.gguf()), logits)
    assert typical_error(logits_of(mxfp4.folder, backend="torch"), mxfp4.logits) < 0.02
    for source in (mxfp4.folder, mxfp4.gguf("q8_0")):
        assert treadle.describe(source).config.weight_types["MXFP4"] == 2 * 5 * 3 * 64 * 3 * 17
    check_as_near_as_peer(mxfp4.gguf("q8_0"), mxfp4.logits)


def test_mxfp4_from_llama_cpps_converter(mxfp4):
    [path] = peer_convert([mxfp4.folder])
    np.testing.assert_array_equal(logits_of(path), logits_of(mxfp4.folder))


@pytest.mark.parametrize(
    ("scales", "message"),
    [(None, "has no tensor .*down_proj_scales"), (torch.ones(5, 96, 3), "MXFP4 calls for U8")],
)
def test_mxfp4_blocks_need_their_scales(mxfp4, tmp_path, scales, message):
    def change(tensors):
        tensors["model.layers.1.mlp.experts.down_proj_scales"] = scales
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    edit_tensors(folder := shutil.copytree(mxfp4.folder, tmp_path / "model"), change)
    families.check_refused(folder, message)


def test_gpt_oss_has_yarns_unrounded_ramp_unless_its_file_says_otherwise(model_of, tmp_path):
    unrounded = logits_of(model_of("gpt_oss").folder, rope_scaling=YARN | {"truncate": False})
    keys = {"rope.scaling.yarn_truncate": None, "treadle.rope_scaling": None}
    path = edit_gguf(model_of("gpt_oss").gguf(), tmp_path / "model.gguf", keys=keys)
    assert relative_error(logits_of(path), unrounded) < 1e-4
    assert relative_error(unrounded, model_of("gpt_oss").logits) > 1e-3


@pytest.mark.parametrize("variant", ["glm4_moe", "glm4_moe_lite"])
def test_glms_prediction_layer_is_skipped(model_of, published, variant, tmp_path):
    def with_predictor(layers, own):
        def change(tensors):
            last = {name: tensors[name] for name in tensors if name.startswith(f"{layers}.1.")}
            last[f"{layers}.1.{own}.weight"] = next(iter(last.values()))
            third = {n.replace(".1.", ".2.", 1): copy.deepcopy(w) for n, w in last.items()}
            return tensors | third

        return change

    model, folder = model_of(variant), published(variant)
    edit_tensors(folder, with_predictor("model.layers", "eh_proj"))
    edit_config(folder, num_nextn_predict_layers=1)
    keys = {"block_count": 3, "nextn_predict_layers": 1}
    path = edit_gguf(
        model.gguf(), tmp_path / "m.gguf", with_predictor("blk", "nextn.eh_proj"), keys
    )
    for source in (folder, path):
        assert relative_error(logits_of(source), model.logits) < 1e-4


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("qwen3_next", {"mlp_only_layers": [0]}, "mlp_only_layers = 0"),
        ("glm4_moe", {"use_qk_norm": False}, "does not use: .*_norm"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "hash"]}, "mlp_layer_types = 'hash'"),
        ("granitemoe", {"num_local_experts": 0}, "num_local_experts .* is 0"),
        ("gpt_oss", {"attention_bias": False}, "has the tensor .*q_proj.bias"),
        ("ministral3", {"rope_parameters": None}, "rope_parameters .* is missing"),
        ("lfm2", {"layer_types": ["conv"] * 3}, "at least one layer has attention"),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [0]}, "no tensor for layers.0.query"),
        ("lfm2_moe", {"use_expert_bias": False}, "use_expert_bias .* has expert_bias"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "type = 'alibi'"),
        ("granitemoehybrid", {"mamba_n_groups": 5}, "a divisor of the 12 Mamba heads"),
        ("granitemoehybrid", {"time_step_limit": [2, 1]}, "time_step_limit .* the least"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act = 'gelu'"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M?*"}, "made of"),
        ("nemotron_h", {"layers_block_type": ["mamba", "attention", "mlp", "moe"]}, "both MLPs"),
        ("granitemoe", {"model_type": "jamba"}, "'jamba'.* granitemoe, .*register_architecture"),
    ],
)
def test_a_setting_is_obeyed_or_refused(model_of, variant, changes, message):
    families.check_refused(model_of(variant).folder, message, **changes)
