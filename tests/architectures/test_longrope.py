"""Transformers picks LongRoPE's factors by a prompt's length. We pick them once, at load."""

import shutil

import numpy as np
import pytest

import treadle
from tests.support import families
from tests.support.families import IDS, edit_config, logits_of
from tests.support.peer import mean_kl, peer_logits
from tests.support.references import random_ids, reference_logits, relative_error
from treadle.architectures.loading import open_checkpoint
from treadle.checkpoints import locate

ORIGINAL = "original_max_position_embeddings"
LENGTH = 256  # llama.cpp rounds its context up to this
LONG_IDS = random_ids(LENGTH + 20)
FACTORS = {
    "short_factor": np.linspace(1, 2, 10).tolist(),
    "long_factor": np.geomspace(1.5, 30, 10).tolist(),
}


@pytest.fixture(scope="module", params=["phi3", "llama", "qwen2"])
def model(request, tmp_path_factory):
    return families.tiny_model(
        tmp_path_factory.mktemp("longrope") / request.param,
        request.param,
        num_key_value_heads=2,
        max_position_embeddings=4 * LENGTH,
        rope_parameters={"rope_type": "longrope", ORIGINAL: LENGTH, **FACTORS},
        **{ORIGINAL: LENGTH},
    )


def test_the_short_factors_serve_the_original_length(model):
    families.check_logits(model.folder, model.logits)
    families.check_conversion(model)
    for source in (model.folder, model.gguf()):
        for context in (None, LENGTH):
            config = open_checkpoint(locate(source), context=context).config
            assert (config.context, config.trained_context) == (LENGTH, 4 * LENGTH)
            np.testing.assert_allclose(config.rope.divisors, FACTORS["short_factor"], rtol=1e-6)


def test_a_longer_context_takes_the_long_factors_even_for_a_short_prompt(model):
    expected = reference_logits(model.reference, LONG_IDS)
    for source in (model.folder, model.gguf()):
        logits = logits_of(source, LONG_IDS, context=len(LONG_IDS))
        assert relative_error(logits, expected) < 1e-4
        short = logits_of(source, IDS, context=LENGTH + 1, max_batch_tokens=1)
        np.testing.assert_array_equal(short, logits[: len(IDS)])
        assert relative_error(short, model.logits) > 0.01


def test_llama_cpp_chooses_as_we_do_but_has_no_factors_for_qwen2(llama_cpp, model):
    for ids in (IDS, LONG_IDS):
        expected = reference_logits(model.reference, ids)
        kl = mean_kl(expected, peer_logits(model.gguf(allow_differences=True), ids, "f32"))
        assert kl > 1e-3 if model.folder.name == "qwen2" else kl < 1e-4
    assert families.warns_of_llama_cpp(model) == (model.folder.name == "qwen2")


@pytest.mark.parametrize("model", ["phi3"], indirect=True)
@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_phi3s_older_spellings(model, tmp_path, name):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    edit_config(folder, rope_parameters=..., rope_scaling={"type": name, **FACTORS})
    assert relative_error(logits_of(folder), model.logits) < 1e-4


@pytest.mark.parametrize("model", ["phi3"], indirect=True)
def test_declaring_another_context_leaves_the_magnitude(model, tmp_path):
    path = treadle.convert(model.folder, tmp_path / "short.gguf", "f32", context=100)
    assert relative_error(logits_of(path), model.logits) < 1e-4
