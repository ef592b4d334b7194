"""A checkpoint, and the steps towards one that all formats share."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.checkpoints import layers, rope
from treadle.checkpoints.family import Dialect, add_once, bytes_by_type
from treadle.checkpoints.settings import Settings
from treadle.config import ModelConfig, Rope
from treadle.errors import InputError, ModelError
from treadle.weights import WEIGHT_TYPES, Tensor, Weights

MAX_HEAD_DIM = 4096


@dataclass(frozen=True)
class Checkpoint:
    """A model as its files give it, whatever their format."""

    config: ModelConfig
    tensors: Mapping[str, Tensor]  # by canonical name, or by their own if they have none
    generation: Mapping[str, Any]  # the sampling options that the model itself sets


def rename(stored: Mapping[str, Tensor], dialect: Dialect) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        if any(re.search(pattern, name) for pattern in dialect.dropped):
            continue
        if tensor.type.name not in WEIGHT_TYPES:
            raise ModelError(
                f"tensor {name} has type {tensor.type.name}, which is not supported "
                "(supported: F32, F16, BF16)"
            )
        add_once(tensors, dialect.canonical_name(name), tensor)
    return tensors


def build_config(
    architecture: str,
    dialect: Dialect,
    settings: Settings,
    tensors: dict[str, Tensor],
    *,
    read_rope: Callable[[int, int], Rope],  # given the head size and the trained context
    rope_scaling: Mapping[str, Any] | None,  # the caller's
    wanted_context: int | None,
    eos_token_ids: list[int],
) -> ModelConfig:
    def size(name: str, default: int | None = None) -> int:
        if name not in dialect.keys and default:
            return default
        return settings.integer(dialect.keys[name], dialect.defaults.get(name, default))

    def stored_rows(name: str) -> int | None:
        return next(iter(tensors[name].shape), None) if name in tensors else None

    if "embedding" not in tensors:
        raise ModelError(f"the model has no tensor {dialect.stored_name('embedding')}")
    vocab_size, hidden_size = size("vocab_size", stored_rows("embedding")), size("hidden_size")
    Weights(tensors).take("embedding", vocab_size, hidden_size)
    num_layers, num_heads = size("num_layers"), size("num_heads")
    layers.check_stored(dialect, settings, tensors, num_layers)

    num_kv_heads = size("num_kv_heads", num_heads)
    if num_heads % num_kv_heads:
        raise settings.invalid(dialect.keys["num_kv_heads"], f"a divisor of the {num_heads} heads")
    is_stated = "head_dim" in dialect.defaults or dialect.keys.get("head_dim", "") in settings
    if hidden_size % num_heads and not is_stated:
        raise settings.invalid(dialect.keys["num_heads"], f"a divisor of the width, {hidden_size}")
    head_dim = size("head_dim", hidden_size // num_heads)
    if head_dim > MAX_HEAD_DIM:
        raise ModelError(f"the model's head size is {head_dim:,}; the limit is {MAX_HEAD_DIM:,}")
    if "value_dim" in dialect.keys:
        settings.require(dialect.keys["value_dim"], (head_dim,))

    context = trained_context = size("trained_context")
    block = layers.read_block(dialect, settings)
    rotates = not block.alibi and "position_embedding" not in tensors
    rotary = read_rope(head_dim, trained_context) if rotates else Rope(rope.DEFAULT_THETA, 0)
    if rope_scaling is not None:
        rotary, context = _override_rope(rotary, rope_scaling, trained_context)
    rotary, context = rope.fix_factors(rotary, wanted_context, context)
    windows = layers.read_windows(dialect, settings, num_layers, max(context, trained_context))

    config = ModelConfig(
        architecture=architecture,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size", stored_rows("layers.0.up")),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        norm_eps=settings.number(dialect.keys["norm_eps"], dialect.defaults.get("norm_eps")),
        rope=rotary,
        tied_head="head" not in tensors,
        trained_context=trained_context,
        context=context,
        eos_token_ids=_usable_ids(eos_token_ids, vocab_size),
        weight_types=bytes_by_type(tensors),
        windows=windows,
        block=block,
    )
    return dialect.complete(config, settings, tensors)


def prepare(dialect: Dialect, settings: Settings) -> Settings:
    """The settings as the dialect reads them. Those that we do not implement are refused."""
    settings = dialect.prepare(settings)
    for key, allowed in dialect.fixed.items():
        settings.require(key, allowed)
    return settings


def plain_rope(dialect: Dialect, theta: float, dims: int, head_dim: int) -> Rope:
    if dims % 2 or not 0 < dims <= head_dim:
        raise ModelError(
            f"the model rotates {dims} features of each head, "
            f"which must be an even number from 2 to the head size, {head_dim}"
        )
    return Rope(theta, dims, dialect.interleaved_rope)


def token_ids(settings: Settings, key: str) -> list[int]:
    value = settings.get(key, [])
    ids = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise settings.invalid(key, "a token id or a list of them")
    return ids


def sampling_options(settings: Settings, keys: Mapping[str, str]) -> dict[str, Any]:
    """The options that are set. `keys` gives the key of each."""
    options: dict[str, Any] = {}
    for option, key in keys.items():
        if key not in settings:
            continue
        if option == "top_k":
            options[option] = max(settings.integer(key, least=-1), 0)  # both mean no limit
        elif option in ("top_p", "min_p"):
            options[option] = settings.number(key, zero=True, most=1)
        else:
            options[option] = settings.number(key, zero=option == "temperature")
    return options


def _override_rope(rotary: Rope, given: object, trained_context: int) -> tuple[Rope, int]:
    if not isinstance(given, Mapping):
        raise InputError(f"rope_scaling must be a mapping, not {type(given).__name__}")
    if not rotary.dims:
        raise InputError("rope_scaling does not apply: the model has no rotary positions")
    scaling = Settings(given, "rope_scaling", error=InputError)
    scaling.require("partial_rotary_factor", (1,))
    return rope.scale(rotary, scaling, trained_context)


def _usable_ids(ids: list[int], vocab_size: int) -> tuple[int, ...]:
    for token in ids:
        if not 0 <= token < vocab_size:
            warnings.warn(
                f"end token {token} is outside the vocabulary of {vocab_size:,} and is left out",
                stacklevel=2,
            )
    return tuple(dict.fromkeys(token for token in ids if 0 <= token < vocab_size))
