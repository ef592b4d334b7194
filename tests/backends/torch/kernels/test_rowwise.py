import math

import numpy as np
import pytest
import torch

from tests.backends.torch.kernels.rigs import exact, sigmoid, silu
from treadle.backends.torch.kernels import NormWeights, Rotation, load_kernels
from treadle.errors import InputError

FUNCTIONS = {
    "silu": silu,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}


def test_unknown_kernels_are_refused():
    with pytest.raises(InputError, match="'fused' or 'plain', not 'fast'"):
        load_kernels("fast")


@pytest.mark.parametrize(("width", "size", "centered"), [(72, 72, 0), (72, 24, 1), (1800, 600, 0)])
def test_norms_with_and_without_a_residual(rig, width, size, centered):
    norm = NormWeights(
        rig.floats(size), 0.25, rig.floats(size) if centered else None, bool(centered)
    )

    def expected(x):
        runs = x.reshape(2, -1, size)
        runs = runs - centered * runs.mean(2, keepdims=True)
        runs = runs / np.sqrt((runs**2).mean(2, keepdims=True) + 0.25) * exact(norm.weight)
        return (runs + (exact(norm.bias) if centered else 0)).reshape(2, -1)

    x, residual = rig.rows(2, width), rig.rows(2, width, 300)  # whose squares overflow f16
    rig.check(rig.kernels.normalize(x, norm), expected(exact(x)))
    total, normed = rig.kernels.add_norm(x, residual, norm)
    rig.check(total, exact(x) + exact(residual))
    rig.check(normed, expected(exact(x) + exact(residual)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activations(rig, name):
    x, factor, function = rig.rows(2, 1100, 2), rig.rows(2, 1100), FUNCTIONS[name]
    x[0, 0] = -1000
    rig.check(rig.kernels.activate(x, name), function(exact(x)))
    rig.check(rig.kernels.activate(x, name, factor), function(exact(x)) * exact(factor))


def test_tanh_keeps_its_digits_near_zero(rig):
    x = rig.rows(2, 100, 1e-3)
    rig.check(rig.kernels.activate(x, "tanh"), np.tanh(exact(x)))


def test_arithmetic_broadcasts_and_keeps_the_type(rig):
    x, one, vector = rig.rows(3, 40), rig.rows(3, 1), rig.floats(40)
    rig.check(rig.kernels.arithmetic(vector, "subtract", x, rig.dtype), exact(vector) - exact(x))
    rig.check(rig.kernels.arithmetic(one, "multiply", x, rig.dtype), exact(one) * exact(x))


def test_a_gate_of_one_feature_scales_the_row(rig):
    x, factor = rig.rows(3, 1), rig.rows(3, 40)
    rig.check(rig.kernels.activate(x, "sigmoid", factor), sigmoid(exact(x)) * exact(factor))


def test_angles_follow_their_axes_to_far_positions(rig):
    positions, axes = np.array([[0, 131071], [5, 70000], [9, 3]]), [0, 1, 2, 0, 1, 0]
    frequencies = rig.floats(6).abs()
    radians = (positions[axes].T * exact(frequencies)).astype(np.float32).astype(float)
    angles = rig.kernels.angles(rig.ints(positions), frequencies, rig.ints(axes), 1.25)
    assert angles.dtype == torch.float32
    expected = 1.25 * np.hstack([np.cos(radians), np.sin(radians)])
    np.testing.assert_allclose(exact(angles), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("heads", "dim", "dims"), [(9, 64, 64), (3, 40, 12)])
def test_rotation(rig, heads, dim, dims, interleaved):
    x, angles, half = rig.rows(2, heads * dim), rig.floats(2, dims), dims // 2
    expected = exact(x).reshape(2, heads, dim).copy()
    real = np.arange(0, dims, 2) if interleaved else np.arange(half)
    imaginary = real + (1 if interleaved else half)
    turns = exact(angles)[:, None, :half] + 1j * exact(angles)[:, None, half:]
    turned = (expected[..., real] + 1j * expected[..., imaginary]) * turns
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    rig.check(rig.kernels.rotate(x, Rotation(angles, interleaved), dim), expected.reshape(2, -1))
