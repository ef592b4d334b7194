"""Families with experts, windows or recurrent layers, against Transformers and llama.cpp."""

import copy
import shutil
from functools import cache

import pytest
import torch

from tests.support import families
from tests.support.experts import edit_gguf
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
}
RECURRENT = ["qwen3_next"]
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
}


def build(folder, variant, **changes):
    settings = COMMON | copy.deepcopy(VARIANTS[variant]) | changes
    reference = families.tiny_model(folder, variant.split()[0], **settings).reference
    generator = torch.Generator().manual_seed(1)
    for name, tensor in reference.state_dict().items():
        if name.endswith(("e_score_correction_bias", "expert_bias")):  # buffers, and so still zero
            tensor += 0.2 * torch.randn(tensor.shape, generator=generator)
        elif name.endswith("A_log"):  # a state then lasts for tens of tokens
            tensor -= 3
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
        ("granitemoe", {"model_type": "jamba"}, "'jamba'.* granitemoe, .*register_architecture"),
    ],
)
def test_a_setting_is_obeyed_or_refused(model_of, variant, changes, message):
    families.check_refused(model_of(variant).folder, message, **changes)
