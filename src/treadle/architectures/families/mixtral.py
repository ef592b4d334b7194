"""Mixtral: Mistral with experts in the place of every MLP. GGUF calls it a `llama` with experts."""

from dataclasses import dataclass

from treadle.architectures import mixture
from treadle.architectures.blocks import embed, head, rms_norm, self_attention
from treadle.architectures.decoder import hf_rope, sliding_windows
from treadle.architectures.families import llama
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting
from treadle.architectures.mixture import MixtureConfig, mixture_of_experts
from treadle.architectures.tensor_rows import TensorRow, in_layers
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(MixtureConfig, llama.Config):
    num_kv_heads: int = setting(default=8)
    norm_eps: float = setting(default=1e-5)
    trained_context: int = setting(default=131_072)
    rope: Rope = setting(hf=hf_rope(theta=1e6))
    windows: tuple[int | None, ...] = sliding_windows(switch=True)
    expert_size: int = setting(hf="intermediate_size")


def _expert(role: str, stored: str) -> TensorRow:
    spellings = f"block_sparse_moe.experts.{{}}.{stored}", f"mlp.experts.{{}}.{stored}"
    return TensorRow(f"experts.{{}}.{role}", spellings, f"ffn_{role}.{{}}")


# The published files have the first spelling; Transformers 5 can also write the second.
TENSORS = (
    *llama.TENSORS,
    *mixture.TENSORS,
    *in_layers(
        TensorRow("router", ("block_sparse_moe.gate", "mlp.gate"), "ffn_gate_inp", quantized=False),
        _expert("gate", "w1"),
        _expert("down", "w2"),
        _expert("up", "w3"),
    ),
)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        x = x + self_attention(g, normed, layer, c, window=c.window(index))
        x = x + mixture_of_experts(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "mixtral",
    gguf="llama",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    claims=lambda keys: bool(keys.get("expert_count")),
)
