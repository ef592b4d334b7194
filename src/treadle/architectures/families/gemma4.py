"""Gemma 4, dense or with experts. Its full layers have larger heads than its windowed ones.

In the small models every layer has an embedding of its own, and the last layers store no keys.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.architectures import decoder, mixture
from treadle.architectures.blocks import embed, gated_mlp, linear, rms_norm
from treadle.architectures.decoder import Reader, check_head_dim, check_kv_heads, patterned_windows
from treadle.architectures.families import gemma3
from treadle.architectures.family import Family
from treadle.architectures.hparams import REQUIRED, Key, setting
from treadle.architectures.mixture import GATE_UP, STACKED, OptionalMixtureConfig
from treadle.architectures.tensor_rows import Parameter, TensorRow, Tensors, in_layers
from treadle.architectures.towers.gemma4 import Gemma4Tower
from treadle.checkpoints import rope
from treadle.checkpoints.gguf_file import ROPE_TENSORS
from treadle.checkpoints.settings import Settings
from treadle.config import Rope
from treadle.graph import Graph, KvCache, Value
from treadle.weights import Tensor, Weights

_KV_HEADS, _MLP_SIZE = "attention.head_count_kv", "feed_forward_length"
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


def _layers(r: Reader, *, sliding: bool) -> list[int]:
    return [n for n in range(r.num_layers) if bool(r.windows and r.windows[n]) == sliding]


def _entry(r: Reader, key: str, layer: int) -> int:
    """A layer's value of a GGUF key that may be a list. The tensors' shapes check the others."""
    value = r.settings.get(key)
    is_list = isinstance(value, list) and len(value) == r.num_layers
    return r.settings.updated({key: value[layer] if is_list else value}).integer(key)


def _listed(key: str, layer: int, each: Callable[["Config"], list[int]]) -> Key:
    return Key(key, lambda r: _entry(r, key, layer), each)


def _full_size(r: Reader, key: str, otherwise: int) -> int:
    """A size of the full layers. config.json gives them by layer, or with two older keys."""
    config = r.settings
    if "per_layer_config" not in config:
        if key == "head_dim":
            return config.integer("global_head_dim", 512)
        return (
            config.integer("num_global_key_value_heads", otherwise) if r.key_is_value else otherwise
        )
    listed = config.section("per_layer_config")
    given = {name.lstrip("0") or "0": own for name, own in listed.values.items() if own}
    last = Settings(given, config.origin).section(str(r.num_layers - 1))
    if given != {str(n): last.values for n in _layers(r, sliding=False) if last.values}:
        raise config.invalid("per_layer_config", "the same for all full layers, and for no other")
    for other in sorted(last.values.keys() - {"head_dim", "num_key_value_heads"}):
        last.require(other, ())
    return last.integer(key, otherwise)


def _hf_rope(r: Reader) -> Rope:
    usual = {} if "rope_parameters" in r.settings else {"rope_parameters": _FULL_ROPE}
    return gemma3.full_rope(r.settings.updated(usual), r.full_head_dim, r.trained_context)


def _gguf_rope(r: Reader) -> Rope:
    r.settings.require("attention.value_length", (r.full_head_dim,))
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        r.settings.require(key, (r.head_dim,))
    return rope.read_gguf(r.settings, r.tensors, r.full_head_dim, r.trained_context)


def _rope_keys(c: "Config") -> dict[str, Any]:
    sizes = dict.fromkeys(("attention.value_length_swa", "rope.dimension_count_swa"), c.head_dim)
    return rope.gguf_keys(c.rope, c.rope_tensors) | sizes | {"attention.value_length": c.rope.dims}


def _check_sharing(r: Reader, shared: int) -> str | None:
    sliding, full = _layers(r, sliding=True), _layers(r, sliding=False)
    if sliding[:1] != [0] or full[-1:] != [r.num_layers - 1]:
        raise r.settings.invalid("layer_types", "a list that begins windowed and ends full")
    return None if r.num_layers - shared > full[0] else "few enough to leave a full layer its keys"


def _hf_experts(r: Reader) -> int:
    return r.settings.integer("num_experts") if r.settings.flag("enable_moe_block", False) else 0


def _hf_lookahead(r: Reader) -> bool:
    r.settings.require("use_bidirectional_attention", ("vision",))
    return "use_bidirectional_attention" in r.settings


@dataclass(frozen=True)
class Config(gemma3.Config, OptionalMixtureConfig):
    """`num_kv_heads` and `head_dim` are the windowed layers', and `rope` is the full layers'."""

    intermediate_size: int = setting(gguf=_listed(_MLP_SIZE, 0, lambda c: c.mlp_sizes()))
    num_kv_heads: int = setting(
        gguf=_listed(_KV_HEADS, 0, lambda c: [cache.kv_heads for cache in c.caches()])
    )
    head_dim: int = setting(gguf="attention.key_length_swa", gguf_default=REQUIRED)
    value_dim: int = setting(gguf=None, check=None)
    windows: tuple[int | None, ...] = patterned_windows(512, period=6)
    rope: Rope = setting(
        hf=Key("rope_parameters", _hf_rope), gguf=Key("rope.freq_base", _gguf_rope, _rope_keys)
    )
    query_scalar: float = setting(hf=None, gguf=None, default=1, gguf_default=1)
    image_lookahead: bool = setting(
        hf=Key("use_bidirectional_attention", _hf_lookahead),
        gguf="treadle.image_lookahead",
        default=lambda r: not r.per_layer_size,  # as llama.cpp has it
    )
    expert_count: int = setting(hf=Key("num_experts", _hf_experts))
    experts_per_token: int = setting(hf="top_k_experts")
    expert_size: int = setting(hf=("moe_intermediate_size", "expert_intermediate_size"))
    dense_layers: tuple[int, ...] = setting(gguf_default=())

    full_kv_heads: int = setting(
        hf=Key("per_layer_config", lambda r: _full_size(r, "num_key_value_heads", r.num_kv_heads)),
        gguf=Key(_KV_HEADS, lambda r: _entry(r, _KV_HEADS, -1), lambda _: {}),
        check=check_kv_heads,
    )
    full_head_dim: int = setting(
        hf=Key("per_layer_config", lambda r: _full_size(r, "head_dim", r.head_dim)),
        gguf="attention.key_length",
        check=check_head_dim,
    )
    # A full layer's values are its keys, before their norm and RoPE.
    key_is_value: bool = setting(
        hf="attention_k_eq_v",
        default=False,
        gguf_default=lambda r: all(
            f"layers.{n}.value" not in r.tensors for n in _layers(r, sliding=False)
        ),
    )
    # The last layers, which attend to the latest cache of their type.
    shared_layers: int = setting(
        hf="num_kv_shared_layers",
        gguf="attention.shared_kv_layers",
        default=0,
        least=0,
        check=_check_sharing,
    )
    doubles_mlp: bool = setting(  # in those layers
        hf="use_double_wide_mlp",
        default=False,
        gguf_default=lambda r: _entry(r, _MLP_SIZE, -1) != r.intermediate_size,
    )
    per_layer_size: int = setting(
        hf="hidden_size_per_layer_input",
        gguf="embedding_length_per_layer_input",
        default=256,
        gguf_default=0,
        least=0,
    )
    pad_id: int = setting(hf="pad_token_id", gguf="treadle.pad_id", default=0, least=0)

    rope_tensors = ROPE_TENSORS[:1]

    def caches(self) -> list[KvCache]:
        """The cache that each layer attends to."""
        latest: dict[int | None, KvCache] = {}
        caches = []
        for layer, window in enumerate(self.windows):
            if layer < self.num_layers - self.shared_layers:
                full = self.full_kv_heads, self.full_head_dim
                heads, size = (self.num_kv_heads, self.head_dim) if window else full
                latest[window] = KvCache(heads, size, window)
            caches.append(latest[window])
        return caches

    def mlp_sizes(self) -> list[int]:
        size, shared = self.intermediate_size, self.shared_layers
        return [size] * (self.num_layers - shared) + [size * (1 + self.doubles_mlp)] * shared

    def llama_cpp_ignores(self) -> dict[str, bool]:
        # It takes the last two layers that store to be a windowed one and then a full one.
        last = self.windows[: self.num_layers - self.shared_layers][-2:]
        is_usual = not self.shared_layers or last == (self.windows[0], None)
        return super().llama_cpp_ignores() | {"choice of shared caches": not is_usual}


TENSORS = (
    *decoder.TENSORS,
    *gemma3.NORMS,
    *mixture.TENSORS,
    TensorRow("per_layer_embedding", "model.embed_tokens_per_layer", "per_layer_token_embd"),
    TensorRow("per_layer_input", "model.per_layer_model_projection", "per_layer_model_proj"),
    TensorRow("per_layer_norm", "model.per_layer_projection_norm", "per_layer_proj_norm"),
    *in_layers(
        TensorRow("per_layer_gate", "per_layer_input_gate", "inp_gate"),
        TensorRow("per_layer_output", "per_layer_projection", "proj"),
        TensorRow("post_per_layer_norm", "post_per_layer_input_norm", "post_norm"),
        TensorRow("output_scale", Parameter("layer_scalar"), "layer_output_scale"),
        TensorRow("router_norm", Parameter("router.scale"), Parameter("ffn_gate_inp.scale")),
        TensorRow("router", "router.proj", "ffn_gate_inp", quantized=False),
        TensorRow(
            "expert_scales",
            Parameter("router.per_expert_scale"),
            (Parameter("ffn_down_exps.scale"), Parameter("ffn_gate_inp.per_expert_scale")),
        ),
        TensorRow(
            "experts.down", Parameter("experts.down_proj"), "ffn_down_exps", STACKED, STACKED
        ),
        TensorRow(
            "experts.gate_up",
            Parameter("experts.gate_up_proj"),
            "ffn_gate_up_exps",
            hf_as=GATE_UP,
            gguf_as=GATE_UP,
            written=False,
        ),
        TensorRow("experts_norm", "pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
        TensorRow("post_dense_norm", "post_feedforward_layernorm_1", "post_ffw_norm_1"),
        TensorRow("post_experts_norm", "post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ),
)


def _per_layer_inputs(g: Graph, x: Value, w: Weights, c: Config) -> list[Value]:
    """For each layer, its part of a second embedding plus a projection of the first, `x`."""
    size, width = c.per_layer_size, c.num_layers * c.per_layer_size
    looked_up = g.embed(w.take("per_layer_embedding", c.vocab_size, width), supplied_as=c.pad_id)
    projected = linear(g, x, w, "per_layer_input", width) * c.hidden_size**-0.5
    both = rms_norm(g, projected, w, "per_layer_norm", c, size) + looked_up * size**0.5
    return g.split(both * 0.5**0.5, [size] * c.num_layers)


def _attention(g: Graph, x: Value, w: Weights, c: Config, index: int, cache: KvCache) -> Value:
    size, width, rotary = cache.head_dim, cache.kv_heads * cache.head_dim, c.layer_rope(index)
    query = linear(g, x, w, "query", c.num_heads * size)
    if g.has_stored(cache):
        for name in ("key", "value", "key_norm"):  # the published files have them all the same
            if name in w:
                w.take(name, *((size,) if name == "key_norm" else (width, x.width)))
    else:
        key = linear(g, x, w, "key", width)
        value = key if c.key_is_value and not cache.window else linear(g, x, w, "value", width)
        value = g.rms_norm(value, Tensor.of(np.ones(size)), c.norm_eps)
        g.store(cache, g.rope(rms_norm(g, key, w, "key_norm", c, size), rotary, size), value)
    query = g.rope(rms_norm(g, query, w, "query_norm", c, size), rotary, size)
    mixed = g.attend(query, cache, scale=1.0, lookahead=c.image_lookahead and bool(cache.window))
    return linear(g, mixed, w, "attention_output", x.width)


def _mlp(g: Graph, x: Value, w: Weights, c: Config, size: int) -> Value:
    """A gated MLP, and beside it any experts. Each has norms of its own."""
    dense = gated_mlp(g, rms_norm(g, x, w, "mlp_norm", c), w, c, size)
    if c.experts is None:
        return dense
    routes = mixture.choose_experts(g, rms_norm(g, x, w, "router_norm", c) * x.width**-0.5, w, c)
    routed = mixture.run_experts(g, rms_norm(g, x, w, "experts_norm", c), routes, w, c)
    dense = rms_norm(g, dense, w, "post_dense_norm", c)
    return dense + rms_norm(g, routed, w, "post_experts_norm", c)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c) * c.hidden_size**0.5
    inputs = _per_layer_inputs(g, x, w, c) if c.per_layer_size else []
    caches, mlp_sizes = c.caches(), c.mlp_sizes()
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        mixed = _attention(g, normed, layer, c, index, caches[index])
        x = x + rms_norm(g, mixed, layer, "post_attention_norm", c)
        x = x + rms_norm(g, _mlp(g, x, layer, c, mlp_sizes[index]), layer, "post_mlp_norm", c)
        if inputs:
            gate = linear(g, x, layer, "per_layer_gate", c.per_layer_size)
            gated = g.gate(gate, inputs[index], c.block.activation)
            own = linear(g, gated, layer, "per_layer_output", x.width)
            x = x + rms_norm(g, own, layer, "post_per_layer_norm", c)
        x = x * layer.take("output_scale", 1)
    return gemma3.head(g, x, w, c)


def _with_divisors(c: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """llama.cpp wants the tensor of RoPE's divisors even if they are all 1."""
    divisors = c.rope.divisors or (1.0,) * (c.rope.dims // 2)
    return replace(c, rope=replace(c.rope, divisors=divisors)), tensors


FAMILY = Family(
    "gemma4",
    aliases=("gemma4_text",),
    gguf="gemma4",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    vision=Gemma4Tower,
    hf_prefixes=gemma3.FAMILY.hf_prefixes,
    ignored=r"^(model\.)?(audio_tower|embed_audio)\.",
    for_llama_cpp=_with_divisors,
)
