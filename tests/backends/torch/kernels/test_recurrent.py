import numpy as np
import pytest
import torch

from tests.backends.torch.kernels.rigs import exact, sigmoid, silu
from treadle.config import DeltaHeads

# (start, rows, state slot, kept). Slot 2 belongs to no one, and slot 4 is the spare one.
STEPS = {
    "prefill": [(5, 4, 3, 2), (0, 3, 0, 3), (9, 1, 1, 0)],
    "decode": [(5, 1, 3, 1), (0, 1, 0, 1), (9, 1, 1, 0)],
    "long": [(3, 70, 3, 67), (0, 2, 0, 0)],
}
KINDS = ["prefill", "decode", pytest.param("long", marks=pytest.mark.extended)]


def check_recurrence(rig, kind, shape, run, advance):
    """`advance` takes a state and a row's number, and gives the output and the next state."""
    states = rig.floats(5, *shape)
    states[0] = torch.nan  # which a new sequence must not inherit
    expected, outputs = exact(states), []
    result = run(states, rig.step(STEPS[kind], decode=kind == "decode"))
    for start, rows, slot, kept in STEPS[kind]:
        history = [expected[slot].copy() if start else np.zeros(shape)]
        for _ in range(rows):
            output, state = advance(history[-1], len(outputs))
            outputs.append(output)
            history.append(state)
        expected[slot] = history[kept]
    rig.check(result[: len(outputs)], np.array(outputs))
    np.testing.assert_allclose(exact(states)[:4], expected[:4], rtol=0, atol=1e-5, equal_nan=False)


def padded_rows(kind):
    return sum(rows for _, rows, *_ in STEPS[kind]) + 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("taps", [2, 4])
def test_convolution(rig, kind, taps):
    x, weight = rig.rows(padded_rows(kind), 70), rig.floats(70, taps)

    def advance(state, row):
        window = np.vstack([state, exact(x[row])])
        return silu((window * exact(weight).T).sum(0)), window[1:]

    def run(states, step):
        return rig.kernels.convolve(x, weight, states, step)

    check_recurrence(rig, kind, (taps - 1, 70), run, advance)


@pytest.mark.parametrize(
    ("kind", "h"),
    [
        ("prefill", DeltaHeads(key_heads=2, value_heads=4, key_dim=12, value_dim=10)),
        ("decode", DeltaHeads(key_heads=2, value_heads=4, key_dim=8, value_dim=8, tiled=True)),
        ("decode", DeltaHeads(key_heads=1, value_heads=1, key_dim=128, value_dim=40)),
        pytest.param(
            "long",
            DeltaHeads(key_heads=1, value_heads=1, key_dim=128, value_dim=12),
            marks=pytest.mark.extended,
        ),
    ],
)
def test_delta_rule(rig, kind, h):
    rows, count = padded_rows(kind), h.value_heads
    qkv, a, b = rig.rows(rows, h.qkv_width), rig.rows(rows, count, 4), rig.rows(rows, count)
    rate, bias = -rig.floats(count).exp(), rig.floats(count) - 3
    owners = [j % h.key_heads if h.tiled else j * h.key_heads // count for j in range(count)]

    def advance(state, row):
        both, v = np.split(exact(qkv[row]), [2 * h.key_heads * h.key_dim])
        both = both.reshape(2, h.key_heads, -1)[:, owners]
        q, k = both / np.sqrt((both**2).sum(2, keepdims=True) + 1e-6)
        decay = np.exp(exact(rate) * np.logaddexp(0, exact(a[row]) + exact(bias)))
        state = state * decay[:, None, None]
        error = v.reshape(count, -1) - np.einsum("hk,hkv->hv", k, state)
        state = state + np.einsum("h,hk,hv->hkv", sigmoid(exact(b[row])), k, error)
        return np.einsum("hk,hkv->hv", q, state).ravel() / h.key_dim**0.5, state

    def run(states, step):
        return rig.kernels.delta_rule(qkv, a, b, h, rate, bias, states, step)

    check_recurrence(rig, kind, (count, h.key_dim, h.value_dim), run, advance)
