import numpy as np
import pytest
import torch

from tests.backends.torch.kernels.rigs import TOLERANCES, exact
from treadle.backends.torch.kernels import KvPages, PagePool, Rotation, plain
from treadle.backends.torch.memory import token_bytes
from treadle.graph import ops
from treadle.options.loading import KV_TYPES, KvTypes

NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def attention(kv_heads, dim, value_dim=None, window=None, **more):
    return ops.Attention((), (), ops.KvCache(kv_heads, dim, window, value_dim), dim**-0.5, **more)


def contents(pool):
    """[slots, heads, features]"""
    data = exact(pool.data)
    if pool.scales is None:
        return data
    return data * exact(pool.scales).repeat(32, 2)[..., : data.shape[2]]


def bf16(x):
    return torch.tensor(x, dtype=torch.float64).bfloat16().double().numpy()


def reference(op, query, keys, values, seen):
    """One row of queries, over the keys and values at the positions `seen`."""
    query = query.reshape(-1, op.cache.head_dim)
    keys, values = (x.repeat(len(query) // op.cache.kv_heads, 1) for x in (keys, values))
    scores = np.einsum("hd,phd->hp", query, keys) * op.scale
    if op.alibi:
        scores += bf16(np.outer(bf16(op.alibi.slopes), bf16(seen))) * op.alibi.factor
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return np.einsum("hp,phd->hd", weights / weights.sum(1, keepdims=True), values).ravel()


def check_attention(rig, op, heads, spans, page_size=16, kv_types=None, decode=False):
    """Pages are shuffled, and every slot that no query may see holds NaN."""
    needs = [-(-(start + rows) // page_size) for start, rows in spans]
    pages = iter((1 + rig.random.permutation(sum(needs))).tolist())
    tables = [[next(pages) for _ in range(need)] for need in needs]
    kv_types = KvTypes(*(kv_types or [NAMES[rig.dtype]] * 2))
    cache = KvPages.new(op.cache, kv_types, 1 + sum(needs), page_size, rig.device)

    def slots(table, positions):
        return [table[i // page_size] * page_size + i % page_size for i in positions]

    def seen(place):
        return range(max(place + 1 - (op.cache.window or place + 1), 0), place + 1)

    live = [
        slot
        for (start, rows), table in zip(spans, tables, strict=True)
        for slot in slots(table, range(seen(start)[0], start + rows))
    ]
    for pool in filter(None, (cache.keys, cache.values)):
        data = rig.floats(len(live), *pool.data.shape[1:])
        if pool.scales is None:
            pool.data.fill_(torch.nan)[live] = data.to(pool.data.dtype)
        else:
            pool.data[live] = (data * 25).to(torch.int8)
            scales = rig.floats(len(live), *pool.scales.shape[1:]) / 30
            pool.scales.fill_(torch.nan)[live] = scales.half()

    step = rig.step(spans, tables, page_size, decode=decode)
    query = rig.rows(len(step.slots), heads * op.cache.head_dim)
    slopes = torch.tensor(op.alibi.slopes, device=rig.device) if op.alibi else None
    result = rig.kernels.attend(query, cache, step, op, slopes)

    keys, queries = contents(cache.keys), iter(exact(query))
    values = contents(cache.values) if cache.values else keys[..., : op.cache.value_dim]
    expected = [
        reference(op, next(queries), keys[slots(table, at)], values[slots(table, at)], at)
        for (start, rows), table in zip(spans, tables, strict=True)
        for at in map(seen, range(start, start + rows))
    ]
    rig.check(result[: len(expected)], np.array(expected))


CASES = {
    "grouped": (attention(2, 32), 6, 16),
    "odd sizes": (attention(1, 20), 1, 5),
    "window": (attention(1, 16, window=11), 2, 4),
    "alibi": (attention(2, 16, alibi=ops.Alibi((0.7, 0.3, 0.11, 0.013), 0.25)), 4, 16),
    "latent": (attention(1, 56, 40), 3, 16),
}


@pytest.mark.parametrize("case", CASES)
def test_prefill_beside_decode(rig, case, monkeypatch):
    monkeypatch.setattr(plain, "ELEMENTS", 1)
    op, heads, page_size = CASES[case]
    check_attention(rig, op, heads, [(0, 25), (30, 1), (61, 7), (0, 1)], page_size)


@pytest.mark.parametrize("case", CASES)
def test_decode(rig, case):
    op, heads, page_size = CASES[case]
    check_attention(rig, op, heads, [(0, 1), (70, 1), (15, 1)], page_size, decode=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter merges padding rows too
@pytest.mark.parametrize(
    ("op", "rows"),
    [
        (attention(1, 16), 1),
        (attention(1, 16, window=140), 3),
        (attention(1, 16, alibi=ops.Alibi((0.07, 0.013))), 1),
    ],
)
def test_long_histories_are_split_and_merged(rig, op, rows):
    check_attention(rig, op, 2, [(290, rows), (2, 1)], decode=rows == 1)


@pytest.mark.extended
@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize(("op", "heads"), [(attention(1, 576, 512), 16), (attention(1, 64), 71)])
def test_wide_heads_and_large_groups(rig, op, heads, decode):
    check_attention(rig, op, heads, [(40, 1 if decode else 3), (3, 1)], decode=decode)


@pytest.mark.extended
def test_more_sequences_than_one_search_covers(main_rig):
    check_attention(main_rig, attention(1, 16), 1, [(0, 1)] * 257 + [(2, 19)])


@pytest.mark.parametrize(
    ("op", "kv_types"),
    [
        (attention(1, 48), ("q8_0", "bf16")),
        (attention(1, 64), ("f16", "q8_0")),
        (attention(1, 56, 40), ("q8_0", "q8_0")),
        (attention(1, 16), ("f32", "f32")),
    ],
)
def test_cache_types(rig, op, kv_types):
    check_attention(rig, op, 2, [(20, 3)], kv_types=kv_types)


@pytest.mark.parametrize("name", KV_TYPES)
@pytest.mark.parametrize("latent", [False, True])
def test_append_stores_its_rows_and_no_others(rig, name, latent):
    op = attention(1, 48, 32) if latent else attention(9, 48)
    cache = KvPages.new(op.cache, KvTypes(name, name), 3, 4, rig.device)
    assert sum(each.nbytes for each in cache.tensors) == 16 * token_bytes(
        op.cache, KvTypes(name, name)
    )
    step, slots = rig.step([(3, 2)], [[2, 0]], 4, padding=1), [11, 0]
    query, key, value = (rig.rows(3, op.cache.kv_heads * 48) for _ in range(3))
    # A quarter turn, of the first 16 features.
    angles = torch.tensor([[0.0] * 8 + [1.0] * 8] * 3, device=rig.device)
    rotation = None if latent else Rotation(angles, False)
    offset = None if latent else rig.rows(1, op.cache.kv_heads * 48)[0].float()
    turned = rig.kernels.append(
        query, key, None if latent else value, cache, step, rotation, offset
    )

    def heads(x, turn):
        x = exact(x).reshape(3, -1, 48)
        return np.concatenate([-x[..., 8:16], x[..., :8], x[..., 16:]], 2) if turn else x

    rig.check(turned, heads(query, not latent).reshape(3, -1))
    keys = heads(key, False) if latent else heads(key, True) - exact(offset).reshape(-1, 48)
    for pool, rows in ((cache.keys, keys), (cache.values, heads(value, False))):
        if pool is not None:
            expected = np.zeros((12, *rows.shape[1:]))
            expected[slots] = rows[:2]
            # For q8_0, half of one of its 127 steps, and the rounding of its scale.
            error = 0.5 / 127 + 2**-11 if name == "q8_0" else TOLERANCES[pool.data.dtype] / 2
            bound = error * np.abs(rows).max()
            np.testing.assert_allclose(contents(pool)[:12], expected, rtol=0, atol=bound)


@pytest.mark.extended
def test_a_pool_of_more_than_two_billion_elements(main_rig):
    """It is never touched but for one page, so on the CPU it takes no memory."""
    rig, op, page = main_rig, attention(1, 32), 2**22 + 3
    data = torch.empty((page + 2) * 16, 1, 32, dtype=torch.int8, device=rig.device)
    pool = PagePool(data, torch.empty(len(data), 1, 1, dtype=torch.float16, device=rig.device))
    cache, step = KvPages(pool, None, 16), rig.step([(0, 1)], [[page]], 16, padding=0)
    key = rig.ints([[127, *range(31)]]).to(rig.dtype)
    rig.kernels.append(key, key, None, cache, step)
    np.testing.assert_array_equal(exact(data[page * 16]), exact(key))
    rig.check(rig.kernels.attend(rig.rows(1, 32), cache, step, op, None), exact(key))


def test_an_f16_cache_saturates(rig):
    op = attention(1, 16)
    cache, x = KvPages.new(op.cache, KvTypes("f16", "f16"), 1, 1, rig.device), rig.rows(1, 16)
    x[0, 0] = -torch.finfo(rig.dtype).max
    rig.kernels.append(x, x, x, cache, rig.step([(0, 1)], padding=0))
    assert contents(cache.keys)[0, 0, 0] == -65504


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_whole_attention(rig, kv_heads):
    op, query = attention(kv_heads, 16, causal=False), rig.rows(9, 64)
    key, value = rig.rows(9, kv_heads * 16), rig.rows(9, kv_heads * 16)
    keys, values = (exact(x).reshape(9, kv_heads, 16) for x in (key, value))
    expected = [reference(op, row, keys, values, range(9)) for row in exact(query)]
    rig.check(rig.kernels.attend_whole(query, key, value, op), np.array(expected))
