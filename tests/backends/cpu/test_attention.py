import numpy as np
import pytest

from tests.support.kernels import ISAS, buffer
from treadle import _native

LENGTH = 150  # more than two chunks of the softmax


def sequence(heads, kv_heads, dim):
    random = np.random.default_rng(0)
    widths = (heads * dim, kv_heads * dim, kv_heads * dim)
    return [2 * random.standard_normal((LENGTH, width), np.float32) for width in widths]


def attend(qkv, dim, dtype, isa=ISAS[0], chunk=LENGTH, page_size=16, threads=2):
    """Feeds a sequence in chunks, through shuffled pages that start out full of NaN."""
    pages = np.random.default_rng(1).permutation(-(-len(qkv[0]) // page_size) + 3).tolist()
    tiles = -(-len(pages) * page_size // 16)
    cache = np.full((qkv[1].shape[1] // dim, tiles, _native.tile_elements(dim)), np.nan, dtype)
    *inputs, output = (np.empty((chunk, x.shape[1]), np.float32) for x in (*qkv, qkv[0]))
    program = _native.Program(_native.Cpu(isa, threads), chunk, page_size, len(pages))
    kv = _native.KvCache(cache, dim)
    program.add(_native.AttentionOp(*map(buffer, inputs), kv, dim**-0.5, buffer(output)))
    results = []
    for start in range(0, len(qkv[0]), chunk):
        count = min(chunk, len(qkv[0]) - start)
        for to, x in zip(inputs, qkv, strict=True):
            to[:count] = x[start : start + count]
        program.begin([0] * count, [0] * count, [(start, count, pages)], [])
        assert program.resume(60)
        results.append(output[:count].copy())
    return np.concatenate(results)


def in_float64(qkv, dim, dtype):
    query, key, value = (x.reshape(LENGTH, -1, dim) for x in qkv)
    group = query.shape[1] // key.shape[1]
    key, value = (x.astype(dtype).astype(float).repeat(group, axis=1) for x in (key, value))
    scores = np.einsum("qhd,khd->hqk", query, key) * dim**-0.5
    scores = np.where(np.tri(LENGTH, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, value).reshape(LENGTH, -1)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "shape", [(4, 4, 64), (9, 3, 64), (8, 1, 128), (7, 1, 10), (4, 2, 88), (100, 1, 8), (1, 1, 512)]
)
def test_attention_matches_float64(shape, dtype):
    qkv, dim = sequence(*shape), shape[2]
    np.testing.assert_allclose(attend(qkv, dim, dtype), in_float64(qkv, dim, dtype), atol=5e-5)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shape", [(6, 2, 64), (5, 1, 22), (2, 2, 80)])
def test_chunks_pages_threads_and_instruction_sets_change_no_bit(shape, dtype, isa):
    qkv, dim = sequence(*shape), shape[2]
    expected = attend(qkv, dim, dtype)
    for chunk, page_size, threads in [(1, 16, 1), (1, 5, 2), (2, 32, 3), (7, 1, 2), (65, 24, 3)]:
        result = attend(qkv, dim, dtype, isa, chunk, page_size, threads)
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("isa", ISAS)
def test_an_f16_cache_rounds_to_nearest_even_and_saturates(isa):
    # A lone token attends to itself alone, so it gives its value back as stored.
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    value = np.concatenate([ties, -np.nextafter(ties, 1e9), [1e6, -1e6, 65519, 1e-9]], dtype="f")
    value = np.resize(value, (1, 124 * 512))
    result = attend([np.zeros_like(value), np.zeros_like(value), value], 512, np.float16, isa, 1)
    np.testing.assert_array_equal(result, value.clip(-65504, 65504).astype(np.float16))
