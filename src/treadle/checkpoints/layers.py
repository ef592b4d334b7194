"""The settings of a model's layers: how many there are, their arrangement, biases and windows."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from treadle.checkpoints.family import Dialect
from treadle.checkpoints.settings import Settings
from treadle.config import Block
from treadle.errors import ModelError
from treadle.weights import Tensor

_ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "gelu_tanh", "relu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
}


def check_stored(
    dialect: Dialect, settings: Settings, tensors: Mapping[str, Tensor], num_layers: int
) -> None:
    stored = len({name.split(".")[1] for name in tensors if name.startswith("layers.")})
    if num_layers > stored:
        raise settings.invalid(dialect.keys["num_layers"], f"the number of layers stored, {stored}")
    for flag, modules in dialect.bias_flags.items():
        check_biases(dialect, settings, tensors, flag, range(num_layers), modules)
    for name in tensors:
        if name.rpartition(".")[2] in dialect.biased and f"{name}.bias" not in tensors:
            raise ModelError(f"the model has no tensor {dialect.stored_name(f'{name}.bias')}")


def check_biases(
    dialect: Dialect,
    settings: Settings,
    tensors: Mapping[str, Tensor],
    flag: str,
    layers: Iterable[int],
    modules: tuple[str, ...],
) -> None:
    """These modules of these layers have biases if the flag is set, and only then."""
    wanted = settings.flag(flag, dialect.defaults.get(flag, False))
    for name in (f"layers.{layer}.{module}.bias" for layer in layers for module in modules):
        if (name in tensors) != wanted:
            raise ModelError(
                f"{flag} is {str(wanted).lower()} in {settings.origin}, but the model has "
                f"{'no' if wanted else 'the'} tensor {dialect.stored_name(name)}"
            )


def read_block(dialect: Dialect, settings: Settings) -> Block:
    values: dict[str, Any] = {}
    for field in fields(Block):
        key, default = dialect.keys.get(field.name), dialect.defaults.get(field.name, field.default)
        if key is None:
            values[field.name] = default
        elif field.name == "activation":
            name = settings.text(key, default)
            settings.require(key, tuple(_ACTIVATIONS))
            values[field.name] = _ACTIVATIONS[name]
        else:
            values[field.name] = settings.flag(key, default)
    return Block(**values)


def read_windows(
    dialect: Dialect, settings: Settings, num_layers: int, context: int
) -> tuple[int | None, ...]:
    """Empty if no layer has one."""
    keys, defaults = dialect.keys, dialect.defaults
    if "window" not in keys:
        return ()
    # Null means none, where absence means the default.
    is_set = settings.prefix + keys["window"] in settings.values
    window = settings.integer(keys["window"], 0 if is_set else defaults.get("window", 0), least=-1)
    switch = keys.get("use_window")
    if switch and not settings.flag(switch, defaults.get("use_window", True)):
        window = 0
    if not dialect.windowed:
        if 0 < window < context:  # one that covers the whole context changes nothing
            settings.require(keys["window"], ())
        return ()

    key = keys.get("layer_types")
    if key and key in settings:
        kinds = settings.get(key)
        if not isinstance(kinds, list) or len(kinds) != num_layers:
            raise settings.invalid(key, f"a list with an entry for each of {num_layers} layers")
        settings.require(key, ("full_attention", "sliding_attention")[: 2 if window > 0 else 1])
        slides = [kind == "sliding_attention" for kind in kinds]
    else:
        key = keys.get("first_window_layer")
        first = settings.integer(key, defaults["first_window_layer"], least=0) if key else 0
        slides = [layer >= first for layer in range(num_layers)]
    if window <= 0 or not any(slides):
        return ()
    return tuple(window if sliding else None for sliding in slides)
