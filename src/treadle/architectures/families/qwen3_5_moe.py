"""Qwen3.5-MoE: Qwen3.5 with experts, and a gated shared one, in the place of every MLP."""

from dataclasses import dataclass, replace

from treadle.architectures import mixture
from treadle.architectures.families import qwen3_5
from treadle.architectures.hparams import REQUIRED, Fixed, setting
from treadle.architectures.mixture import MixtureConfig
from treadle.checkpoints.ollama_gguf import is_converted
from treadle.checkpoints.settings import Settings
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(qwen3_5.Config, MixtureConfig):
    intermediate_size: int = setting(hf="moe_intermediate_size", gguf="expert_feed_forward_length")
    num_kv_heads: int = setting(default=2)
    shared_size: int = setting(hf="shared_expert_intermediate_size", default=REQUIRED, least=1)

    fixed = Fixed(
        hf={"mlp_only_layers": (), "decoder_sparse_step": (1,), "norm_topk_prob": (True,)}
    )


def logits(g: Graph, w: Weights, c: Config) -> Value:
    for layer in w.layers(c.num_layers):
        layer.take("shared_gate", 1, c.hidden_size)  # the block would run without it
    return qwen3_5.logits(g, w, c)


def _variant(keys: Settings) -> str | None:
    """Ollama may file Qwen3-Next here, without M-RoPE and with its value heads in their order."""
    is_own = "ssm.v_head_reordered" in keys or "rope.dimension_sections" in keys
    return "qwen3_next" if is_converted(keys.values) and not is_own else None


FAMILY = replace(
    qwen3_5.FAMILY,
    name="qwen3_5_moe",
    aliases=("qwen3_5_moe_text",),
    gguf="qwen35moe",
    config=Config,
    tensors=qwen3_5.TENSORS + mixture.TENSORS,
    forward=logits,
    variant=_variant,
)
