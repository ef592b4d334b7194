from array import array

import numpy as np
import pytest
import torch
import transformers

from tests.support.kernels import ISAS, sampling
from treadle import _native
from treadle.backends.cpu.backend import _sampling

LOGITS = (np.random.default_rng(0).standard_normal((1, 1003)) * 2.5).astype(np.float32)
CPU = _native.Cpu(ISAS[0], 2)


def draw(seeds, logits=LOGITS, prompt=(0,), reply=(), cpu=CPU, allowed=None, **options):
    history = array("i", [*prompt, *reply])
    draws = [
        (0, _sampling(sampling(seed=seed, **options)), history, len(prompt), allowed)
        for seed in seeds
    ]
    return np.array(cpu.sample(logits, draws))


def transformers_distribution(prompt, repetition_penalty=1.0, temperature=1.0, **filters):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(filters.get("top_k", 10**6)),
        transformers.TopPLogitsWarper(filters.get("top_p", 1.0)),
        transformers.MinPLogitsWarper(filters.get("min_p", 0.0)),
    ]
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([prompt]), torch.tensor(LOGITS))
    return scores[0].double().softmax(-1).numpy()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.4},
        {"temperature": 2.0, "top_k": 20},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 3.0, "top_p": 0.05},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 1.5, "top_k": 50, "top_p": 0.7, "min_p": 0.02},
        {"temperature": 1.5, "top_p": 0.7, "min_p": 0.2},
        {"temperature": 1.0, "top_k": 12, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(options):
    prompt, count = np.argsort(-LOGITS[0])[[0, 2, 2, 5]].tolist(), 30_000
    expected = transformers_distribution(prompt, **options) * count
    seen = np.bincount(draw(range(count), prompt=prompt, **options), minlength=len(expected))
    assert not seen[expected == 0].any()
    assert (np.abs(seen - expected) <= 4.5 * np.sqrt(expected) + 3).all()


def test_a_draw_depends_on_the_seed_the_sample_and_the_index_alone():
    base = draw(range(200), temperature=2)
    assert (draw(range(200), prompt=[5] * 9, temperature=2) == base).all()
    assert (draw(range(200), reply=[1], temperature=2) == base).mean() < 0.1
    assert (draw(range(200), sample=1, temperature=2) == base).mean() < 0.1


@pytest.mark.parametrize("isa", ISAS)
def test_every_instruction_set_draws_the_same_tokens(isa):
    for options in ({"top_p": 0.8}, {"top_k": 30, "min_p": 0.01}, {"temperature": 0}):
        result = draw(range(300), cpu=_native.Cpu(isa, 1), **options)
        np.testing.assert_array_equal(result, draw(range(300), **options))


def greedy(values, **options):
    return draw([0], np.array([values], np.float32), temperature=0, **options)[0]


def test_greedy_ties_go_to_the_lower_id():
    assert greedy([0] * 20 + [3, 1] * 40) == 20


def test_presence_and_frequency_penalties_count_the_reply_only():
    values = [5.0, 4.0, 0.0]
    assert greedy(values, prompt=[0, 0, 0], presence_penalty=9, frequency_penalty=9) == 0
    assert greedy(values, reply=[0, 0, 0], presence_penalty=0.99) == 0
    assert greedy(values, reply=[0, 0, 0], presence_penalty=1.01) == 1
    assert greedy(values, reply=[0, 0, 0], frequency_penalty=0.33) == 0
    assert greedy(values, reply=[0, 0, 0], frequency_penalty=0.34) == 1
    assert greedy(values, reply=[1], presence_penalty=-1.01) == 1


def test_the_repetition_penalty_pushes_negative_logits_down():
    assert greedy([-1.0, -1.4], repetition_penalty=1.39) == 0
    assert greedy([-1.0, -1.4], repetition_penalty=1.41) == 1


def test_a_bias_moves_or_bans_a_token():
    assert greedy([1.0, 2.0, 0.0], logit_bias=[(2, 2.01)]) == 2
    assert greedy([1.0, 2.0, 0.0], logit_bias=[(1, -np.inf)]) == 0


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 1e-50}, {"min_p": 1}]
)
def test_the_tightest_filters_leave_the_best_token(options):
    assert set(draw(range(50), **options)) == {LOGITS.argmax()}


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("values", [[1, np.nan, 2] + [0] * 40, [1, np.inf], [-np.inf] * 3])
def test_logits_that_are_not_finite_give_no_token(values, isa):
    logits = np.array([values], np.float32)
    assert draw([0], logits, cpu=_native.Cpu(isa, 1))[0] == _native.NO_TOKEN


def test_logprobs_match_float64_over_a_large_vocabulary():
    logits = (np.random.default_rng(0).standard_normal((2, 128_256)) * 3).astype(np.float32)
    expected = torch.tensor(logits[1]).double().log_softmax(-1).numpy()
    [result] = CPU.logprobs(logits, [1], [77], [5])
    ids, values = zip(*result.top, strict=True)
    assert list(ids) == np.argsort(-expected)[:5].tolist()
    np.testing.assert_allclose([result.chosen, *values], expected[[77, *ids]], atol=2e-6)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 3}, {"top_k": 5}])
def test_a_mask_acts_as_if_the_other_tokens_were_banned(options):
    allowed = np.random.default_rng(1).random(992) < 0.3  # the last tokens are beyond the mask
    allowed[32:96] = False
    banned = np.full_like(LOGITS, -np.inf)
    banned[0, :992][allowed] = LOGITS[0, :992][allowed]
    mask = np.packbits(allowed, bitorder="little").view(np.int32)
    drawn = draw(range(300), allowed=mask, **options)
    np.testing.assert_array_equal(drawn, draw(range(300), banned, **options))
    assert draw([0], allowed=np.zeros_like(mask), **options) == [_native.NO_TOKEN]
