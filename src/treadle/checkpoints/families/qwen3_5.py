"""Qwen3.5's text model, dense or with experts, by itself or inside the multimodal checkpoint."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.families import llama
from treadle.checkpoints.family import Family, Tensors, in_layers
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import computed, gather_rows, split_rows
from treadle.config import DeltaHeads, Hybrid, ModelConfig, Rope
from treadle.errors import ModelError
from treadle.weights import Weights

MAX_DELTA_DIM = 256
_ATTENTION = ("query", "key", "value", "attention_output")
_RECURRENT, _FULL = "linear_attention", "full_attention"


def _recurrent_by_interval(settings: Settings, num_layers: int) -> tuple[bool, ...]:
    interval = settings.integer("full_attention_interval", 4)
    return tuple((layer + 1) % interval != 0 for layer in range(num_layers))


def _per_layer(settings: Settings, key: str, num_layers: int) -> list[Any]:
    values = settings.get(key)
    if not isinstance(values, list) or len(values) != num_layers:
        raise settings.invalid(key, f"a list with an entry for each of the {num_layers} layers")
    return values


def _checked(heads: DeltaHeads, origin: str) -> DeltaHeads:
    if heads.value_heads % heads.key_heads:
        raise ModelError(
            f"the {heads.value_heads} DeltaNet value heads in {origin} "
            f"are no multiple of its {heads.key_heads} key heads"
        )
    if (size := max(heads.key_dim, heads.value_dim)) > MAX_DELTA_DIM:
        raise ModelError(f"the DeltaNet head size in {origin} is {size}; the limit is 256")
    return heads


def _with_axes(rope: Rope, settings: Settings, key: str) -> Rope:
    """Frequencies take time, row and column in turn. Once a section runs out, time stands in."""
    sections = settings.get(key, [11, 11, 10])
    is_counts = isinstance(sections, list) and all(type(n) is int and n >= 0 for n in sections)
    if not is_counts or len(sections) < 3 or any(sections[3:]):
        raise settings.invalid(key, "three counts of frequencies: for time, rows and columns")
    axes = tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(rope.dims // 2))
    return replace(rope, axes=axes)


def _hybrid(config: ModelConfig) -> Hybrid:
    if config.hybrid is None:
        raise ModelError(f"the config of this {config.architecture} model has no layer types")
    return config.hybrid


def _prepare_folder(outer: Settings) -> Settings:
    """Lifts the text model's settings, and M-RoPE's, to the top level."""
    values = {"partial_rotary_factor": 0.25, **outer.values, **outer.section("text_config").values}
    if outer.flag("tie_word_embeddings", False):
        values["tie_word_embeddings"] = True
    values["head_dim"] = values.get("head_dim", 256)
    settings = replace(outer, values=values)
    for key in ("rope_parameters", "rope_scaling"):
        values[key] = rope = dict(settings.section(key).values)
        values |= {name: rope.pop(name) for name in list(rope) if name.startswith("mrope_")}
    return settings


def _complete_folder(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
    if "layer_types" in settings:
        kinds = _per_layer(settings, "layer_types", config.num_layers)
        recurrent = tuple(kind == _RECURRENT for kind in kinds)
    else:
        recurrent = _recurrent_by_interval(settings, config.num_layers)
    biased = settings.flag("attention_bias", False)
    attending = [layer for layer, is_recurrent in enumerate(recurrent) if not is_recurrent]
    for name in (f"layers.{layer}.{part}.bias" for layer in attending for part in _ATTENTION):
        if (name in tensors) != biased:
            raise ModelError(
                f"attention_bias is {str(biased).lower()} in {settings.origin}, but the model has "
                f"{'no' if biased else 'the'} tensor {FOLDER.stored_name(name)}"
            )
    heads = DeltaHeads(
        key_heads=settings.integer("linear_num_key_heads", 16),
        value_heads=settings.integer("linear_num_value_heads", 32),
        key_dim=settings.integer("linear_key_head_dim", 128),
        value_dim=settings.integer("linear_value_head_dim", 128),
    )
    taps = settings.integer("linear_conv_kernel_dim", 4)
    hybrid = Hybrid(recurrent=recurrent, heads=_checked(heads, settings.origin), taps=taps)
    return replace(config, hybrid=hybrid, rope=_with_axes(config.rope, settings, "mrope_section"))


def _adapt_folder(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Gives the values that GGUF stores, which are those that the ops take."""
    hybrid, adapted = _hybrid(config), dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith("_norm"):  # every norm but the DeltaNet's own
            adapted[name] = computed(tensor, lambda weight: weight + 1)
        elif name.endswith(".decay_rate"):
            # In float64, since NumPy's float32 `exp` differs between CPUs.
            adapted[name] = computed(tensor, lambda log: -np.exp(log.astype(np.float64)))
        elif name.endswith(".convolution"):
            shape = hybrid.heads.qkv_width, hybrid.taps
            adapted[name] = Weights(tensors).take(name, shape[0], 1, shape[1]).reshaped(*shape)
    return adapted


def _prepare_gguf(settings: Settings) -> Settings:
    """The count of blocks includes those that predict further tokens, which are not run."""
    layers = settings.integer("block_count") - settings.integer("nextn_predict_layers", 0, least=0)
    return replace(settings, values={**settings.values, f"{settings.prefix}block_count": layers})


def _complete_gguf(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
    layers, key = config.num_layers, "attention.recurrent_layers"
    if key in settings:
        blocks = layers + settings.integer("nextn_predict_layers", 0, least=0)
        recurrent = tuple(map(bool, _per_layer(settings, key, blocks)[:layers]))
    else:
        recurrent = _recurrent_by_interval(settings, layers)
    value_heads, width = settings.integer("ssm.time_step_rank"), settings.integer("ssm.inner_size")
    if width % value_heads:
        raise settings.invalid("ssm.inner_size", f"a multiple of the {value_heads} value heads")
    heads = DeltaHeads(
        key_heads=settings.integer("ssm.group_count"),
        value_heads=value_heads,
        key_dim=settings.integer("ssm.state_size"),
        value_dim=width // value_heads,
        tiled=True,
    )
    taps = settings.integer("ssm.conv_kernel")
    weight_types: Counter[str] = Counter()
    for tensor in _without_predictors(tensors, layers).values():
        weight_types[tensor.type.name] += tensor.nbytes
    return replace(
        config,
        hybrid=Hybrid(recurrent=recurrent, heads=_checked(heads, settings.origin), taps=taps),
        rope=_with_axes(config.rope, settings, "rope.dimension_sections"),
        weight_types=dict(weight_types.most_common()),
    )


def _without_predictors(tensors: Tensors, num_layers: int) -> Tensors:
    found = {int(m[1]) for name in tensors if (m := re.match(r"blk\.([0-9]{1,9})\.nextn\.", name))}
    starts = tuple(f"{word}.{n}." for n in found if n >= num_layers for word in ("blk", "layers"))
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(starts)}


def _adapt_gguf(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Some files join the projections that share an input, in pairs."""
    h, adapted = _hybrid(config).heads, _without_predictors(tensors, config.num_layers)
    pairs = {"qkv_gate": (h.qkv_width, h.value_width), "b_a": (h.value_heads, h.value_heads)}
    for layer in range(config.num_layers):
        for pair, sizes in pairs.items():
            scope = f"layers.{layer}.delta."
            names = [scope + part for part in pair.split("_")]
            if scope + pair in adapted and not adapted.keys() & names:
                adapted |= zip(names, split_rows(adapted.pop(scope + pair), sizes), strict=True)
    return adapted


def _gguf_keys(config: ModelConfig) -> Mapping[str, Any]:
    hybrid, axes = _hybrid(config), config.rope.axes or ()
    return {
        "ssm.conv_kernel": hybrid.taps,
        "ssm.state_size": hybrid.heads.key_dim,
        "ssm.group_count": hybrid.heads.key_heads,
        "ssm.time_step_rank": hybrid.heads.value_heads,
        "ssm.inner_size": hybrid.heads.value_width,
        "attention.recurrent_layers": list(hybrid.recurrent),
        "full_attention_interval": (*hybrid.recurrent, False).index(False) + 1,  # for older readers
        "rope.dimension_sections": np.array([axes.count(axis) for axis in range(4)], np.int32),
    }


def _tile_value_heads(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Puts the value heads in GGUF's order: each key head's first, then each one's second, ..."""
    h = _hybrid(config).heads
    if h.tiled or h.value_heads == h.key_heads:
        return tensors

    def order(size: int) -> NDArray[np.intp]:
        return np.arange(h.value_heads * size).reshape(h.key_heads, -1, size).swapaxes(0, 1).ravel()

    values, keys_end = order(h.value_dim), h.qkv_width - h.value_width
    rows = dict.fromkeys(("qkv", "convolution"), np.r_[:keys_end, keys_end + values])
    rows |= dict.fromkeys(("a", "b", "decay_rate", "decay_bias"), order(1)) | {"gate": values}
    tiled = dict(tensors)
    for name, tensor in tensors.items():
        part = name.partition(".delta.")[2]
        if part == "output":
            tiled[name] = computed(tensor, lambda matrix: matrix.take(values, axis=1))
        elif (matrix := part.removesuffix(".bias")) in rows:
            tiled[name] = gather_rows(tensor, rows[matrix])
    return tiled


FOLDER = replace(
    llama.FOLDER,
    tensors={
        name: tuple(
            spelling.removeprefix("model.")
            for spelling in ((spellings,) if isinstance(spellings, str) else spellings)
        )
        for name, spellings in llama.FOLDER.tensors.items()
    }
    | in_layers(
        {
            "query_norm": "self_attn.q_norm",
            "key_norm": "self_attn.k_norm",
            "delta.qkv": "linear_attn.in_proj_qkv",
            "delta.gate": "linear_attn.in_proj_z",
            "delta.a": "linear_attn.in_proj_a",
            "delta.b": "linear_attn.in_proj_b",
            "delta.convolution": "linear_attn.conv1d",
            "delta.norm": "linear_attn.norm",
            "delta.output": "linear_attn.out_proj",
        },
        "layers",
    ),
    parameters=in_layers(
        {"delta.decay_rate": "linear_attn.A_log", "delta.decay_bias": "linear_attn.dt_bias"},
        "layers",
    ),
    prefixes=("model.", "model.language_model.", ""),
    dropped=(*llama.FOLDER.dropped, r"^(model\.)?(visual|mtp)\."),
    defaults={"norm_eps": 1e-6, "trained_context": 32768, "tied_head": False},
    fixed={
        **llama.FOLDER.fixed,
        "layer_types": (_RECURRENT, _FULL),
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "mrope_interleaved": (True,),
    },
    bias_flags={},
    prepare=_prepare_folder,
    complete=_complete_folder,
    adapt=_adapt_folder,
)

GGUF = replace(
    llama.GGUF,
    tensors={
        **llama.GGUF.tensors,
        **in_layers(
            {
                "mlp_norm": "post_attention_norm",
                "query_norm": "attn_q_norm",
                "key_norm": "attn_k_norm",
                "delta.qkv": "attn_qkv",
                "delta.gate": "attn_gate",
                "delta.qkv_gate": "attn_qkv_gate",
                "delta.a": "ssm_alpha",
                "delta.b": "ssm_beta",
                "delta.b_a": "ssm_beta_alpha",
                "delta.convolution": "ssm_conv1d",
                "delta.norm": "ssm_norm",
                "delta.output": "ssm_out",
            },
            "blk",
        ),
    },
    parameters=in_layers({"delta.decay_rate": "ssm_a", "delta.decay_bias": "ssm_dt.bias"}, "blk"),
    interleaved_rope=False,
    prepare=_prepare_gguf,
    complete=_complete_gguf,
    adapt=_adapt_gguf,
)

FAMILIES = (
    Family(
        name="qwen3_5",
        aliases=("qwen3_5_text",),
        folder=FOLDER,
        gguf=GGUF,
        gguf_architecture="qwen35",
        gguf_keys=_gguf_keys,
        export=_tile_value_heads,
    ),
)
