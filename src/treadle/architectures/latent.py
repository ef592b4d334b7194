"""Multi-head latent attention: its ops, settings and tensors.

Its projections are absorbed, so that no history is ever expanded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.architectures.blocks import linear
from treadle.architectures.decoder import ATTENTION_BIAS, DecoderConfig, Reader
from treadle.architectures.hparams import REQUIRED, Key, setting
from treadle.architectures.tensor_rows import RotaryPairs, Stacked, TensorRow, Transform, in_layers
from treadle.checkpoints.quantized.decoding import decode
from treadle.checkpoints.transforms import Stack, joined, split_rows, transposed
from treadle.config import Latent, ModelConfig
from treadle.errors import ModelError
from treadle.graph import Graph, Value
from treadle.weights import WEIGHT_TYPES, Tensor, Weights


def latent_attention(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    """The cache holds a token's latent and its rotated key, once for all the heads.

    Head N's key would be the latent times `heads.N.key_up`, so its query meets that matrix instead.
    Likewise `heads.N.value_up` is applied to the weighted sum of latents, not to each of them.
    """
    m = c.latent
    if m is None:
        raise ModelError(f"the config of this {c.architecture} model describes no latent")
    heads, turning, still = c.num_heads, c.rope.dims, c.head_dim - c.rope.dims
    query, query_turning = g.split(_query(g, x, w, c, m), (still, turning), heads)
    key_up = [w.take(f"heads.{head}.key_up", m.kv_rank, still) for head in range(heads)]
    query = g.join((g.head_linear(query, key_up), g.rope(query_turning, c.rope, turning)), heads)

    latent, key = g.split(linear(g, x, w, "latent", m.kv_rank + turning), (m.kv_rank, turning))
    latent = g.rms_norm(latent, w.take("latent_norm", m.kv_rank), m.norm_eps)
    cached = g.join((latent, g.rope(key, c.rope, turning)))

    mixed = g.latent_attention(query, cached, m.kv_rank, m.sharpness * c.head_dim**-0.5)
    value_up = [w.take(f"heads.{head}.value_up", m.value_dim, m.kv_rank) for head in range(heads)]
    return linear(g, g.head_linear(mixed, value_up), w, "attention_output", x.width)


def _query(g: Graph, x: Value, w: Weights, c: ModelConfig, m: Latent) -> Value:
    if m.query_rank is None:
        return linear(g, x, w, "query", c.num_heads * c.head_dim)
    narrow = linear(g, x, w, "query_down", m.query_rank)
    narrow = g.rms_norm(narrow, w.take("query_down_norm", m.query_rank), m.norm_eps)
    return linear(g, narrow, w, "query_up", c.num_heads * c.head_dim)


def _gguf_head_size(key: str, cached: Callable[[Any], int], size: Callable[[Any], int]) -> Key:
    """The usual key has the `cached` vector's size, and "_mla" a head's. Early files have one."""
    return Key(
        f"{key}_mla",
        read=lambda r: r.settings.integer(f"{key}_mla", 0, least=0) or r.settings.integer(key),
        write=lambda c: {key: cached(c), f"{key}_mla": size(c)},
    )


def _hf_head_dim(r: Reader) -> int:
    return r.settings.integer("qk_nope_head_dim") + r.settings.integer("qk_rope_head_dim")


def _latent(r: Reader) -> Latent:
    if r.rope.dims == r.head_dim:
        raise r.settings.invalid("rope.dimension_count", f"below the head size, {r.head_dim}")
    return Latent(
        kv_rank=r.kv_rank,
        value_dim=r.value_dim,
        query_rank=r.query_rank or None,
        sharpness=r.sharpness,
    )


@dataclass(frozen=True)
class LatentConfig(DecoderConfig):
    """The settings from which `config.latent` is made."""

    num_kv_heads: int = setting(
        hf=None, gguf=Key("attention.head_count_kv", lambda _: 1), default=1
    )
    head_dim: int = setting(
        hf=Key("qk_nope_head_dim", _hf_head_dim),
        gguf=_gguf_head_size(
            "attention.key_length", lambda c: c.kv_rank + c.rope.dims, lambda c: c.head_dim
        ),
    )
    value_dim: int = setting(
        hf="v_head_dim",
        gguf=_gguf_head_size("attention.value_length", lambda c: c.kv_rank, lambda c: c.value_dim),
        default=REQUIRED,
        check=None,
    )
    kv_rank: int = setting(hf="kv_lora_rank", gguf="attention.kv_lora_rank")
    query_rank: int = setting(hf="q_lora_rank", gguf="attention.q_lora_rank", default=0, least=0)
    sharpness: float = setting(default=1.0)
    latent: Latent = setting(default=_latent)


class _KeysAndValues(Transform):
    """One matrix, [heads * (key + value), rank], holds each head's `key_up` and `value_up`.

    `key_up` is transposed, as absorbing it into the query calls for.
    """

    def parts(self, name: str, c: Any) -> list[str]:
        layer, roles = name.rpartition(".")[0], ("key_up", "value_up")
        return [f"{layer}.heads.{head}.{role}" for head in range(c.num_heads) for role in roles]

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        sizes = c.head_dim - c.rope.dims, c.value_dim
        Weights({"": stored}).take("", c.num_heads * sum(sizes), c.kv_rank)
        parts = split_rows(_read_once(stored, 2 * c.num_heads), sizes * c.num_heads)
        return self._turn_keys(parts)

    def write(self, parts: Sequence[Tensor], c: Any) -> Stack:
        return joined(self._turn_keys(parts))

    def _turn_keys(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [part if i % 2 else transposed(_as_floats(part)) for i, part in enumerate(parts)]


_QUERY_PAIRS = RotaryPairs(lambda c: (c.num_heads, c.head_dim), last=True)
_KEY_PAIRS = RotaryPairs(lambda c: (1, c.kv_rank + c.rope.dims), last=True)
_HEADS = Stacked(lambda c: c.num_heads)

# A folder, or an early GGUF file, has `key_value_up`. GGUF now has a stack of each kind.
TENSORS = in_layers(
    TensorRow("query", "self_attn.q_proj", "attn_q", gguf_as=_QUERY_PAIRS),
    TensorRow("query_down", "self_attn.q_a_proj", "attn_q_a"),
    TensorRow("query_down_norm", "self_attn.q_a_layernorm", "attn_q_a_norm"),
    TensorRow("query_up", "self_attn.q_b_proj", "attn_q_b", gguf_as=_QUERY_PAIRS),
    TensorRow(
        "latent",
        "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_mqa",
        gguf_as=_KEY_PAIRS,
        bias=ATTENTION_BIAS,
    ),
    TensorRow("latent_norm", "self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    TensorRow(
        "key_value_up",
        "self_attn.kv_b_proj",
        "attn_kv_b",
        hf_as=_KeysAndValues(),
        gguf_as=_KeysAndValues(),
        written=False,
    ),
    TensorRow("heads.key_up", gguf="attn_k_b", gguf_as=_HEADS),
    TensorRow("heads.value_up", gguf="attn_v_b", gguf_as=_HEADS),
)


def _read_once(tensor: Tensor, parts: int) -> Tensor:
    """Keeps bytes that had to be made, as AWQ's are, until so many parts have released them."""
    read, releases = cache(tensor.read), count(1)

    def release() -> None:
        if next(releases) % parts == 0:
            read.cache_clear()
            tensor.release()

    return replace(tensor, read=read, release=release)


def _as_floats(tensor: Tensor) -> Tensor:
    """Blocks run along rows, so a quantised matrix must be decoded before it is transposed."""
    if tensor.type.is_float:
        return tensor

    def read() -> NDArray[np.uint8]:
        return decode(tensor).astype(np.float16).reshape(-1).view(np.uint8)

    return replace(tensor, type=WEIGHT_TYPES["F16"], read=read, rearranged=True, input_order=None)
