import gguf
import numpy as np
import pytest
import torch

import treadle
from tests.support import families
from tests.support.experts import check_as_near_as_peer, check_awq, edit_gguf, store_fused
from tests.support.families import IDS, logits_of
from tests.support.peer import mean_kl, peer_logits, peer_retype
from tests.support.references import reference_logits, relative_error

SETTINGS = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "q_lora_rank": 41,
    "kv_lora_rank": 38,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 10,
    "v_head_dim": 19,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
    "n_group": 4,
    "topk_group": 2,
}
QUANTIZABLE = families.QUANTIZABLE | {
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "moe_intermediate_size"), 64),
    **dict.fromkeys(("qk_nope_head_dim", "v_head_dim"), 32),
    "qk_rope_head_dim": 16,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
V2_YARN = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
FOR_LLAMA_CPP = {
    "V2": (2, {"routed_scaling_factor": 1.7}),
    "V2-Lite": (2, {"q_lora_rank": None, "rope_parameters": V2_YARN}),
    "V2, no dense layer": (2, {"first_k_dense_replace": 0, "tie_word_embeddings": True}),
    "V3": (3, {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "V3, one group, raw weights": (3, {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    "V3, every group": (3, {"topk_group": 4, "n_shared_experts": 1}),
    "V3, halves": (3, {"rope_interleave": False}),
    "V3, halves of plain queries": (3, {"rope_interleave": False, "q_lora_rank": None}),
    "unequal mscales": (3, {"rope_parameters": YARN | {"mscale": 1.3, "mscale_all_dim": 0.6}}),
    "no mscales": (3, {"rope_parameters": YARN}),
    "attention factor": (2, {"rope_parameters": YARN | {"attention_factor": 1.0}}),
}
VARIANTS = FOR_LLAMA_CPP | {
    "V2, groups": (2, {"topk_method": "group_limited_greedy"}),
    "biases": (3, {"attention_bias": True, "rope_interleave": False}),
    "large epsilon": (2, {"rms_norm_eps": 0.01}),
    "linear scaling": (2, {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
}


def deepseek(tmp_path, version, settings=None):
    folder, kind = tmp_path / "model", f"deepseek_v{version}"
    reference = families.tiny_model(folder, kind, **SETTINGS | (settings or {})).reference
    generator = torch.Generator().manual_seed(0)
    for name, buffer in reference.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2, generator=generator)
    return families.save_model(folder, reference)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_from_either_format(tmp_path, variant):
    model = deepseek(tmp_path, *VARIANTS[variant])
    # These change only numbers that the other variants also pass to both back ends.
    if variant in ("no mscales", "attention factor", "linear scaling", "large epsilon"):
        assert families.relative_error(families.logits_of(model.folder), model.logits) < 1e-4
    else:
        families.check_logits(model.folder, model.logits)
    families.check_conversion(model)


@pytest.mark.parametrize("variant", FOR_LLAMA_CPP)
def test_llama_cpp_runs_our_file(llama_cpp, tmp_path, variant):
    model = deepseek(tmp_path, *VARIANTS[variant])
    families.check_peer(model)
    assert not families.warns_of_llama_cpp(model)


def test_llama_cpp_ranks_v2s_groups_as_v3s(llama_cpp, tmp_path):
    """That is, by their best two scores, where Transformers takes the best alone."""

    def by_best_two(router, inputs, outputs):
        scores = outputs[0].softmax(-1).unflatten(1, (4, 3))
        losers = scores.topk(2).values.sum(-1).topk(2, largest=False).indices
        scores[torch.arange(len(scores))[:, None], losers] = 0
        return outputs[0], *scores.flatten(1).topk(3)

    model = deepseek(tmp_path, *VARIANTS["V2, groups"])
    families.check_peer_refuses(model)
    theirs = peer_logits(model.gguf(allow_differences=True), IDS, "f32")
    assert mean_kl(model.logits, theirs) > 1e-4
    assert families.warns_of_llama_cpp(model)
    for layer in model.reference.model.layers[1:]:
        layer.mlp.gate.register_forward_hook(by_best_two)
    assert mean_kl(reference_logits(model.reference, IDS), theirs) < 1e-4


@pytest.mark.parametrize("version", [2, 3])
def test_a_quantised_file_runs_in_both(llama_cpp, tmp_path, version):
    model = deepseek(tmp_path, version, QUANTIZABLE)
    path = model.gguf("q8_0")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert {types[f"blk.1.{name}.weight"] for name in ("attn_k_b", "ffn_up_exps")} == {"Q8_0"}
    check_as_near_as_peer(path, model.logits)


def test_results_are_exact(tmp_path):
    families.check_exactness(deepseek(tmp_path, *VARIANTS["V3"]).folder)
    families.check_exactness(deepseek(tmp_path / "v2", 2, QUANTIZABLE).gguf("q4_k_m"))


def test_awq(tmp_path):
    check_awq(deepseek(tmp_path, 2, QUANTIZABLE), tmp_path / "awq")


def test_the_cache_holds_only_the_latent(tmp_path):
    model = deepseek(tmp_path, 3, QUANTIZABLE)
    features = 3 * (64 + 16)  # in each layer: the latent, and the one key that rotates
    for source in (model.folder, model.gguf()):
        assert treadle.describe(source, context=512, kv_type="f32").kv_bytes == 512 * features * 4
        assert treadle.describe(source, context=512).kv_bytes == 512 * features * 2


def test_routing_ties_go_to_the_lower_index(tmp_path):
    """With a router of zeros every choice is a tie, so only experts 0 to 2 may matter."""
    model = deepseek(tmp_path, 3)

    def logits_without(*parts):
        families.edit_tensors(
            model.folder, lambda t: {k: v * all(p not in k for p in parts) for k, v in t.items()}
        )
        return logits_of(model.folder)

    tied = logits_without(".mlp.gate.")
    np.testing.assert_array_equal(logits_without(*(f"experts.{n}." for n in range(3, 12))), tied)
    assert relative_error(logits_without("experts.2."), tied) > 0.01


def test_fused_experts(tmp_path):
    model = deepseek(tmp_path, 3)
    store_fused(model)
    families.check_logits(model.folder, model.logits)


def test_the_published_config_and_its_prediction_layer(tmp_path):
    def add_layer(tensors):
        extras = {
            f"model.layers.3.{n}.weight": torch.ones(5) for n in ("enorm", "shared_head.norm")
        }
        last = {k: v.clone() for k, v in tensors.items() if k.startswith("model.layers.2.")}
        return tensors | extras | {k.replace("layers.2", "layers.3"): v for k, v in last.items()}

    model = deepseek(tmp_path, *VARIANTS["V3"])
    stored = treadle.describe(model.folder).config.weight_types
    families.edit_tensors(model.folder, add_layer)
    scaling = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64}
    families.edit_config(
        model.folder,
        **dict.fromkeys(("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim"), ...),
        rope_theta=10000,
        rope_scaling=scaling | {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1},
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_layer_freq=1,
        num_nextn_predict_layers=1,
    )
    families.check_logits(model.folder, model.logits)
    assert treadle.describe(model.folder).config.weight_types == stored
    families.check_refused(model.folder, r"not use: model\.layers\.3", num_nextn_predict_layers=0)


def test_a_gguf_with_a_prediction_layer(tmp_path):
    def add_layer(tensors):
        last = {k.replace("blk.2", "blk.3"): v for k, v in tensors.items() if "blk.2" in k}
        return tensors | last | {"blk.3.nextn.enorm.weight": np.ones(120, np.float32)}

    model, keys = deepseek(tmp_path, 3), {"block_count": 4, "nextn_predict_layers": 1}
    path = edit_gguf(model.gguf(), tmp_path / "drafting.gguf", add_layer, keys)
    assert treadle.describe(path).config.architecture == "deepseek_v3"
    families.check_logits(path, model.logits)


def test_an_early_gguf_has_one_matrix_for_keys_and_values(llama_cpp, tmp_path):
    def unsplit(tensors):
        for n, layer in enumerate(model.reference.model.layers):
            del tensors[f"blk.{n}.attn_k_b.weight"], tensors[f"blk.{n}.attn_v_b.weight"]
            tensors[f"blk.{n}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.numpy()
        return tensors

    model = deepseek(tmp_path, 2, QUANTIZABLE | VARIANTS["V2-Lite"][1])
    keys = {
        **dict.fromkeys(("attention.key_length_mla", "attention.value_length_mla")),
        **dict.fromkeys(("expert_gating_func", "expert_weights_norm", "rope.scaling.attn_factor")),
        "attention.key_length": 48,
        "attention.value_length": 32,
        "attention.head_count_kv": 6,
        "expert_shared_feed_forward_length": None,
        "rope.scaling.yarn_log_multiplier": 0.0707,
    }
    path = edit_gguf(model.gguf(), tmp_path / "early.gguf", unsplit, keys)
    assert mean_kl(model.logits, peer_logits(path, IDS, "f32")) < 1e-4
    families.check_logits(path, model.logits)

    path = peer_retype(path, tmp_path / "quantised.gguf", "Q8_0")
    check_as_near_as_peer(path, model.logits)
    np.testing.assert_array_equal(logits_of(path, mmap=True), logits_of(path))


def test_rope_scaling_at_load_replaces_the_scale_of_the_scores_too(tmp_path):
    model, expected = (
        deepseek(tmp_path, *VARIANTS["V3"]),
        deepseek(tmp_path / "other", 3, {"rope_parameters": V2_YARN}).logits,
    )
    for source in (model.folder, model.gguf()):
        assert relative_error(logits_of(source, rope_scaling=V2_YARN), expected) < 1e-4


@pytest.mark.parametrize(
    ("version", "refusals"),
    [
        (
            2,
            [
                ("norm_topk_prob = True", {"norm_topk_prob": True}),
                ("scoring_func = 'sigmoid'", {"scoring_func": "sigmoid"}),
                ("topk_method = 'noaux_tc'", {"topk_method": "noaux_tc"}),
                ("rope_interleave = False", {"rope_interleave": False}),
                ("mlp_bias = True", {"mlp_bias": True}),
                ("n_group .* missing", {"topk_method": "group_limited_greedy", "n_group": None}),
            ],
        ),
        (
            3,
            [
                ("scoring_func = 'softmax'", {"scoring_func": "softmax"}),
                ("moe_layer_freq = 2", {"moe_layer_freq": 2}),
                ("index_topk = 2048", {"index_topk": 2048}),
                ("partial_rotary_factor = 0.4", {"partial_rotary_factor": 0.4}),
                ("'hqq' is not supported", {"quantization_config": {"quant_method": "hqq"}}),
                ("n_group .* is 5, .* 12 experts", {"n_group": 5}),
                ("n_group .* is 12, .* 2 or more", {"n_group": 12}),
                ("topk_group .* is 5, .* at most 4", {"topk_group": 5}),
                ("topk_group .* groups of 2 to choose 3", {"n_group": 6, "topk_group": 1}),
                (r"kv_b_proj.weight has shape \[198, 38\]", {"v_head_dim": 20}),
                ("kv_lora_rank .* missing", {"kv_lora_rank": ...}),
                (r"no tensor for layers\.0\.query\b", {"q_lora_rank": None}),
            ],
        ),
    ],
)
def test_settings_that_we_do_not_implement_are_refused(tmp_path, version, refusals):
    folder = deepseek(tmp_path, version).folder
    for message, changes in refusals:
        families.check_refused(folder, message, **changes)
