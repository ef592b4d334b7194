"""Adds a model family from outside the package."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.architectures import decoder, families
from treadle.architectures.family import Family, Forward, Registration
from treadle.architectures.tensor_rows import Bias, Parameter, RotaryPairs, TensorRow
from treadle.errors import InputError

_NAME = re.compile(r"[\w-]+", re.ASCII)
_TENSOR_NAME = re.compile(r"[\w-]+(\.(\{\}\.)?[\w-]+)*", re.ASCII)
_UNQUANTIZED = ("router", "convolution", "position_embedding")  # last parts of names


def register_architecture(
    model_type: str,
    logits: Forward,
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

    A registration shadows a built-in family of that name, and replaces an earlier registration.
    docs/extending.md has an example.
    """
    if not isinstance(model_type, str) or not _NAME.fullmatch(model_type):
        raise InputError(f"model_type must be letters, digits, '_' and '-', not {model_type!r}")
    if not callable(logits):
        raise InputError(f"logits must be a function of (graph, weights, config), not {logits!r}")
    base = families.built_in(str(like)) or families.REGISTERED.get(str(like))
    if base is None:
        raise InputError(f"like: {families.unsupported(str(like))}")
    names, defaults = _checked_names(tensors), _checked_defaults(settings)
    # Of two rows with one stored name the later has it, and so must the first of `tensors`.
    own_rows = [_own_row(base, name, stored) for name, stored in reversed(names.items())]
    if base.registration:  # its own settings are read for this one too
        defaults = {**base.registration.settings, **defaults}
    families.REGISTERED[model_type] = replace(
        base,
        name=model_type,
        gguf=model_type,
        tensors=[_permissive(row) for row in (*base.tensors, *own_rows)],
        forward=logits,
        aliases=(),
        for_llama_cpp=None,
        meta=None,
        registration=Registration(base.name, names, defaults),
    )


def _own_row(base: Family, name: str, stored: str) -> TensorRow:
    """A row for a module or a parameter. GGUF has it by its usual name, or else by ours."""
    known = base.table.rows.get(name) or next((r for r in decoder.TENSORS if r.name == name), None)
    row = known or TensorRow(name, quantized=name.rpartition(".")[2] not in _UNQUANTIZED)
    if known is None and name.endswith("_norm"):  # stored as the family's other norms are
        row = row._replace(hf_as=base.table.rows["final_norm"].hf_as)
    return row._replace(hf=(stored, Parameter(stored)), gguf=(*row.spellings("gguf"), name))


def _permissive(row: TensorRow) -> TensorRow:
    """Any module may have a bias. Queries and keys keep their order, on which a tensor that we
    know nothing of may depend."""
    is_reordered = isinstance(row.gguf_as, RotaryPairs) and not row.gguf_as.last
    return row._replace(bias=Bias(), gguf_as=None if is_reordered else row.gguf_as)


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
