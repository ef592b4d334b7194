"""The Gemmas' text models, against Transformers and llama.cpp."""

import json
import shutil

import pytest

import treadle
from tests.support.families import (
    check_conversion,
    check_exactness,
    check_logits,
    check_peer,
    check_refused,
    edit_config,
    edit_tensors,
    logits_of,
)
from tests.support.gemma import FULL, SLIDING, tiny_gemma3
from tests.support.references import relative_error

BUILDERS = {
    "3": lambda folder: tiny_gemma3(folder, final_logit_softcapping=3.0),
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


@pytest.mark.parametrize(
    ("name", "message", "changes"),
    [
        ("3", "use_bidirectional_attention", {"use_bidirectional_attention": True}),
        ("3", "attn_logit_softcapping", {"attn_logit_softcapping": 50.0}),
        ("3", "hidden_activation", {"hidden_activation": "silu"}),
        ("3", "'linear' in sliding_a", {"rope_parameters": {SLIDING: {"rope_type": "linear"}}}),
        ("3", "partial_rotary", {"rope_parameters": {FULL: {"partial_rotary_factor": 0.5}}}),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(gemma, name, message, changes):
    check_refused(gemma(name).folder, message, **changes)
