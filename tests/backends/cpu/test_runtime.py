"""The native code refuses what would take it out of bounds, and runs on any x86-64."""

import platform
import shutil
import subprocess
import sys
from array import array
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.support.kernels import ISAS, attention_op, buffer, kv_cache, random_weights, sampling
from treadle import _native
from treadle.backends.cpu.backend import _sampling
from treadle.backends.cpu.repacking import _batches

CPU = _native.Cpu(ISAS[0], 2)
TABLE = _native.Matrix(random_weights("Q8_0", 10, 32)[0], "Q8_0", 10, 32, packed=False)


def rows(count, width):
    return buffer(np.zeros((count, width), np.float32))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (([10], [0], [(0, 1, [[0]], 0, 0)], []), "no such token"),
        (([~10], [0], [(0, 1, [[0]], 0, 0)], []), "no such token"),
        (([0] * 5, [0] * 5, [(0, 5, [[0]], 0, 0)], []), "number of rows"),
        (([0], [], [(0, 1, [[0]], 0, 0)], []), "number of rows"),
        (([0], [0], [(0, 1, [[2]], 0, 0)], []), "no such page"),
        (([0], [0], [(16, 1, [[0]], 0, 0)], []), "too few pages"),
        (([0], [0], [(2**31 - 1, 1, [[0]], 0, 0)], []), "bad sequence"),
        (([0], [0], [(0, 1, [[0], [0]], 0, 0)], []), "number of block tables"),
        (([0], [0], [(-1, 1, [[0]], 0, 0)], []), "bad sequence"),
        (([0], [0], [(0, 2, [[0]], 0, 0)], []), "bad sequence"),
        (([0], [0], [(0, 1, [[0]], -1, 0)], []), "no such state"),
        (([0], [0], [(0, 1, [[0]], 0, 2)], []), "bad sequence"),
        (([0], [-1], [(0, 1, [[0]], 0, 0)], []), "no such position"),
        (([0], [0], [], []), "no sequence"),
        (([0], [0], [(0, 1, [[0]], 0, 0)], [1]), "no such row"),
        (([0], [0], [(0, 1, [[0]], 0, 0)], [], [1]), "ends among"),
        (([0], [0], [(0, 1, [[0]], 0, 0)], [], [-1]), "bad lookahead"),
        (([0] * 3, [0] * 3, [(0, 3, [[0]], 0, 0)], [], [2, 0, 0]), "bad lookahead"),
        (([0], [0], [(0, 1, [[0]], 0, 0)], [], [0, 0]), "number of rows"),
    ],
)
def test_a_bad_step_is_refused(step, reason):
    program = _native.Program(CPU, 4, 16, [2])
    program.add(_native.EmbedOp(TABLE, _native.Lookup.token, rows(4, 32), None))
    with pytest.raises(ValueError, match=reason):
        program.begin(*step)


def test_misshapen_ops_and_matrices_are_refused():
    def ones(size):
        return _native.Floats(np.ones(size, np.float32))

    none, silu, rule = _native.Floats(), _native.Activation.silu, (*[ones(2)] * 3, 0, 1)
    projection = _native.Projection(TABLE, _native.Floats())
    cache, ample = (kv_cache(1, tiles, 8, "f16", "f16") for tiles in (1, 2))
    for op in [
        _native.EmbedOp(TABLE, _native.Lookup.token, rows(3, 32), None),
        _native.EmbedOp(TABLE, _native.Lookup.token, rows(4, 31), None),
        _native.LinearOp(rows(4, 32), None, [projection], None, None, [rows(4, 9)]),
        _native.LinearOp(rows(4, 32), None, [projection], silu, None, [rows(4, 10)]),
        _native.ColumnsOp([rows(4, 8)], [(0, 4, 5)], rows(4, 5)),
        _native.HeadLinearOp(rows(4, 64), [TABLE, TABLE], rows(4, 10)),
        _native.MixtureOp(rows(4, 32), rows(4, 4), [], rows(4, 10), rows(8, 32), rows(4, 32), silu),
        _native.ConvolveOp(rows(4, 8), ones(32), rows(1, 16), rows(4, 8), none, True),
        _native.ConvolveOp(rows(4, 8), ones(24), rows(1, 16), rows(4, 8), ones(7), True),
        _native.EmbedOp(TABLE, _native.Lookup.token, rows(4, 32), 10),
        _native.PositionScaleOp(0.1, 0, rows(4, 1)),
        _native.ScanOp(rows(4, 15), rows(4, 2), 1, 4, *rule, rows(1, 128), rows(4, 8)),
        _native.ScanOp(rows(4, 16), rows(4, 2), 1, 4, *rule, rows(1, 32), rows(4, 8)),
        _native.ArithmeticOp(rows(4, 8), _native.Operator.add, rows(4, 7), rows(4, 8)),
        _native.ArithmeticOp(_native.Floats(), _native.Operator.add, rows(4, 8), rows(4, 8)),
        attention_op(rows(4, 8), None, rows(4, 8), ample, 1, rows(4, 8)),
        attention_op(rows(4, 8), rows(4, 8), rows(4, 8), ample, 1, rows(4, 8), table=1),
        _native.RopeOp(rows(4, 8), rows(4, 8), 0, False, rows(4, 8)),
        attention_op(rows(4, 8), rows(4, 8), rows(4, 8), cache, 1, rows(4, 8)),
    ]:
        with pytest.raises(
            ValueError, match=r"buffer|outputs|cache|columns|state|size|key|table|token|period"
        ):
            _native.Program(CPU, 4, 16, [2]).add(op)
    with pytest.raises(ValueError, match="wrong size"):
        _native.Matrix(np.zeros(33, np.uint8), "Q8_0", 1, 32, packed=False)
    with pytest.raises(ValueError, match="whole blocks"):
        _native.Matrix(np.zeros(34, np.uint8), "Q8_0", 1, 33, packed=False)


def test_only_causal_attention_may_look_ahead():
    def add(causal, lookahead):
        x, none, cache = rows(4, 8), _native.Floats(), kv_cache(1, 2, 8, "f16", "f16")
        options = 0, 1, 0, causal, none, 0, none, none, rows(4, 8), 0, none, lookahead, none
        _native.Program(CPU, 4, 16, [2]).add(_native.AttentionOp(x, x, x, cache, *options))

    add(causal=True, lookahead=True)
    add(causal=False, lookahead=False)
    with pytest.raises(ValueError, match="only causal attention can look ahead"):
        add(causal=False, lookahead=True)


@pytest.mark.parametrize(
    ("row", "options"), [(1, {}), (0, {"logit_bias": [(4, 1.0)]}), (0, {"presence_penalty": 1})]
)
def test_a_draw_outside_the_logits_is_refused(row, options):
    draw = (row, _sampling(sampling(**options)), array("i", [4]), 1, None)
    with pytest.raises(ValueError, match="no such"):
        CPU.sample(np.zeros((1, 4), np.float32), [draw])


def test_an_unknown_instruction_set_is_refused(tiny, monkeypatch):
    monkeypatch.setenv("TREADLE_ISA", "mmx")
    with pytest.raises(treadle.InputError, match=r"'mmx'.*portable"):
        treadle.load(tiny.folder)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
@pytest.mark.parametrize(
    ("processor", "kernels"),
    [("qemu64", "portable"), ("SandyBridge", "portable"), ("Haswell", "avx2")],
)
def test_the_same_build_gives_the_same_bits_on_older_processors(processor, kernels):
    def run(*emulator):
        script = Path(__file__).with_name("bare_kernels.py")
        line = [*emulator, sys.executable, script, _native.__file__]
        return subprocess.run(line, capture_output=True, text=True, check=True).stdout.split()

    name, *results = run("qemu-x86_64", "-cpu", processor)
    assert (name, results) == (kernels, run()[1:])
    assert len(set(results)) > 10  # the tokens differ, so the values were not degenerate


def test_packing_in_batches_never_holds_much_more_than_the_weights():
    sizes = {f"layer {i}": 30 * 2**20 for i in range(100)} | {"head": 500 * 2**20}
    batches, packed = list(_batches(sizes)), 0
    assert sorted(name for batch in batches for name in batch) == sorted(sizes)
    assert len(batches) < 25
    for batch in batches:
        size = sum(sizes[name] for name in batch)
        packed += size
        assert packed + size <= sum(sizes.values()) + 30 * 2**20  # the file's pages, and the copy
