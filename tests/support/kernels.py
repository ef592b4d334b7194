"""Runs single ops on the native kernels, and makes weights of every type for them."""

from dataclasses import fields

import gguf
import numpy as np

from tests.support.blocks import block_values, random_blocks
from treadle import GenerationOptions, _native
from treadle.backends import Sampling
from treadle.options import declared
from treadle.weights import WEIGHT_TYPES

ISAS = _native.instruction_sets()


def sampling(**given):
    """`Sampling` with the options' defaults for all that is not given."""
    known = declared(GenerationOptions)
    defaults = {f.name: known[f.name].default for f in fields(Sampling) if f.name in known}
    return Sampling(**defaults | {"seed": 0, "logit_bias": ()} | given)


def random_weights(name, rows, columns, fill=None):
    """(bytes, the values that they stand for). With `fill`, every byte of quants is that one."""
    random, kind = np.random.default_rng(0), WEIGHT_TYPES[name]
    if kind.is_float:
        data = gguf.quantize(random.standard_normal((rows, columns), np.float32), _ggml(name))
        return data.view(np.uint8).ravel(), gguf.dequantize(data, _ggml(name))
    blocks = random_blocks(name, rows * columns // kind.block_size, fill)
    return blocks.ravel(), block_values(name, blocks).reshape(rows, columns)


def _ggml(name):
    return gguf.GGMLQuantizationType[name]


def matrix(cpu, name, data, shape, mmap=False):
    stored = _native.Matrix(data, name, *shape, packed=False)
    if mmap:
        return stored
    packed = np.empty(_native.packed_bytes(name, *shape), np.uint8)
    cpu.pack_all([(stored, packed)])
    return _native.Matrix(packed, name, *shape, packed=True)


def buffer(array):
    return _native.Buffer(array, _native.Rows.TOKENS)


def kv_cache(heads, tiles, dim, keys, values):
    """It starts out as NaN in every type."""
    types = _native.CacheType[keys], _native.CacheType[values]
    data = np.full((heads, tiles, 16 * _native.slot_bytes(dim, dim, *types)), 0xFF, np.uint8)
    return _native.KvCache(data, dim, dim, *types)


def attention_op(query, key, value, cache, scale, output, window=0, table=0):
    none = _native.Floats()
    return _native.AttentionOp(
        query,
        key,
        value,
        cache,
        table,
        scale,
        window,
        True,
        none,
        0,
        none,
        none,
        output,
        0,
        none,
        False,
        none,
    )


def run_op(cpu, op, tokens):
    program = _native.Program(cpu, len(tokens), len(tokens), [1])
    program.add(op)
    program.begin(tokens, range(len(tokens)), [(0, len(tokens), [[0]], 0, 0)], [])
    assert program.resume(60)


def product(name, data, rows, x, isa=ISAS[0], threads=2, mmap=False):
    cpu, out = _native.Cpu(isa, threads), np.full((len(x), rows), np.nan, np.float32)
    projection = _native.Projection(
        matrix(cpu, name, data, (rows, x.shape[1]), mmap), _native.Floats()
    )
    op = _native.LinearOp(buffer(x), None, [projection], None, None, [buffer(out)])
    run_op(cpu, op, [0] * len(x))
    return out
