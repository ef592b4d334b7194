"""Which arithmetic a model's vision tower gets."""

import shutil

import numpy as np
from safetensors.torch import load_file, save_file

import treadle
from tests.support.pictures import noise, relative_error
from tests.support.qwen3_5 import tiny_qwen3_5


def test_a_tower_of_16_bit_floats_runs_in_int16_unless_the_cache_is_float32(tmp_path):
    (wide := tmp_path / "wide").mkdir()
    tiny_qwen3_5(wide, vision=True)
    narrow, tensors = (
        shutil.copytree(wide, tmp_path / "narrow"),
        load_file(wide / "model.safetensors"),
    )
    tower = {name: each.bfloat16() for name, each in tensors.items() if "visual" in name}
    save_file(tensors | tower, narrow / "model.safetensors")
    (wide / "model.safetensors").unlink()
    save_file(tensors | {k: v.float() for k, v in tower.items()}, wide / "model.safetensors")

    def logits(folder, **options):
        with treadle.load(folder, **{"threads": 1} | options) as model:
            ids = model.tokenizer.encode("<|vision_start|><|image_pad|><|vision_end|>Wool")
            return model.logits(ids, images=[noise(100, 170)])

    assert np.array_equal(logits(narrow, kv_type="f32"), logits(wide, kv_type="f32"))
    rounded = logits(narrow)
    assert 0 < relative_error(rounded, logits(wide)) < 2e-3
    assert np.array_equal(logits(narrow, threads=2, mmap=True), rounded)
