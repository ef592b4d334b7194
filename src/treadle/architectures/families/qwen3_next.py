"""Qwen3-Next: Qwen3.5-MoE's layers, with plain RoPE and DeltaNet's inputs fused by key head."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from treadle.architectures import mixture, recurrent
from treadle.architectures.decoder import GGUF_PREDICTORS, hf_rope
from treadle.architectures.families import qwen2, qwen3_5, qwen3_5_moe
from treadle.architectures.family import Family
from treadle.architectures.hparams import REQUIRED, Fixed, setting
from treadle.architectures.mixture import MixtureConfig
from treadle.architectures.recurrent import HybridConfig, read_hybrid
from treadle.architectures.tensor_rows import Chained, Fused, Reordered, TensorRow, in_layers
from treadle.config import Hybrid, Rope


@dataclass(frozen=True)
class Config(HybridConfig, MixtureConfig):
    num_kv_heads: int = setting(default=2)
    head_dim: int = setting(default=256)
    trained_context: int = setting(hf=qwen2.CONTEXT, default=32_768)
    predictor_layers: int = setting(gguf=GGUF_PREDICTORS)
    rope: Rope = setting(hf=hf_rope(share=0.25))
    shared_size: int = setting(hf="shared_expert_intermediate_size", default=REQUIRED, least=1)
    normalize_routes: bool = setting(hf="norm_topk_prob")
    hybrid: Hybrid = setting(default=partial(read_hybrid, gguf_tiles=False))

    fixed = Fixed(hf={"mlp_only_layers": (), "decoder_sparse_step": (1,)})


def _by_key_head(c: Config) -> NDArray[np.intp]:
    """Each key head's query and key, and then the values and the gates of its value heads."""
    h = c.hybrid.heads
    keys = h.key_heads * h.key_dim
    parts = np.split(np.arange(h.qkv_width + h.value_width), [keys, 2 * keys, h.qkv_width])
    return np.hstack([part.reshape(h.key_heads, -1) for part in parts]).ravel()


_QKV_GATE = Chained(
    Reordered(_by_key_head),
    Fused(lambda c: {"qkv": c.hybrid.heads.qkv_width, "gate": c.hybrid.heads.value_width}),
)
_B_A = Fused(
    lambda c: {"b": c.delta_value_heads, "a": c.delta_value_heads}, lambda c: c.delta_key_heads
)

# Only early GGUF files have `ssm_in`: now its two parts are stored apart.
TENSORS = (
    *qwen3_5.TENSORS,
    *mixture.TENSORS,
    *(row._replace(gguf_as=None) for row in recurrent.TENSORS),
    *in_layers(
        TensorRow(
            "delta.qkv_gate",
            "linear_attn.in_proj_qkvz",
            "ssm_in",
            hf_as=_QKV_GATE,
            gguf_as=_QKV_GATE,
            written=False,
        ),
        TensorRow("delta.b_a", "linear_attn.in_proj_ba", "ssm_ba", _B_A, _B_A),
    ),
)

FAMILY = Family(
    "qwen3_next",
    gguf="qwen3next",
    config=Config,
    tensors=TENSORS,
    forward=qwen3_5_moe.logits,
    predictor=qwen3_5.FAMILY.predictor,
    from_ollama=recurrent.from_ollama,
    ignored=qwen3_5.FAMILY.ignored,
)
