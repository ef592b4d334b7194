"""DeepSeek-V2: latent attention, and experts after the first few layers."""

import math
from dataclasses import dataclass, replace
from typing import Any

from treadle.architectures import decoder, latent, mixture, prediction
from treadle.architectures.blocks import embed, head, rms_norm
from treadle.architectures.decoder import GGUF_PREDICTORS, Reader
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, Key, setting
from treadle.architectures.latent import LatentConfig, latent_attention
from treadle.architectures.mixture import LeadingDenseConfig, mlp_or_experts
from treadle.checkpoints import rope
from treadle.checkpoints.settings import Settings
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights

_MULTIPLIER_KEY = "rope.scaling.yarn_log_multiplier"


def _sharpness(r: Reader) -> float:
    """DeepSeek's YaRN scales whole scores, and not only the features that rotate."""
    scaling = Settings(r.rope.scaling or {}, "the RoPE scaling")
    growth = 0.1 * math.log(scaling.number("factor", 1))
    return (1 + growth * scaling.number("mscale_all_dim", 0, zero=True)) ** 2


def _hf_rope(r: Reader) -> Rope:
    config = r.settings
    for section in (config, config.section("rope_scaling"), config.section("rope_parameters")):
        section.require("partial_rotary_factor", (1,))
    rotating = r.head_dim - config.integer("qk_nope_head_dim")
    plain = rope.read_hf(config, rotating, r.trained_context)
    return replace(plain, interleaved=config.flag("rope_interleave", True))


def _gguf_rope(r: Reader) -> Rope:
    """Given a multiplier, llama.cpp multiplies cosines and sines by `attn_factor` alone, and
    scores by the square of attn_factor * (1 + multiplier * ln(factor))."""
    keys, yarn = r.settings, {}
    multiplier = keys.get(_MULTIPLIER_KEY, 0)
    if not isinstance(multiplier, int | float) or not abs(multiplier) < 1e6:
        raise keys.invalid(_MULTIPLIER_KEY, "a number")
    factor = keys.number("rope.scaling.factor", 0, zero=True)
    if multiplier and factor > 1:
        root = keys.number("rope.scaling.attn_factor", 1) * (1 + multiplier * math.log(factor))
        # The digits beyond are float32's rounding, which could take a zero below zero.
        yarn["mscale_all_dim"] = round((root - 1) / (0.1 * math.log(factor)), 5)
        yarn["attention_factor"] = keys.number("rope.scaling.yarn_attn_factor", 1)
    return rope.read_gguf(keys, r.tensors, r.head_dim, r.trained_context, **yarn)


def _rope_keys(c: "Config") -> dict[str, Any]:
    keys = rope.gguf_keys(c.rope, c.rope_tensors)
    if c.rope.scaling and (factor := c.rope.scaling["factor"]) != 1:
        multiplier = (c.sharpness**0.5 / c.rope.magnitude - 1) / math.log(factor)
        keys[_MULTIPLIER_KEY] = multiplier or 1e-12  # zero would mean that there is none
        keys["rope.scaling.attn_factor"] = c.rope.magnitude
    return keys


def _groups(r: Reader) -> int:
    is_greedy = not r.sigmoid_router and r.settings.text("topk_method", "greedy") == "greedy"
    return 0 if is_greedy else r.settings.integer("n_group")


@dataclass(frozen=True)
class Config(LatentConfig, LeadingDenseConfig):
    predictor_layers: int = setting(hf="num_nextn_predict_layers", gguf=GGUF_PREDICTORS)
    rope: Rope = setting(
        hf=Key("rope_parameters", _hf_rope), gguf=Key(_MULTIPLIER_KEY, _gguf_rope, _rope_keys)
    )
    sharpness: float = setting(default=_sharpness)
    normalize_routes: bool = setting(default=False, gguf_default=False)
    expert_groups: int = setting(hf=Key("n_group", _groups))

    llama_cpp_reads_norm = True
    fixed = Fixed(
        hf={
            "scoring_func": ("softmax",),
            "topk_method": ("greedy", "group_limited_greedy"),
            "norm_topk_prob": (False,),  # DeepSeek's own code obeys it, and Transformers does not
            "rope_interleave": (True,),
            "moe_layer_freq": (1,),
            "mlp_bias": (False,),
            "index_topk": (),
        },
        gguf={"attention.temperature_scale": (0,)},
    )


TENSORS = decoder.TENSORS + latent.TENSORS + mixture.TENSORS + prediction.TENSORS


def _layer(g: Graph, x: Value, w: Weights, c: Config, index: int) -> Value:
    x = x + latent_attention(g, rms_norm(g, x, w, "attention_norm", c), w, c)
    return x + mlp_or_experts(g, rms_norm(g, x, w, "mlp_norm", c), w, c, index)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for index, scope in enumerate(w.layers(c.num_layers)):
        x = _layer(g, x, scope, c, index)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "deepseek_v2",
    gguf="deepseek2",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    # V2 has none, but a file of a later model that states no gating function is read as V2's.
    predictor=prediction.Predictor(_layer),
    claims=lambda keys: keys.get("expert_gating_func") != mixture.SIGMOID,
)
