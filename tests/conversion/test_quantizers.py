"""The native quantisers, decoded by the gguf package."""

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from tests.support.peer import peer_quantize_matrix
from treadle._quantize import quantize

BITS = {
    "Q8_0": 8, "Q5_1": 5, "Q5_0": 5, "Q4_1": 4, "Q4_0": 4, "IQ4_NL": 4,
    "Q6_K": 6, "Q5_K": 5, "Q4_K": 4, "IQ4_XS": 4, "Q3_K": 3, "Q2_K": 2,
}  # fmt: skip
every_type = pytest.mark.parametrize("kind", BITS)


def decode(data, kind):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).astype(np.float64)


def squared_error(weights, kind, quantizer=quantize):
    return ((decode(quantizer(weights, kind), kind) - weights) ** 2).sum()


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def real_matrices(smol):
    matrices = {}
    with safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "pt") as file:
        for name in ("h.0.attn.c_attn", "h.2.mlp.c_proj", "h.7.attn.c_proj", "h.11.mlp.c_fc"):
            matrices[name] = file.get_tensor(f"{name}.weight").T
        matrices["wpe"] = file.get_tensor("wpe.weight")
    with safe_open(smol / "model.safetensors", "pt") as file:
        for name in ("embed_tokens", "layers.0.self_attn.q_proj", "layers.11.mlp.down_proj"):
            matrices[name] = file.get_tensor(f"model.{name}.weight")
    return {name: m[:128].float().numpy().reshape(-1, 256).copy() for name, m in matrices.items()}


@every_type
def test_error_on_real_matrices_is_below_llama_cpps(kind, real_matrices, llama_cpp):
    for name, weights in real_matrices.items():
        theirs = squared_error(weights, kind, peer_quantize_matrix)
        assert squared_error(weights, kind) < theirs, name


@every_type
@given(exponent=st.integers(-12, 12), mean=st.floats(-4, 4), seed=st.integers(0, 1000))
def test_error_is_within_one_level_at_any_scale(kind, exponent, mean, seed):
    weights = (noise(1, 256, seed=seed) + np.float32(mean)) * np.float32(2.0**exponent)
    # Plain rounding onto levels that span the weights is off by at most half of this.
    level = 2 * np.abs(weights).max() / (2 ** BITS[kind] - 1)
    assert np.sqrt(squared_error(weights, kind) / weights.size) < level / 2


@every_type
@pytest.mark.parametrize("value", [0.0, 1e-42, 1e-20, 0.37, -0.37, 65504.0, -65504.0])
@pytest.mark.parametrize("where", [slice(None), slice(77, 78)], ids=["constant", "lone"])
def test_degenerate_blocks_survive(kind, value, where):
    weights = np.zeros((1, 256), np.float32)
    weights[0, where] = value
    restored = decode(quantize(weights, kind), kind)
    np.testing.assert_allclose(restored, weights, rtol=0, atol=abs(value) / 100 + 1e-19)


@every_type
def test_a_rows_bytes_do_not_depend_on_its_neighbours(kind):
    weights = noise(7, 256 if kind.endswith(("_K", "_XS")) else 96)
    alone = [quantize(row[None], kind) for row in weights]
    np.testing.assert_array_equal(quantize(weights, kind), np.concatenate(alone))


def test_q8_0_never_uses_minus_128():
    blocks = quantize(noise(64, 1024) ** 3, "Q8_0").reshape(-1, 34)
    assert blocks[:, 2:].view(np.int8).min() == -127


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 7e4])
def test_weights_out_of_range_are_refused(value):
    weights = noise(2, 256)
    weights[1, 255] = value
    with pytest.raises(ValueError, match="NaN, infinite or beyond 65504"):
        quantize(weights, "Q4_K")


def test_arguments_are_checked():
    with pytest.raises(ValueError, match="no quantiser for Q9_9"):
        quantize(noise(1, 32), "Q9_9")
    with pytest.raises(ValueError, match="multiple of 256 long, not 96"):
        quantize(noise(8, 96), "Q6_K")
    for weights in (noise(32), noise(32, 32).T, noise(1, 32).astype(np.float64)):
        with pytest.raises(TypeError):
            quantize(weights, "Q8_0")
    assert quantize(noise(0, 64), "Q8_0").shape == (0, 68)
