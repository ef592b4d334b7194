"""Small models of each kind of cache, and the runs that features are compared with."""

from functools import cache

import treadle
from tests.support.families import tiny_model
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.references import random_ids
from tests.support.tiny import tiny_llama

LATENT = {
    "kv_lora_rank": 24,
    "q_lora_rank": None,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": ...,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
BUILDERS = {
    "llama": tiny_llama,
    "hybrid": tiny_qwen3_5,
    "windowed": lambda folder, seed=0: tiny_model(
        folder, "mistral", seed=seed, sliding_window=40, num_key_value_heads=2
    ),
    "latent": lambda folder, seed=0: tiny_model(folder, "deepseek_v3", seed=seed, **LATENT),
}
OPTIONS = {"max_new_tokens": 24, "ignore_eos": True, "seed": 5, "logprobs": 1}


def small_models(tmp_path_factory, builders=BUILDERS):
    """A function that gives the folder of a small model of a kind, and builds each once."""

    @cache
    def build(kind, seed=0):
        folder = tmp_path_factory.mktemp(kind)
        builders[kind](folder, seed=seed)
        return folder

    return build


def ids(count, seed=0):
    """Tokens that mean nothing special to any of these models."""
    return [token + 20 for token in random_ids(count, seed, vocab_size=250)]


def essence(out):
    return [(sample.token_ids, sample.logprobs, sample.text) for sample in out.samples]


def cold(source, **options):
    return treadle.load(source, prefix_cache=False, max_active=1, **{"speculate": None} | options)
