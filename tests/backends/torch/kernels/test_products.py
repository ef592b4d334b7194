import numpy as np
import pytest
import torch

from tests.backends.torch.kernels.rigs import exact, silu, stored
from treadle.backends.torch.kernels import LinearWeights, NormWeights, matrices
from treadle.backends.torch.kernels.matrices import matrix_bytes, upload
from treadle.errors import ModelError
from treadle.weights import WEIGHT_TYPES

CPU = torch.device("cpu")
COMMON = ("BF16", "AWQ128", "Q4_0", "Q4_K", "IQ2_S", "FP8")
# Types whose scales or signs take more bits on a device.
WIDENED = {
    "Q2_K": 1.2,
    "MXFP4": 1.06,
    "NVFP4": 1.12,
    "IQ1_S": 1.08,
    "IQ2_XXS": 1.07,
    "IQ2_XS": 1.06,
    "IQ3_XXS": 1.05,
}


def awkward_width(name):
    """Whole blocks of the type, but no whole number of tiles."""
    return 3 * max(WEIGHT_TYPES[name].block_size, 25)


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_uploads_keep_every_value_and_about_the_size(name, monkeypatch):
    monkeypatch.setattr(matrices, "SLAB", 2 * 512)
    tensor, values = stored(name, 9, 512)
    matrix = upload([tensor.rows(4, 9), tensor.rows(0, 4)], CPU, torch.float32)
    # Three numbers multiply in this type, and their order changes the last bit.
    rounding = 2.0**-22 if name == "NVFP4_SCALED" else 0
    np.testing.assert_allclose(exact(matrix.dense()), np.roll(values, -4, 0), rounding)
    assert matrix.nbytes == matrix_bytes(tensor, torch.float32)
    if not tensor.type.is_float:
        growth = WIDENED.get(name, 1.04)
        assert tensor.nbytes <= matrix.nbytes <= tensor.nbytes * growth


def test_matrices_of_different_types_cannot_be_joined():
    with pytest.raises(ModelError, match=r"Q4_0.*Q8_0.*must be alike"):
        upload([stored("Q4_0", 2, 32)[0], stored("Q8_0", 2, 32)[0]], CPU, torch.float32)


def check_products(rig, name, outputs, width, *row_counts):
    [(matrix, values)] = rig.matrices(name, 1, outputs, width)
    rig.check(rig.kernels.embed(matrix, rig.ints([-1, outputs - 1])), values[[0, -1]])
    for rows in row_counts:
        x = rig.rows(rows, width)
        rig.check(rig.kernels.linear(x, LinearWeights(matrix)), exact(x) @ values.T)


@pytest.mark.parametrize(
    "name",
    [n if n in COMMON else pytest.param(n, marks=pytest.mark.extended) for n in WEIGHT_TYPES],
)
def test_every_type_is_looked_up_and_multiplied(main_rig, name, monkeypatch):
    monkeypatch.setattr(matrices, "SLAB", 3 * awkward_width(name))
    check_products(main_rig, name, 7, awkward_width(name), 1, 3)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["F16", "AWQ128", "Q8_0", "Q4_K", "Q6_K"])
def test_products_of_several_tiles(rig, name):
    check_products(rig, name, 70, 256, 67)
    check_products(rig, name, 9, 2304, 1)


@pytest.mark.extended
def test_a_few_rows_take_narrow_tiles(rig):
    check_products(rig, "Q4_0", 260, 288, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["BF16", "Q4_K", "Q6_K"])
def test_products_of_a_real_size(main_rig, name):
    if main_rig.device == CPU:
        pytest.skip("too large to interpret")
    check_products(main_rig, name, 2048, 8192, 1, 8, 300)


@pytest.mark.parametrize("rows", [1, 18])
@pytest.mark.parametrize(
    ("first", "second", "centered"),
    [("BF16", "BF16", False), ("Q4_0", "F16", True), ("F32", "AWQ128", False)],
)
def test_norm_biases_gate_and_residual(rig, rows, first, second, centered):
    gate, gate_values = rig.matrices(first, 2, 35, 128)[0]
    up, up_values = rig.matrices(second, 2, 35, 128)[1]
    x, residual = rig.rows(rows, 128, 3), rig.rows(rows, 35)
    weight, biases = rig.floats(128), (rig.floats(35), rig.floats(35))
    result = rig.kernels.linear(
        x,
        LinearWeights(gate, biases[0]),
        norm=NormWeights(weight, 0.5, centered=centered),
        up=LinearWeights(up, biases[1]),
        residual=residual,
    )
    v = exact(x) - centered * exact(x).mean(1, keepdims=True)
    v = v / np.sqrt((v * v).mean(1, keepdims=True) + 0.5) * exact(weight)
    gated = silu(v @ gate_values.T + exact(biases[0])) * (v @ up_values.T + exact(biases[1]))
    rig.check(result, gated + exact(residual))


@pytest.mark.parametrize("rows", [1, 5])
def test_logits_are_never_rounded_to_the_dtype(rig, rows):
    [(matrix, _)] = rig.matrices("BF16", 1, 40, 64)
    x = rig.rows(rows, 64)
    logits = rig.kernels.linear(x, LinearWeights(matrix), dtype=torch.float32)
    np.testing.assert_allclose(exact(logits), exact(x) @ exact(matrix.dense()).T, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "width"), [("BF16", 24), ("Q8_0", 64)])
def test_each_head_meets_its_own_matrix(rig, name, width):
    [(matrix, values)] = rig.matrices(name, 1, 3 * 20, width)
    x = rig.rows(5, 3 * width)
    expected = np.einsum("rhi,hoi->rho", exact(x).reshape(5, 3, -1), values.reshape(3, 20, -1))
    rig.check(rig.kernels.head_linear(x, matrix), expected.reshape(5, -1))
