import numpy as np
import pytest
import torch

from tests.support.kernels import ISAS, attention_op, buffer, kv_cache
from treadle import _native

LENGTH = 150  # more than two chunks of the softmax
TYPES = ["f32,f32", "f16,f16", "bf16,bf16", "q8_0,q8_0", "f16,q8_0", "f32,f16"]


def sequence(heads, kv_heads, dim, length=LENGTH):
    random = np.random.default_rng(0)
    widths = (heads * dim, kv_heads * dim, kv_heads * dim)
    return [2 * random.standard_normal((length, width), np.float32) for width in widths]


def attend(qkv, dim, types, isa=ISAS[0], chunk=LENGTH, page_size=16, threads=2, window=0):
    """Feeds a sequence in chunks, through shuffled pages that start out full of NaN."""
    pages = np.random.default_rng(1).permutation(-(-len(qkv[0]) // page_size) + 3).tolist()
    tiles = -(-len(pages) * page_size // 16)
    kv = kv_cache(qkv[1].shape[1] // dim, tiles, dim, *types.split(","))
    *inputs, output = (np.empty((chunk, x.shape[1]), np.float32) for x in (*qkv, qkv[0]))
    program = _native.Program(_native.Cpu(isa, threads), chunk, page_size, [len(pages)])
    program.add(attention_op(*map(buffer, inputs), kv, dim**-0.5, buffer(output), window))
    results = []
    for start in range(0, len(qkv[0]), chunk):
        count = min(chunk, len(qkv[0]) - start)
        for to, x in zip(inputs, qkv, strict=True):
            to[:count] = x[start : start + count]
        program.begin([0] * count, [0] * count, [(start, count, [pages], 0, 0)], [])
        assert program.resume(60)
        results.append(output[:count].copy())
    return np.concatenate(results)


def as_stored(x, kind):
    if kind != "q8_0":
        dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[kind]
        return torch.tensor(x).to(dtype).double().numpy()
    blocks = np.split(x, range(32, x.shape[-1], 32), axis=-1)
    sizes = [np.abs(block).max(-1, keepdims=True) for block in blocks]
    parts = [
        np.rint(b * (127 / s)) * (s / 127).astype(np.float16)
        for b, s in zip(blocks, sizes, strict=True)
    ]
    return np.concatenate(parts, axis=-1).astype(float)


def in_float64(qkv, dim, types, window):
    length = len(qkv[0])
    query, key, value = (x.reshape(length, -1, dim) for x in qkv)
    group = query.shape[1] // key.shape[1]
    key, value = (
        as_stored(x, kind).repeat(group, axis=1)
        for x, kind in zip((key, value), types.split(","), strict=True)
    )
    scores = np.einsum("qhd,khd->hqk", query, key) * dim**-0.5
    scores = np.where(np.tri(length) - np.tri(length, k=-(window or length)), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, value).reshape(length, -1)


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("window", [0, 3, 70])
@pytest.mark.parametrize(
    "shape", [(4, 4, 64), (9, 3, 64), (8, 1, 128), (7, 1, 10), (4, 2, 88), (100, 1, 8), (1, 1, 512)]
)
def test_attention_matches_float64(shape, types, window):
    qkv, dim = sequence(*shape), shape[2]
    np.testing.assert_allclose(
        attend(qkv, dim, types, window=window), in_float64(qkv, dim, types, window), atol=5e-5
    )


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("window", [0, 3, 70])
@pytest.mark.parametrize("shape", [(6, 2, 64), (5, 1, 22), (2, 2, 80)])
def test_chunks_pages_threads_and_instruction_sets_change_no_bit(shape, types, window, isa):
    qkv, dim = sequence(*shape), shape[2]
    expected = attend(qkv, dim, types, window=window)
    for chunk, page_size, threads in [(1, 16, 1), (1, 5, 2), (2, 32, 3), (7, 1, 2), (65, 24, 3)]:
        result = attend(qkv, dim, types, isa, chunk, page_size, threads, window)
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("window", [0, 70, 600])
@pytest.mark.parametrize("shape", [(1, 1, 22), (6, 2, 16)])
def test_threads_that_share_a_long_history_change_no_bit(shape, window):
    qkv, dim, types = sequence(*shape, length=1100), shape[2], "f16,f16"  # three segments
    expected = attend(qkv, dim, types, chunk=1100, threads=1, window=window)
    np.testing.assert_allclose(expected, in_float64(qkv, dim, types, window), atol=5e-5)
    # The slow portable kernels take one way of running, and every other set all three.
    ways = [(1, 16, 2), (30, 5, 3), (333, 16, 64)]
    runs = [(isa, *way) for isa in ISAS[:-1] or ISAS for way in ways] + [(ISAS[-1], *ways[0])]
    for isa, chunk, page_size, threads in runs:
        result = attend(qkv, dim, types, isa, chunk, page_size, threads, window)
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("isa", ISAS)
def test_an_f16_cache_rounds_to_nearest_even_and_saturates(isa):
    # A lone token attends to itself alone, so it gives its value back as stored.
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    value = np.concatenate([ties, -np.nextafter(ties, 1e9), [1e6, -1e6, 65519, 1e-9]], dtype="f")
    value = np.resize(value, (1, 124 * 512))
    result = attend([np.zeros_like(value), np.zeros_like(value), value], 512, "f16,f16", isa, 1)
    np.testing.assert_array_equal(result, value.clip(-65504, 65504).astype(np.float16))
