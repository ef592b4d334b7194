"""Granite 4: Granite in which layers may be Mamba-2, MLPs may be experts, and RoPE may be off."""

from dataclasses import dataclass
from typing import Any

from treadle.architectures import mamba
from treadle.architectures.blocks import embed, head, rms_norm, self_attention
from treadle.architectures.decoder import ATTENTION_BIAS, Reader
from treadle.architectures.families import granite, granitemoe, llama
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, Key, setting
from treadle.architectures.mamba import MambaConfig, mamba2
from treadle.architectures.mixture import OptionalMixtureConfig, mlp_or_experts
from treadle.architectures.tensor_rows import Bias, Chained, TensorRow, Transform, in_layers
from treadle.graph import Graph, Value
from treadle.weights import Weights

_ATTENTION, _MAMBA = ("attention", "full_attention"), ("mamba", "linear_attention")


def _attention_layers(r: Reader) -> tuple[bool, ...]:
    key = "layers_block_type" if "layers_block_type" in r.settings else "layer_types"
    kinds = r.settings.per_layer(key, r.num_layers, _ATTENTION + _MAMBA)
    return tuple(kind in _ATTENTION for kind in kinds)


def _rotates(r: Reader) -> bool:
    r.settings.require("position_embedding_type", ("rope", "nope"))
    return r.settings.text("position_embedding_type", "nope") == "rope"


def _mlp_width(r: Reader) -> int:
    return int(r.stated("intermediate_size") if r.expert_count else r.shared_size)


def _mamba_head_dim(r: Reader) -> int:
    return int(r.settings.integer("mamba_expand", 2) * r.hidden_size // r.mamba_heads)


@dataclass(frozen=True)
class Config(MambaConfig, OptionalMixtureConfig, granite.Config):
    intermediate_size: int = setting(hf=Key("intermediate_size", _mlp_width))
    attention_layers: tuple[bool, ...] = setting(hf=Key("layer_types", _attention_layers))
    # llama.cpp gives this key of YaRN's another meaning for Granite.
    rotates: bool = setting(
        hf=Key("position_embedding_type", _rotates), gguf="rope.scaling.finetuned", default=True
    )
    expert_size: int = setting(hf="intermediate_size")
    shared_size: int = setting(hf="shared_intermediate_size", default=1024)
    mamba_heads: int = setting(hf="mamba_n_heads")
    mamba_head_dim: int = setting(hf=Key("mamba_d_head", _mamba_head_dim))
    mamba_groups: int = setting(hf="mamba_n_groups", default=1)
    mamba_state_dim: int = setting(hf="mamba_d_state", default=256)
    convolution_taps: int = setting(hf="mamba_d_conv")
    convolution_bias: bool = setting(hf="mamba_conv_bias")

    fixed = Fixed(hf={"normalization_function": ("rmsnorm",)})

    def llama_cpp_ignores(self) -> dict[str, bool]:
        is_plain = all(self.attention_layers)
        return super().llama_cpp_ignores() | {
            "Mamba expansion": not is_plain and self.scan_heads.width != 2 * self.hidden_size,
            "lack of RoPE": is_plain and bool(self.experts) and not self.rotates,
        }


class _SharedOrOnly(Transform):
    """In a model without experts, the shared one is the layer's MLP."""

    def parts(self, name: str, c: Any) -> list[str]:
        return [name if c.expert_count else name.replace(".shared.", ".")]


_GATE_UP = Chained(granitemoe.SHARED_GATE_UP, _SharedOrOnly())

TENSORS = (
    *granitemoe.TENSORS,
    *mamba.tensors("mamba", Bias(hf="mamba_proj_bias")),
    *in_layers(
        TensorRow(
            "query", "self_attn.q_proj", "attn_q", None, llama.HYBRID_QUERY_PAIRS, ATTENTION_BIAS
        ),
        TensorRow(
            "key", "self_attn.k_proj", "attn_k", None, llama.HYBRID_KEY_PAIRS, ATTENTION_BIAS
        ),
        TensorRow("shared.gate_up", "shared_mlp.input_linear", hf_as=_GATE_UP),
        TensorRow("shared.down", "shared_mlp.output_linear", "ffn_down_shexp", _SharedOrOnly()),
    ),
)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c) * c.embedding_scale
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        if c.attention_layers[index]:
            mixed = self_attention(g, normed, layer, c, rotary=c.rotates, scale=c.attention_scale)
        else:
            mixed = mamba2(g, normed, layer, c)
        x = x + mixed * c.residual_scale
        normed = rms_norm(g, x, layer, "mlp_norm", c)
        x = x + mlp_or_experts(g, normed, layer, c, index) * c.residual_scale
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c) / c.logit_divisor


FAMILY = Family(
    "granitemoehybrid",
    gguf="granitehybrid",
    gguf_variants={
        "granite": lambda c: all(c.attention_layers) and not c.experts,
        "granitemoe": lambda c: all(c.attention_layers),
    },
    config=Config,
    tensors=TENSORS,
    forward=logits,
)
