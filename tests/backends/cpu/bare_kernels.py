"""Runs the kernels of the extension at argv[1], and prints their name and results.

It does without NumPy, which needs a newer processor than Treadle's own code does.
"""

import hashlib
import importlib.util
import math
import random
import sys
from array import array

ROWS, WIDTH = 20, 256
native = importlib.util.module_from_spec(
    importlib.util.spec_from_file_location("_native", sys.argv[1])
)
native.__spec__.loader.exec_module(native)
random.seed(0)


def zeros(kind, *shape):
    return memoryview(bytearray(array(kind).itemsize * math.prod(shape))).cast(kind, shape)


def matrix(kind, block_size, block_bytes):
    # These bytes make small scales wherever a block keeps them, but no subnormal f16, which QEMU
    # reads as zero and real processors do not.
    stored = bytes(
        random.randrange(4, 32) for _ in range(WIDTH * WIDTH // block_size * block_bytes)
    )
    packed = bytearray(native.packed_bytes(kind, WIDTH, WIDTH))
    cpu.pack_all([(native.Matrix(stored, kind, WIDTH, WIDTH, packed=False), packed)])
    return native.Matrix(packed, kind, WIDTH, WIDTH, packed=True)


cpu = native.Cpu(native.instruction_sets()[0], 2)
arrays = [zeros("f", ROWS, WIDTH) for _ in range(5)]
x, *qkv, out = (native.Buffer(each, native.Rows.TOKENS) for each in arrays)
matrices = [matrix("F16", 1, 2), matrix("Q8_0", 32, 34), matrix("Q4_K", 256, 144)]
projections = [native.Projection(each, native.Floats()) for each in matrices]
# Float32, because QEMU flushes subnormal f16 results to zero and real processors do not.
layout = 64, 64, native.CacheType.f32, native.CacheType.f32
cache = native.KvCache(zeros("B", 4, 2, 16 * native.slot_bytes(*layout)), *layout)

program = native.Program(cpu, ROWS, 32, [1])
program.add(native.EmbedOp(matrix("Q6_K", 256, 210), native.Lookup.token, x, None))
program.add(native.LinearOp(x, None, projections, None, None, qkv))
none = native.Floats()
options = 0, 0.01, 0, True, none, 0, none, none, out, 0, none, False, none
program.add(native.AttentionOp(*qkv, cache, *options))
program.begin(range(ROWS), range(ROWS), [(0, ROWS, [[0]], 0, 0)], [])
program.resume(600)
sampling = [native.Sampling(100, 50, 0.9, 0, 1.1, 0, 0, [], 1, row, -1) for row in range(ROWS)]
tokens = cpu.sample(
    arrays[-1], [(row, sampling[row], array("i", [3]), 1, None) for row in range(ROWS)]
)
print(native.instruction_sets()[0], hashlib.sha256(arrays[-1]).hexdigest(), *tokens)
