"""Rounding that is fitted to a matrix's inputs, decoded by the gguf package."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.conversion.test_quantizers import BITS, decode, every_type, noise
from tests.support.peer import peer_quantize_matrix
from treadle._quantize import Rounding, quantize
from treadle.conversion.compensation import compensate, quantize_rows
from treadle.conversion.moments import PANEL, from_inputs, from_means, uncorrelated
from treadle.weights import WEIGHT_TYPES

WIDTH = 512
WEIGHTS = noise(37, WIDTH)  # no whole number of tiles
SIZES = np.exp(noise(WIDTH, seed=1) / 2)


def inputs(count, seed):
    """Features of many sizes, which mostly follow 24 common causes."""
    shared = noise(count, 24, seed=seed) @ noise(24, WIDTH, seed=2) / 2
    return (shared + noise(count, WIDTH, seed=seed + 1)) * SIZES


def factors_of(rows, threads=1):
    with ThreadPoolExecutor(threads) as pool:
        parts = min(len(rows), 3)
        return from_inputs(lambda: np.array_split(rows.copy(), parts), rows.shape[1], pool)


def product(factors):
    """LDL', in the columns' own order."""
    lower = np.eye(len(factors.order))
    for index, panel in enumerate(factors.panels):
        lower[index * PANEL :, index * PANEL :][:, :PANEL] = panel
    lower = lower[np.argsort(factors.order)]
    return lower * factors.diagonal @ lower.T


def output_error(blocks, kind, rows):
    return np.square(rows @ (decode(blocks, kind) - WEIGHTS).T).sum()


@pytest.fixture(scope="module")
def factors():
    return factors_of(inputs(2048, seed=10))


@pytest.mark.parametrize("width", [32, 352, WIDTH])
def test_factors_give_back_the_moments_with_a_larger_diagonal(width):
    rows = inputs(900, seed=10)[:, :width]
    moments = rows.T.astype(float) @ rows
    difference = product(factors_of(rows)) - moments / moments.diagonal().mean()
    assert difference.diagonal().min() > 0
    np.testing.assert_allclose(difference - np.diag(difference.diagonal()), 0, atol=1e-4)


def test_factors_do_not_depend_on_the_threads(factors):
    np.testing.assert_array_equal(product(factors_of(inputs(2048, seed=10), 3)), product(factors))


@every_type
def test_the_blocks_have_the_errors_and_losses_that_are_reported(kind, factors):
    blocks, errors, losses = compensate(WEIGHTS, WEIGHT_TYPES[kind], factors)
    real = WEIGHTS - decode(blocks, kind)
    np.testing.assert_allclose(errors.T, real[:, factors.order], atol=1e-6)
    np.testing.assert_allclose(losses, (real @ product(factors) * real).sum(1), rtol=1e-3)


@every_type
def test_errors_cancel_on_inputs_that_were_not_measured(kind, factors, llama_cpp):
    squares, unseen = np.square(inputs(2048, seed=10)).mean(0), inputs(512, seed=20)
    theirs = output_error(peer_quantize_matrix(WEIGHTS, kind, squares), kind, unseen)
    ours = output_error(quantize_rows(WEIGHTS, WEIGHT_TYPES[kind], factors), kind, unseen)
    assert ours < 0.5 * theirs


@every_type
def test_mean_squares_alone_steer_the_scales(kind):
    rows = noise(2048, WIDTH, seed=3) * SIZES
    weighted = quantize_rows(WEIGHTS, WEIGHT_TYPES[kind], uncorrelated(SIZES**2))
    assert output_error(weighted, kind, rows) < 0.97 * output_error(
        quantize(WEIGHTS, kind), kind, rows
    )


def with_first_tokens(rows, features):
    """Makes one row in 512 a first token, as in SmolLM2-1.7B: 350 times the usual length."""
    first = np.zeros(WIDTH, np.float32)
    first[: len(features)] = features
    rows[::512] += first * (350 * np.median(np.linalg.norm(rows, axis=1)) / np.linalg.norm(first))
    return rows


@pytest.mark.parametrize("kind", ["Q3_K", "IQ4_XS", "Q4_K"])
def test_a_first_tokens_huge_features_are_protected_at_little_cost(kind, factors):
    features, unseen = np.zeros(300), inputs(512, seed=20)
    features[[5, 140, 299]] = 2900, 350, -250
    rows = with_first_tokens(inputs(2048, seed=10), features)
    knowing, blind = (
        quantize_rows(WEIGHTS, WEIGHT_TYPES[kind], f) for f in (factors_of(rows), factors)
    )
    assert output_error(knowing, kind, rows[:1]) < 0.02 * output_error(blind, kind, rows[:1])
    assert output_error(knowing, kind, unseen) < 1.25 * output_error(blind, kind, unseen)


@pytest.mark.parametrize("spread", [1, 2, WIDTH])
def test_outliers_of_any_size_can_be_factored(spread):
    rows = inputs(4096, seed=10)
    rows[::3, :spread] = 1e9
    assert np.isfinite(product(factors_of(rows))).all()


def test_means_let_errors_cancel():
    means, kind = 2 * noise(WIDTH, seed=4), WEIGHT_TYPES["Q4_K"]
    rows = noise(512, WIDTH, seed=5) + means
    with ThreadPoolExecutor(1) as pool:
        both = from_means(means**2 + 1, means, pool)
    with_means, without = (
        quantize_rows(WEIGHTS, kind, f) for f in (both, uncorrelated(means**2 + 1))
    )
    assert output_error(with_means, "Q4_K", rows) < 0.5 * output_error(without, "Q4_K", rows)


@pytest.mark.parametrize("count", [0, 1, 5, 60])
def test_a_few_inputs_do_no_harm(count):
    few, rows = (
        factors_of(noise(count, WIDTH, seed=6)) if count else None,
        noise(512, WIDTH, seed=7),
    )
    ours = quantize_rows(WEIGHTS, WEIGHT_TYPES["Q4_K"], few or uncorrelated(np.zeros(WIDTH)))
    assert output_error(ours, "Q4_K", rows) < 1.05 * output_error(
        quantize(WEIGHTS, "Q4_K"), "Q4_K", rows
    )


@every_type
@pytest.mark.parametrize("value", [0.0, 1e-42, -0.37, 65504.0])
def test_degenerate_rows_survive(kind, value, factors):
    weights = np.zeros((2, WIDTH), np.float32)
    weights[0], weights[1, 77] = value, value
    restored = decode(quantize_rows(weights, WEIGHT_TYPES[kind], factors), kind)
    level = 2 * abs(value) / (2 ** BITS[kind] - 1)  # a weight may move so far to help the others
    assert np.abs(restored - weights).max() <= 1.5 * level + 1e-19


def test_native_arguments_are_checked():
    ones = np.ones(WIDTH, np.float32)
    for importance in (ones[1:], ones * 0, ones * np.nan):
        with pytest.raises(ValueError, match="needs an importance"):
            Rounding(WEIGHTS, "Q4_K", importance)
    rounding = Rounding(WEIGHTS, "Q4_K", ones)
    for column, rows, message in [(-1, 37, "column"), (WIDTH, 37, "column"), (0, 36, "do not fit")]:
        with pytest.raises(ValueError, match=message):
            rounding.round(np.array([column], np.int32), noise(1, 1), noise(1, rows), noise(1, 37))
