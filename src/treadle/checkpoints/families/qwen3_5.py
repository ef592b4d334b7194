"""Qwen3.5's text model, dense or with experts, by itself or inside the multimodal checkpoint."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.checkpoints.families import delta_net, experts, llama, qwen2, qwen3
from treadle.checkpoints.family import (
    Dialect,
    Exports,
    Family,
    Names,
    Tensors,
    bytes_by_type,
    in_layers,
)
from treadle.checkpoints.layers import check_biases
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import computed
from treadle.config import ModelConfig, Rope
from treadle.errors import ModelError


def _with_axes(rope: Rope, settings: Settings, key: str) -> Rope:
    """Frequencies take time, row and column in turn. Once a section runs out, time stands in."""
    sections = settings.get(key, [11, 11, 10])
    is_counts = isinstance(sections, list) and all(type(n) is int and n >= 0 for n in sections)
    if not is_counts or len(sections) < 3 or any(sections[3:]):
        raise settings.invalid(key, "three counts of frequencies: for time, rows and columns")
    axes = tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(rope.dims // 2))
    return replace(rope, axes=axes)


def _require_shared_gates(config: ModelConfig, tensors: Tensors, dialect: Dialect) -> None:
    """Other families have none, so the shared block would run without them."""
    for name in (f"layers.{layer}.shared_gate" for layer in range(config.num_layers)):
        if name not in tensors:
            raise ModelError(f"the model has no tensor {dialect.stored_name(name)}")


def _prepare_folder(outer: Settings) -> Settings:
    """Lifts the text model's settings, and M-RoPE's, to the top level."""
    values: dict[str, Any] = {"partial_rotary_factor": 0.25}
    values |= {**outer.values, **outer.section("text_config").values}
    if outer.flag("tie_word_embeddings", False):
        values["tie_word_embeddings"] = True
    for key in ("rope_parameters", "rope_scaling"):
        values[key] = rope = dict(replace(outer, values=values).section(key).values)
        values |= {name: rope.pop(name) for name in list(rope) if name.startswith("mrope_")}
    return qwen2.with_context(replace(outer, values=values))


def _complete_folder(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
    hybrid = delta_net.read_folder(settings, config.num_layers)
    attending = [layer for layer, recurrent in enumerate(hybrid.recurrent) if not recurrent]
    modules = llama.FOLDER.bias_flags["attention_bias"]
    check_biases(FOLDER, settings, tensors, "attention_bias", attending, modules)
    return replace(config, hybrid=hybrid, rope=_with_axes(config.rope, settings, "mrope_section"))


def _complete_moe_folder(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
    found = experts.read_folder(settings, "moe_intermediate_size", normalize=True)
    found = replace(found, shared_size=settings.integer("shared_expert_intermediate_size"))
    _require_shared_gates(config, tensors, FOLDER)
    return replace(_complete_folder(config, settings, tensors), experts=found)


def _adapt_folder(tensors: Tensors, config: ModelConfig) -> Tensors:
    """A folder stores every norm's weight less 1, except the DeltaNet's own `delta.norm`."""
    tensors = {
        name: computed(tensor, lambda weight: weight + 1) if name.endswith("_norm") else tensor
        for name, tensor in tensors.items()
    }
    return experts.split_experts(delta_net.adapt_folder(tensors, config), config)


def _prepare_gguf(settings: Settings) -> Settings:
    layers = settings.integer("block_count") - _predictors(settings)
    if layers < 1:
        raise settings.invalid("nextn_predict_layers", "less than the count of blocks")
    return settings.updated({"block_count": layers})


def _predictors(settings: Settings) -> int:
    """The blocks after the last layer, which predict further tokens and are not run."""
    return settings.integer("nextn_predict_layers", 0, least=0)


def _without_predictors(tensors: Tensors, num_layers: int) -> Tensors:
    found = {int(m[1]) for name in tensors if (m := re.match(r"blk\.([0-9]{1,9})\.nextn\.", name))}
    starts = tuple(f"{word}.{n}." for n in found if n >= num_layers for word in ("blk", "layers"))
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(starts)}


def _complete_gguf(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
    layers = config.num_layers
    return replace(
        config,
        hybrid=delta_net.read_gguf(settings, layers, layers + _predictors(settings)),
        rope=_with_axes(config.rope, settings, "rope.dimension_sections"),
        weight_types=bytes_by_type(_without_predictors(tensors, layers)),
    )


def _complete_moe_gguf(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
    _require_shared_gates(config, tensors, GGUF)
    return experts.read_gguf(_complete_gguf(config, settings, tensors), settings, tensors)


def _adapt_gguf(tensors: Tensors, config: ModelConfig) -> Tensors:
    tensors = _without_predictors(tensors, config.num_layers)
    return experts.split_experts(delta_net.adapt_gguf(tensors, config), config)


def _gguf_keys(config: ModelConfig) -> dict[str, Any]:
    sections = np.bincount(config.rope.axes or [], minlength=4).astype(np.int32)
    keys = delta_net.gguf_keys(config) | experts.gguf_keys(config)
    return keys | {"rope.dimension_sections": sections}


def _export(tensors: Tensors, config: ModelConfig) -> Exports:
    return experts.stack_experts(delta_net.tile_value_heads(tensors, config), config)


_GGUF_LAYER = qwen3.GGUF_NORMS | {"mlp_norm": "post_attention_norm"}
_ROOTS = ("model.", "model.language_model.")  # in a text-only export, and beside the vision tower


def _under_either_root(names: Names) -> Names:
    """From names that start with "model.", or with neither."""
    return {
        name: tuple(
            dict.fromkeys(
                re.sub(r"^model\.", root, one)
                for one in ((spelled,) if isinstance(spelled, str) else spelled)
                for root in _ROOTS
            )
        )
        for name, spelled in names.items()
    }


FOLDER = replace(
    llama.FOLDER,
    tensors=_under_either_root(
        {
            **llama.FOLDER.tensors,
            **in_layers(qwen3.FOLDER_NORMS | delta_net.FOLDER_TENSORS, "model.layers"),
            **in_layers(experts.FOLDER_TENSORS, "model.layers"),
        }
    ),
    parameters=_under_either_root(
        in_layers(delta_net.FOLDER_PARAMETERS | experts.FOLDER_PARAMETERS, "model.layers")
    ),
    dropped=(*llama.FOLDER.dropped, r"^(model\.)?(visual|mtp)\."),
    defaults={
        **llama.FOLDER.defaults,
        "trained_context": 32_768,
        "num_kv_heads": 4,
        "head_dim": 256,
    },
    fixed={
        **llama.FOLDER.fixed,
        "layer_types": (delta_net.RECURRENT, "full_attention"),
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "mrope_interleaved": (True,),
    },
    bias_flags={},  # only the layers that attend have biases
    prepare=_prepare_folder,
    complete=_complete_folder,
    adapt=_adapt_folder,
)
MOE_FOLDER = replace(
    FOLDER,
    keys={**FOLDER.keys, "intermediate_size": "moe_intermediate_size"},
    defaults={**FOLDER.defaults, "num_kv_heads": 2},
    fixed={
        **experts.allow_experts(FOLDER.fixed),
        "mlp_only_layers": (),
        "decoder_sparse_step": (1,),
        "norm_topk_prob": (True,),
    },
    complete=_complete_moe_folder,
)

GGUF = replace(
    llama.GGUF,
    tensors={
        **llama.GGUF.tensors,
        **in_layers({**_GGUF_LAYER, **delta_net.GGUF_TENSORS, **experts.GGUF_TENSORS}, "blk"),
    },
    parameters=in_layers(delta_net.GGUF_PARAMETERS, "blk"),
    interleaved_rope=False,
    prepare=_prepare_gguf,
    complete=_complete_gguf,
    adapt=_adapt_gguf,
)
MOE_GGUF = replace(
    GGUF,
    keys={**GGUF.keys, "intermediate_size": "expert_feed_forward_length"},
    fixed=experts.allow_experts(GGUF.fixed),
    complete=_complete_moe_gguf,
)

FAMILIES = tuple(
    Family(
        name=name,
        aliases=(f"{name}_text",),
        folder=folder,
        gguf=gguf,
        gguf_architecture=gguf_architecture,
        gguf_keys=_gguf_keys,
        export=_export,
    )
    for name, folder, gguf, gguf_architecture in (
        ("qwen3_5", FOLDER, GGUF, "qwen35"),
        ("qwen3_5_moe", MOE_FOLDER, MOE_GGUF, "qwen35moe"),
    )
)
