"""Qwen3-MoE: Qwen3's attention, with experts in some or all of the layers."""

from dataclasses import dataclass

from treadle.architectures import mixture
from treadle.architectures.blocks import embed, head, rms_norm, self_attention
from treadle.architectures.decoder import Reader, sliding_windows
from treadle.architectures.families import qwen2, qwen3
from treadle.architectures.family import Family
from treadle.architectures.hparams import Key, setting
from treadle.architectures.mixture import MixtureConfig, mlp_or_experts
from treadle.graph import Graph, Value
from treadle.weights import Weights


def _dense_layers(r: Reader) -> tuple[int, ...]:
    listed = r.settings.get("mlp_only_layers", [])
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        raise r.settings.invalid("mlp_only_layers", "a list of layer numbers")
    step = r.settings.integer("decoder_sparse_step", 1)
    return tuple(n for n in range(r.num_layers) if n in listed or (n + 1) % step)


@dataclass(frozen=True)
class Config(MixtureConfig):
    num_kv_heads: int = setting(default=4)
    trained_context: int = setting(hf=qwen2.CONTEXT, default=32_768)
    # In every layer, whatever `max_window_layers` says.
    windows: tuple[int | None, ...] = sliding_windows(4096, switch=False)
    dense_layers: tuple[int, ...] = setting(hf=Key("mlp_only_layers", _dense_layers))
    normalize_routes: bool = setting(hf="norm_topk_prob", default=False)


TENSORS = qwen3.TENSORS + mixture.TENSORS


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        x = x + self_attention(g, normed, layer, c, head_norm=rms_norm, window=c.window(index))
        x = x + mlp_or_experts(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c, index)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family("qwen3_moe", gguf="qwen3moe", config=Config, tensors=TENSORS, forward=logits)
