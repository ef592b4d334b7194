"""Qwen3: Qwen2 with a norm for each query and key, and usually no biases."""

from dataclasses import dataclass

from treadle.architectures import decoder
from treadle.architectures.blocks import embed, gated_mlp, head, rms_norm, self_attention
from treadle.architectures.families import qwen2
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting
from treadle.architectures.tensor_rows import TensorRow, in_layers
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(qwen2.Config):
    head_dim: int = setting(default=128)


TENSORS = decoder.TENSORS + in_layers(
    TensorRow("query_norm", "self_attn.q_norm", "attn_q_norm"),
    TensorRow("key_norm", "self_attn.k_norm", "attn_k_norm"),
)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        x = x + self_attention(g, normed, layer, c, head_norm=rms_norm, window=c.window(index))
        x = x + gated_mlp(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family("qwen3", gguf="qwen3", config=Config, tensors=TENSORS, forward=logits)
