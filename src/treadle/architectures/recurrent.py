"""Gated DeltaNet, a recurrent layer in the place of attention: its ops, settings and tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.blocks import linear, rms_norm
from treadle.architectures.decoder import DecoderConfig, Reader
from treadle.architectures.hparams import REQUIRED, Key, setting
from treadle.architectures.layer_kinds import KV_HEADS_KEY
from treadle.architectures.tensor_rows import (
    LOG_OF_NEGATIVE,
    Fused,
    Parameter,
    Reordered,
    TensorRow,
    depthwise,
    in_layers,
)
from treadle.checkpoints.settings import Settings
from treadle.config import DeltaHeads, Hybrid
from treadle.errors import ModelError
from treadle.graph import Graph, Value
from treadle.weights import Weights

MAX_HEAD_DIM = 256
_RECURRENT_KEY = "attention.recurrent_layers"


def gated_delta_net(g: Graph, x: Value, w: Weights, c: "HybridConfig") -> Value:
    """Takes the layer's tensors under `delta`."""
    w, h = w.scope("delta"), c.hybrid.heads
    qkv, gate = linear(g, x, w, "qkv", h.qkv_width), linear(g, x, w, "gate", h.value_width)
    a, b = linear(g, x, w, "a", h.value_heads), linear(g, x, w, "b", h.value_heads)
    qkv = g.causal_convolution(qkv, w.take("convolution", h.qkv_width, c.hybrid.taps))
    decay = w.take("decay_rate", h.value_heads), w.take("decay_bias", h.value_heads)
    mixed = rms_norm(g, g.delta_rule(qkv, a, b, h, *decay), w, "norm", c, h.value_dim)
    return linear(g, g.gate(gate, mixed), w, "output", x.width)


def _all_but_every_few(r: Reader) -> tuple[bool, ...]:
    interval = r.settings.integer("full_attention_interval", 4)
    return tuple((layer + 1) % interval != 0 for layer in range(r.num_layers))


def _hf_recurrent(r: Reader) -> tuple[bool, ...]:
    if "layer_types" not in r.settings:
        return _all_but_every_few(r)
    kinds = r.settings.per_layer(
        "layer_types", r.num_layers, ("linear_attention", "full_attention")
    )
    return tuple(kind == "linear_attention" for kind in kinds)


def _gguf_recurrent(r: Reader) -> tuple[bool, ...]:
    if _RECURRENT_KEY not in r.settings:
        return _all_but_every_few(r)
    blocks = r.stated("num_layers")  # with the predictors
    return tuple(
        map(bool, r.settings.per_layer(_RECURRENT_KEY, blocks, (True, False))[: r.num_layers])
    )


def from_ollama(keys: Settings) -> dict[str, object]:
    """Its converter lists the KV heads by layer, with zero for a recurrent one."""
    if not isinstance(heads := keys.get(KV_HEADS_KEY), list):
        return {}
    predictors = min(keys.integer("block_count") - len(heads), 1)
    layers = [not count for count in heads] + [False] * predictors
    return {KV_HEADS_KEY: max(heads, default=0), _RECURRENT_KEY: layers}


def _recurrent_keys(c: "HybridConfig") -> dict[str, Any]:
    interval = c.recurrent_layers.index(False) + 1  # for older readers
    blocks = [*c.recurrent_layers, *[False] * c.predictor_layers]
    return {_RECURRENT_KEY: blocks, "full_attention_interval": interval}


def _gguf_value_dim(r: Reader) -> int:
    """GGUF states the width of all the value heads together."""
    width, heads = r.stated("delta_value_dim"), r.delta_value_heads
    if width % heads:
        raise r.invalid("delta_value_dim", f"a multiple of the {heads} value heads")
    return int(width // heads)


def read_hybrid(r: Reader, *, gguf_tiles: bool = True) -> Hybrid:
    """`gguf_tiles` says that the family's GGUF files have their value heads in `_tiled` order."""
    origin = r.settings.origin
    heads = DeltaHeads(
        key_heads=r.delta_key_heads,
        value_heads=r.delta_value_heads,
        key_dim=r.delta_key_dim,
        value_dim=r.delta_value_dim,
        # Undoing that order would move a quantised matrix's columns.
        tiled=gguf_tiles and r.format == "gguf",
    )
    if all(r.recurrent_layers):
        raise ModelError(
            f"all {r.num_layers} layers in {origin} are recurrent, "
            "but a model needs one with full attention"
        )
    if heads.value_heads % heads.key_heads:
        raise ModelError(
            f"the {heads.value_heads} DeltaNet value heads in {origin} "
            f"are no multiple of its {heads.key_heads} key heads"
        )
    if (size := max(heads.key_dim, heads.value_dim)) > MAX_HEAD_DIM:
        raise ModelError(
            f"the DeltaNet head size in {origin} is {size:,}; the limit is {MAX_HEAD_DIM}"
        )
    return Hybrid(recurrent=r.recurrent_layers, heads=heads, taps=r.convolution_taps)


def _size(hf: str, gguf: str | Key, default: int) -> Any:
    return setting(hf=hf, gguf=gguf, default=default, gguf_default=REQUIRED)


@dataclass(frozen=True)
class HybridConfig(DecoderConfig):
    """The settings from which `config.hybrid` is made."""

    recurrent_layers: tuple[bool, ...] = setting(
        hf=Key("layer_types", _hf_recurrent),
        gguf=Key(_RECURRENT_KEY, _gguf_recurrent, _recurrent_keys),
    )
    delta_key_heads: int = _size("linear_num_key_heads", "ssm.group_count", 16)
    delta_value_heads: int = _size("linear_num_value_heads", "ssm.time_step_rank", 32)
    delta_key_dim: int = _size("linear_key_head_dim", "ssm.state_size", 128)
    delta_value_dim: int = _size(
        "linear_value_head_dim",
        Key("ssm.inner_size", _gguf_value_dim, lambda c: c.hybrid.heads.value_width),
        128,
    )
    convolution_taps: int = _size("linear_conv_kernel_dim", "ssm.conv_kernel", 4)
    hybrid: Hybrid = setting(default=read_hybrid)


def _tiled(c: HybridConfig, size: int, skip: int = 0) -> NDArray[np.intp] | None:
    """GGUF's order of value heads: every key head's first, then every second, and so on.

    Each head has `size` rows, and `skip` rows come before them all.
    """
    h = c.hybrid.heads
    if h.tiled or h.value_heads == h.key_heads:
        return None
    order = np.arange(h.value_heads * size).reshape(h.key_heads, -1, size).swapaxes(0, 1).ravel()
    return np.concatenate([np.arange(skip), skip + order])


_HEADS = Reordered(lambda c: _tiled(c, 1))
_VALUES = Reordered(lambda c: _tiled(c, c.delta_value_dim))
_VALUE_COLUMNS = Reordered(lambda c: _tiled(c, c.delta_value_dim), columns=True)
_QKV = Reordered(lambda c: _tiled(c, c.delta_value_dim, 2 * c.delta_key_heads * c.delta_key_dim))
_DEPTHWISE = depthwise(lambda c: c.hybrid.heads.qkv_width)
_QKV_GATE = Fused(lambda c: {"qkv": c.hybrid.heads.qkv_width, "gate": c.hybrid.heads.value_width})
_B_A = Fused(lambda c: {"b": c.delta_value_heads, "a": c.delta_value_heads})

TENSORS = in_layers(
    TensorRow("delta.qkv", "linear_attn.in_proj_qkv", "attn_qkv", gguf_as=_QKV),
    TensorRow("delta.gate", "linear_attn.in_proj_z", "attn_gate", gguf_as=_VALUES),
    TensorRow("delta.a", "linear_attn.in_proj_a", "ssm_alpha", gguf_as=_HEADS),
    TensorRow("delta.b", "linear_attn.in_proj_b", "ssm_beta", gguf_as=_HEADS),
    TensorRow(
        "delta.convolution", "linear_attn.conv1d", "ssm_conv1d", _DEPTHWISE, _QKV, quantized=False
    ),
    TensorRow(
        "delta.decay_rate",
        Parameter("linear_attn.A_log"),
        Parameter("ssm_a"),
        LOG_OF_NEGATIVE,
        _HEADS,
    ),
    TensorRow(
        "delta.decay_bias",
        Parameter("linear_attn.dt_bias"),
        (Parameter("ssm_dt.bias"), Parameter("ssm_dt")),  # the second is Ollama's
        gguf_as=_HEADS,
    ),
    TensorRow("delta.norm", "linear_attn.norm", "ssm_norm"),
    TensorRow("delta.output", "linear_attn.out_proj", "ssm_out", gguf_as=_VALUE_COLUMNS),
    TensorRow("delta.qkv_gate", gguf="attn_qkv_gate", gguf_as=_QKV_GATE, written=False),
    TensorRow("delta.b_a", gguf="ssm_beta_alpha", gguf_as=_B_A, written=False),
)
