from array import array

import numpy as np
import pytest
import torch

from tests.backends.cpu.test_sampling import LOGITS, transformers_distribution
from tests.support import kernels
from tests.support.devices import DEVICES
from treadle.backends import Draw
from treadle.backends.torch import sampling
from treadle.backends.torch.sampling import HostSampler

pytestmark = pytest.mark.parametrize("device", DEVICES[:2])  # Metal samples on the host
BEST = np.argsort(-LOGITS[0]).tolist()


def draw(row=0, prompt=(0,), reply=(), allowed=None, **options):
    return Draw(
        row, kernels.sampling(**options), array("i", [*prompt, *reply]), len(prompt), allowed
    )


def on_device(draws, device, logits=LOGITS):
    return sampling.sample(torch.tensor(logits, device=device), draws).tolist()


def mask(tokens, words=32):
    bits = np.zeros(words * 32, bool)
    bits[tokens] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 3.0, "top_p": 0.05},
        {"temperature": 1.5, "top_p": 0.7, "min_p": 0.2},
        {"temperature": 1.5, "top_k": 50, "top_p": 0.7, "min_p": 0.02, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(device, options):
    prompt, count = [BEST[i] for i in (0, 2, 2, 5)], 4000
    expected = transformers_distribution(prompt, **options) * count
    tokens = on_device([draw(prompt=prompt, seed=seed, **options) for seed in range(count)], device)
    seen = np.bincount(tokens, minlength=len(expected))
    assert not seen[expected == 0].any()
    assert (np.abs(seen - expected) <= 4.5 * np.sqrt(expected) + 3).all()


def test_a_mixed_batch_gives_the_native_samplers_tokens(device):
    random = np.random.default_rng(0)
    logits = (random.standard_normal((5, 1003)) * 2.5).astype(np.float32)
    logits[4] = logits[4].round()  # many ties
    choices = {
        "temperature": [0, 1e-30, 0.5, 1, 3],
        "top_k": [0, 0, 1, 7, 300, 5000],
        "min_p": [0, 0, 0.1, 1],
        "repetition_penalty": [1, 1, 1.7],
        "presence_penalty": [0, 0, -2, 1.5],
        "frequency_penalty": [0, 0, 0.8],
        "logit_bias": [(), (), [(3, 9.0), (1002, 8.0), (17, -np.inf)]],
        "seed": [0, 1, 2**64 - 1, 12345],
        "sample": [0, 1, 2],
    }
    draws = []
    for row in random.integers(5, size=600).tolist():
        options = {name: values[random.integers(len(values))] for name, values in choices.items()}
        likely = np.argsort(-logits[row])[:6]
        history = random.choice(likely, 3), random.choice(likely, random.integers(9))
        draws.append(draw(row, *history, **options))
    host = HostSampler(1003, 5, threads=1)
    host.take(torch.tensor(logits))
    expected = host.sample(draws).tolist()
    assert on_device(draws, device, logits) == expected
    assert len(set(expected)) > 100


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 2}, {"top_p": 0.9}], ids=str)
def test_only_allowed_tokens_are_drawn(device, options):
    allowed = [31, 32, 1002]
    draws = [draw(allowed=mask(allowed), seed=seed, **options) for seed in range(50)]
    others = [draw(temperature=0), draw(allowed=mask([5], words=1)), draw(allowed=mask([]))]
    *tokens, free, short, none = on_device(draws + others, device)
    assert max(allowed, key=LOGITS[0].item) in set(tokens) <= set(allowed)
    assert (free, short, none) == (BEST[0], 5, sampling.NO_TOKEN)


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 3}, {"top_p": 0.5}], ids=str)
def test_logits_that_are_not_finite_give_no_token_and_spoil_no_other_row(device, options):
    logits = np.tile(LOGITS, (4, 1))
    logits[0, 700], logits[1, 9], logits[2] = np.nan, np.inf, -np.inf
    tokens = on_device([draw(row, **options) for row in range(4)], device, logits)
    assert tokens == [sampling.NO_TOKEN] * 3 + on_device([draw(**options)], device)


def test_logprobs_match_float64_and_ties_go_to_the_lower_id(device):
    logits = np.random.default_rng(1).integers(-9, 9, (70, 500)).astype(np.float32)
    expected = logits - np.log(np.exp(logits.astype(np.float64)).sum(1, keepdims=True))
    rows, tops = list(range(69, -1, -1)), [0, 3, 20, 600, 1] * 14
    results = sampling.logprobs(torch.tensor(logits, device=device), rows, range(70), tops)
    for token, (row, top, result) in enumerate(zip(rows, tops, results, strict=True)):
        best = np.argsort(-logits[row], kind="stable")[:top]
        assert (result.token_id, [i for i, _ in result.top]) == (token, best.tolist())
        scores = [result.logprob, *(score for _, score in result.top)]
        np.testing.assert_allclose(scores, expected[row, [token, *best]], atol=1e-5)
