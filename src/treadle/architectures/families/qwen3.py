"""Qwen3: Qwen2 with a norm for each query and key, and usually no biases."""

from dataclasses import dataclass

from treadle.architectures import decoder
from treadle.architectures.blocks import embed, gated_mlp, head, rms_norm, self_attention
from treadle.architectures.families import qwen2
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting
from treadle.architectures.tensor_rows import TensorRow, in_layers
from treadle.checkpoints.sentence_modules import POOLING_KEY, REFUSAL_KEY
from treadle.checkpoints.settings import Settings
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(qwen2.Config):
    head_dim: int = setting(default=128)


TENSORS = decoder.TENSORS + in_layers(
    TensorRow("query_norm", "self_attn.q_norm", "attn_q_norm"),
    TensorRow("key_norm", "self_attn.k_norm", "attn_k_norm"),
)


def final_states(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        x = x + self_attention(g, normed, layer, c, head_norm=rms_norm, window=c.window(index))
        x = x + gated_mlp(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c)
    return rms_norm(g, x, w, "final_norm", c)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    return head(g, final_states(g, w, c), w, c)


def variant(s: Settings) -> str | None:
    """As first published, the reranker differs from a chat model only in its name and weights."""
    names = s.origin, s.values.get("general.name"), s.get("_name_or_path")
    is_named = "qwen3-reranker" in str(names).lower()
    has_classifier = "SequenceClassification" in str(s.get("architectures"))
    if is_named or has_classifier or s.get("pooling_type") == 4 or "sentence_logit_score" in s:
        return "qwen3_reranker"
    pools = s.get("pooling_type") or POOLING_KEY in s or REFUSAL_KEY in s
    return "qwen3_embedding" if pools else None


FAMILY = Family(
    "qwen3", gguf="qwen3", config=Config, tensors=TENSORS, forward=logits, variant=variant
)
