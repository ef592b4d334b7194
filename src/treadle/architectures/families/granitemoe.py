"""Granite 3 MoE: Granite with experts, and perhaps a shared one, in the place of every MLP."""

from dataclasses import dataclass

from treadle.architectures import mixture
from treadle.architectures.blocks import embed, head, rms_norm, self_attention
from treadle.architectures.families import granite, llama
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting
from treadle.architectures.mixture import GATE_UP, STACKED, MixtureConfig, mixture_of_experts
from treadle.architectures.tensor_rows import Fused, Parameter, TensorRow, in_layers
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(MixtureConfig, granite.Config):
    expert_size: int = setting(hf="intermediate_size")
    shared_size: int = setting(hf="shared_intermediate_size")


def _experts(published: str, newer: str) -> tuple[str, ...]:
    return f"block_sparse_moe.{published}", Parameter(f"block_sparse_moe.experts.{newer}")


SHARED_GATE_UP = Fused(lambda c: {"gate": c.shared_size, "up": c.shared_size})

# The published files have the first spelling; Transformers 5 can also write the second.
TENSORS = (
    *llama.TENSORS,
    *mixture.TENSORS,
    *in_layers(
        TensorRow(
            "router",
            ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
            "ffn_gate_inp",
            quantized=False,
        ),
        TensorRow("experts.gate_up", _experts("input_linear", "gate_up_proj"), hf_as=GATE_UP),
        TensorRow(
            "experts.down",
            _experts("output_linear", "down_proj"),
            "ffn_down_exps",
            STACKED,
            STACKED,
        ),
        TensorRow("shared.gate_up", "shared_mlp.input_linear", hf_as=SHARED_GATE_UP),
        TensorRow("shared.down", "shared_mlp.output_linear", "ffn_down_shexp"),
    ),
)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c) * c.embedding_scale
    for layer in w.layers(c.num_layers):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        x = x + self_attention(g, normed, layer, c, scale=c.attention_scale) * c.residual_scale
        normed = rms_norm(g, x, layer, "mlp_norm", c)
        x = x + mixture_of_experts(g, normed, layer, c) * c.residual_scale
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c) / c.logit_divisor


FAMILY = Family(
    "granitemoe",
    aliases=("granitemoeshared",),
    gguf="granitemoe",
    config=Config,
    tensors=TENSORS,
    forward=logits,
)
