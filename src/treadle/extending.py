"""Adds a model family from outside the package."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle import architectures
from treadle.checkpoints import families
from treadle.checkpoints.family import Dialect, Family, Tensors, without
from treadle.checkpoints.settings import Settings
from treadle.config import ModelConfig
from treadle.errors import InputError, ModelError

_NAME = re.compile(r"[\w-]+", re.ASCII)
_TENSOR_NAME = re.compile(r"[\w-]+(\.(\{\}\.)?[\w-]+)*", re.ASCII)
_SETTINGS_KEY = "treadle.settings"  # in GGUF, as JSON


def register_architecture(
    model_type: str,
    logits: architectures.Architecture,
    *,
    like: str = "llama",
    tensors: Mapping[str, str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Makes `load` and `convert` take models whose config.json has this `model_type`.

    `logits(graph, weights, config)` records the model's ops. Its config keys and tensor names are
    those of the built-in family that it is `like`, and these:

    - `tensors` maps the names that `logits` asks for to those in the checkpoint, less ".weight" or
      ".bias". `{}` stands for a layer's number.
    - `settings` maps more keys of config.json to their defaults. They become `config.extra`.

    Registering a name again replaces the family. docs/extending.md has an example.
    """
    if not isinstance(model_type, str) or not _NAME.fullmatch(model_type):
        raise InputError(f"model_type must be letters, digits, '_' and '-', not {model_type!r}")
    if families.is_built_in(model_type):
        raise InputError(f"{model_type!r} is a built-in architecture, and cannot be replaced")
    if not callable(logits):
        raise InputError(f"logits must be a function of (graph, weights, config), not {logits!r}")
    try:
        base = families.find_family(str(like))
    except ModelError as error:
        raise InputError(f"like: {error}") from None
    names, defaults = _checked_names(tensors), _checked_defaults(settings)

    def gguf_keys(config: ModelConfig) -> dict[str, Any]:
        return {**base.gguf_keys(config), _SETTINGS_KEY: json.dumps(dict(config.extra))}

    families.register(
        Family(
            name=model_type,
            folder=_folder_dialect(base.folder, names, defaults),
            gguf=_gguf_dialect(base, names, defaults),
            gguf_architecture=model_type,
            gguf_keys=gguf_keys,
            export=base.export,
            unquantized=base.unquantized,
            revision=json.dumps([base.name, names, defaults]),
        )
    )
    architectures.register(model_type, logits)


def _folder_dialect(base: Dialect, names: dict[str, str], defaults: dict[str, Any]) -> Dialect:
    def complete(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
        extra = {key: settings.get(key, default) for key, default in defaults.items()}
        return replace(base.complete(config, settings, tensors), extra=extra)

    return replace(
        base,
        tensors={**names, **without(base.tensors, *names)},  # the first to claim a name has it
        parameters={**names, **without(base.parameters, *names)},
        fixed=without(base.fixed, *defaults),
        bias_flags={},
        biased=(),
        complete=complete,
    )


def _gguf_dialect(base: Family, names: dict[str, str], defaults: dict[str, Any]) -> Dialect:
    def complete(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
        extra = defaults | settings.json(_SETTINGS_KEY)
        return replace(base.gguf.complete(config, settings, tensors), extra=extra)

    return replace(
        base.gguf,
        tensors={**{name: name for name in names}, **base.gguf.tensors},
        biased=(),
        # Rows keep their order, on which a tensor that we know nothing of may depend.
        interleaved_rope=base.folder.interleaved_rope,
        complete=complete,
    )


def _checked_names(tensors: object) -> dict[str, str]:
    names = _mapping("tensors", tensors)
    for name, stored in names.items():
        are_names = isinstance(stored, str) and all(map(_TENSOR_NAME.fullmatch, (name, stored)))
        if not are_names or name.count("{}") != stored.count("{}"):
            raise InputError(
                f"tensors maps {name!r} to {stored!r}, but both must be dotted names "
                "with as many {} as each other"
            )
    return names


def _checked_defaults(settings: object) -> dict[str, Any]:
    defaults = _mapping("settings", settings)
    try:
        json.dumps(defaults)
    except (TypeError, ValueError) as error:
        raise InputError(f"settings must hold JSON values: {error}") from None
    return defaults


def _mapping(name: str, value: object) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InputError(f"{name} must be a mapping whose keys are strings, not {value!r}")
    return dict(value)
