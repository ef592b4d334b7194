"""How a converted file states its rotary positions."""

from collections.abc import Sequence
from typing import Any

from treadle.checkpoints.family import Family
from treadle.checkpoints.rope import ORIGINAL_CONTEXT
from treadle.config import Rope


def keys(family: Family, rope: Rope) -> dict[str, Any]:
    """Less the architecture's name."""
    found: dict[str, Any] = {"rope.freq_base": float(rope.theta), "rope.dimension_count": rope.dims}
    if tensors(family, rope) or not rope.scaling:
        return found | ({"rope.scaling.attn_factor": rope.magnitude} if rope.magnitude != 1 else {})
    return found | {
        "rope.scaling.type": rope.scaling["rope_type"],
        "rope.scaling.factor": rope.scaling["factor"],
        "rope.scaling.original_context_length": rope.scaling[ORIGINAL_CONTEXT],
    }


def tensors(family: Family, rope: Rope) -> dict[str, Sequence[float]]:
    """llama.cpp takes a divisor for each frequency, but not for every architecture."""
    if rope.divisors and family.gguf_architecture == "llama":
        return {"rope_freqs.weight": rope.divisors}
    return {}
