"""The settings that a converted file keeps for us, and that llama.cpp would silently not obey."""

from treadle.checkpoints.families import find_family, is_built_in
from treadle.checkpoints.family import Family
from treadle.config import ModelConfig, Rope
from treadle.conversion import rope_keys

_USUAL_RAMP = {"beta_fast": (None, 0, 32), "beta_slow": (None, 0, 1), "truncate": (None, True)}


def ignored_by_llama_cpp(config: ModelConfig) -> list[str]:
    if not is_built_in(config.architecture):
        return []  # a registered family's file is not for llama.cpp at all
    family, block = find_family(config.architecture), config.block
    window = min(filter(None, config.windows), default=config.trained_context)
    usual = family.gguf.defaults.get("activation", "silu")
    is_usual = block.activation.removesuffix("_tanh") == usual.removesuffix("_tanh")
    found = {
        f"sliding window of {window:,} tokens": window < config.trained_context,
        "RoPE scaling": _is_scaling_lost(family, config.rope),
        "ALiBi": block.alibi,
        "scale of attention scores": block.scale_by_depth or not block.scale_by_head_dim,
        f"activation ({block.activation})": not is_usual,
    }
    if config.experts:
        routing, is_deepseek = config.experts.routing, config.latent is not None
        found["unnormalised expert weights"] = not routing.normalize and not is_deepseek
        found["ranking of expert groups"] = routing.groups > 1 and routing.ranked_by != 2
    return [setting for setting, is_ignored in found.items() if is_ignored]


def _is_scaling_lost(family: Family, rope: Rope) -> bool:
    if not rope.scaling or rope.scaling["rope_type"] == "linear":
        return False
    if rope.scaling["rope_type"] == "yarn":
        return any(rope.scaling.get(key) not in usual for key, usual in _USUAL_RAMP.items())
    return not rope_keys.tensors(family, rope)
