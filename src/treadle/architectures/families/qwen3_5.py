"""Qwen3.5, by itself or beside its vision tower. Most layers are recurrent, and a few attend."""

from dataclasses import dataclass

from treadle.architectures import decoder, recurrent
from treadle.architectures.blocks import embed, head, linear, rms_norm
from treadle.architectures.decoder import GGUF_PREDICTORS
from treadle.architectures.families import qwen2
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, setting
from treadle.architectures.mixture import mlp_or_experts
from treadle.architectures.mrope import mrope_keys
from treadle.architectures.prediction import Predictor
from treadle.architectures.recurrent import HybridConfig, gated_delta_net
from treadle.architectures.tensor_rows import LESS_ONE, TensorRow, in_layers
from treadle.architectures.towers.qwen3_vl import QwenTower
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(HybridConfig):
    num_kv_heads: int = setting(default=4)
    head_dim: int = setting(default=256)
    trained_context: int = setting(hf=qwen2.CONTEXT, default=32_768)
    predictor_layers: int = setting(gguf=GGUF_PREDICTORS)
    rope: Rope = setting(**mrope_keys([11, 11, 10], share=0.25))

    fixed = Fixed(hf={"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")})


TENSORS = (
    *decoder.TENSORS,
    *recurrent.TENSORS,
    TensorRow("final_norm", "model.norm", "output_norm", hf_as=LESS_ONE),
    *in_layers(
        TensorRow("attention_norm", "input_layernorm", "attn_norm", hf_as=LESS_ONE),
        TensorRow("query_norm", "self_attn.q_norm", "attn_q_norm", hf_as=LESS_ONE),
        TensorRow("key_norm", "self_attn.k_norm", "attn_k_norm", hf_as=LESS_ONE),
        TensorRow("mlp_norm", "post_attention_layernorm", "post_attention_norm", hf_as=LESS_ONE),
        # The prediction layer's.
        TensorRow("embedding_norm", "pre_fc_norm_embedding", "nextn.enorm", hf_as=LESS_ONE),
        TensorRow("hidden_norm", "pre_fc_norm_hidden", "nextn.hnorm", hf_as=LESS_ONE),
        TensorRow("combine", "fc", "nextn.eh_proj"),
        TensorRow("head_norm", "norm", "nextn.shared_head_norm", hf_as=LESS_ONE),
    ),
)


def _gated_attention(g: Graph, x: Value, w: Weights, c: Config) -> Value:
    query_and_gate = linear(g, x, w, "query", c.num_heads * 2 * c.head_dim)
    key = linear(g, x, w, "key", c.num_kv_heads * c.head_dim)
    value = linear(g, x, w, "value", c.num_kv_heads * c.head_dim)
    query, gate = g.split(query_and_gate, [c.head_dim, c.head_dim], c.num_heads)
    query = g.rope(rms_norm(g, query, w, "query_norm", c, c.head_dim), c.rope, c.head_dim)
    key = g.rope(rms_norm(g, key, w, "key_norm", c, c.head_dim), c.rope, c.head_dim)
    mixed = g.attention(query, key, value, c.head_dim)
    return linear(g, g.gate(gate, mixed, "sigmoid"), w, "attention_output", x.width)


def _layer(g: Graph, x: Value, w: Weights, c: Config, index: int) -> Value:
    is_recurrent = index < c.num_layers and c.recurrent_layers[index]  # a predictor attends
    mixer = gated_delta_net if is_recurrent else _gated_attention
    x = x + mixer(g, rms_norm(g, x, w, "attention_norm", c), w, c)
    return x + mlp_or_experts(g, rms_norm(g, x, w, "mlp_norm", c), w, c, index)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        x = _layer(g, x, layer, c, index)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "qwen3_5",
    aliases=("qwen3_5_text",),
    gguf="qwen35",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    vision=QwenTower,
    predictor=Predictor(_layer, hf_prefix=r"(model\.)?mtp\.(layers\.0\.|(?!layers\.))"),
    from_ollama=recurrent.from_ollama,
    hf_prefixes={"model.language_model.": "model."},
    ignored=r"rotary_emb\.inv_freq$|^(model\.)?mtp\.",
)
