"""Phi-1, Phi-1.5 and Phi-2: attention and the MLP side by side, behind one layer norm."""

from dataclasses import dataclass
from functools import partial

from treadle.architectures.blocks import embed, gpt_layer, head, layer_norm, self_attention
from treadle.architectures.decoder import hf_rope, with_own_head
from treadle.architectures.families import gpt_neox
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting
from treadle.architectures.tensor_rows import ALWAYS, TensorRow, in_layers
from treadle.config import Activation, Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(gpt_neox.Config):
    num_kv_heads: int = setting(hf="num_key_value_heads")
    head_dim: int = setting(hf="head_dim")
    rope: Rope = setting(hf=hf_rope(share=0.5))
    activation: Activation = setting(default="gelu_tanh")
    parallel: bool = setting(hf=None, gguf=None, default=True)
    shared_norm: bool = setting(default=True)
    head_norms: bool = setting(hf="qk_layernorm", gguf="treadle.head_norms", default=False)


TENSORS = (
    TensorRow("embedding", "model.embed_tokens", "token_embd"),
    TensorRow("final_norm", "model.final_layernorm", "output_norm", bias=ALWAYS),
    TensorRow("head", "lm_head", "output", bias=ALWAYS),
    *in_layers(
        TensorRow("attention_norm", "input_layernorm", "attn_norm", bias=ALWAYS),
        TensorRow("qkv", gguf="attn_qkv", gguf_as=gpt_neox.QKV, bias=ALWAYS),
        TensorRow("query", "self_attn.q_proj", "attn_q", bias=ALWAYS),
        TensorRow("key", "self_attn.k_proj", "attn_k", bias=ALWAYS),
        TensorRow("value", "self_attn.v_proj", "attn_v", bias=ALWAYS),
        TensorRow("query_norm", "self_attn.q_layernorm", "attn_q_norm", bias=ALWAYS),
        TensorRow("key_norm", "self_attn.k_layernorm", "attn_k_norm", bias=ALWAYS),
        TensorRow("attention_output", "self_attn.dense", "attn_output", bias=ALWAYS),
        TensorRow("up", "mlp.fc1", "ffn_up", bias=ALWAYS),
        TensorRow("down", "mlp.fc2", "ffn_down", bias=ALWAYS),
    ),
)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    attention = partial(self_attention, head_norm=layer_norm if c.head_norms else None)
    x = embed(g, w, c)
    for layer in w.layers(c.num_layers):
        x = gpt_layer(g, x, layer, c, attention)
    return head(g, layer_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "phi", gguf="phi2", config=Config, tensors=TENSORS, forward=logits, for_llama_cpp=with_own_head
)
