"""DeepSeek-V2 and V3. They differ in their routers, and GGUF calls both `deepseek2`."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

from treadle.checkpoints.families import experts, latent, llama
from treadle.checkpoints.family import (
    Dialect,
    Exports,
    Family,
    Tensors,
    bytes_by_type,
    in_layers,
    without,
)
from treadle.checkpoints.settings import Settings
from treadle.config import Experts, Latent, ModelConfig, Rope

_FOLDER_LAYER = {
    "query_down": "self_attn.q_a_proj",
    "query_down_norm": "self_attn.q_a_layernorm",
    "query_up": "self_attn.q_b_proj",
    "latent": "self_attn.kv_a_proj_with_mqa",
    "latent_norm": "self_attn.kv_a_layernorm",
    "key_value_up": "self_attn.kv_b_proj",
    **experts.FOLDER_TENSORS,
}
_GGUF_LAYER = {
    "query_down": "attn_q_a",
    "query_down_norm": "attn_q_a_norm",
    "query_up": "attn_q_b",
    "latent": "attn_kv_a_mqa",
    "latent_norm": "attn_kv_a_norm",
    "key_value_up": "attn_kv_b",
    "heads.key_up": "attn_k_b",
    "heads.value_up": "attn_v_b",
    **experts.GGUF_TENSORS,
}
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


def _sharpness(rope: Rope) -> float:
    """DeepSeek's YaRN scales whole scores, and not only the features that rotate."""
    scaling = Settings(rope.scaling or {}, "the RoPE scaling")
    growth = 0.1 * math.log(scaling.number("factor", 1))
    return (1 + growth * scaling.number("mscale_all_dim", 0, zero=True)) ** 2


def _without_predictors(
    config: ModelConfig, settings: Settings, tensors: Tensors, key: str, default: int
) -> ModelConfig:
    """Removes the layers, stored after the model's own, that predict further tokens."""
    count = settings.integer(key, default, least=0)
    predictors = range(config.num_layers, config.num_layers + count)
    for name in list(tensors):
        layer = re.match(r"(?:model\.layers|layers|blk)\.([0-9]{1,9})\.", name)
        if layer and int(layer[1]) in predictors:
            del tensors[name]
    return replace(config, weight_types=bytes_by_type(tensors))


def _adapt(tensors: Tensors, config: ModelConfig) -> Tensors:
    return latent.split_heads(experts.split_experts(tensors, config), config)


def _export(tensors: Tensors, config: ModelConfig) -> Exports:
    return experts.stack_experts(latent.pair_rotary_rows(tensors, config), config)


def _prepare_folder(settings: Settings) -> Settings:
    """`head_dim`, where a config has it, is only the part that rotates."""
    for section in (settings, *map(settings.section, ("rope_scaling", "rope_parameters"))):
        section.require("partial_rotary_factor", (1,))
    rotating = settings.integer("qk_rope_head_dim")
    return settings.updated({"head_dim": rotating, "num_key_value_heads": 1})


def _folder_experts(settings: Settings, num_layers: int, is_v3: bool) -> Experts:
    normalize = settings.flag("norm_topk_prob", is_v3)
    found = experts.read_folder(settings, "moe_intermediate_size", normalize=normalize)
    scale = settings.number("routed_scaling_factor", 2.5 if is_v3 else 1)
    dense = settings.integer("first_k_dense_replace", 3 if is_v3 else 0, least=0)
    found = replace(
        found,
        routing=replace(found.routing, sigmoid=is_v3, scale=scale),
        shared_size=found.size * settings.integer("n_shared_experts", 0, least=0),
        dense_layers=tuple(range(min(dense, num_layers))),
    )
    if not is_v3 and settings.text("topk_method", "greedy") == "greedy":
        return found
    settings.integer("n_group")  # here it may not be left out
    return experts.in_groups(found, settings, "n_group", "topk_group", 2 if is_v3 else 1)


def _complete_folder(
    config: ModelConfig, settings: Settings, tensors: Tensors, *, is_v3: bool
) -> ModelConfig:
    config = _without_predictors(config, settings, tensors, "num_nextn_predict_layers", int(is_v3))
    return replace(
        config,
        head_dim=settings.integer("qk_nope_head_dim") + config.rope.dims,
        rope=replace(config.rope, interleaved=settings.flag("rope_interleave", True)),
        experts=_folder_experts(settings, config.num_layers, is_v3),
        latent=Latent(
            kv_rank=settings.integer("kv_lora_rank"),
            value_dim=settings.integer("v_head_dim"),
            query_rank=settings.integer("q_lora_rank", 0, least=0) or None,
            sharpness=_sharpness(config.rope),
        ),
    )


def _folder(*, is_v3: bool, **fixed: tuple[Any, ...]) -> Dialect:
    parameters = {**experts.FOLDER_PARAMETERS, "choice_bias": "mlp.gate.e_score_correction_bias"}
    shared = {"moe_layer_freq": (1,), "mlp_bias": (False,), "index_topk": ()}
    return replace(
        llama.FOLDER,
        tensors={**llama.FOLDER.tensors, **in_layers(_FOLDER_LAYER, "model.layers")},
        parameters=in_layers(parameters, "model.layers"),
        defaults={**llama.FOLDER.defaults, "trained_context": 4096 if is_v3 else 2048},
        fixed=experts.allow_experts(llama.FOLDER.fixed) | shared | fixed,
        bias_flags={"attention_bias": ("latent", "attention_output")},
        prepare=_prepare_folder,
        complete=partial(_complete_folder, is_v3=is_v3),
        adapt=_adapt,
    )


def _prepare_gguf(settings: Settings) -> Settings:
    """Files with a stack for each kind of head matrix keep the true head sizes in other keys."""
    changes: dict[str, Any] = {"attention.head_count_kv": 1}
    for key in ("attention.key_length", "attention.value_length"):
        changes[key] = settings.integer(f"{key}_mla", 0, least=0) or settings.integer(key)
    predictors = settings.integer("nextn_predict_layers", 0, least=0)
    changes["block_count"] = settings.integer("block_count", least=predictors + 1) - predictors
    return settings.updated(changes | _read_yarn(settings))


def _read_yarn(settings: Settings) -> dict[str, Any]:
    """The opposite of `_yarn_keys`, in the terms of a folder's config."""
    multiplier = settings.get(_LOG_MULTIPLIER, 0)
    if not isinstance(multiplier, int | float) or not abs(multiplier) < 1e6:
        raise settings.invalid(_LOG_MULTIPLIER, "a number")
    factor = settings.number("rope.scaling.factor", 0, zero=True)
    if not multiplier or factor <= 1:
        return {}
    root = settings.number("rope.scaling.attn_factor", 1) * (1 + multiplier * math.log(factor))
    return {
        # The digits beyond are float32's rounding, which could take a zero below zero.
        "rope.scaling.mscale_all_dim": round((root - 1) / (0.1 * math.log(factor)), 5),
        "rope.scaling.attention_factor": settings.number("rope.scaling.yarn_attn_factor", 1),
    }


def _yarn_keys(rope: Rope) -> dict[str, Any]:
    """Given a multiplier, llama.cpp multiplies cosines and sines by `attn_factor` alone, and
    scores by the square of attn_factor * (1 + multiplier * ln(factor))."""
    if not rope.scaling or rope.scaling["factor"] == 1:
        return {}
    multiplier = (_sharpness(rope) ** 0.5 / rope.magnitude - 1) / math.log(rope.scaling["factor"])
    return {
        _LOG_MULTIPLIER: multiplier or 1e-12,  # zero would mean that there is none
        "rope.scaling.attn_factor": rope.magnitude,
    }


def _complete_gguf(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
    if config.rope.dims == config.head_dim:
        raise settings.invalid("rope.dimension_count", f"below the head size, {config.head_dim}")
    config = _without_predictors(config, settings, tensors, "nextn_predict_layers", 0)
    return replace(
        experts.read_gguf(config, settings, tensors, normalize=False),
        rope=replace(config.rope, interleaved=True),
        latent=Latent(
            kv_rank=settings.integer("attention.kv_lora_rank"),
            value_dim=settings.integer("attention.value_length"),
            query_rank=settings.integer("attention.q_lora_rank", 0, least=0) or None,
            sharpness=_sharpness(config.rope),
        ),
    )


def _gguf_keys(config: ModelConfig) -> dict[str, Any]:
    keys = experts.gguf_keys(config) | _yarn_keys(config.rope)
    if config.latent and config.experts:
        keys |= {
            "leading_dense_block_count": len(config.experts.dense_layers),
            "expert_shared_count": config.experts.shared_size // config.experts.size,
            "attention.q_lora_rank": config.latent.query_rank or 0,
            "attention.kv_lora_rank": config.latent.kv_rank,
            "attention.key_length": config.latent.kv_rank + config.rope.dims,
            "attention.value_length": config.latent.kv_rank,
            "attention.key_length_mla": config.head_dim,
            "attention.value_length_mla": config.latent.value_dim,
        }
    return keys


GGUF = replace(
    llama.GGUF,
    tensors={**llama.GGUF.tensors, **in_layers(_GGUF_LAYER, "blk")},
    parameters=in_layers({"choice_bias": "exp_probs_b.bias"}, "blk"),
    keys=without(llama.GGUF.keys, "value_dim"),
    fixed={
        **without(experts.allow_experts(llama.GGUF.fixed), _LOG_MULTIPLIER),
        "attention.temperature_scale": (0,),
    },
    interleaved_rope=False,  # pairs are adjacent, but end a head, so `_export` orders them itself
    prepare=_prepare_gguf,
    complete=_complete_gguf,
    adapt=_adapt,
)

_V2 = Family(
    name="deepseek_v2",
    folder=_folder(
        is_v3=False,
        scoring_func=("softmax",),
        topk_method=("greedy", "group_limited_greedy"),
        norm_topk_prob=(False,),  # DeepSeek's own code obeys it, and Transformers does not
        rope_interleave=(True,),
    ),
    gguf=GGUF,
    gguf_architecture="deepseek2",
    claims=lambda settings: settings.get("expert_gating_func") != experts.SIGMOID,
    gguf_keys=_gguf_keys,
    export=_export,
)
_V3 = replace(
    _V2,
    name="deepseek_v3",
    folder=_folder(is_v3=True, scoring_func=("sigmoid",), topk_method=("noaux_tc",)),
    claims=lambda settings: settings.get("expert_gating_func") == experts.SIGMOID,
)
FAMILIES = (_V2, _V3)
