import copy
import json

import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.checkpoints.helpers import edit_json, open_model
from treadle.errors import InputError, ModelError

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32768}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    LLAMA3 | {ORIGINAL: 8192},
    YARN,
    YARN | {"factor": None},
    {"rope_type": "yarn", "factor": 2.0},
    YARN | {"attention_factor": 0.9, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
]


def spell(spelling, scaling):
    if spelling == "new":
        return {"rope_parameters": scaling | {"rope_theta": 5e5}}
    if spelling == "oldest":
        scaling = {key.replace("rope_type", "type"): value for key, value in scaling.items()}
    return {"rope_theta": 5e5, "rope_scaling": scaling}


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("spelling", ["new", "old", "oldest"])
def test_frequencies_equal_transformers(folder, spelling, scaling):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"head_dim": 64, "max_position_embeddings": 131072} | spell(spelling, scaling)
    (folder / "config.json").write_text(json.dumps(config))

    ours, theirs = (
        open_model(folder).config,
        LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(config))),
    )
    np.testing.assert_allclose(ours.rope.frequencies(), theirs.inv_freq, rtol=1e-6)
    assert ours.rope.magnitude == pytest.approx(theirs.attention_scaling, rel=1e-12)
    assert ours.context == ours.trained_context == 131072


def test_partial_rotation(folder):
    edit_json(folder / "config.json", rope_parameters={"partial_rotary_factor": 0.5})
    assert open_model(folder).config.rope.dims == 8


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"rope_type": "default"}, 512),
        ({"type": "linear", "factor": 2.5}, 1280),
        (YARN | {ORIGINAL: 256}, 1024),
        (LLAMA3, 16384),
    ],
)
def test_the_callers_scaling_replaces_the_models(folder, scaling, context):
    edit_json(folder / "config.json", rope_scaling=scaling)
    expected = open_model(folder).config.rope
    edit_json(folder / "config.json", rope_scaling={"rope_type": "yarn", "factor": 7})
    config = open_model(folder, rope_scaling=scaling).config
    assert (config.rope, config.context, config.trained_context) == (expected, context, 512)


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ("yarn", "must be a mapping"),
        ({"factor": 2}, "type in rope_scaling is missing"),
        ({"type": "linear"}, "factor in rope_scaling is missing"),
        ({"type": "linear", "factor": 0.5}, "at least 1"),
        ({"type": "linear", "factor": float("inf")}, "positive number"),
        ({"type": "dynamic"}, "'dynamic' in rope_scaling is not supported"),
        ({"type": "longrope"}, "long_factor in rope_scaling is missing.* list of 8"),
        ({"type": "longrope", "long_factor": [1] * 8, "short_factor": [0] * 8}, "positive"),
        (YARN | {"beta_fats": 8}, "beta_fats = 8"),
        (YARN | {"rope_theta": 1}, "must be above 1"),
        (LLAMA3 | {"high_freq_factor": 1}, "above low_freq_factor"),
    ],
)
def test_bad_scaling(folder, scaling, message):
    with pytest.raises(InputError, match=message):
        open_model(folder, rope_scaling=scaling)


def test_an_unknown_key_is_named_in_one_short_line(folder):
    edit_json(folder / "config.json", rope_scaling={"a\n" + "b" * 1000: 2})
    with pytest.raises(ModelError, match=r"^a\\nb{77} = 2 in rope_scaling"):
        open_model(folder)
