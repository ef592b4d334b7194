"""Gated DeltaNet layers in either format. The tables are for one layer: see `in_layers`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.family import Tensors
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import computed, gather_rows, split_rows
from treadle.config import DeltaHeads, Hybrid, ModelConfig
from treadle.errors import ModelError
from treadle.weights import Weights

MAX_HEAD_DIM = 256
RECURRENT = "linear_attention"  # in `layer_types`

FOLDER_TENSORS = {
    "delta.qkv": "linear_attn.in_proj_qkv",
    "delta.gate": "linear_attn.in_proj_z",
    "delta.a": "linear_attn.in_proj_a",
    "delta.b": "linear_attn.in_proj_b",
    "delta.convolution": "linear_attn.conv1d",
    "delta.norm": "linear_attn.norm",
    "delta.output": "linear_attn.out_proj",
}
FOLDER_PARAMETERS = {
    "delta.decay_rate": "linear_attn.A_log",
    "delta.decay_bias": "linear_attn.dt_bias",
}
GGUF_TENSORS = {
    "delta.qkv": "attn_qkv",
    "delta.gate": "attn_gate",
    "delta.qkv_gate": "attn_qkv_gate",
    "delta.a": "ssm_alpha",
    "delta.b": "ssm_beta",
    "delta.b_a": "ssm_beta_alpha",
    "delta.convolution": "ssm_conv1d",
    "delta.norm": "ssm_norm",
    "delta.output": "ssm_out",
}
GGUF_PARAMETERS = {"delta.decay_rate": "ssm_a", "delta.decay_bias": "ssm_dt.bias"}


def read_folder(settings: Settings, num_layers: int) -> Hybrid:
    heads = DeltaHeads(
        key_heads=settings.integer("linear_num_key_heads", 16),
        value_heads=settings.integer("linear_num_value_heads", 32),
        key_dim=settings.integer("linear_key_head_dim", 128),
        value_dim=settings.integer("linear_value_head_dim", 128),
    )
    return Hybrid(
        recurrent=_recurrent_layers(settings, "layer_types", RECURRENT, num_layers),
        heads=_checked(heads, settings.origin),
        taps=settings.integer("linear_conv_kernel_dim", 4),
    )


def read_gguf(settings: Settings, num_layers: int, blocks: int) -> Hybrid:
    """`blocks` counts those after the last layer too."""
    value_heads, width = settings.integer("ssm.time_step_rank"), settings.integer("ssm.inner_size")
    if width % value_heads:
        raise settings.invalid("ssm.inner_size", f"a multiple of the {value_heads} value heads")
    heads = DeltaHeads(
        key_heads=settings.integer("ssm.group_count"),
        value_heads=value_heads,
        key_dim=settings.integer("ssm.state_size"),
        value_dim=width // value_heads,
        tiled=True,  # undoing that order would move the columns of a quantised matrix
    )
    settings.require("attention.recurrent_layers", (True, False))
    recurrent = _recurrent_layers(settings, "attention.recurrent_layers", True, num_layers, blocks)
    taps = settings.integer("ssm.conv_kernel")
    return Hybrid(recurrent=recurrent, heads=_checked(heads, settings.origin), taps=taps)


def gguf_keys(config: ModelConfig) -> dict[str, Any]:
    """What `read_gguf` reads."""
    hybrid = _hybrid(config)
    return {
        "ssm.conv_kernel": hybrid.taps,
        "ssm.state_size": hybrid.heads.key_dim,
        "ssm.group_count": hybrid.heads.key_heads,
        "ssm.time_step_rank": hybrid.heads.value_heads,
        "ssm.inner_size": hybrid.heads.value_width,
        "attention.recurrent_layers": list(hybrid.recurrent),
        "full_attention_interval": hybrid.recurrent.index(False) + 1,  # for older readers
    }


def adapt_folder(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Gives the values that GGUF stores, which are those that the ops take."""
    hybrid, adapted = _hybrid(config), dict(tensors)
    channels, taps = hybrid.heads.qkv_width, hybrid.taps
    for name, tensor in tensors.items():
        if name.endswith(".delta.decay_rate"):
            # In float64, since NumPy's float32 `exp` differs between CPUs.
            adapted[name] = computed(tensor, lambda log: -np.exp(log.astype(np.float64)))
        elif name.endswith(".delta.convolution"):
            adapted[name] = Weights(tensors).take(name, channels, 1, taps).reshaped(channels, taps)
    return adapted


def adapt_gguf(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Some files join the projections in pairs."""
    h, adapted = _hybrid(config).heads, dict(tensors)
    pairs = {"qkv_gate": (h.qkv_width, h.value_width), "b_a": (h.value_heads, h.value_heads)}
    for name in tensors:
        layer, _, pair = name.partition(".delta.")
        parts = [f"{layer}.delta.{part}" for part in pair.split("_")]
        if pair in pairs and not any(part in tensors for part in parts):
            adapted |= zip(parts, split_rows(adapted.pop(name), pairs[pair]), strict=True)
    return adapted


def tile_value_heads(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Puts the value heads in GGUF's order: every key head's first, then every second, ..."""
    h = _hybrid(config).heads
    if h.tiled or h.value_heads == h.key_heads:
        return tensors

    def order(size: int) -> NDArray[np.intp]:
        return np.arange(h.value_heads * size).reshape(h.key_heads, -1, size).swapaxes(0, 1).ravel()

    values, keys_end = order(h.value_dim), h.qkv_width - h.value_width
    channels = np.concatenate([np.arange(keys_end), keys_end + values])
    rows = {"qkv": channels, "convolution": channels, "gate": values}
    rows |= dict.fromkeys(("a", "b", "decay_rate", "decay_bias"), order(1))
    tiled = dict(tensors)
    for name, tensor in tensors.items():
        part = name.partition(".delta.")[2]
        if part == "output":
            tiled[name] = computed(tensor, lambda matrix: matrix.take(values, axis=1))
        elif (module := part.removesuffix(".bias")) in rows:
            tiled[name] = gather_rows(tensor, rows[module])
    return tiled


def _recurrent_layers(
    settings: Settings, key: str, mark: object, num_layers: int, entries: int | None = None
) -> tuple[bool, ...]:
    """Those that the list under `key` marks or, without it, all but one in every few."""
    if key in settings:
        kinds, entries = settings.get(key), entries or num_layers
        if not isinstance(kinds, list) or len(kinds) != entries:
            raise settings.invalid(key, f"a list with an entry for each of the {entries} layers")
        recurrent = tuple(kind == mark for kind in kinds[:num_layers])
    else:
        interval = settings.integer("full_attention_interval", 4)
        recurrent = tuple((layer + 1) % interval != 0 for layer in range(num_layers))
    if all(recurrent):
        raise ModelError(
            f"all {num_layers} layers in {settings.origin} are recurrent, "
            "but a model needs one with full attention"
        )
    return recurrent


def _checked(heads: DeltaHeads, origin: str) -> DeltaHeads:
    if heads.value_heads % heads.key_heads:
        raise ModelError(
            f"the {heads.value_heads} DeltaNet value heads in {origin} "
            f"are no multiple of its {heads.key_heads} key heads"
        )
    if (size := max(heads.key_dim, heads.value_dim)) > MAX_HEAD_DIM:
        raise ModelError(
            f"the DeltaNet head size in {origin} is {size:,}; the limit is {MAX_HEAD_DIM}"
        )
    return heads


def _hybrid(config: ModelConfig) -> Hybrid:
    if config.hybrid is None:
        raise ModelError(f"the config of this {config.architecture} model describes no DeltaNet")
    return config.hybrid
