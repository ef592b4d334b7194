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
from treadle.checkpoints.quantized.decoding import decode
from treadle.checkpoints.transforms import transposed

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8") / "model"
    sizes = {"hidden_size": 96, "head_dim": 16, "num_key_value_heads": 2, "intermediate_size": 160}
    return families.tiny_model(folder, "ministral3", **sizes).folder


def quantized(original, folder, block, ending="_scale_inv"):
    """Gives the projections every finite code. Returns the matrices that they stand for."""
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
            decoded[name] = codes.float() * factors
            tensors |= {name: codes, name + ending: scales}
            tensors[name.replace("weight", "activation_scale")] = torch.tensor(0.5)
        return tensors

    edit_tensors(shutil.copytree(original, folder), change)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return decoded


@pytest.mark.parametrize(
    ("block", "ending"), [(None, "_scale_inv"), (None, "_scale"), ([48, 64], "_scale_inv")]
)
def test_a_model_stays_in_fp8_and_is_the_one_with_its_values(original, tmp_path, block, ending):
    decoded = quantized(original, folder := tmp_path / "fp8", block, ending)
    tensors = read_contents(locate(folder)).tensors()
    for name, matrix in decoded.items():
        np.testing.assert_array_equal(decode(tensors[name]), matrix.numpy())
    weights = sum(matrix.numel() for matrix in decoded.values())
    assert treadle.describe(folder).config.weight_types["FP8"] == 1.125 * weights
    edit_tensors(plain := shutil.copytree(original, tmp_path / "f32"), lambda old: old | decoded)
    logits = logits_of(folder)
    assert families.relative_error(logits, logits_of(plain)) < 1e-5
    np.testing.assert_array_equal(logits_of(folder, mmap=True), logits)


def test_a_model_is_converted_as_the_one_with_its_matrices_in_bf16(original, tmp_path):
    decoded = quantized(original, folder := tmp_path / "fp8", [48, 32])
    rounded = {name: matrix.bfloat16() for name, matrix in decoded.items()}
    edit_tensors(plain := shutil.copytree(original, tmp_path / "bf16"), lambda old: old | rounded)
    np.testing.assert_array_equal(*(logits_of(each, quantize="f16") for each in (folder, plain)))


def test_blocks_too_narrow_for_the_kernels_are_expanded(original, tmp_path):
    decoded = quantized(original, folder := tmp_path / "fp8", [8, 20])
    with pytest.warns(UserWarning, match="expanded to float32"):
        tensors = read_contents(locate(folder)).tensors()
    np.testing.assert_array_equal(tensors[DOWN].floats(), decoded[DOWN].numpy())


def test_a_matrix_in_square_blocks_can_be_transposed(original, tmp_path):
    """As Qwen3-VL-MoE's experts must be."""
    decoded = quantized(original, folder := tmp_path / "fp8", [64, 64])
    turned = transposed(read_contents(locate(folder)).tensors()[DOWN])
    np.testing.assert_array_equal(decode(turned), decoded[DOWN].T.numpy())
    quantized(original, folder := tmp_path / "rows", [1, 64])
    with pytest.raises(treadle.ModelError, match="not scaled in squares"):
        transposed(read_contents(locate(folder)).tensors()[DOWN]).read()


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (None, f"has no tensor {DOWN}_scale_inv"),
        (torch.ones(2, 2), r"F32 \[2, 2\], .* calls for F32 \[1, 1\]"),
        (torch.ones(1, dtype=torch.int8), "is I8 .* calls for F16 or BF16 or F32"),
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
