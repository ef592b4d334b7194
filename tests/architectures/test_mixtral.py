import numpy as np
import pytest

import treadle
from tests.support import families
from tests.support.experts import check_as_near_as_peer, edit_gguf, store_fused
from tests.support.families import logits_of

SETTINGS = {"num_key_value_heads": 2, "num_local_experts": 5, "num_experts_per_tok": 2}
VARIANTS = {
    "plain": {},
    "one expert a token": {"num_experts_per_tok": 1, "head_dim": 22},
    "every expert, tied head": {"num_experts_per_tok": 5, "tie_word_embeddings": True},
    "window": {"sliding_window": 19},
}


def mixtral(tmp_path, **settings):
    return families.tiny_model(tmp_path / "model", "mixtral", **SETTINGS | settings)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_from_either_format(tmp_path, variant):
    model = mixtral(tmp_path, **VARIANTS[variant])
    families.check_logits(model.folder, model.logits)
    families.check_conversion(model)


@pytest.mark.parametrize("variant", ["plain", "one expert a token", "every expert, tied head"])
def test_llama_cpp_runs_our_file(llama_cpp, tmp_path, variant):
    families.check_peer(mixtral(tmp_path, **VARIANTS[variant]))


def test_llama_cpp_ignores_the_window(llama_cpp, tmp_path):
    model = mixtral(tmp_path, sliding_window=19)
    model.logits = mixtral(tmp_path / "unlimited").logits
    families.check_peer_refuses(model)
    families.check_peer(model, allow_differences=True)


def test_a_quantised_file_runs_in_both_and_is_exact(llama_cpp, tmp_path):
    model = mixtral(tmp_path, **families.QUANTIZABLE)
    check_as_near_as_peer(model.gguf("q8_0"), model.logits)
    families.check_exactness(model.gguf("q4_k_m"))
    # Where every expert is chosen, rounding cannot change a choice.
    families.check_quantized(
        mixtral(tmp_path / "all", num_experts_per_tok=5, **families.QUANTIZABLE)
    )


def test_fused_experts_and_the_default_rope_base(tmp_path):
    model = mixtral(tmp_path)
    store_fused(model)
    families.edit_config(model.folder, rope_parameters=...)
    families.check_logits(model.folder, model.logits)
    families.check_conversion(model)


def test_an_early_gguf_has_a_tensor_for_each_expert(tmp_path):
    def singly(tensors):
        for name in [name for name in tensors if "_exps" in name]:
            tensors |= {name.replace("_exps", f".{i}"): m for i, m in enumerate(tensors.pop(name))}
        return tensors

    model = mixtral(tmp_path)
    newer = "expert_feed_forward_length", "expert_gating_func", "expert_weights_norm"
    path = edit_gguf(model.gguf(), tmp_path / "early.gguf", singly, dict.fromkeys(newer))
    assert treadle.describe(path).config.architecture == "mixtral"
    np.testing.assert_array_equal(logits_of(path), logits_of(model.gguf()))


def test_settings_that_do_not_fit_are_refused(tmp_path):
    folder = mixtral(tmp_path).folder
    families.check_refused(folder, "hidden_act = 'gelu'", hidden_act="gelu")
    families.check_refused(folder, "num_experts_per_tok .* 6, .* at most 5", num_experts_per_tok=6)
    families.check_refused(folder, r"gate.weight has shape \[5, 120\]", num_local_experts=4)
    families.edit_tensors(folder, lambda t: {k: v for k, v in t.items() if "experts.3.w2" not in k})
    families.check_refused(folder, r"no tensor for layers\.0\.experts\.3\.down")
