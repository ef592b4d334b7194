import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.pictures import noise, reference_patches
from treadle import ImageProcessor
from treadle.architectures.towers.qwen3_vl import QwenTower
from treadle.errors import InputError

TOWER = QwenTower(
    **dict.fromkeys(("hidden_size", "intermediate_size", "output_size", "table_side"), 8),
    num_layers=1,
    num_heads=1,
    norm_eps=1e-6,
    patch_size=14,
    merge_size=2,
    frames=2,
    taps=(),
    mean=(0.4, 0.5, 0.6),
    std=(0.2, 0.3, 0.25),
    min_pixels=6 * 28**2,
    max_pixels=4096**2,
)


@pytest.mark.parametrize(
    ("height", "width", "limit"),
    [
        (84, 112, None),  # as it is
        (70, 98, None),  # both sides are ties
        (131, 77, None),
        (5, 9, None),
        (3, 500, None),
        (400, 300, 20),
        (1500, 2000, None),
    ],
)
def test_patches_equal_those_of_transformers(tmp_path, height, width, limit):
    size = {"shortest_edge": TOWER.min_pixels, "longest_edge": (limit or 1024) * 28**2}
    settings = {"size": size, "image_mean": TOWER.mean, "image_std": TOWER.std}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    image = noise(height, width)
    expected = reference_patches(tmp_path, [image])
    patches, grid = ImageProcessor(TOWER, limit).process(image)
    assert [list(grid)] == expected["image_grid_thw"].tolist()
    assert patches.dtype == np.float32
    assert np.array_equal(patches, expected["pixel_values"])


@given(st.integers(2, 400), st.integers(2, 400), st.integers(1, 12))
def test_no_shape_exceeds_the_token_limit(height, width, limit):
    patches, (_, rows, columns) = ImageProcessor(TOWER, limit).process(noise(height, width))
    assert 4 <= len(patches) == rows * columns <= 4 * limit


def test_a_sliver_is_refused():
    with pytest.raises(InputError, match=r"402 x 2 pixels.*200 times"):
        ImageProcessor(TOWER).process(noise(2, 402))


@pytest.mark.parametrize("limit", [0, -1, 1.5, True, "64"])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(InputError, match="max_image_tokens must be an integer"):
        ImageProcessor(TOWER, limit)
