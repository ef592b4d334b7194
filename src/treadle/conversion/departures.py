"""What llama.cpp would silently get wrong in a converted file, whatever keys the file had."""

from collections.abc import Mapping
from typing import Any

from treadle.checkpoints.families import find_family
from treadle.checkpoints.family import Family
from treadle.config import ModelConfig, Rope
from treadle.conversion import rope_keys
from treadle.text.tokenizing.decoders import SPACE_MARK
from treadle.text.tokenizing.gguf_import import (
    JSON_KEY,
    KIND_KEY,
    NAMED_KEY,
    PRE_KEY,
    TEMPLATE_KEY,
    flagged_ids,
)
from treadle.text.tokenizing.recognition import is_named_phi3
from treadle.text.tokenizing.splitting import SPLITTINGS

SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"
_USUAL_RAMP = {"beta_fast": (None, 0, 32), "beta_slow": (None, 0, 1), "truncate": (None, True)}


def model_departures(config: ModelConfig) -> list[str]:
    family, block = find_family(config.architecture), config.block
    usual = family.gguf.defaults.get("activation", "silu")
    is_usual = block.activation.removesuffix("_tanh") == usual.removesuffix("_tanh")
    found = {
        "RoPE scaling": _is_scaling_lost(family, config.rope),
        "ALiBi": block.alibi,
        f"activation ({block.activation})": not is_usual,
    }
    if config.experts:
        routing, is_deepseek = config.experts.routing, config.latent is not None
        is_ranked = routing.top_groups < routing.groups
        found["unnormalised expert weights"] = not routing.normalize and not is_deepseek
        found["ranking of expert groups"] = is_ranked and routing.ranked_by != 2
    return [setting for setting, is_ignored in found.items() if is_ignored]


def tokenizer_departures(keys: Mapping[str, Any]) -> list[str]:
    flagged, tokens = flagged_ids(keys), keys["tokenizer.ggml.tokens"]
    templates = "".join(str(text) for key, text in keys.items() if key.startswith(TEMPLATE_KEY))
    roles = [key.removeprefix(f"{NAMED_KEY}.") for key in keys if key.startswith(NAMED_KEY)]
    strips_right = flagged.get("rstrip") and not is_named_phi3(str(keys.get("general.name")))
    found: dict[str, object] = {
        "tokens that swallow whitespace": flagged.get("lstrip") or strips_right,
        "tokens that match only whole words": flagged.get("single_word"),
        "template's named tokens": any(role in templates for role in roles),
        "tokenizer's own rules": JSON_KEY in keys,
    }
    if keys[KIND_KEY] == "llama":
        # The space that goes before a text is also put before a normalised token's spelling.
        prepends = keys.get("tokenizer.ggml.add_space_prefix", True)
        normalized = flagged.get("normalized", ())
        spellings = "".join(token for i, token in enumerate(tokens) if i in normalized)
        found["rule for leading spaces"] = prepends and SCHEME_KEY in keys
        found["tokens that are matched after normalising"] = spellings and (
            (prepends and SCHEME_KEY not in keys) or " " in spellings or SPACE_MARK in spellings
        )
    elif rule := SPLITTINGS.get(keys.get(PRE_KEY, "")):
        found["NFC normaliser"] = keys.get("tokenizer.ggml.normalizer.nfc", rule.nfc)
        found["rule for splitting words"] = rule.approximated
    return [setting for setting, is_ignored in found.items() if is_ignored]


def _is_scaling_lost(family: Family, rope: Rope) -> bool:
    if not rope.scaling or rope.scaling["rope_type"] == "linear" or rope_keys.tensors(family, rope):
        return False
    is_usual = all(rope.scaling.get(key) in usual for key, usual in _USUAL_RAMP.items())
    return rope.scaling["rope_type"] != "yarn" or not is_usual
