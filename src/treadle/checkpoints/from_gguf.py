"""Opens a GGUF model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from treadle.checkpoints import checkpoint, rope
from treadle.checkpoints.families import find_gguf_family
from treadle.checkpoints.family import Dialect
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.gguf_file import read_tensors
from treadle.checkpoints.settings import Settings
from treadle.config import Rope
from treadle.errors import ModelError
from treadle.weights import Tensor

END_KEYS = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
ALL_ENDS_KEY = "tokenizer.ggml.eos_token_ids"  # ours, for a model with more than three
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_SCALING_KEYS = {
    rope.ORIGINAL_CONTEXT: "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    # These are in no file: DeepSeek's dialect derives them.
    "attention_factor": "rope.scaling.attention_factor",
    "mscale_all_dim": "rope.scaling.mscale_all_dim",
}


def open_gguf(
    files: ModelFiles,
    architecture: str | None,
    rope_scaling: Mapping[str, Any] | None,
    context: int | None,
) -> checkpoint.Checkpoint:
    values = {key: _plain(value) for key, value in files.metadata.items()}
    general = Settings(values, str(files.gguf[0]))
    general.require("general.type", ("model",))
    family = find_gguf_family(general, architecture)
    dialect = family.gguf
    settings = checkpoint.prepare(dialect, replace(general, prefix=f"{family.gguf_architecture}."))

    stored = read_tensors(files.gguf, files.header)
    divisors = {name: stored.pop(name) for name in rope.TENSORS if name in stored}
    tensors = checkpoint.rename(stored, dialect) | checkpoint.rename(files.replacements, dialect)
    config = checkpoint.build_config(
        family.name,
        dialect,
        settings,
        tensors,
        read_rope=partial(_read_rope, dialect, settings, divisors),
        rope_scaling=rope_scaling,
        wanted_context=context,
        eos_token_ids=[
            i for key in (*END_KEYS, ALL_ENDS_KEY) for i in checkpoint.token_ids(general, key)
        ],
    )
    generation = checkpoint.sampling_options(general, SAMPLING_KEYS)
    return checkpoint.Checkpoint(config, dialect.adapt(tensors, config), generation)


def _plain(value: Any) -> Any:
    """A value as JSON would give it: 0.6, not the float32 nearest to it, and lists, not arrays."""
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    # No setting is a long array, and a vocabulary's would be slow to convert.
    return value[:1024].tolist() if isinstance(value, np.ndarray) else value


def _read_rope(
    dialect: Dialect, settings: Settings, stored: Mapping[str, Tensor], head_dim: int, trained: int
) -> Rope:
    theta = settings.number("rope.freq_base", rope.DEFAULT_THETA)
    dims = settings.integer("rope.dimension_count", head_dim)
    plain = checkpoint.plain_rope(dialect, theta, dims, head_dim)
    if own := settings.json(rope.SCALING_KEY):
        return rope.scale(plain, Settings(own, settings.origin), trained)[0]

    divisors = {name: _read_divisors(tensor, dims) for name, tensor in stored.items()}
    rotary, _ = rope.scale(plain, Settings(_scaling(settings, divisors), settings.origin), trained)
    if (extra := settings.number("rope.scaling.attn_factor", 1)) != 1:
        magnitude = rotary.magnitude * extra
        scaling = rotary.scaling and {**rotary.scaling, "attention_factor": magnitude}
        rotary = replace(rotary, magnitude=magnitude, scaling=scaling)
    if rope.DIVISORS_TENSOR in divisors:
        combined = np.multiply(divisors[rope.DIVISORS_TENSOR], rotary.divisors or 1.0)
        rotary = replace(rotary, divisors=tuple(combined.tolist()), scaling=None)
    return rotary


def _scaling(settings: Settings, divisors: Mapping[str, list[float]]) -> dict[str, Any]:
    """The standard keys in Hugging Face's spelling."""
    scaling = {name: settings.get(key) for name, key in _SCALING_KEYS.items()}
    if divisors.keys() & rope.FACTOR_TENSORS.values():
        settings.require("rope.scaling.type", ("none", "longrope"))
        factors = {key: divisors.get(name) for key, name in rope.FACTOR_TENSORS.items()}
        return scaling | factors | {"rope_type": "longrope", "attention_factor": 1}
    settings.require("rope.scaling.type", ("none", "linear", "yarn"))
    # Older files give a linear factor alone, under another key. Zero means none.
    old_factor = settings.number("rope.scale_linear", 0, zero=True)
    factor = settings.number("rope.scaling.factor", old_factor, zero=True)
    kind = settings.text("rope.scaling.type", "linear")
    if kind == "yarn" and scaling["attention_factor"] is None:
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
