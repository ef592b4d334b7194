"""Rotary positions, as config.json and GGUF state them.

Each kind of scaling is first put in Hugging Face's spelling, and then becomes divisors and a
magnitude.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.gguf_file import ROPE_TENSORS
from treadle.checkpoints.settings import MAX_INTEGER, Settings
from treadle.config import Rope
from treadle.errors import InputError, ModelError
from treadle.weights import Tensor

DEFAULT_THETA = 10_000.0
ORIGINAL_CONTEXT = "original_max_position_embeddings"
DIVISORS_TENSOR = ROPE_TENSORS[0]
FACTOR_TENSORS = {"short_factor": ROPE_TENSORS[1], "long_factor": ROPE_TENSORS[2]}
_SCALING_KEY = "treadle.rope_scaling"  # for scaling that GGUF's standard keys cannot state
_STILL = 1e30  # GGUF's divisor for a pair that does not turn
_GGUF_KEYS = {
    ORIGINAL_CONTEXT: "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_USUAL_RAMP = {"beta_fast": (None, 0, 32), "beta_slow": (None, 0, 1), "truncate": (None, True)}

_PARAMETERS = (
    "low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast", "beta_slow", "mscale",
    "mscale_all_dim", "truncate", "short_factor", "long_factor",
)  # fmt: skip
_KNOWN_KEYS = {
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", ORIGINAL_CONTEXT,
    "finetuned", "attn_factor", "extrapolation_factor", *_PARAMETERS,
}  # fmt: skip


def hf_scaling(config: Settings) -> Settings:
    """Transformers 5 keeps everything in `rope_parameters`; before, most was at the top level."""
    scaling = config.section("rope_scaling")
    return scaling if scaling.values else config.section("rope_parameters")


def of_layer_type(config: Settings, layer_type: str) -> Settings:
    """`config` with only this type's `rope_parameters`, if each type of layer has its own."""
    parameters = config.section("rope_parameters")
    if not any(isinstance(value, Mapping) for value in parameters.values.values()):
        return config
    own = {**parameters.section(layer_type).values}
    if layer_type == "full_attention":  # the only type that the older key applies to
        own |= config.section("rope_scaling").values
    return config.updated({"rope_parameters": own, "rope_scaling": None})


def read_hf(
    config: Settings, head_dim: int, trained: int, theta: float = DEFAULT_THETA, share: float = 1
) -> Rope:
    """`theta`, and the `share` of a head that rotates, apply where the config states none."""
    scaling = hf_scaling(config)
    if ORIGINAL_CONTEXT in config:
        scaling = scaling.updated({ORIGINAL_CONTEXT: config.integer(ORIGINAL_CONTEXT)})
    theta = scaling.number("rope_theta", config.number("rope_theta", theta))
    share = scaling.number("partial_rotary_factor", config.number("partial_rotary_factor", share))
    if scaling.get("rope_type") == "proportional":
        return _proportional(_unscaled(theta, head_dim, head_dim), share, scaling, trained)
    return scale(_unscaled(theta, int(head_dim * share), head_dim), scaling, trained)[0]


def read_gguf(
    settings: Settings, tensors: Mapping[str, Tensor], head_dim: int, trained: int, **known: float
) -> Rope:
    """`known` are parameters of the scaling that a family derives from keys of its own."""
    dims = settings.integer("rope.dimension_count", head_dim)
    plain = _unscaled(settings.number("rope.freq_base", DEFAULT_THETA), dims, head_dim)
    if own := settings.json(_SCALING_KEY):
        return scale(plain, Settings(own, settings.origin), trained)[0]

    divisors = {key: _read_divisors(tensors[key], dims) for key in ROPE_TENSORS if key in tensors}
    scaling = Settings(_gguf_scaling(settings, divisors, known), settings.origin)
    rope, _ = scale(plain, scaling, trained)
    if (extra := settings.number("rope.scaling.attn_factor", 1)) != 1:
        magnitude = rope.magnitude * extra
        stated = rope.scaling and {**rope.scaling, "attention_factor": magnitude}
        rope = replace(rope, magnitude=magnitude, scaling=stated)
    if DIVISORS_TENSOR in divisors:
        combined = np.multiply(divisors[DIVISORS_TENSOR], rope.divisors or 1.0)
        rope = replace(rope, divisors=tuple(combined.tolist()), scaling=None)
    return rope


def gguf_tensors(rope: Rope, loaded: Sequence[str]) -> dict[str, Sequence[float]]:
    """The tensors that state the scaling, given those that llama.cpp has `loaded` for a family."""
    scaling = rope.scaling
    if scaling and scaling["rope_type"] == "longrope":
        return {name: scaling[key] for key, name in FACTOR_TENSORS.items() if name in loaded}
    if rope.divisors and (DIVISORS_TENSOR in loaded or not scaling):
        return {DIVISORS_TENSOR: rope.divisors}
    return {}


def gguf_keys(rope: Rope, loaded: Sequence[str]) -> dict[str, Any]:
    """The keys that go with `gguf_tensors`: for llama.cpp if it can, and exactly for us."""
    if not rope.dims:
        return {}
    keys: dict[str, Any] = {"rope.freq_base": float(rope.theta), "rope.dimension_count": rope.dims}
    scaling, stored, magnitude = (
        dict(rope.scaling or {}),
        gguf_tensors(rope, loaded),
        rope.magnitude,
    )
    if scaling and DIVISORS_TENSOR not in stored:
        kind, factor = scaling["rope_type"], scaling["factor"]
        keys[_GGUF_KEYS[ORIGINAL_CONTEXT]] = scaling[ORIGINAL_CONTEXT]
        if stored:
            keys["rope.scaling.type"] = kind
        elif kind in ("linear", "yarn"):
            keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
        if kind == "yarn":  # readers apply the usual growth themselves
            magnitude /= 1 + 0.1 * math.log(factor)
        if not stored and kind != "linear" and len(scaling) > 3:  # more than those three keys
            keys[_SCALING_KEY] = json.dumps(scaling)
    if magnitude != 1:
        keys["rope.scaling.attn_factor"] = magnitude
    return keys


def llama_cpp_misses_scaling(rope: Rope, loaded: Sequence[str]) -> bool:
    """Whether only our own key can state this scaling."""
    if not rope.scaling or rope.scaling["rope_type"] == "linear" or gguf_tensors(rope, loaded):
        return False
    is_usual = all(rope.scaling.get(key) in usual for key, usual in _USUAL_RAMP.items())
    return rope.scaling["rope_type"] != "yarn" or not is_usual


def override(rope: Rope, given: object, trained_context: int) -> tuple[Rope, int]:
    """`rope` with the caller's `rope_scaling`, and the length which that reaches."""
    if not isinstance(given, Mapping):
        raise InputError(f"rope_scaling must be a mapping, not {type(given).__name__}")
    if not rope.dims:
        raise InputError("rope_scaling does not apply: the model has no rotary positions")
    scaling = Settings(given, "rope_scaling", error=InputError)
    scaling.require("partial_rotary_factor", (1,))
    scaled, reach = scale(rope, scaling, trained_context)
    still = np.greater(rope.divisors or (), _STILL / 2)  # which is no part of the model's scaling
    return _with_still(scaled, still) if still.any() else scaled, reach


def _read_kind(scaling: Settings) -> str:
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
    kind = _read_kind(scaling)
    theta = scaling.number("rope_theta", rope.theta)
    if theta <= 1:
        raise scaling.error(f"the RoPE base in {scaling.origin} is {theta}, but must be above 1")
    rope = Rope(theta, rope.dims, rope.interleaved, axes=rope.axes)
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


def _unscaled(theta: float, dims: int, head_dim: int) -> Rope:
    if dims % 2 or not 0 < dims <= head_dim:
        raise ModelError(
            f"the model rotates {dims} features of each head, "
            f"which must be an even number from 2 to the head size, {head_dim}"
        )
    return Rope(theta, dims)


def _proportional(whole: Rope, share: float, scaling: Settings, trained: int) -> Rope:
    """The frequencies are those of a whole head, but only the highest `share` of them turn."""
    if share > 1:
        raise scaling.invalid("partial_rotary_factor", "at most 1")
    linear = scaling.updated({"rope_type": "linear", "factor": scaling.get("factor", 1)})
    still = np.arange(whole.dims // 2) >= share * whole.dims // 2
    return _with_still(scale(whole, linear, trained)[0], still)


def _with_still(rope: Rope, still: NDArray[np.bool_]) -> Rope:
    divisors = np.where(still, _STILL, rope.divisors or 1.0)
    return replace(rope, divisors=tuple(divisors.tolist()), scaling=None)


def _gguf_scaling(
    settings: Settings, divisors: Mapping[str, list[float]], known: Mapping[str, Any]
) -> dict[str, Any]:
    """The standard keys in Hugging Face's spelling."""
    scaling = {name: settings.get(key) for name, key in _GGUF_KEYS.items()} | dict(known)
    if divisors.keys() & FACTOR_TENSORS.values():
        settings.require("rope.scaling.type", ("none", "longrope"))
        factors = {key: divisors.get(name) for key, name in FACTOR_TENSORS.items()}
        return scaling | factors | {"rope_type": "longrope", "attention_factor": 1}
    settings.require("rope.scaling.type", ("none", "linear", "yarn"))
    # Older files give a linear factor alone, under another key. Zero means none.
    old_factor = settings.number("rope.scale_linear", 0, zero=True)
    factor = settings.number("rope.scaling.factor", old_factor, zero=True)
    kind = settings.text("rope.scaling.type", "linear")
    if kind == "yarn" and "attention_factor" not in scaling:
        scaling |= _attention_factor(settings)
    return scaling | {"rope_type": kind, "factor": factor} if factor else {}


def _attention_factor(settings: Settings) -> dict[str, float]:
    """llama.cpp's converter writes a config's whole magnitude and its multiplier to one key.

    YaRN sharpens attention, so a whole magnitude is at least 1. A smaller value is a multiplier,
    which takes that sharpening back. So is any beside an extrapolation factor, since only configs
    in vLLM's terms have one, and the files that llama.cpp's library saves.
    """
    key = "rope.scaling.yarn_attn_factor"
    if key not in settings:
        return {}
    value = settings.number(key)
    multiplies = value < 1 or "rope.scaling.yarn_ext_factor" in settings
    return {"attn_factor" if multiplies else "attention_factor": value}


def _read_divisors(tensor: Tensor, dims: int) -> list[float]:
    if tensor.shape != (dims // 2,):
        raise ModelError(
            f"tensor {tensor.name} has shape {list(tensor.shape)}, "
            f"but the model's config calls for [{dims // 2}]"
        )
    values = tensor.floats()
    if not np.all(np.isfinite(values) & (values > 0)):
        raise ModelError(f"tensor {tensor.name} must hold positive numbers only")
    return [float(value) for value in values]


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
    """Slows the pairs that turn only a few times, with a blend that is linear in their index."""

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
