"""Keys that round badly, in random models whose float32 logits Transformers gives."""

import numpy as np
import pytest
import torch
import transformers

import treadle
from tests.support.references import random_ids, reference_logits, relative_error
from tests.support.tiny import tiny_llama

IDS = random_ids(60)
SIZES = {"vocab_size": 288, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 64, "initializer_range": 0.15, "bos_token_id": 1, "eos_token_id": 2}
BACKENDS = [{}, {"backend": "torch", "dtype": "f32"}]


def qwen2_with_key_biases():
    """As in the published ones, the largest biases are on the features that turn slowest."""
    config = transformers.Qwen2Config(**SIZES, num_key_value_heads=1, rope_theta=1e9)
    model = transformers.Qwen2ForCausalLM(config)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[[14, 15, 30, 31]] = torch.tensor([300.0, -200, 250, 400])
    return model


def gpt2_with_norm_biases():
    """The keys' offset is the product of the norm's bias and their matrix."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))
    for layer in model.transformer.h:
        layer.ln_1.bias[0] = 20  # gives offsets of about 60, as in Pythia
        layer.attn.c_attn.weight[0] = 0
        layer.attn.c_attn.weight[0, 64:128] = 3 * torch.randn(64)
    return model


def qwen3_with_uneven_features():
    """Some features are large in the keys and small in the queries."""
    config = transformers.Qwen3Config(**SIZES, num_key_value_heads=1, head_dim=32)
    model = transformers.Qwen3ForCausalLM(config)
    for layer in model.model.layers:
        layer.self_attn.k_norm.weight[[3, 19]] = 100
        layer.self_attn.q_norm.weight[[3, 19]] = 0.01
    return model


@pytest.fixture(
    scope="module",
    params=[qwen2_with_key_biases, gpt2_with_norm_biases, qwen3_with_uneven_features],
)
def skewed(request, tmp_path_factory):
    """A model's folder, and its logits."""
    folder = tmp_path_factory.mktemp("skewed")
    tiny_llama(folder)  # for its tokenizer
    torch.manual_seed(0)
    with torch.no_grad():
        model = request.param().eval()
    model.save_pretrained(folder)
    return folder, reference_logits(model.double(), IDS)


@pytest.mark.parametrize("backend", BACKENDS, ids=["native", "torch"])
@pytest.mark.parametrize(("keys", "bound"), [("f32", 1e-4), ("f16", 2e-3), ("q8_0", 3e-2)])
def test_the_cache_rounds_them_as_it_does_ordinary_keys(skewed, backend, keys, bound):
    folder, expected = skewed
    with treadle.load(folder, kv_type=(keys, "f32"), threads=1, **backend) as model:
        error = relative_error(model.logits(IDS), expected)
    assert error < bound


def test_every_load_finds_the_same_bits(skewed):
    folder, _ = skewed
    options = {"threads": 3, "mmap": True, "context": 100, "max_batch_tokens": 7, "page_size": 5}
    with (
        treadle.load(folder, "q8_0", kv_type="q8_0", threads=1) as one,
        treadle.load(folder, "q8_0", kv_type="q8_0", **options) as other,
    ):
        np.testing.assert_array_equal(one.logits(IDS), other.logits(IDS))
