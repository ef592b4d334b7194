"""Qwen3-VL: Qwen3 with M-RoPE. Its first layers add features from within its vision tower."""

from dataclasses import dataclass

from treadle.architectures.blocks import embed, head, rms_norm, self_attention
from treadle.architectures.decoder import DecoderConfig, Reader
from treadle.architectures.families import qwen2, qwen3
from treadle.architectures.family import Family
from treadle.architectures.hparams import Key, setting
from treadle.architectures.mixture import mlp_or_experts
from treadle.architectures.mrope import mrope_keys
from treadle.architectures.towers.qwen3_vl import QwenTower, deepstack_input, hf_taps
from treadle.checkpoints.settings import Settings
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights


def _hf_deepstack_layers(r: Reader) -> int:
    return len(hf_taps(r.settings.section("vision_config")))


@dataclass(frozen=True)
class Config(DecoderConfig):
    head_dim: int = setting(default=128)
    trained_context: int = setting(hf=qwen2.CONTEXT, default=128_000)
    rope: Rope = setting(**mrope_keys([24, 20, 20], theta=500_000))
    deepstack_layers: int = setting(
        hf=Key("vision_config", _hf_deepstack_layers), gguf="n_deepstack_layers", default=0, least=0
    )


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        x = x + self_attention(g, normed, layer, c, head_norm=rms_norm)
        x = x + mlp_or_experts(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c, index)
        if index < c.deepstack_layers:
            x = x + g.input(c.hidden_size, deepstack_input(index))
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


def _from_ollama(keys: Settings) -> dict[str, object]:
    """It lists the tower's taps. Experts' weights are normalised, even if a config is silent."""
    taps = keys.get("vision.deepstack_visual_indexes")
    usual = {"expert_weights_norm": True}
    return {**usual, "n_deepstack_layers": len(taps)} if isinstance(taps, list) else {}


FAMILY = Family(
    "qwen3_vl",
    aliases=("qwen3_vl_text",),
    gguf="qwen3vl",
    config=Config,
    tensors=qwen3.TENSORS,
    forward=logits,
    vision=QwenTower,
    from_ollama=_from_ollama,
    hf_prefixes={"model.language_model.": "model."},
)
