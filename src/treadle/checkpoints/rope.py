"""RoPE scaling. Each kind, given in Hugging Face's spelling, becomes divisors and a magnitude."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.settings import MAX_INTEGER, Settings
from treadle.config import Rope

DEFAULT_THETA = 10_000.0
ORIGINAL_CONTEXT = "original_max_position_embeddings"
# In GGUF: the tensors of divisors, and our key for scaling that the standard keys cannot state.
DIVISORS_TENSOR = "rope_freqs.weight"
FACTOR_TENSORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}
TENSORS = (DIVISORS_TENSOR, *FACTOR_TENSORS.values())
SCALING_KEY = "treadle.rope_scaling"

_PARAMETERS = (
    "low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast", "beta_slow", "mscale",
    "mscale_all_dim", "truncate", "short_factor", "long_factor",
)  # fmt: skip
_KNOWN_KEYS = {
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", ORIGINAL_CONTEXT,
    "finetuned", "attn_factor", "extrapolation_factor", *_PARAMETERS,
}  # fmt: skip


def read_kind(scaling: Settings) -> str:
    """Refuses a kind of scaling, or a parameter, that we do not implement."""
    type_key = "rope_type" if "rope_type" in scaling else "type"
    kind = scaling.text(type_key, None if "factor" in scaling else "default")
    scaling.require(type_key, ("default", "none", "longrope", *_SCALINGS))
    for key in scaling.values.keys() - _KNOWN_KEYS:
        name = ascii(str(key))[1:-1][:80]  # the message must stay one line
        scaling.updated({name: scaling.values[key]}).require(name, ())
    scaling.require("extrapolation_factor", (1,))
    if kind != "yarn":
        scaling.require("attn_factor", (1,))
    return kind


def scale(rope: Rope, scaling: Settings, trained_context: int) -> tuple[Rope, int]:
    """`rope` with `scaling` in place of any that it had, and the length which that reaches."""
    kind = read_kind(scaling)
    theta = scaling.number("rope_theta", rope.theta)
    if theta <= 1:
        raise scaling.error(f"the RoPE base in {scaling.origin} is {theta}, but must be above 1")
    rope = Rope(theta, rope.dims, rope.interleaved)
    if kind in ("default", "none"):
        return rope, trained_context

    original = scaling.integer(ORIGINAL_CONTEXT, trained_context)
    implied = kind == "longrope" or (kind == "yarn" and ORIGINAL_CONTEXT in scaling)
    factor = scaling.number("factor", trained_context / original if implied else None)
    if kind == "longrope":
        _factors(scaling, "long_factor", rope)
        divisors = _factors(scaling, "short_factor", rope)
        growth = math.log(max(factor, 1)) / math.log(max(original, 2))
        magnitude = scaling.number("attention_factor", math.sqrt(1 + growth))
    elif factor < 1:
        raise scaling.invalid("factor", "at least 1")
    else:
        # Each frequency is a blend of itself and itself slowed by the factor.
        slowed = _SCALINGS[kind](rope, scaling, original)
        divisors = tuple((1 / (slowed / factor + (1 - slowed))).tolist())
        magnitude = _yarn_magnitude(scaling, factor) if kind == "yarn" else 1.0
    reach = min(round(factor * original), MAX_INTEGER)
    declared = {key: scaling.get(key) for key in _PARAMETERS if key in scaling}
    declared |= {"rope_type": kind, "factor": factor, ORIGINAL_CONTEXT: original}
    if kind == "yarn" and "attn_factor" in scaling:  # Transformers has no such key
        declared["attention_factor"] = magnitude
    rope = replace(rope, divisors=divisors, magnitude=magnitude, scaling=declared)
    return rope, reach


def fix_factors(rope: Rope, wanted: int | None, context: int) -> tuple[Rope, int]:
    """Chooses LongRoPE's factors once, so that no result depends on how a prompt is chunked.

    The long ones serve a caller who asks for more than the original length. The short ones do not
    reach beyond it, and so shorten the context.
    """
    if not rope.scaling or rope.scaling["rope_type"] != "longrope":
        return rope, context
    original = rope.scaling[ORIGINAL_CONTEXT]
    if wanted and wanted > original:
        return replace(rope, divisors=tuple(map(float, rope.scaling["long_factor"]))), context
    return rope, min(context, original)


def _factors(scaling: Settings, key: str, rope: Rope) -> tuple[float, ...]:
    values = scaling.get(key)
    if not isinstance(values, list | tuple) or len(values) != rope.dims // 2:
        raise scaling.invalid(key, f"a list of {rope.dims // 2} numbers")
    return tuple(scaling.updated({key: value}).number(key) for value in values)


def _linear(rope: Rope, scaling: Settings, original: int) -> NDArray[np.float64]:
    return np.ones(rope.dims // 2)


def _llama3(rope: Rope, scaling: Settings, original: int) -> NDArray[np.float64]:
    """Slows the pairs that turn only a few times within the original context."""
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if high <= low:
        raise scaling.invalid("high_freq_factor", f"above low_freq_factor, {low}")
    turns = original * rope.frequencies().astype(np.float64) / math.tau
    return np.clip((high - turns) / (high - low), 0, 1)


def _yarn(rope: Rope, scaling: Settings, original: int) -> NDArray[np.float64]:
    """As Llama 3, but the blend is linear in the pair's index."""

    def pair_that_turns(times: float) -> float:
        return rope.dims / 2 * math.log(original / (times * math.tau), rope.theta)

    first = pair_that_turns(scaling.number("beta_fast", 0, zero=True) or 32)
    last = pair_that_turns(scaling.number("beta_slow", 0, zero=True) or 1)
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dims - 1)
    pairs = np.arange(rope.dims // 2, dtype=np.float64)
    return np.clip((pairs - first) / (last - first or 0.001), 0, 1)


def _yarn_magnitude(scaling: Settings, factor: float) -> float:
    """`attention_factor` is the whole magnitude. vLLM's `attn_factor` multiplies the usual one."""
    growth = 0.1 * math.log(factor)
    above, below = (scaling.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    default = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    return scaling.number("attention_factor", default * scaling.number("attn_factor", 1))


# Each gives the share of every frequency that is slowed, [dims / 2].
_SCALINGS: dict[str, Callable[[Rope, Settings, int], NDArray[np.float64]]] = {
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
