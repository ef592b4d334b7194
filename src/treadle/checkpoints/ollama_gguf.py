"""GGUF as Ollama's own converter writes it, put into llama.cpp's spelling.

No key says who wrote a file, so each rule looks for the spelling that it corrects. What concerns
one family is in that family's `from_ollama`, and the tokenizer mends its own keys.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.weights import WEIGHT_TYPES, Tensor

# The tensors of vision and audio towers, which Ollama keeps in the language model's file.
TOWER_TENSORS = re.compile(r"(v|a|mm|model\.vision_tower)\.")
# MXFP4 with each block's nibbles in order, under a number that GGUF had left vacant.
SEQUENTIAL_MXFP4 = replace(WEIGHT_TYPES["MXFP4"], gguf_id=4)

_USUAL_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
# What the converter writes for these if the config has none.
_UNSET = {
    "rope.scaling.type": ("", "default"),
    "rope.scaling.original_context_length": (0,),
    "rope.scaling.yarn_beta_fast": (0,),
    "rope.scaling.yarn_beta_slow": (0,),
}


def is_converted(metadata: Mapping[str, Any]) -> bool:
    """Whether Ollama's converter wrote a file. Those of llama.cpp and Treadle name the model."""
    return "general.quantization_version" in metadata and "general.name" not in metadata


def usual_keys(stored: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """A file's keys, with llama.cpp's beside any that Ollama spells otherwise or leaves out."""
    keys, prefix = dict(stored), f"{stored.get('general.architecture')}."
    for theirs, usual in _USUAL_KEYS.items():
        if prefix + theirs in keys:
            keys.setdefault(prefix + usual, keys[prefix + theirs])
    for key, unset in _UNSET.items():
        if isinstance(value := keys.get(prefix + key), str | int | float) and value in unset:
            del keys[prefix + key]
    if is_converted(stored) and len(experts := shapes.get("blk.0.ffn_gate_exps.weight", ())) == 3:
        keys.setdefault(f"{prefix}expert_feed_forward_length", experts[-2])
    return keys


def usual_mxfp4(tensor: Tensor) -> Tensor:
    """Byte i of a block holds weights 2i and 2i + 1, and must hold i and i + 16."""

    def read() -> NDArray[np.uint8]:
        stored = tensor.read().reshape(-1, 17)  # a scale, then 16 bytes
        first, second, blocks = stored[:, 1:9], stored[:, 9:], stored.copy()
        blocks[:, 1::2] = (first & 0x0F) | (second << 4)
        blocks[:, 2::2] = (first >> 4) | (second & 0xF0)
        return blocks.reshape(-1)

    return replace(tensor, type=WEIGHT_TYPES["MXFP4"], read=read, rearranged=True)
