"""The dense families, in all their variants, against Transformers and llama.cpp."""

import copy
import shutil
from functools import cache

import numpy as np
import pytest
import torch

import treadle
from tests.support import families
from tests.support.awq import pack_awq
from tests.support.families import IDS, QUANTIZABLE, edit_config, edit_tensors, logits_of
from tests.support.peer import mean_kl, peer_logits
from tests.support.references import reference_logits, relative_error

ORIGINAL = "original_max_position_embeddings"
GQA = {"num_key_value_heads": 2}
WINDOWS = GQA | {"use_sliding_window": True, "sliding_window": 19, "num_hidden_layers": 3}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128, "rope_theta": 1e6}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FALCON = {"intermediate_size": ..., "ffn_hidden_size": 77}
NEW_FALCON = FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}
GPT2 = {"intermediate_size": ..., "n_inner": 77}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 1.7}
MULTIPLIERS |= {"attention_multiplier": 0.1}

# A name starts with the `model_type`.
IN_LLAMA_CPP = {
    "qwen2": GQA,
    "qwen2 tied, window off": GQA | {"tie_word_embeddings": True, "max_window_layers": 0},
    "qwen2 YaRN": GQA | {"rope_parameters": YARN},
    "qwen2 YaRN with a magnitude": GQA | {"rope_parameters": YARN | {"attention_factor": 0.8}},
    "qwen2 linear": GQA | {"rope_parameters": {"rope_type": "linear", "factor": 2.5}},
    "qwen3": GQA | {"head_dim": 22},
    "mistral": GQA | {"sliding_window": None, "head_dim": 22},
    "smollm3": GQA | {"num_hidden_layers": 4},
    "granite": GQA | MULTIPLIERS,
    "olmo2 tied": GQA | {"tie_word_embeddings": True},
    "phi": {},
    "phi grouped, tied": GQA | {"tie_word_embeddings": True, "partial_rotary_factor": 0.4},
    "phi3": GQA,
    "phi3 partly rotated, tied": {"partial_rotary_factor": 0.6, "tie_word_embeddings": True},
    "falcon one KV head": FALCON,
    "falcon a KV head each": FALCON | {"multi_query": False, "tie_word_embeddings": False},
    "falcon groups, two norms": NEW_FALCON,
    "falcon groups, one norm": NEW_FALCON | {"num_ln_in_parallel_attn": 1},
    "gpt_neox": {"rotary_pct": 0.3, "rotary_emb_base": 500},
    "gpt_neox sequential, tied": {
        "rotary_pct": 1.0,
        "use_parallel_residual": False,
        "tie_word_embeddings": True,
        "hidden_act": "gelu_fast",
    },
    "gpt2": GPT2,
    "gpt2 scaled by depth": GPT2
    | {"scale_attn_by_inverse_layer_idx": True, "num_hidden_layers": 4},
    "gpt2 unscaled": GPT2 | {"scale_attn_weights": False},
    "mistral YaRN's ramp": GQA
    | {"sliding_window": None, "rope_parameters": YARN | {"truncate": False, "beta_slow": 4.0}},
    "gpt2 untied, odd heads": {
        "hidden_size": 126,
        "intermediate_size": ...,
        "tie_word_embeddings": False,
    },
}
# If it is let load these, llama.cpp leaves out what the name mentions.
IGNORED_BY_LLAMA_CPP = {
    "mistral window": GQA | {"sliding_window": 19},
    "phi3 window": GQA | {"sliding_window": 19},
    "qwen2 windows from layer 1": WINDOWS | {"max_window_layers": 1},
    "qwen3 windows by layer type": WINDOWS
    | {"head_dim": 22, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "smollm3 unrotated first layer": GQA | {"no_rope_layers": [0, 1]},
    "smollm3 window": WINDOWS | {"num_hidden_layers": 4},
    "qwen2 Llama 3 scaling": GQA | {"rope_parameters": LLAMA_3},
    "qwen2 YaRN's ramp": GQA | {"rope_parameters": YARN | {"truncate": False, "beta_slow": 4.0}},
    "falcon ALiBi": FALCON | {"alibi": True, "hidden_size": 168, "num_attention_heads": 12},
    "gpt2 unscaled, ReLU": GPT2 | {"scale_attn_weights": False, "activation_function": "relu"},
}
REFUSED_BY_LLAMA_CPP = {
    "qwen3 biases": GQA | {"head_dim": 22, "attention_bias": True},
    "phi head norms": {"qk_layernorm": True},
    "falcon RW": FALCON
    | {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    "falcon groups with biases": NEW_FALCON | {"bias": True},
    "gpt_neox without biases": {"rotary_pct": 0.5, "attention_bias": False},
}
VARIANTS = IN_LLAMA_CPP | IGNORED_BY_LLAMA_CPP | REFUSED_BY_LLAMA_CPP
ONE_OF_EACH = ["qwen2", "qwen3", "mistral", "phi", "phi3", "falcon groups, two norms"]
ONE_OF_EACH += ["gpt_neox sequential, tied", "gpt2"]


def build(folder, variant, **changes):
    settings = copy.deepcopy(VARIANTS[variant]) | changes
    return families.tiny_model(folder, variant.split()[0], **settings)


def build_quantizable(folder, variant):
    widths = ("n_inner", "ffn_hidden_size")
    sizes = {key: 256 for key in widths if key in VARIANTS[variant]}
    sizes |= {"head_dim": 32} if "head_dim" in VARIANTS[variant] else {}
    return build(folder, variant, **QUANTIZABLE | sizes)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda variant: build(tmp_path_factory.mktemp("dense") / "model", variant))


@pytest.fixture
def copy_of(model_of, tmp_path):
    return lambda variant: shutil.copytree(model_of(variant).folder, tmp_path / "copy")


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_from_either_format(model_of, variant):
    model = model_of(variant)
    # Every scaling reaches a back end as divisors and a magnitude, which one variant covers.
    if "rope_parameters" in VARIANTS[variant] and variant != "qwen2 YaRN":
        assert relative_error(logits_of(model.folder), model.logits) < 1e-4
    else:
        families.check_logits(model.folder, model.logits)
    families.check_conversion(model)


@pytest.mark.parametrize("variant", IN_LLAMA_CPP)
def test_llama_cpp_gives_transformers_logits_from_our_file(llama_cpp, model_of, variant):
    families.check_peer(model_of(variant))


@pytest.mark.parametrize("variant", IGNORED_BY_LLAMA_CPP)
def test_llama_cpp_refuses_what_it_would_get_wrong_unless_that_is_allowed(
    llama_cpp, model_of, variant
):
    """This also shows that each of them matters at these sizes."""
    model = model_of(variant)
    families.check_peer_refuses(model)
    logits = peer_logits(model.gguf(allow_differences=True), IDS, "f32")
    assert mean_kl(model.logits, logits) > 1e-3
    if "window" in variant:
        assert mean_kl(model.logits[:19], logits[:19]) < 1e-4


@pytest.mark.parametrize("variant", IN_LLAMA_CPP | IGNORED_BY_LLAMA_CPP)
def test_converting_warns_of_just_those_settings(model_of, variant):
    assert families.warns_of_llama_cpp(model_of(variant)) == (variant in IGNORED_BY_LLAMA_CPP)


def test_a_context_within_the_window_gives_a_file_for_llama_cpp(llama_cpp, model_of, tmp_path):
    model = model_of("phi3 window")
    with pytest.warns(UserWarning, match=r"context=19 \(--context\) writes one that it runs"):
        treadle.convert(model.folder, tmp_path / "long.gguf", "f32")
    assert not families.warns_of_llama_cpp(model, context=19)
    path = treadle.convert(model.folder, tmp_path / "short.gguf", "f32", context=19)
    assert mean_kl(model.logits[:19], peer_logits(path, IDS[:19], "f32")) < 1e-4


@pytest.mark.parametrize("variant", REFUSED_BY_LLAMA_CPP)
def test_llama_cpp_has_no_place_for_some_tensors(llama_cpp, model_of, variant):
    with pytest.raises(ValueError, match="Failed to load model"):
        peer_logits(model_of(variant).gguf(), IDS)


@pytest.mark.parametrize("variant", [v for v in ONE_OF_EACH if v != "gpt2"])
def test_rotary_positions_matter_at_these_sizes(model_of, variant):
    model = model_of(variant)
    unrotated = logits_of(
        model.folder, rope_scaling={"rope_type": "linear", "factor": 1e6}, context=99
    )
    assert relative_error(unrotated, model.logits) > 0.01


@pytest.mark.parametrize("variant", ONE_OF_EACH)
def test_a_quantised_file_runs_in_both_engines(llama_cpp, tmp_path, variant):
    families.check_quantized(build_quantizable(tmp_path / "model", variant))


@pytest.mark.parametrize(
    "variant",
    [
        "mistral window",
        "qwen2 windows from layer 1",
        "qwen3 windows by layer type",
        "phi head norms",
        "phi3 window",
        "falcon RW",
        "falcon groups, two norms",
        "granite",
        "gpt2",
    ],
)
def test_results_are_exact(model_of, variant):
    families.check_exactness(model_of(variant).folder)


@pytest.mark.parametrize(
    "variant", [*ONE_OF_EACH[:5], "falcon groups with biases", "gpt_neox sequential, tied"]
)
def test_awq_stays_at_four_bits_even_where_matrices_are_fused(tmp_path, variant):
    model = build_quantizable(tmp_path / "float", variant)
    others = ("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h", "fc1", "fc2")
    weights = pack_awq(model.folder, tmp_path / "awq", 64, also=others)
    model.reference.load_state_dict(weights, strict=False)  # a tied head is not stored
    expected, logits = reference_logits(model.reference, IDS), logits_of(tmp_path / "awq")
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.05  # int8 activations
    np.testing.assert_array_equal(logits_of(tmp_path / "awq", mmap=True), logits)
    matrices = [w for name, w in weights.items() if w.ndim == 2 and name.count(".") > 2]
    stored = treadle.describe(tmp_path / "awq").config.weight_types
    assert stored["AWQ64"] == sum(w.numel() for w in matrices) * 4.5 / 8


PUBLISHED_SPELLINGS = {
    "qwen2 YaRN": {
        "rope_parameters": ...,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 128},
        "sliding_window": 8,
        "layer_types": ...,
    },
    "qwen2 windows from layer 1": {"layer_types": ...},
    "phi": {"rope_parameters": ..., "partial_rotary_factor": ..., "num_key_value_heads": None},
    "gpt_neox": {"rope_parameters": ..., "rotary_pct": 0.3, "rotary_emb_base": 500},
    "falcon one KV head": {"num_kv_heads": 6, "tie_word_embeddings": ..., "activation": ...},
    "falcon groups, two norms": {
        **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_kv_heads"], ...),
        **dict.fromkeys(["new_decoder_architecture", "num_ln_in_parallel_attn"], ...),
        "model_type": "RefinedWeb",
        "n_layer": 2,
        "n_head": 6,
        "n_head_kv": 2,
    },
}


@pytest.mark.parametrize("variant", PUBLISHED_SPELLINGS)
def test_older_config_spellings(model_of, copy_of, variant):
    folder = copy_of(variant)
    edit_config(folder, **PUBLISHED_SPELLINGS[variant])
    assert relative_error(logits_of(folder), model_of(variant).logits) < 1e-4


@pytest.mark.parametrize("variant", ["qwen2", "qwen3"])
def test_yarn_added_to_a_qwen_config_lengthens_the_context(tmp_path, variant):
    model = build(tmp_path / "model", variant, rope_parameters=dict(YARN))
    scaling = {"type": "yarn", "factor": 4.0, ORIGINAL: 128}
    as_advised = {"rope_parameters": ..., "rope_theta": 1e6, "rope_scaling": scaling}
    edit_config(model.folder, max_position_embeddings=128, **as_advised)
    ids = IDS * 2
    for source in (model.folder, model.gguf()):
        logits = logits_of(source, ids, context=512)
        assert relative_error(logits, reference_logits(model.reference, ids)) < 1e-4
        with pytest.raises(treadle.InputError, match="context=513 exceeds the 512"):
            treadle.load(source, context=513)


def test_gpt_neox_as_pythia_stores_it(model_of, copy_of):
    def as_published(tensors):
        attention = "gpt_neox.layers.1.attention"
        return {name.replace("lm_head", "embed_out"): w for name, w in tensors.items()} | {
            f"{attention}.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool),
            f"{attention}.masked_bias": torch.tensor(-1e9),
            f"{attention}.rotary_emb.inv_freq": torch.ones(3),
        }

    edit_tensors(folder := copy_of("gpt_neox"), as_published)
    assert relative_error(logits_of(folder), model_of("gpt_neox").logits) < 1e-4


@pytest.mark.parametrize(("window", "expected"), [(..., (4096, 4096)), (None, ()), (7, (7, 7))])
def test_mistrals_window_is_4096_unless_it_is_stated(copy_of, window, expected):
    edit_config(folder := copy_of("mistral"), sliding_window=window)
    assert treadle.describe(folder).config.windows == expected


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("qwen2", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ("qwen2", {"layer_types": ["full_attention"]}, "each of the 2 layers"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "'sliding_attention'"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("qwen3", {"attention_bias": True}, "no tensor .*q_proj.bias"),
        ("mistral window", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        ("phi", {"hidden_act": "relu2"}, "hidden_act = 'relu2'"),
        ("phi", {"qk_layernorm": True}, "no tensor for layers.0.query_norm"),
        ("phi3", {"num_key_value_heads": 3}, r"qkv_proj.weight has shape \[200, 120\].*240"),
        ("falcon one KV head", {"multi_query": False}, "query_key_value.weight has shape"),
        ("falcon one KV head", {"apply_residual_connection_post_layernorm": True}, "apply_res"),
        ("falcon groups, two norms", {"parallel_attn": False}, "parallel_attn = False"),
        ("gpt_neox", {"use_parallel_residual": "yes"}, "true or false"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_positions": 600}, r"wpe.weight has shape \[512, 120\]"),
    ],
)
def test_a_setting_is_obeyed_or_refused(model_of, variant, changes, message):
    families.check_refused(model_of(variant).folder, message, **changes)


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("qwen2", "model.layers.1.self_attn.k_proj.bias"),
        ("phi", "lm_head.bias"),
        ("falcon one KV head", "transformer.ln_f.bias"),
        ("gpt2", "transformer.h.0.attn.c_attn.bias"),
    ],
)
def test_a_missing_bias_is_refused(copy_of, variant, name):
    edit_tensors(folder := copy_of(variant), lambda ts: {k: ts[k] for k in ts if k != name})
    with pytest.raises(treadle.ModelError, match=f"no tensor .*{name.partition('.')[2]}"):
        treadle.load(folder)


def test_learned_positions_can_be_shortened_but_not_extended(model_of, tmp_path):
    model = model_of("gpt2")
    path = treadle.convert(model.folder, tmp_path / "short.gguf", "f32", context=80)
    assert relative_error(logits_of(path), model.logits) < 1e-4
    with pytest.raises(treadle.InputError, match="context=513 exceeds the model's 512"):
        treadle.convert(model.folder, tmp_path / "long.gguf", "f32", context=513)
    with pytest.raises(treadle.InputError, match="no rotary positions"):
        treadle.load(model.folder, rope_scaling=YARN)
