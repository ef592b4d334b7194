import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.pictures import (
    features,
    noise,
    reference_features,
    reference_patches,
    relative_error,
)
from tests.support.qwen3_5 import tiny_qwen3_5
from treadle import _native, load_image_processor, load_vision_encoder
from treadle.engine.loading import reservations
from treadle.errors import InputError, ModelError, ResourceError

IMAGES = [noise(100, 170), noise(350, 290), noise(32, 128)]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return SimpleNamespace(folder=folder, reference=tiny_qwen3_5(folder, vision=True))


@pytest.fixture
def copy(qwen, tmp_path):
    return shutil.copytree(qwen.folder, tmp_path / "copy")


def edit(path, section=None, **changes):
    settings = json.loads(path.read_text())
    (settings[section] if section else settings).update(changes)
    path.write_text(json.dumps(settings))


def test_features_match_transformers(qwen):
    encoder = load_vision_encoder(qwen.folder)
    for image in IMAGES:
        expected = reference_features(qwen.reference, qwen.folder, image)
        assert relative_error(features(encoder, image), expected) < 1e-4


def test_other_sizes_match_transformers(tmp_path):
    """Heads of 72, as in the published towers, and patches that are merged in nines."""
    tower = {"hidden_size": 144, "num_heads": 2, "patch_size": 6, "spatial_merge_size": 3}
    reference = tiny_qwen3_5(tmp_path, vision=tower, moe=True)
    edit(tmp_path / "preprocessor_config.json", merge_size=3)
    actual = features(load_vision_encoder(tmp_path), IMAGES[0])
    assert relative_error(actual, reference_features(reference, tmp_path, IMAGES[0])) < 1e-4


def test_features_have_the_same_bits_however_they_are_computed(qwen, monkeypatch):
    expected = [features(load_vision_encoder(qwen.folder, threads=1), each) for each in IMAGES]
    for isa in _native.instruction_sets():
        monkeypatch.setenv("TREADLE_ISA", isa)
        encoder = load_vision_encoder(qwen.folder, threads=3, max_image_tokens=99)
        with ThreadPoolExecutor(3) as pool:
            actual = pool.map(features, [encoder] * 6, IMAGES * 2)
        assert all(map(np.array_equal, actual, expected * 2))


@pytest.mark.parametrize(
    "settings",
    [{}, {"min_pixels": 40_000, "max_pixels": 70_000}, {"image_mean": 0.3, "image_std": [1, 2, 3]}],
)
@pytest.mark.parametrize("nested", [False, True])
def test_the_processor_reads_its_config_as_transformers_does(copy, settings, nested):
    settings = {"patch_size": 16, **settings}
    if nested:
        (copy / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    else:
        (copy / "preprocessor_config.json").write_text(json.dumps(settings))
    for image in IMAGES:
        expected = reference_patches(copy, [image])["pixel_values"]
        assert np.array_equal(load_image_processor(copy).process(image).patches, expected)


def test_the_processor_needs_neither_weights_nor_a_config_of_its_own(copy):
    (copy / "model.safetensors").unlink()
    (copy / "preprocessor_config.json").unlink()
    patches, grid = load_image_processor(copy).process(np.zeros((8, 8, 3), np.uint8))
    assert grid == (1, 16, 16)
    assert np.all(patches == -1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "silu"}, "hidden_act = 'silu'"),
        ({"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes = 1"),
        ({"rope_parameters": {"rope_theta": 50.0}}, "rope_theta = 50.0"),
        ({"num_heads": 4}, "num_heads .* is 4, but .* 72 features give each head a multiple of 4"),
        ({"depth": 1}, "does not use: model.visual.blocks.1"),
        ({"depth": 3}, "no tensor for layers.2"),
        ({"intermediate_size": 64}, r"linear_fc1.weight has shape \[100, 72\]"),
        ({"patch_size": 14}, "patch_size = 16"),
    ],
)
def test_a_tower_that_we_would_compute_wrongly_is_refused(copy, changes, message):
    edit(copy / "config.json", "vision_config", **changes)
    with pytest.raises(ModelError, match=message):
        load_vision_encoder(copy)


@pytest.mark.parametrize(
    "changes",
    [{"resample": 2}, {"do_normalize": False}, {"image_std": [1, 0, 1]}, {"image_mean": "grey"}],
)
def test_a_processor_that_we_would_compute_wrongly_is_refused(copy, changes):
    edit(copy / "preprocessor_config.json", **changes)
    with pytest.raises(ModelError, match=next(iter(changes))):
        load_image_processor(copy)


def test_a_model_without_a_tower_says_how_to_supply_one(tiny, copy):
    tensors = load_file(copy / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if "visual" not in k}, copy / "model.safetensors")
    for folder in (tiny.folder, copy):
        with pytest.raises(ModelError, match=r"has no vision tower.*mmproj="):
            load_vision_encoder(folder)


def test_memory_is_checked_first(qwen, monkeypatch):
    monkeypatch.setattr(reservations, "available_memory", lambda: 8 << 20)
    with pytest.raises(ResourceError, match=r"1,024 tokens, but 8 MiB .* max_image_tokens"):
        load_vision_encoder(qwen.folder)
    assert features(load_vision_encoder(qwen.folder, max_image_tokens=6), IMAGES[0]).shape[0] <= 6


@pytest.mark.parametrize(
    ("patches", "grid", "message"),
    [
        (np.zeros((4, 1536)), (2, 2), "grid must be"),
        (np.zeros((6, 1536)), (1, 2, 3), "multiples of 2"),
        (np.zeros((8, 1536)), (2, 2, 2), "grid must be"),
        (np.zeros((4, 1536)), (1, 2, 4), r"\[4, 1536\], but its grid calls for \[8, 1536\]"),
        (np.zeros((24, 1536)), (1, 4, 6), "6 tokens, but the limit is 4"),
        ([[0.0]], (1, 2, 2), "an array of floats"),
    ],
)
def test_bad_patches_are_refused(qwen, patches, grid, message):
    with pytest.raises(InputError, match=message):
        load_vision_encoder(qwen.folder, max_image_tokens=4).encode(patches, grid)
