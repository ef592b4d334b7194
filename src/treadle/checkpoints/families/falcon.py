"""Falcon 7B to 180B, Falcon 2 and Falcon-RW. Falcon 3 is a Llama.

Its three layouts of queries, keys and values are one: grouped by KV head, of which there are
several, one, or as many as there are queries.
"""

from collections.abc import Mapping
from dataclasses import replace

from treadle.checkpoints import fused
from treadle.checkpoints.families import gpt_neox, llama
from treadle.checkpoints.family import Dialect, Exports, Family, Tensors, in_layers, without
from treadle.checkpoints.settings import Settings
from treadle.config import ModelConfig

_EARLY_KEYS = {
    "hidden_size": "n_embed",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "num_kv_heads": "n_head_kv",
}
# With two parallel norms, GGUF's `attn_norm` is the MLP's and `attn_norm_2` is attention's.
_NORMS_IN_GGUF = {"mlp_norm": "attention_norm", "attention_norm": "second_norm"}


def _prepare(settings: Settings) -> Settings:
    early = {key: settings.get(old) for key, old in _EARLY_KEYS.items() if old in settings}
    settings = settings.updated(early)
    is_new = settings.flag("new_decoder_architecture", "n_head_kv" in settings)
    parallel = settings.flag("parallel_attn", True)
    settings.require("num_ln_in_parallel_attn", (1, 2) if is_new or not parallel else (1,))
    if is_new:
        settings.require("parallel_attn", (True,))
    else:
        kv_heads = 1 if settings.flag("multi_query", True) else None
        settings = settings.updated({"num_kv_heads": kv_heads})
    norms = settings.integer("num_ln_in_parallel_attn", 2 if is_new else 1)
    width = settings.integer("ffn_hidden_size", 4 * settings.integer("hidden_size"))
    return settings.updated({"shared_norm": parallel and norms == 1, "ffn_hidden_size": width})


def _complete_gguf(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
    shared = config.block.parallel and "layers.0.second_norm" not in tensors
    return replace(config, block=replace(config.block, shared_norm=shared))


def _from_gguf(tensors: Tensors, config: ModelConfig) -> Tensors:
    ours = {stored: name for name, stored in _NORMS_IN_GGUF.items()}
    return fused.split_qkv(_rename_norms(tensors, config, ours), config)


def _export(tensors: Tensors, config: ModelConfig) -> Exports:
    return fused.join_qkv(_rename_norms(tensors, config, _NORMS_IN_GGUF), config)


def _rename_norms(tensors: Tensors, config: ModelConfig, names: Mapping[str, str]) -> Tensors:
    if config.block.shared_norm or not config.block.parallel:
        return tensors
    return {
        ".".join(names.get(part, part) for part in name.split(".")): tensor
        for name, tensor in tensors.items()
    }


FOLDER = Dialect(
    tensors={
        "embedding": "transformer.word_embeddings",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
        **in_layers(
            {
                "attention_norm": ("input_layernorm", "ln_attn"),
                "qkv": "self_attention.query_key_value",
                "attention_output": "self_attention.dense",
                "mlp_norm": ("post_attention_layernorm", "ln_mlp"),
                "up": "mlp.dense_h_to_4h",
                "down": "mlp.dense_4h_to_h",
            },
            "transformer.h",
        ),
    },
    parameters=in_layers(gpt_neox.ACTIVATION_SCALES, "transformer.h"),
    dropped=llama.FOLDER.dropped,
    keys={
        **without(llama.FOLDER.keys, "head_dim"),
        "intermediate_size": "ffn_hidden_size",
        "num_kv_heads": "num_kv_heads",
        "norm_eps": "layer_norm_epsilon",
        "activation": "activation",
        "parallel": "parallel_attn",
        "shared_norm": "shared_norm",
        "alibi": "alibi",
    },
    defaults={**gpt_neox.FOLDER.defaults, "tied_head": True},
    fixed={**gpt_neox.FOLDER.fixed, "apply_residual_connection_post_layernorm": (False,)},
    bias_flags={"bias": ("qkv", "attention_output", "up", "down")},
    biased=gpt_neox.NORMS,
    prepare=_prepare,
    adapt=fused.split_grouped_qkv,
)
GGUF = replace(
    gpt_neox.GGUF,
    tensors={**gpt_neox.GGUF.tensors, **in_layers({"second_norm": "attn_norm_2"}, "blk")},
    keys={**gpt_neox.GGUF.keys, "alibi": "treadle.alibi"},
    fixed={**gpt_neox.GGUF.fixed, "tensor_data_layout": ("jploski",)},  # queries, keys, values
    biased=(*gpt_neox.NORMS, "second_norm"),
    complete=_complete_gguf,
    adapt=_from_gguf,
)

FAMILIES = (
    Family(
        name="falcon",
        aliases=("RefinedWeb", "RefinedWebModel"),
        folder=FOLDER,
        gguf=GGUF,
        gguf_architecture="falcon",
        export=_export,
    ),
)
