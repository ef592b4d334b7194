"""Granite 3: Llama with four multipliers."""

from dataclasses import dataclass

from treadle.architectures.blocks import embed, gated_mlp, head, rms_norm, self_attention
from treadle.architectures.families import llama
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, setting
from treadle.architectures.layer_kinds import KV_HEADS_KEY, one_size
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(llama.Config):
    num_kv_heads: int = setting(gguf=one_size("num_kv_heads", KV_HEADS_KEY))
    embedding_scale: float = setting(hf="embedding_multiplier", gguf="embedding_scale", default=1.0)
    residual_scale: float = setting(hf="residual_multiplier", gguf="residual_scale", default=1.0)
    logit_divisor: float = setting(hf="logits_scaling", gguf="logit_scale", default=1.0)
    attention_scale: float = setting(
        hf="attention_multiplier",
        gguf="attention.scale",
        default=1.0,
        gguf_default=lambda r: r.head_dim**-0.5,
    )

    fixed = Fixed(gguf={"rope.scaling.finetuned": (True,), "deepstack_mapping": (-1,)})


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c) * c.embedding_scale
    for layer in w.layers(c.num_layers):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        x = x + self_attention(g, normed, layer, c, scale=c.attention_scale) * c.residual_scale
        x = x + gated_mlp(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c) * c.residual_scale
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c) / c.logit_divisor


FAMILY = Family("granite", gguf="granite", config=Config, tensors=llama.TENSORS, forward=logits)
