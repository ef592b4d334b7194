"""Threads wait for one another at the end of each loop that they share, so loops must be few."""

import numpy as np
import pytest

import treadle
from benchmarks import models, scaling
from tests.support.kernels import ISAS, buffer, matrix, random_weights, run_op
from treadle import _native
from treadle.cli.bench import Workload, profile_workload

WIDTH = 1024


def light_ops_and_a_product(cpu, rows):
    """They reuse two buffers, as a trace's ops do."""
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, rows, WIDTH), np.float32)
    out, none = np.empty((rows, 64), np.float32), _native.Floats()
    weight = _native.Floats(random.standard_normal(WIDTH, np.float32))
    weights = matrix(cpu, "Q8_0", random_weights("Q8_0", 64, WIDTH)[0], (64, WIDTH))
    projections = [_native.Projection(weights, none)]
    return out, [
        _native.NormOp(buffer(x), _native.Norm(weight, none, 1e-5, False), buffer(y)),
        _native.ActivateOp(buffer(y), _native.Activation.silu, None, buffer(x)),
        _native.ArithmeticOp(buffer(x), _native.Operator.add, weight, buffer(y)),
        _native.LinearOp(buffer(y), None, projections, None, None, [buffer(out)]),
    ]


@pytest.mark.parametrize(("rows", "apart", "together"), [(1, 1, 1), (8, 1, 1), (40, 5, 2)])
def test_light_ops_add_no_wait_to_a_product_and_change_no_bit(rows, apart, together):
    cpu = _native.Cpu(ISAS[0], 3)
    expected, ops = light_ops_and_a_product(cpu, rows)
    before = cpu.waits()
    for op in ops:
        run_op(cpu, op, [0] * rows)
    assert cpu.waits() - before == apart

    out, ops = light_ops_and_a_product(cpu, rows)
    program, before = _native.Program(cpu, rows, rows, [1]), cpu.waits()
    for op in ops:
        program.add(op)
    program.begin([0] * rows, range(rows), [(0, rows, [[0]], 0, 0)], [])
    while not program.resume(0):
        pass
    assert cpu.waits() - before == together
    assert np.array_equal(out, expected)


def test_a_llama_layer_waits_five_times_for_one_stream_and_ten_for_many(tmp_path):
    path, parts = tmp_path / "m.gguf", (scaling.random_blocks, scaling.add_made_up_words)
    models.write_llama(path, "Q4_K", 2, 512, *parts)
    with treadle.load(path, threads=2, prefix_cache=False, speculate=None) as model:
        one, many = (profile_workload(model, Workload(streams, 2, 2))[1] for streams in (1, 16))
    assert one == 2 * 5 + 1  # four products and attention in each layer, and then the head
    # Each first prepares its rows. The embedding, two selections and sampling add four.
    assert many == 2 * one + 4
