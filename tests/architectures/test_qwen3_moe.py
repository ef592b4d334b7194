import gguf
import numpy as np
import pytest

import treadle
from tests.support import families
from tests.support.experts import check_awq, edit_gguf, store_fused
from tests.support.families import IDS, logits_of
from tests.support.peer import peer_logits

SETTINGS = {
    "num_key_value_heads": 2,
    "head_dim": 22,
    "num_experts": 19,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 45,
    "norm_topk_prob": True,
}
QUANTIZABLE = families.QUANTIZABLE | {"head_dim": 32, "moe_intermediate_size": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
FOR_LLAMA_CPP = {
    "plain": {},
    "YaRN, tied head": {"rope_parameters": YARN, "tie_word_embeddings": True},
}
VARIANTS = FOR_LLAMA_CPP | {
    "raw weights": {"norm_topk_prob": False},
    "dense layers": {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "window and biases": {"use_sliding_window": True, "sliding_window": 19, "attention_bias": True},
}


def qwen(tmp_path, **settings):
    return families.tiny_model(tmp_path / "model", "qwen3_moe", **SETTINGS | settings)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_from_either_format(tmp_path, variant):
    model = qwen(tmp_path, **VARIANTS[variant])
    families.check_logits(model.folder, model.logits)
    families.check_conversion(model)


@pytest.mark.parametrize("variant", FOR_LLAMA_CPP)
def test_llama_cpp_runs_our_file(llama_cpp, tmp_path, variant):
    families.check_peer(qwen(tmp_path, **VARIANTS[variant]))


def test_llama_cpp_always_normalises_and_has_no_window(llama_cpp, tmp_path):
    model = qwen(tmp_path, norm_topk_prob=False, use_sliding_window=True, sliding_window=19)
    model.logits = qwen(tmp_path / "plain").logits
    families.check_peer_refuses(model)
    families.check_peer(model, allow_differences=True)


@pytest.mark.parametrize("normalize", [True, False])
def test_converting_warns_that_llama_cpp_normalises(tmp_path, normalize):
    assert families.warns_of_llama_cpp(qwen(tmp_path, norm_topk_prob=normalize)) != normalize


def test_llama_cpp_has_no_dense_layers(llama_cpp, tmp_path):
    with pytest.raises(ValueError, match="Failed to load"):
        peer_logits(qwen(tmp_path, mlp_only_layers=[0]).gguf(), IDS)


def test_a_quantised_file_runs_in_both_and_keeps_its_routers(llama_cpp, tmp_path):
    model = qwen(tmp_path, **QUANTIZABLE)
    families.check_quantized(model)
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(model.gguf("q8_0")).tensors}
    assert types["blk.1.ffn_gate_inp.weight"] == "F32"
    assert types["blk.1.ffn_down_exps.weight"] == "Q8_0"


def test_yarn_in_the_config_lengthens_the_context(tmp_path):
    model = qwen(tmp_path, rope_parameters=dict(YARN), max_position_embeddings=128)
    assert treadle.describe(model.folder).config.context == 512


def test_results_are_exact(tmp_path):
    families.check_exactness(qwen(tmp_path).folder)


@pytest.mark.parametrize("group_size", [16, 32])
def test_awq(tmp_path, group_size):
    check_awq(qwen(tmp_path, **QUANTIZABLE), tmp_path / "awq", group_size)


def test_the_published_spelling_of_the_config(tmp_path):
    model = qwen(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    families.edit_config(
        model.folder,
        num_local_experts=...,
        num_experts=19,
        rope_parameters=...,
        rope_theta=1e6,
        rope_scaling=None,
        sliding_window=19,
        max_window_layers=1,
    )
    families.check_logits(model.folder, model.logits)


def test_gate_and_up_may_be_fused_in_either_format(tmp_path):
    def fuse(tensors):
        for name in [name for name in tensors if "ffn_gate_exps" in name]:
            parts = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
            tensors[name.replace("gate", "gate_up")] = np.concatenate(parts, axis=1)
        return tensors

    model = qwen(tmp_path)
    expected = logits_of(model.folder)
    store_fused(model)
    path = edit_gguf(model.gguf(), tmp_path / "fused.gguf", fuse, {"expert_weights_norm": None})
    for source in (model.folder, path):
        np.testing.assert_array_equal(logits_of(source), expected)


def test_settings_that_do_not_fit_are_refused(tmp_path):
    model = qwen(tmp_path)
    folder = model.folder
    families.check_refused(folder, "mlp_only_layers .* a list of layer", mlp_only_layers="0")
    families.check_refused(folder, r"no tensor for layers\.1\.gate", mlp_only_layers=[1])
    families.check_refused(folder, "decoder_sparse_step .* is 0", decoder_sparse_step=0)
    families.check_refused(folder, "norm_topk_prob .* true or false", norm_topk_prob="yes")
    with pytest.raises(treadle.ModelError, match="expert_gating_func = 3"):
        treadle.load(edit_gguf(model.gguf(), tmp_path / "a.gguf", keys={"expert_gating_func": 3}))

    store_fused(model)
    families.check_refused(folder, r"gate_up_proj has shape \[90, 120\]", moe_intermediate_size=44)
    stack, single = "model.layers.0.mlp.experts.down_proj", "model.layers.0.mlp.experts.0.down_proj"
    families.edit_tensors(folder, lambda t: t | {f"{single}.weight": t[stack][0].clone()})
    families.check_refused(folder, r"both hold layers\.0\.experts\.0\.down")
