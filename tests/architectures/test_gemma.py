"""The Gemmas' text models, against Transformers and llama.cpp."""

import json
import os
import shutil

import pytest
from transformers import Gemma4UnifiedConfig, Gemma4UnifiedForConditionalGeneration

import treadle
from tests.support.families import (
    QUANTIZABLE,
    TinyModel,
    check_conversion,
    check_exactness,
    check_logits,
    check_peer,
    check_preemption,
    check_quantized,
    check_refused,
    check_registration,
    edit_config,
    edit_tensors,
    logits_of,
    save_model,
)
from tests.support.gemma import (
    FULL,
    GEMMA4_MOE,
    SLIDING,
    save_gemma_pieces,
    save_gemma_tokenizer,
    tiny_gemma2,
    tiny_gemma3,
    tiny_gemma4,
)
from tests.support.peer_converter import peer_convert
from tests.support.references import relative_error
from tests.support.vocabularies import corpus
from treadle.architectures.loading import open_checkpoint
from treadle.checkpoints import locate
from treadle.graph import ops

BUILDERS = {
    "3": lambda folder: tiny_gemma3(folder, final_logit_softcapping=3.0),
    "2": tiny_gemma2,
    "4": tiny_gemma4,
    "4-moe": lambda folder: tiny_gemma4(folder, **GEMMA4_MOE),
}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Gives a model by its name, and builds it once."""
    built = {}

    def get(name):
        if name not in built:
            built[name] = BUILDERS[name](tmp_path_factory.mktemp("gemma") / "model")
        return built[name]

    return get


@pytest.mark.parametrize("name", BUILDERS)
def test_logits_match_transformers(gemma, name):
    check_logits(gemma(name).folder, gemma(name).logits)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_converted_file_is_the_same_model_here_and_in_llama_cpp(gemma, name, llama_cpp):
    check_conversion(gemma(name))
    check_peer(gemma(name))


@pytest.mark.extended
@pytest.mark.parametrize("name", BUILDERS)
def test_bits_do_not_depend_on_batching(gemma, name):
    check_exactness(gemma(name).folder)


@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's source")
def test_files_from_llama_cpps_converter(tmp_path):
    usual = {"vocab_size": 420, "bos_token_id": 2, "eos_token_id": 1}
    usual["query_pre_attn_scalar"] = 24  # it has no key for another scalar
    six = {"num_hidden_layers": 6, "layer_types": None}
    sizes = {"vocab_size": 420, "vocab_size_per_layer_input": 420}
    models = [
        tiny_gemma2(tmp_path / "2", **usual),
        tiny_gemma3(tmp_path / "3", **usual | six),
        tiny_gemma4(tmp_path / "4", **sizes),
        tiny_gemma4(tmp_path / "4-moe", **GEMMA4_MOE | sizes),
    ]
    turns, texts = ["<end_of_turn>", "<turn|>"], corpus(40, seed=1)
    pieces = [save_gemma_pieces(model.folder, turns) for model in models[:2]]
    expected = [each.encode(texts, add_bos=True) for each in pieces]
    for model in models:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (model.folder / name).unlink()
    expected += [save_gemma_tokenizer(model.folder, turns)(texts).input_ids for model in models[2:]]
    paths = peer_convert([model.folder for model in models])
    for model, path, tokens in zip(models, paths, expected, strict=True):
        assert relative_error(logits_of(path), model.logits) < 1e-4, path
        assert [*map(treadle.load_tokenizer(path).encode, texts)] == tokens, path


def test_gemma_3_without_windows_runs_in_llama_cpp(tmp_path, llama_cpp):
    model = tiny_gemma3(tmp_path / "model", layer_types=[FULL] * 3)
    check_conversion(model)
    check_peer(model)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_registration_like_the_family_loses_nothing_in_gguf(gemma, name, tmp_path):
    check_registration(gemma(name), tmp_path / "model.gguf")


@pytest.mark.parametrize("name", ["3", "4"])
def test_preemption_keeps_the_bits(gemma, name):
    check_preemption(gemma(name).folder)


def test_gemma_4_12b_runs_its_text_model(tmp_path, llama_cpp):
    absent = dict.fromkeys(("enable_moe_block", "num_experts", "hidden_size_per_layer_input"), ...)
    text = tiny_gemma4(tmp_path / "text", "gemma4_unified_text", **GEMMA4_MOE | absent).reference
    vision = {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4}
    config = Gemma4UnifiedConfig(text_config=text.config, vision_config=vision, audio_config={})
    whole = Gemma4UnifiedForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    model = TinyModel(save_model(tmp_path / "whole", whole).folder, text)
    check_logits(model.folder, model.logits)
    check_conversion(model)
    check_peer(model)


def test_gemma_3_as_published_with_a_tower_and_older_keys(gemma, tmp_path):
    folder = shutil.copytree(gemma("3").folder, tmp_path / "model")
    edit_config(
        folder,
        layer_types=...,
        rope_parameters=...,
        tie_word_embeddings=...,
        sliding_window_pattern=2,
        rope_theta=5000.0,
        rope_local_base_freq=300.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))
    edit_tensors(
        folder,
        lambda tensors: (
            {f"language_model.{name}": value for name, value in tensors.items()}
            | {"multi_modal_projector.mm_soft_emb_norm.weight": tensors["model.norm.weight"] + 1}
        ),
    )
    assert relative_error(logits_of(folder), gemma("3").logits) < 1e-4
    assert {1, 106} <= set(treadle.describe(folder).config.eos_token_ids)


@pytest.mark.parametrize("name", ["4", "4-moe"])
def test_gemma_4_as_published_with_audio_spare_keys_and_older_settings(gemma, name, tmp_path):
    folder = shutil.copytree(gemma(name).folder, tmp_path / "model")
    edit_config(folder, per_layer_config=..., global_head_dim=40, num_global_key_value_heads=1)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))

    def as_published(tensors):
        for part in ("k_proj", "v_proj", "k_norm") if name == "4" else ():
            own = tensors[f"model.layers.2.self_attn.{part}.weight"]
            tensors[f"model.layers.4.self_attn.{part}.weight"] = own + 1
        audio = {"model.audio_tower.output_proj.bias": tensors["model.norm.weight"] + 1}
        return audio | {f"model.language_{key}": v for key, v in tensors.items()}

    edit_tensors(folder, as_published)
    assert relative_error(logits_of(folder), gemma(name).logits) < 1e-4


def test_rope_scaling_leaves_gemma_4s_still_features_still(gemma, tmp_path):
    model, scaling = gemma("4-moe"), {"rope_type": "linear", "factor": 4.0}
    ropes = GEMMA4_MOE["rope_parameters"]
    slowed = {"rope_parameters": ropes | {FULL: ropes[FULL] | {"factor": 4.0}}}
    expected = tiny_gemma4(tmp_path, **GEMMA4_MOE | slowed).logits
    assert relative_error(model.logits, expected) > 1e-2
    assert relative_error(logits_of(tmp_path), expected) < 1e-4
    for source in (model.folder, model.gguf()):
        assert relative_error(logits_of(source, rope_scaling=scaling), expected) < 1e-4


def test_a_quantised_per_layer_table_is_only_looked_up(tmp_path, llama_cpp):
    sizes = {"hidden_size_per_layer_input": 32, "head_dim": 32, "global_head_dim": 64}
    model = tiny_gemma4(tmp_path / "model", **QUANTIZABLE | sizes)
    check_quantized(model)
    checkpoint = open_checkpoint(locate(model.gguf("q8_0")))
    table = checkpoint.tensors["per_layer_embedding"]
    users = [type(op) for op in checkpoint.trace().ops if table in op.matrices()]
    assert (table.type.name, users) == ("Q8_0", [ops.Embed])


@pytest.mark.parametrize(
    ("name", "message", "changes"),
    [
        ("3", "attn_logit_softcapping", {"attn_logit_softcapping": 50.0}),
        ("3", "hidden_activation", {"hidden_activation": "silu"}),
        ("3", "'linear' in sliding_a", {"rope_parameters": {SLIDING: {"rope_type": "linear"}}}),
        ("3", "partial_rotary", {"rope_parameters": {FULL: {"partial_rotary_factor": 0.5}}}),
        ("4", "use_bidirectional_attention = 'all'", {"use_bidirectional_attention": "all"}),
        ("4", "per_layer_config", {"per_layer_config": {"4": {"head_dim": 40}}}),
        (
            "4",
            "sliding_window = 3",
            {"per_layer_config": {n: {"sliding_window": 3} for n in "24"}},
        ),
        ("4", "num_kv_shared_layers", {"num_kv_shared_layers": 3}),
        ("4-moe", "layer_types", {"layer_types": [SLIDING, SLIDING], "per_layer_config": ...}),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(gemma, name, message, changes):
    check_refused(gemma(name).folder, message, **changes)
