"""Nemotron-H, Nano 2 and Nemotron 3: a layer is Mamba-2, attention, an MLP or experts. No RoPE."""

from dataclasses import dataclass, replace

from treadle.architectures import decoder, mamba, mixture
from treadle.architectures.blocks import embed, head, linear, mlp, rms_norm, self_attention
from treadle.architectures.decoder import GGUF_PREDICTORS, MLP_BIAS, Reader
from treadle.architectures.families import llama
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, Key, setting
from treadle.architectures.layer_kinds import layers_with, one_size
from treadle.architectures.mamba import MambaConfig, mamba2
from treadle.architectures.mixture import (
    STACKED,
    OptionalMixtureConfig,
    choose_experts,
    run_experts,
)
from treadle.architectures.tensor_rows import Bias, Parameter, TensorRow, in_layers
from treadle.config import Block
from treadle.graph import Graph, Value
from treadle.weights import Weights

# Each spelling of a layer's kind, with its letter in `hybrid_override_pattern`.
_KINDS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_KINDS |= {"mlp": "-", "moe": "E"}
_WIDTH_KEY = "feed_forward_length"
_EPS_KEYS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")


def _hf_pattern(r: Reader) -> str:
    key = next((key for key in ("layers_block_type", "layer_types") if key in r.settings), "")
    if isinstance(kinds := r.settings.get(key), list):
        return "".join(_KINDS[kind] for kind in r.settings.per_layer(key, len(kinds), (*_KINDS,)))
    if not (pattern := r.settings.text("hybrid_override_pattern")) or pattern.strip("M*-E"):
        raise r.settings.invalid("hybrid_override_pattern", "made of M, *, - and E")
    return pattern


def _gguf_pattern(r: Reader) -> str:
    layers = zip(r.attention_layers, layers_with(r, _WIDTH_KEY), strict=True)
    feed_forward = "E" if r.expert_count else "-"
    return "".join(feed_forward if wide else "*" if attends else "M" for attends, wide in layers)


def _check_pattern(_: Reader, pattern: str) -> str | None:
    if "E" in pattern and "-" in pattern:  # GGUF cannot tell them apart
        return "without both MLPs and experts"
    return None if "*" in pattern else "such that at least one layer has attention"


def _gguf_eps(r: Reader) -> float:
    return r.settings.number(_EPS_KEYS[_EPS_KEYS[0] not in r.settings])


def _expert_count(r: Reader) -> int:
    """Transformers also states a count for a model that has no layer of experts."""
    return r.settings.integer("n_routed_experts") if "E" in r.pattern else 0


def _stored_latent_size(r: Reader) -> int:
    """Ollama's files have no key for it, and their own names for the two matrices."""
    return next((t.shape[0] for name, t in r.tensors.items() if name.endswith(".to_latent")), 0)


@dataclass(frozen=True)
class Config(MambaConfig, OptionalMixtureConfig):
    pattern: str = setting(
        hf=Key("hybrid_override_pattern", _hf_pattern, also=("layer_types",)),
        gguf_default=_gguf_pattern,
        check=_check_pattern,
    )
    num_layers: int = setting(hf=Key("num_hidden_layers", lambda r: len(r.pattern)))
    predictor_layers: int = setting(gguf=GGUF_PREDICTORS)
    attention_layers: tuple[bool, ...] = setting(
        default=lambda r: tuple(kind == "*" for kind in r.pattern)
    )
    intermediate_size: int = setting(
        gguf=one_size("intermediate_size", _WIDTH_KEY, lambda c: [k in "-E" for k in c.pattern])
    )
    num_kv_heads: int = setting(default=8)
    head_dim: int = setting(hf=("head_dim", "attention_head_dim"), default=128)
    norm_eps: float = setting(
        hf="layer_norm_epsilon",
        gguf=Key(_EPS_KEYS[0], _gguf_eps, lambda c: dict.fromkeys(_EPS_KEYS, c.norm_eps)),
        default=1e-5,
    )
    trained_context: int = setting(default=4096)
    rotates: bool = setting(default=False)
    block: Block = setting(default=Block(activation="relu2"))
    mamba_heads: int = setting(hf="mamba_num_heads")
    mamba_head_dim: int = setting(hf="mamba_head_dim", default=64)
    mamba_groups: int = setting(hf=("mamba_n_groups", "n_groups"), default=8)
    mamba_state_dim: int = setting(hf="ssm_state_size", default=128)
    convolution_taps: int = setting(hf=("mamba_d_conv", "conv_kernel"))
    convolution_bias: bool = setting(hf=("mamba_conv_bias", "use_conv_bias"))
    expert_count: int = setting(hf=Key("n_routed_experts", _expert_count))
    shared_size: int = setting(hf="moe_shared_expert_intermediate_size")
    latent_size: int = setting(
        hf="moe_latent_size",
        gguf="moe_latent_size",
        default=0,
        gguf_default=_stored_latent_size,
        least=0,
    )
    sigmoid_router: bool = setting(default=True)
    normalize_routes: bool = setting(hf="norm_topk_prob", gguf_default=False)
    route_scale: float = setting(hf="routed_scaling_factor")
    expert_groups: int = setting(hf="n_group")
    top_groups: int = setting(hf="topk_group")

    llama_cpp_reads_norm = True
    fixed = Fixed(hf={"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu", "swish")})


def _mlp_rows(role: str) -> tuple[TensorRow, ...]:
    module, stack = f"{role}_proj", Parameter(f"mixer.experts.{role}_proj")
    return (
        TensorRow(role, f"mixer.{module}", f"ffn_{role}", bias=MLP_BIAS),
        TensorRow(f"shared.{role}", f"mixer.shared_experts.{module}", f"ffn_{role}_shexp"),
        TensorRow(f"experts.{{}}.{role}", f"mixer.experts.{{}}.{module}"),
        TensorRow(f"experts.{role}", stack, f"ffn_{role}_exps", STACKED, STACKED),
    )


TENSORS = (
    *decoder.TENSORS,
    *mixture.TENSORS,
    *mamba.tensors("mixer", Bias(hf="use_bias")),
    TensorRow("embedding", "model.embeddings", "token_embd"),
    TensorRow("final_norm", "model.norm_f", "output_norm"),
    *in_layers(
        TensorRow("attention_norm", "norm", "attn_norm"),
        TensorRow("query", "mixer.q_proj", "attn_q", gguf_as=llama.HYBRID_QUERY_PAIRS),
        TensorRow("key", "mixer.k_proj", "attn_k", gguf_as=llama.HYBRID_KEY_PAIRS),
        TensorRow("value", "mixer.v_proj", "attn_v"),
        TensorRow("attention_output", "mixer.o_proj", "attn_output"),
        TensorRow("router", "mixer.gate", "ffn_gate_inp", quantized=False),
        TensorRow(
            "choice_bias",
            Parameter("mixer.gate.e_score_correction_bias"),
            Parameter("exp_probs_b.bias"),
        ),
        TensorRow(
            "to_latent",
            "mixer.fc1_latent_proj",
            ("ffn_latent_down", "ffn_latent_in"),
            bias=MLP_BIAS,
        ),
        TensorRow(
            "from_latent",
            "mixer.fc2_latent_proj",
            ("ffn_latent_up", "ffn_latent_out"),
            bias=MLP_BIAS,
        ),
        *_mlp_rows("up"),
        *_mlp_rows("down"),
    ),
)


def _experts(g: Graph, x: Value, w: Weights, c: Config) -> Value:
    """The routed experts may work in a narrower space than the router and the shared one do."""
    w.take("choice_bias", c.expert_count)  # the block would run without it
    narrow = linear(g, x, w, "to_latent", c.latent_size) if c.latent_size else x
    routed = run_experts(g, narrow, choose_experts(g, x, w, c), w, c, gated=False)
    if c.latent_size:
        routed = linear(g, routed, w, "from_latent", x.width)
    return routed + mlp(g, x, w.scope("shared"), replace(c, intermediate_size=c.shared_size))


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for kind, layer in zip(c.pattern, w.layers(c.num_layers), strict=True):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        if kind == "*":
            x = x + self_attention(g, normed, layer, c, rotary=False)
        else:
            x = x + (mamba2 if kind == "M" else _experts if kind == "E" else mlp)(
                g, normed, layer, c
            )
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "nemotron_h",
    gguf="nemotron_h",
    gguf_variants={"nemotron_h_moe": lambda c: bool(c.experts)},
    config=Config,
    tensors=TENSORS,
    forward=logits,
    hf_prefixes={"backbone.": "model."},
    ignored=r"^mtp\.",
)
