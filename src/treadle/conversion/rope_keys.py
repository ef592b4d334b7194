"""How a converted file states its rotary positions: for llama.cpp if it can, and exactly for us."""

import json
import math
from collections.abc import Sequence
from typing import Any

from treadle.checkpoints.family import Family
from treadle.checkpoints.rope import DIVISORS_TENSOR, FACTOR_TENSORS, ORIGINAL_CONTEXT, SCALING_KEY
from treadle.config import Rope

_TAKE_DIVISORS = ("llama",)  # the architectures for which llama.cpp loads these tensors
_TAKE_FACTORS = ("llama", "phi3")


def tensors(family: Family, rope: Rope) -> dict[str, Sequence[float]]:
    scaling, architecture = rope.scaling, family.gguf_architecture
    if scaling and scaling["rope_type"] == "longrope":
        fits = architecture in _TAKE_FACTORS
        return {name: scaling[key] for key, name in FACTOR_TENSORS.items()} if fits else {}
    if rope.divisors and (architecture in _TAKE_DIVISORS or not scaling):
        return {DIVISORS_TENSOR: rope.divisors}
    return {}


def keys(family: Family, rope: Rope) -> dict[str, Any]:
    """Less the architecture's name."""
    if not rope.dims:
        return {}
    found: dict[str, Any] = {"rope.freq_base": float(rope.theta), "rope.dimension_count": rope.dims}
    scaling, stored, magnitude = dict(rope.scaling or {}), tensors(family, rope), rope.magnitude
    if scaling and DIVISORS_TENSOR not in stored:
        kind, factor = scaling["rope_type"], scaling["factor"]
        found["rope.scaling.original_context_length"] = scaling[ORIGINAL_CONTEXT]
        if stored:
            found["rope.scaling.type"] = kind
        elif kind in ("linear", "yarn"):
            found |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
        if kind == "yarn":  # readers apply the usual growth themselves
            magnitude /= 1 + 0.1 * math.log(factor)
        if not stored and kind != "linear" and len(scaling) > 3:  # more than those three keys
            found[SCALING_KEY] = json.dumps(scaling)
    if magnitude != 1:
        found["rope.scaling.attn_factor"] = magnitude
    return found
