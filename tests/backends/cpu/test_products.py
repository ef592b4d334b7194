import ctypes
from pathlib import Path

import numpy as np
import pytest

from tests.support import kernels
from tests.support.blocks import block_values, random_blocks
from tests.support.kernels import ISAS, buffer, matrix, product, run_op
from treadle import _native
from treadle.weights import WEIGHT_TYPES

ROWS = 77  # two whole strips and a part of one
INTEGER_TYPES = [name for name, kind in WEIGHT_TYPES.items() if not kind.is_float and name != "FP8"]
every_type = pytest.mark.parametrize("name", WEIGHT_TYPES)
every_isa = pytest.mark.parametrize("isa", ISAS)


def random_weights(name, rows, columns, fill=None):
    """With NF4's levels rounded to 127ths, as the CPU's integer products have them."""
    data, weights = kernels.random_weights(name, rows, columns, fill)
    if name == "NF4":
        step = data.view(np.float32)[::9, None] * np.float32(1 / 127)
        weights = (np.rint(weights.reshape(-1, 64) / step) * step).reshape(rows, columns)
    return data, weights


def decoded(name, data, shape, isa=ISAS[0], mmap=False):
    cpu, out = _native.Cpu(isa, 2), np.empty(shape, np.float32)
    table = matrix(cpu, name, data, shape, mmap)
    run_op(cpu, _native.EmbedOp(table, _native.Lookup.token, buffer(out), None), range(shape[0]))
    return out


def columns_for(name):
    """More than two spans, the last one partial wherever the type allows."""
    size = WEIGHT_TYPES[name].block_size
    return 512 + (37 if size == 1 else size)


def inputs(count, columns):
    """Most spans have an outlier or two, and the last row has more than are set apart."""
    random = np.random.default_rng(1)
    x = random.standard_normal((count, columns), np.float32)
    x[random.random(x.shape) < 0.005] *= 100
    x[-1, :250:25] = (-3.0) ** np.arange(4, 14)
    return x


def outliers_of(x):
    """In each 256 columns, up to 7 values that are 16 times the mean size of those that remain."""
    outliers = np.zeros_like(x)
    for row, first in np.ndindex(len(x), -(-x.shape[1] // 256)):
        sizes = np.abs(x[row, 256 * first :][:256])
        for _ in range(7):
            if not sizes.any() or sizes.max() <= 16 * sizes[sizes > 0].mean():
                break
            column = 256 * first + sizes.argmax()
            outliers[row, column], sizes[column % 256] = x[row, column], 0
    return outliers


def as_encoded(x, name):
    """The activations as a product of this type sees them."""
    if name not in INTEGER_TYPES:
        return x.astype(float)
    outliers = outliers_of(x)
    blocks = (x - outliers).reshape(len(x), -1, 256 if WEIGHT_TYPES[name].block_size == 256 else 32)
    largest = np.abs(blocks).max(-1, keepdims=True)
    rounded = np.rint(blocks * (127 / largest)) * (largest.astype(float) / 127)
    return rounded.reshape(x.shape) + outliers


def assert_is_product(result, x, weights, name):
    encoded = as_encoded(x, name)
    offset = 0.01 * (128 if name == "AFFINE8" else 1)  # what is added to a weight, and taken out
    scale = np.abs(encoded) @ np.abs(weights).T + np.abs(encoded).sum(-1, keepdims=True) * offset
    assert (np.abs(result - encoded @ weights.T) <= 1e-6 * scale).all()


@every_isa
@every_type
@pytest.mark.parametrize("mmap", [False, True])
def test_weights_decode_to_the_values_of_the_gguf_package(name, isa, mmap):
    shape = (ROWS, columns_for(name))
    data, weights = random_weights(name, *shape)
    # These two have three terms, which may round in another order.
    rounding = 2**-22 * np.abs(weights).max() if name in ("NVFP4_SCALED", "AFFINE8") else 0
    np.testing.assert_allclose(decoded(name, data, shape, isa, mmap), weights, 0, rounding)


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0"])
def test_what_the_gguf_package_lacks_decodes_to_llama_cpps_values(llama_cpp, name):
    data, weights = random_weights(name, 32, 256)
    library = ctypes.CDLL(str(next(Path(llama_cpp.__file__).parent.glob("lib/libggml-base.*"))))
    theirs = np.empty_like(weights)
    library[f"dequantize_row_{name.lower()}"](data.ctypes, theirs.ctypes, ctypes.c_int64(32 * 256))
    np.testing.assert_array_equal(decoded(name, data, (32, 256)), theirs)
    np.testing.assert_array_equal(weights, theirs)


@every_isa
def test_every_scale_of_nvfp4_is_read_exactly(isa):
    blocks = random_blocks("NVFP4", 64)
    blocks[:, :4] = np.arange(256).reshape(64, 4)
    result = decoded("NVFP4", blocks.ravel(), (64, 64), isa)
    np.testing.assert_array_equal(result, block_values("NVFP4", blocks))


@every_type
def test_a_product_matches_float64(name):
    data, weights = random_weights(name, ROWS, columns_for(name))
    x = inputs(9, columns_for(name))
    assert_is_product(product(name, data, ROWS, x), x, weights, name)


@pytest.mark.parametrize("name", INTEGER_TYPES)
def test_an_outlier_in_any_column_costs_its_neighbours_no_precision(name):
    data, weights = random_weights(name, 32, 256)
    x = np.random.default_rng(2).choice(np.float32([-1, 1]), (256, 256))  # which int8 holds exactly
    np.fill_diagonal(x, 300.7)  # beside which they would all round to zero
    together = product(name, data, 32, x, threads=1)
    np.testing.assert_allclose(together, x.astype(float) @ weights.T, 0, 1e-3 * abs(weights).max())
    for row in range(0, 256, 5):
        alone = product(name, data, 32, x[row : row + 1], threads=1)
        np.testing.assert_array_equal(alone[0], together[row])


@every_isa
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "NVFP4"])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(name, bad, isa):
    data, _ = random_weights(name, 32, 512)
    x = inputs(9, 512)
    expected = product(name, data, 32, x, isa)
    x[-1, 3], expected[-1] = bad, np.nan  # among outliers
    for count in (1, 9):
        np.testing.assert_array_equal(product(name, data, 32, x[-count:], isa), expected[-count:])


@every_isa
@pytest.mark.parametrize("name", ["NVFP4", "NVFP4_SCALED"])
@pytest.mark.parametrize("first", [0x00, 0x01, 0x7E, 0xFF])
def test_nvfp4_is_exact_however_far_apart_its_scales_are(name, first, isa):
    """Many rows take integer scales where a span's allow it, and one row always takes floats.

    Each strip has one code, of all 256, beside a scale that is zero, least, greatest or NaN.
    """
    blocks = random_blocks(name, 256 * 32)
    scales = blocks[:, -36:-32]
    scales[:, 0], scales[:, 1:] = first, np.arange(256).repeat(32)[:, None]
    data, x = blocks.ravel(), inputs(6, 256)[:, :64].copy()
    x[::2, :16] = 0  # which leaves the other scales
    together = product(name, data, len(blocks), x, isa, 1)
    assert_is_product(together, x, block_values(name, blocks), name)
    for row in (0, 5):
        alone = product(name, data, len(blocks), x[row : row + 1], isa, 1)
        np.testing.assert_array_equal(alone[0], together[row])


@every_isa
@pytest.mark.parametrize("name", INTEGER_TYPES)
def test_extreme_weights_and_activations_do_not_overflow(name, isa):
    for fill in (0x00, 0x77, 0x7F, 0x80, 0xFF, None):
        data, weights = random_weights(name, 32, 512, fill)
        # Row i has the signs of the weights' row i, so that nothing cancels.
        aligned = np.where(weights < 0, np.float32(-1), np.float32(1))
        for x in (np.ones_like(aligned), aligned):
            for rows in (x[:1], -x[:1], x, -x):
                assert_is_product(product(name, data, 32, rows, isa, 1), rows, weights, name)


@every_isa
@every_type
def test_a_row_has_the_same_bits_in_every_tile_thread_and_instruction_set(name, isa):
    data, _ = random_weights(name, ROWS, columns_for(name))
    counts = [*range(1, 15), 23]
    if name in ("F16", "Q8_0", "Q4_K"):  # several blocks of rows, in each encoding
        counts += [200, 401]
    x = inputs(counts[-1], columns_for(name))
    expected = product(name, data, ROWS, x, threads=1)
    for count in counts:
        for mmap in (False, True):
            result = product(name, data, ROWS, x[-count:], isa, 1 + count % 3, mmap)
            np.testing.assert_array_equal(result, expected[-count:])


@every_isa
def test_every_f16_value_is_read_exactly(isa):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(64, 1024)
    result = decoded("F16", halves.view(np.uint8).ravel(), halves.shape, isa)
    np.testing.assert_array_equal(result, halves)


@every_isa
def test_a_multiply_add_rounds_once(isa):
    # (2^24 + 2) + (1 - 2^-46) is just short of a tie, which a sum in double would land on.
    weights = np.array([[1, 1 + 2**-23]], np.float32)
    x = np.array([[2**24 + 2, 1 - 2**-23]], np.float32)
    assert product("F32", weights.view(np.uint8).ravel(), 1, x, isa)[0, 0] == 2**24 + 2


def test_one_op_multiplies_matrices_of_different_types():
    cpu, x = _native.Cpu(ISAS[0], 2), inputs(5, 512)
    rows = {"Q4_K": 40, "F16": 7, "Q8_0": 64, "Q6_K": 33}
    stored = {name: random_weights(name, count, 512) for name, count in rows.items()}
    outputs = {name: np.empty((5, count), np.float32) for name, count in rows.items()}
    matrices = [matrix(cpu, name, stored[name][0], (count, 512)) for name, count in rows.items()]
    projections = [_native.Projection(each, _native.Floats()) for each in matrices]
    buffers = [buffer(output) for output in outputs.values()]
    run_op(cpu, _native.LinearOp(buffer(x), None, projections, None, None, buffers), [0] * 5)
    for name, output in outputs.items():
        assert_is_product(output, x, stored[name][1], name)
