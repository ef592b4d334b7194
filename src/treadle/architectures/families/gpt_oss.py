"""gpt-oss: attention with sinks and a window in every other layer, and biased, clamped experts."""

from dataclasses import dataclass

from treadle.architectures import decoder, mixture
from treadle.architectures.blocks import embed, head, rms_norm, self_attention
from treadle.architectures.decoder import Reader, patterned_windows
from treadle.architectures.family import Family
from treadle.architectures.hparams import Key, setting
from treadle.architectures.mixture import STACKED, MixtureConfig, choose_experts, run_experts
from treadle.architectures.tensor_rows import (
    ALWAYS,
    Bias,
    Chained,
    Fused,
    Parameter,
    TensorRow,
    Transposed,
    in_layers,
)
from treadle.checkpoints import rope
from treadle.checkpoints.settings import Settings
from treadle.config import Rope
from treadle.graph import ClampedSwiglu, Graph, Value
from treadle.weights import Weights

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, rope.ORIGINAL_CONTEXT: 4096}
_TRUNCATE_KEY = "rope.scaling.yarn_truncate"
_LIMIT, _ALPHA = 7.0, 1.702  # llama.cpp has no keys for these


def _hf_rope(r: Reader) -> Rope:
    is_stated = rope.hf_scaling(r.settings).values
    config = r.settings if is_stated else r.settings.updated({"rope_parameters": _YARN})
    return rope.read_hf(config, r.head_dim, r.trained_context, theta=150_000)


def _gguf_rope(r: Reader) -> Rope:
    """The published files do not say that YaRN's ramp is unrounded, as it was in training."""
    keys = r.settings.updated({_TRUNCATE_KEY: r.settings.get(_TRUNCATE_KEY, False)})
    return rope.read_gguf(keys, r.tensors, r.head_dim, r.trained_context)


def _rope_keys(c: "Config") -> dict[str, object]:
    is_rounded = (c.rope.scaling or {}).get("truncate", True)
    return rope.gguf_keys(c.rope, c.rope_tensors) | {_TRUNCATE_KEY: is_rounded}


@dataclass(frozen=True)
class Config(MixtureConfig):
    num_kv_heads: int = setting(default=8)
    head_dim: int = setting(default=64)
    norm_eps: float = setting(default=1e-5)
    trained_context: int = setting(default=131_072)
    rope: Rope = setting(
        hf=Key("rope_parameters", _hf_rope), gguf=Key(_TRUNCATE_KEY, _gguf_rope, _rope_keys)
    )
    windows: tuple[int | None, ...] = patterned_windows(128, 2)
    expert_size: int = setting(hf="intermediate_size")
    swiglu_limit: float = setting(hf="swiglu_limit", gguf="treadle.swiglu_limit", default=_LIMIT)
    swiglu_alpha: float = setting(hf="swiglu_alpha", gguf="treadle.swiglu_alpha", default=_ALPHA)

    llama_cpp_slides = True

    def llama_cpp_ignores(self) -> dict[str, bool]:
        is_usual = (self.swiglu_limit, self.swiglu_alpha) == (_LIMIT, _ALPHA)
        return super().llama_cpp_ignores() | {"SwiGLU limit or slope": not is_usual}


_BIASED = Bias(hf="attention_bias", default=True)
_ALTERNATING = Fused(
    lambda c: {"gate": c.expert_size, "up": c.expert_size}, lambda c: c.expert_size
)
_GATE_UP = Chained(STACKED, Chained(Transposed(), _ALTERNATING))
_DOWN = Chained(STACKED, Transposed())

# Float experts are stacked, as [inputs, outputs]. MXFP4's arrive one by one, as [outputs, inputs].
# GGUF's second spellings, and its fused matrices, are Ollama's.
TENSORS = (
    *(
        row._replace(bias=_BIASED) if row.bias == decoder.ATTENTION_BIAS else row
        for row in decoder.TENSORS
    ),
    *mixture.TENSORS,
    *in_layers(
        TensorRow("sinks", Parameter("self_attn.sinks"), ("attn_sinks", Parameter("attn_sinks"))),
        TensorRow("mlp_norm", "post_attention_layernorm", ("post_attention_norm", "ffn_norm")),
        TensorRow(
            "attention_output", "self_attn.o_proj", ("attn_output", "attn_out"), bias=_BIASED
        ),
        TensorRow("qkv", gguf="attn_qkv", gguf_as=Fused(decoder.qkv_rows), written=False),
        TensorRow("router", "mlp.router", "ffn_gate_inp", bias=ALWAYS, quantized=False),
        TensorRow("experts.{}.gate_up", "mlp.experts.{}.gate_up_proj", hf_as=_ALTERNATING),
        TensorRow(
            "experts.gate_up",
            Parameter("mlp.experts.gate_up_proj"),
            "ffn_gate_up_exps",
            hf_as=_GATE_UP,
            gguf_as=Chained(STACKED, _ALTERNATING),
            written=False,
        ),
        TensorRow("experts.gate_up.bias", Parameter("mlp.experts.gate_up_proj_bias")),
        TensorRow(
            "experts.down", Parameter("mlp.experts.down_proj"), "ffn_down_exps", _DOWN, STACKED
        ),
        TensorRow("experts.down.bias", Parameter("mlp.experts.down_proj_bias")),
    ),
)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x, swiglu = embed(g, w, c), ClampedSwiglu(c.swiglu_limit, c.swiglu_alpha)
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed, sinks = rms_norm(g, x, layer, "attention_norm", c), layer.take("sinks", c.num_heads)
        x = x + self_attention(g, normed, layer, c, window=c.window(index), sinks=sinks)
        for role, width in (("gate", c.expert_size), ("up", c.expert_size), ("down", x.width)):
            layer.take(f"experts.0.{role}.bias", width)  # the block would run without them
        normed = rms_norm(g, x, layer, "mlp_norm", c)
        routes = choose_experts(g, normed, layer, c)
        x = x + run_experts(g, normed, routes, layer, c, activation=swiglu)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


def _from_ollama(keys: Settings) -> dict[str, object]:
    """Its files give YaRN's factor, and may not say that it is YaRN's."""
    assumed = {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 4096}
    is_scaled = keys.get("rope.scaling.factor")
    return {key: keys.get(key, value) for key, value in assumed.items()} if is_scaled else {}


FAMILY = Family(
    "gpt_oss",
    gguf="gpt-oss",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    ollama="gptoss",
    from_ollama=_from_ollama,
    for_llama_cpp=decoder.with_own_head,
)
