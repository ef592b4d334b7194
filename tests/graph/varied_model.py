"""A small model with a different kind of mixer and MLP in each layer, and the same model in NumPy.

| Layer | Mixer | MLP |
|---|---|---|
| 0 | Attention with a window, a soft cap, sinks, lookahead and scaled queries | Clamped experts |
| 1 | A convolution without SiLU | A GELU gate, clamped |
| 2 | A convolution with a bias, a scan and a grouped norm | Ungated experts |
| 3 | Attention with lookahead, to the first layer's cache | GELU experts, each with a scale |
"""

import numpy as np

from treadle.backends import EMBEDDINGS, LOOKAHEAD, RowInput, lookahead
from treadle.config import Rope, Routing
from treadle.graph import ClampedSwiglu, Expert, Graph, KvCache, Projection, ScanHeads
from treadle.scheduling import Batch, CacheGroup, Limits, Row
from treadle.weights import Tensor

VOCABULARY, WIDTH, WINDOW, PAGE, PAD = 40, 32, 6, 4, 7
SCAN, STEP_LIMITS = ScanHeads(heads=6, head_dim=20, groups=2, state_dim=12), (0.3, 1.2)
EXPERTS, HIDDEN = 5, 48
LIMITS = Limits(
    pages=40,
    page_size=PAGE,
    max_active=2,
    max_batch_tokens=128,
    state_slots=2,
    cache_groups=(CacheGroup(None, 1),),
)
_random = np.random.default_rng(0)
ARRAYS = {}


def _weight(name, *shape, mean=0.0):
    if name not in ARRAYS:
        spread = shape[1] ** -0.5 if len(shape) == 2 else 0.5
        ARRAYS[name] = _random.normal(mean, spread, shape).astype(np.float32)
    return Tensor.of(ARRAYS[name], name)


def traced():
    g, w, cache = Graph(), _weight, KvCache(2, 8, WINDOW)

    def linear(x, name, width, bias=None):
        return g.linear(x, Projection(w(name, width, x.width), bias))

    def norm(x):
        return g.rms_norm(x, Tensor.of(np.ones(WIDTH)), 1e-6)

    def rotated(x):
        return g.rope(x, Rope(100.0, 8), 8)

    def experts(x, name, activation, routing, **options):
        shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
        every = []
        for e in range(EXPERTS):
            matrices = [w(f"{name}.{e}.{role}", *shape) for role, shape in shapes.items()]
            biases = [w(f"{name}.{e}.{role}.bias", shape[0]) for role, shape in shapes.items()]
            expert = Expert(*matrices, *(() if activation == "gelu_tanh" else biases))
            every.append(expert._replace(gate=None) if activation == "relu2" else expert)
        routes = g.route(linear(x, f"{name}.router", EXPERTS), routing, **options)
        return g.experts(x, routes, every, activation)

    x = g.embed(w("embedding", VOCABULARY, WIDTH))
    second = g.embed(w("second", VOCABULARY, WIDTH), supplied_as=PAD)

    h = norm(x)
    query = rotated(linear(h, "0.query", 48) * g.position_scale(0.4, 5))
    key = rotated(linear(h, "0.key", 16, w("0.key.bias", 16, mean=1)))
    g.store(cache, key, linear(h, "0.value", 16))
    mixed = g.attend(query, cache, soft_cap=2.0, sinks=w("sinks", 6, mean=1), lookahead=True)
    x = x + linear(mixed, "0.output", WIDTH)
    x = x + experts(norm(x), "0", ClampedSwiglu(0.8, 1.702), Routing(top_k=2))

    x = x + g.causal_convolution(norm(x), w("1.taps", WIDTH, 3), silu=False)
    h = norm(x)
    hidden = g.gate(linear(h, "1.gate", HIDDEN), linear(h, "1.up", HIDDEN), "gelu_tanh")
    x = x + linear(g.clamp(hidden, -0.3, 0.6), "1.down", WIDTH)

    h, width = norm(x), SCAN.xbc_width
    xbc = g.causal_convolution(linear(h, "2.xbc", width), w("2.taps", width, 4), w("2.bias", width))
    rule = w("rate", 6, mean=-1.5), w("step_bias", 6), w("skip", 6)
    y = g.selective_scan(xbc, linear(h, "2.steps", 6), SCAN, *rule, STEP_LIMITS)
    y = g.gate(linear(h, "2.z", SCAN.width), y)
    x = x + linear(g.rms_norm(y, w("2.norm", SCAN.width), 1e-6, groups=2), "2.output", WIDTH)
    x = x + experts(norm(x), "2", "relu2", Routing(top_k=2, sigmoid=True), epsilon=0.25)

    mixed = g.attend(rotated(linear(norm(x), "3.query", 32)), cache, lookahead=True)
    x = x + linear(mixed, "3.output", WIDTH) + second
    x = x + experts(norm(x), "3", "gelu_tanh", Routing(top_k=2), scales=w("scales", EXPERTS))
    return g.finish(linear(norm(x), "head", VOCABULARY))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu_tanh(x):
    return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def attention(query, key, value, window, spans, cap=None, sinks=None):
    """In float64, from [tokens, heads, features]. The tokens of a span see each other."""
    key, value = (each.repeat(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query.swapaxes(0, 1) @ key.transpose(1, 2, 0) / query.shape[2] ** 0.5
    behind = np.subtract.outer(*[np.arange(len(query))] * 2)
    seen = behind >= 0
    for span in spans:
        seen[np.ix_(span, span)] = True
    weights = np.exp(cap * np.tanh(scores / cap) if cap else scores) * (seen & (behind < window))
    totals = weights.sum(2, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return (weights / totals @ value.swapaxes(0, 1)).swapaxes(0, 1).reshape(len(query), -1)


def expected(tokens, spans, image):
    """The logits of one sequence, in float64."""
    a, count = {name: array.astype(float) for name, array in ARRAYS.items()}, len(tokens)

    def linear(x, name):
        return x @ a[name].T

    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def rotated(x):
        heads = x.reshape(count, -1, 8)
        turn = np.exp(1j * np.outer(np.arange(count), 100.0 ** -(np.arange(4) / 4)))[:, None]
        pairs = (heads[..., :4] + 1j * heads[..., 4:]) * turn
        return np.concatenate([pairs.real, pairs.imag], 2)

    def convolved(x, taps):
        padded = np.pad(x, ((taps.shape[1] - 1, 0), (0, 0)))
        return sum(padded[i : i + count] * tap for i, tap in enumerate(taps.T))

    def experts(x, name, function, score=np.exp, epsilon=0, scales=1, biased=True):
        def project(x, role):
            return linear(x, f"{name}.{role}") + biased * a[f"{name}.{role}.bias"]

        scores = score(linear(x, f"{name}.router"))
        scores *= scores >= np.sort(scores)[:, -2:-1]
        weights = scores / (scores.sum(1, keepdims=True) + epsilon) * scales
        return sum(
            weights[:, e, None]
            * project(function(project(x, f"{e}.gate"), project(x, f"{e}.up")), f"{e}.down")
            for e in range(EXPERTS)
        )

    def clamped(gate, up):
        gate = np.minimum(gate, 0.8)
        return gate * sigmoid(1.702 * gate) * (up.clip(-0.8, 0.8) + 1)

    x, second = a["embedding"][tokens], a["second"][tokens]
    for span in spans:
        x[span], second[span] = image[: len(span)], a["second"][PAD]

    h = norm(x)
    query = rotated(linear(h, "0.query") * (1 + 0.4 * np.log1p(np.arange(count) // 5))[:, None])
    cached = rotated(linear(h, "0.key") + a["0.key.bias"]), linear(h, "0.value").reshape(-1, 2, 8)
    x = x + linear(attention(query, *cached, WINDOW, spans, 2.0, a["sinks"]), "0.output")
    x = x + experts(norm(x), "0", clamped)

    x = x + convolved(norm(x), a["1.taps"])
    hidden = gelu_tanh(linear(norm(x), "1.gate")) * linear(norm(x), "1.up")
    x = x + linear(hidden.clip(-0.3, 0.6), "1.down")

    h = norm(x)
    xbc = convolved(linear(h, "2.xbc"), a["2.taps"]) + a["2.bias"]
    inputs, b, c = np.split(xbc * sigmoid(xbc), [SCAN.width, SCAN.width + 24], 1)
    inputs, (b, c) = inputs.reshape(-1, 6, 20), (v.reshape(-1, 2, 12).repeat(3, 1) for v in (b, c))
    steps = np.logaddexp(0, linear(h, "2.steps") + a["step_bias"]).clip(*STEP_LIMITS)
    state, y = np.zeros((6, 20, 12)), inputs * a["skip"][:, None]
    for t, step in enumerate(steps):
        state *= np.exp(step * a["rate"])[:, None, None]
        state += np.einsum("h,hp,hn->hpn", step, inputs[t], b[t])
        y[t] += np.einsum("hpn,hn->hp", state, c[t])
    z = linear(h, "2.z")
    y = norm((y.reshape(count, -1) * z * sigmoid(z)).reshape(count, 2, -1)).reshape(count, -1)
    x = x + linear(y * a["2.norm"], "2.output")
    x = x + experts(norm(x), "2", lambda _, up: np.maximum(up, 0) ** 2, sigmoid, epsilon=0.25)

    mixed = attention(rotated(linear(norm(x), "3.query")), *cached, WINDOW, spans)
    x = x + linear(mixed, "3.output") + second
    x = x + experts(norm(x), "3", lambda g, u: gelu_tanh(g) * u, scales=a["scales"], biased=False)
    return linear(norm(x), "head")


traced()  # which makes the arrays
TOKENS = [_random.integers(0, VOCABULARY, count).tolist() for count in (21, 17)]
SPANS = [[range(2, 11), range(11, 14)], []]  # one is longer than the window, and they touch
_IMAGE = _random.standard_normal((9, WIDTH), np.float32)
INPUTS = {
    0: {
        EMBEDDINGS: RowInput({span.start: _IMAGE[: len(span)] for span in SPANS[0]}),
        LOOKAHEAD: lookahead(SPANS[0]),
    }
}
EXPECTED = [expected(*each, _IMAGE) for each in zip(TOKENS, SPANS, strict=True)]


def row(request, start, tokens, logits=None, drafts=0):
    pages = tuple(range(39 - request, 0, -2))[: -(-(start + len(tokens)) // PAGE)]
    wanted = len(tokens) if logits is None else logits
    return Row(request, tokens, start, (pages,), wanted, request, drafts)


def run(backend, chunk, together=True, drafts=()):
    """The logits of both requests, in chunks that go on to the end of a span."""
    results = [np.zeros((0, VOCABULARY), np.float32) for _ in TOKENS]

    def next_row(request):
        start = len(results[request])
        end = next((s.stop for s in SPANS[request] if start + chunk - 1 in s), start + chunk)
        guesses = () if any(end + len(drafts) > s.start >= end for s in SPANS[request]) else drafts
        return row(request, start, [*TOKENS[request][start:end], *guesses], drafts=len(guesses))

    while waiting := [i for i, tokens in enumerate(TOKENS) if len(results[i]) < len(tokens)]:
        batch = Batch(tuple(map(next_row, waiting if together else waiting[:1])))
        assert backend.forward(batch, INPUTS, lambda: False)
        for each, first in zip(batch.rows, batch.row_offsets(), strict=False):
            logits = backend.output("logits", range(first, first + len(each.tokens) - each.drafts))
            results[each.request_id] = np.vstack([results[each.request_id], logits])
    return np.vstack(results)


def check(logits, bound=1e-4):
    np.testing.assert_allclose(logits, np.vstack(EXPECTED), atol=bound, rtol=0)
