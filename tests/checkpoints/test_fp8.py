"""FP8 checkpoints, against PyTorch's own decoding of the type."""

import shutil

import numpy as np
import pytest
import torch

import treadle
from tests.support import families
from tests.support.families import edit_config, edit_tensors, logits_of
from treadle.checkpoints import locate
from treadle.checkpoints.contents import read_contents

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8") / "model"
    sizes = {"head_dim": 22, "num_key_value_heads": 2, "intermediate_size": 150}
    return families.tiny_model(folder, "ministral3", **sizes).folder


def quantized(original, folder, block, ending="_scale_inv"):
    """Gives the projections every finite code. Returns the BF16 matrices that they stand for."""
    generator, decoded = torch.Generator().manual_seed(0), {}

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, columns = shape = tensors[name].shape
            codes = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
            codes = codes.where(codes & 127 != 127, 0).view(torch.float8_e4m3fn)
            grid = (-(-rows // block[0]), -(-columns // block[1])) if block else ()
            scales = factors = (1 + torch.rand(grid, generator=generator)) / 2000
            if block:
                factors = scales.kron(torch.ones(block))[:rows, :columns]
            decoded[name] = (codes.float() * factors).bfloat16()
            tensors |= {name: codes, name + ending: scales}
            tensors[name.replace("weight", "activation_scale")] = torch.tensor(0.5)
        return tensors

    edit_tensors(shutil.copytree(original, folder), change)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return decoded


@pytest.mark.parametrize(
    ("block", "ending"), [(None, "_scale_inv"), (None, "_scale"), ([48, 32], "_scale_inv")]
)
def test_a_model_is_the_one_with_its_matrices_in_bf16(original, tmp_path, block, ending):
    decoded = quantized(original, folder := tmp_path / "fp8", block, ending)
    tensors = read_contents(locate(folder)).tensors()
    for name, matrix in decoded.items():
        np.testing.assert_array_equal(tensors[name].floats(), matrix.float().numpy())
    edit_tensors(plain := shutil.copytree(original, tmp_path / "bf16"), lambda old: old | decoded)
    for options in ({}, {"mmap": True}, {"quantize": "f16"}):
        np.testing.assert_array_equal(logits_of(folder, **options), logits_of(plain, **options))


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (None, f"but no {DOWN}_scale_inv"),
        (torch.ones(2, 2), r"shape \[2, 2\], .* calls for \[1, 1\]"),
        (torch.ones(1, dtype=torch.uint8), "is U8, but must be a float type"),
    ],
)
def test_a_matrix_needs_fitting_scales(original, tmp_path, scales, message):
    def change(tensors):
        tensors[f"{DOWN}_scale_inv"] = scales
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    quantized(original, folder := tmp_path / "fp8", None)
    edit_tensors(folder, change)
    with pytest.raises(treadle.ModelError, match=message):
        treadle.load(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (..., "has type F8_E4M3"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size .* the rows"),
        ({"quant_method": "fp8", "weight_block_size": [0, 8]}, "weight_block_size .* is 0"),
    ],
)
def test_the_config_must_describe_the_scales(original, tmp_path, config, message):
    quantized(original, folder := tmp_path / "fp8", None)
    families.check_refused(folder, message, quantization_config=config)
