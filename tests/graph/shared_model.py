"""A small model with all that a trace may have beyond Llama, and the same model in NumPy.

Its four layers have two caches between them, of different windows, head sizes and RoPE. It has a
second embedding table, an adapter that differs by row, a soft cap, and three outputs.
"""

import itertools
from types import SimpleNamespace

import numpy as np

from treadle.architectures.blocks import linear, self_attention
from treadle.backends import EMBEDDINGS, POSITION_OFFSETS, RowInput, position_offsets
from treadle.config import Rope
from treadle.graph import Graph, KvCache, fuse
from treadle.scheduling import Batch, CacheGroup, Limits, Row
from treadle.weights import Tensor, Weights

VOCABULARY, WIDTH, PAGE, WINDOW, CAP = 40, 32, 4, 6, 3.0
KINDS = [(2, 8, WINDOW, Rope(100.0, 8)), (2, 16, None, Rope(1e4, 8))]  # KV heads, size, window
# Query heads. Two and three ranks divide the layers of one cache in different ways.
HEADS = [4, 4, 2, 6]
OUTPUTS = {"logits": VOCABULARY, "hidden": WIDTH, "score": 1}
GROUPS = CacheGroup(None, 2), CacheGroup(WINDOW, 1)
LIMITS = Limits(pages=17, page_size=PAGE, max_active=3, max_batch_tokens=64, cache_groups=GROUPS)


def random_arrays():
    normal = np.random.default_rng(0).standard_normal
    shapes = dict.fromkeys(("embedding", "second_embedding", "head"), (VOCABULARY, WIDTH))
    shapes |= {"score": (1, WIDTH), "down": (4, WIDTH), "up": (WIDTH, 4)}
    for layer, heads in enumerate(HEADS):
        kv_heads, size, *_ = KINDS[layer % 2]
        shapes[f"{layer}.query"] = heads * size, WIDTH
        shapes[f"{layer}.attention_output"] = WIDTH, heads * size
        if layer < 2:
            shapes |= dict.fromkeys((f"{layer}.key", f"{layer}.value"), (kv_heads * size, WIDTH))
    arrays = {name: normal(shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
    arrays |= {f"{layer}.norm": 1 + normal(WIDTH) / 8 for layer in range(5)}
    arrays |= {f"{layer}.scale": 1 + normal(WIDTH) / 8 for layer in range(4)}
    # Features that do not rotate, and that a q8_0 cache keeps well only if they are smoothed.
    arrays["1.key.bias"] = np.tile(np.r_[np.zeros(15), 100], 2)
    return {name: array.astype(np.float32) for name, array in arrays.items()}


ARRAYS = random_arrays()


def traced():
    g, w = Graph(), Weights({name: Tensor.of(array, name) for name, array in ARRAYS.items()})
    caches = [KvCache(*kind[:3]) for kind in KINDS]
    x = g.embed(w.take("embedding", VOCABULARY, WIDTH)) * WIDTH**0.5
    second = g.embed(w.take("second_embedding", VOCABULARY, WIDTH))
    for layer, heads in enumerate(HEADS):
        own, config = w.scope(str(layer)), SimpleNamespace(num_heads=heads)
        normed = g.rms_norm(x, own.take("norm", WIDTH), 1e-6)
        rope, cache = KINDS[layer % 2][3], caches[layer % 2]
        mixed = self_attention(g, normed, own, config, rope=rope, cache=cache)
        x = x + mixed * own.take("scale", WIDTH) - second
        if layer in (0, 3):
            adapted = linear(g, x, w, "down", 4) * g.input(1, "adapter")
            x = x + linear(g, adapted, w, "up", WIDTH)
    hidden = g.rms_norm(x, w.take("4.norm", WIDTH), 1e-6)
    logits = CAP * g.activation(linear(g, hidden, w, "head", VOCABULARY) / CAP, "tanh")
    score = 1 - linear(g, hidden, w, "score", 1)
    w.check_all_taken()
    return g.finish({"hidden": hidden, "logits": logits, "score": score})


def fused():
    return fuse(traced())


def expected(tokens, adapter, image, positions):
    """Each output for one sequence, in float64."""
    a = {name: array.astype(float) for name, array in ARRAYS.items()}

    def norm(x, weight):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * weight

    def rotated(x, size, rope):
        heads = x.reshape(len(x), -1, size)
        turn = np.exp(1j * np.outer(positions, rope.theta ** -(np.arange(4) / 4)))[:, None]
        pairs = (heads[..., :4] + 1j * heads[..., 4:8]) * turn
        return np.concatenate([pairs.real, pairs.imag, heads[..., 8:]], 2)

    x, stored = a["embedding"][tokens], {}
    for index, row in image.items():
        x[index] = row
    x, behind = x * WIDTH**0.5, np.subtract.outer(*[np.arange(len(tokens))] * 2)
    for layer, heads in enumerate(HEADS):
        kv_heads, size, window, rope = KINDS[layer % 2]
        h = norm(x, a[f"{layer}.norm"])
        if layer < 2:
            keys = rotated(h @ a[f"{layer}.key"].T + a.get(f"{layer}.key.bias", 0), size, rope)
            stored[layer] = keys, (h @ a[f"{layer}.value"].T).reshape(keys.shape)
        keys, values = (each.repeat(heads // kv_heads, 1) for each in stored[layer % 2])
        queries = rotated(h @ a[f"{layer}.query"].T, size, rope)
        scores = np.einsum("qhd,khd->hqk", queries, keys) / size**0.5
        weights = np.exp(scores) * ((behind >= 0) & (behind < (window or len(tokens))))
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), values)
        mixed = mixed.reshape(len(x), -1) @ a[f"{layer}.attention_output"].T
        x = x + mixed * a[f"{layer}.scale"] - a["second_embedding"][tokens]
        if layer in (0, 3):
            x = x + x @ a["down"].T * adapter[:, None] @ a["up"].T
    hidden = norm(x, a["4.norm"])
    logits = CAP * np.tanh(hidden @ a["head"].T / CAP)
    return {"logits": logits, "hidden": hidden, "score": 1 - hidden @ a["score"].T}


def _requests():
    """One supplies nothing, one an adapter, and one an image and its positions."""
    random = np.random.default_rng(1)
    tokens = [random.integers(0, VOCABULARY, count).tolist() for count in (23, 14, 17)]
    image = random.standard_normal((5, WIDTH), np.float32) / WIDTH**0.5
    prompt = np.r_[0:3, [3] * 5, 4:8]
    inputs = {
        1: {"adapter": RowInput({4: np.full((3, 1), -1.0)}, rest=np.array([0.5]))},
        2: {
            EMBEDDINGS: RowInput({3: image}),
            POSITION_OFFSETS: position_offsets(np.tile(prompt, (3, 1))),
        },
    }
    wanted = [
        expected(tokens[0], np.zeros(23), {}, np.arange(23)),
        expected(tokens[1], np.r_[[0.5] * 4, [-1] * 3, [0.5] * 7], {}, np.arange(14)),
        expected(tokens[2], np.zeros(17), dict(enumerate(image, 3)), np.r_[prompt, 8:13]),
    ]
    return tokens, inputs, {name: np.vstack([each[name] for each in wanted]) for name in OUTPUTS}


TOKENS, INPUTS, EXPECTED = _requests()


def run(backend, chunk, together=True, between=lambda tables: None):
    """Each output for all three requests, `chunk` tokens a step.

    As a scheduler would, it takes each group's lowest free page, and frees those behind the window.
    `between` is called after each step, with each request's tables and length.
    """
    free = [list(range(LIMITS.group_pages(group))) for group in (0, 1)]
    tables, results = [([], []) for _ in TOKENS], [{name: [] for name in OUTPUTS} for _ in TOKENS]
    freed, done = [0] * len(TOKENS), [0] * len(TOKENS)

    def row(request):
        start = done[request]
        tokens = TOKENS[request][start : start + chunk]
        done[request] += len(tokens)
        for page in range(freed[request], max(start - WINDOW + 1, 0) // PAGE):
            free[1] = sorted([*free[1], tables[request][1][page]])
            tables[request][1][page], freed[request] = 0, page + 1
        for table, pages in zip(tables[request], free, strict=True):
            table += [pages.pop(0) for _ in range(len(table), -(-done[request] // PAGE))]
        return Row(request, tokens, start, tuple(map(tuple, tables[request])), len(tokens))

    while waiting := [i for i, tokens in enumerate(TOKENS) if done[i] < len(tokens)]:
        rows = tuple(map(row, waiting if together else waiting[:1]))
        assert backend.forward(Batch(rows), INPUTS, lambda: False)
        for each, (first, end) in zip(
            rows, itertools.pairwise(Batch(rows).row_offsets()), strict=True
        ):
            for name, parts in results[each.request_id].items():
                parts.append(backend.output(name, range(first, end)).copy())
        between(zip(tables, done, strict=True))
    return {name: np.vstack([x for each in results for x in each[name]]) for name in OUTPUTS}


def check(outputs, bound=1e-4):
    for name, wanted in EXPECTED.items():
        assert np.abs(outputs[name] - wanted).max() < bound * np.abs(wanted).max(), name
