"""OLMo 2: its norms follow attention and the MLP, and queries and keys are normalised whole."""

from dataclasses import dataclass

from treadle.architectures import decoder
from treadle.architectures.blocks import embed, gated_mlp, head, linear, rms_norm
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting
from treadle.architectures.tensor_rows import TensorRow, in_layers
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(decoder.DecoderConfig):
    norm_eps: float = setting(default=1e-5)

    def layer_rope(self, layer: int) -> Rope:
        return self.rope


TENSORS = decoder.TENSORS + in_layers(
    TensorRow("query_norm", "self_attn.q_norm", "attn_q_norm"),
    TensorRow("key_norm", "self_attn.k_norm", "attn_k_norm"),
    TensorRow("post_attention_norm", "post_attention_layernorm", "post_attention_norm"),
    TensorRow("post_mlp_norm", "post_feedforward_layernorm", "post_ffw_norm"),
)


def _attention(g: Graph, x: Value, w: Weights, c: Config, layer: int) -> Value:
    query = linear(g, x, w, "query", c.num_heads * c.head_dim)
    key = linear(g, x, w, "key", c.num_kv_heads * c.head_dim)
    value = linear(g, x, w, "value", c.num_kv_heads * c.head_dim)
    query = g.rope(rms_norm(g, query, w, "query_norm", c), c.layer_rope(layer), c.head_dim)
    key = g.rope(rms_norm(g, key, w, "key_norm", c), c.layer_rope(layer), c.head_dim)
    mixed = g.attention(query, key, value, c.head_dim, window=c.window(layer))
    return linear(g, mixed, w, "attention_output", x.width)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        x = x + rms_norm(g, _attention(g, x, layer, c, index), layer, "post_attention_norm", c)
        x = x + rms_norm(g, gated_mlp(g, x, layer, c), layer, "post_mlp_norm", c)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "olmo2",
    gguf="olmo2",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    claims=lambda keys: not keys.get("attention.sliding_window"),
    for_llama_cpp=decoder.with_own_head,
)
