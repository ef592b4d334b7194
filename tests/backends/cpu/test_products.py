import numpy as np
import pytest

from tests.support.kernels import ISAS, buffer, matrix, product, random_weights, run_op
from treadle import _native
from treadle.weights import WEIGHT_TYPES

ROWS = 77  # two whole strips and a part of one
every_type = pytest.mark.parametrize("name", WEIGHT_TYPES)
every_isa = pytest.mark.parametrize("isa", ISAS)


def columns_for(name):
    """More than two spans, the last one partial wherever the type allows."""
    size = WEIGHT_TYPES[name].block_size
    return 512 + (37 if size == 1 else size)


def inputs(count, columns):
    return np.random.default_rng(1).standard_normal((count, columns), np.float32)


def as_encoded(x, name):
    """The activations as a product of this type sees them."""
    kind = WEIGHT_TYPES[name]
    if kind.is_float:
        return x.astype(float)
    blocks = x.reshape(len(x), -1, 256 if kind.block_size == 256 else 32)
    largest = np.abs(blocks).max(-1, keepdims=True)
    return (np.rint(blocks * (127 / largest)) * (largest.astype(float) / 127)).reshape(x.shape)


def assert_is_product(result, x, weights, name):
    encoded = as_encoded(x, name)
    scale = np.abs(encoded) @ np.abs(weights).T + np.abs(encoded).sum(-1, keepdims=True) * 0.01
    assert (np.abs(result - encoded @ weights.T) <= 1e-6 * scale).all()


@every_isa
@every_type
@pytest.mark.parametrize("mmap", [False, True])
def test_weights_decode_to_the_values_of_the_gguf_package(name, isa, mmap):
    shape = (ROWS, columns_for(name))
    data, weights = random_weights(name, *shape)
    cpu, out = _native.Cpu(isa, 2), np.empty(shape, np.float32)
    run_op(
        cpu,
        _native.EmbedOp(
            matrix(cpu, name, data, shape, mmap), _native.Lookup.token, buffer(out), None
        ),
        range(ROWS),
    )
    np.testing.assert_array_equal(out, weights)


@every_type
def test_a_product_matches_float64(name):
    data, weights = random_weights(name, ROWS, columns_for(name))
    x = inputs(9, columns_for(name))
    assert_is_product(product(name, data, ROWS, x), x, weights, name)


@every_isa
@pytest.mark.parametrize("name", [name for name, kind in WEIGHT_TYPES.items() if not kind.is_float])
def test_extreme_weights_and_activations_do_not_overflow(name, isa):
    for fill in (0x00, 0x77, 0x7F, 0x80, 0xFF):
        data, weights = random_weights(name, 32, 512, fill)
        for count in (2, 8):
            x = np.ones((count, 512), np.float32)
            x[1::2] = -1
            assert_is_product(product(name, data, 32, x, isa), x, weights, name)


@every_isa
@every_type
def test_a_row_has_the_same_bits_in_every_tile_thread_and_instruction_set(name, isa):
    data, _ = random_weights(name, ROWS, columns_for(name))
    x = inputs(401, columns_for(name))
    expected = product(name, data, ROWS, x, threads=1)
    for count in (*range(1, 15), 200, 401):
        for mmap in (False, True):
            result = product(name, data, ROWS, x[-count:], isa, 1 + count % 3, mmap)
            np.testing.assert_array_equal(result, expected[-count:])


@every_isa
def test_every_f16_value_is_read_exactly(isa):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(64, 1024)
    cpu, out = _native.Cpu(isa, 1), np.empty(halves.shape, np.float32)
    table = matrix(cpu, "F16", halves.view(np.uint8).ravel(), halves.shape)
    run_op(cpu, _native.EmbedOp(table, _native.Lookup.token, buffer(out), None), range(64))
    np.testing.assert_array_equal(out, halves)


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
