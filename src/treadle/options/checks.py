"""Checks of what callers pass. Each gives the value in its plain form, or names the fault."""

import math
import numbers
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping, Set
from pathlib import Path
from typing import cast

import numpy as np

from treadle.backends import KV_TYPES, KvTypes
from treadle.errors import InputError


def refuse(name: str, wanted: str, value: object) -> InputError:
    try:
        shown = " ".join(reprlib.repr(value).split())
    except ValueError:  # Python will not print thousands of digits
        shown = "so large a number"
    return InputError(f"{name} must be {wanted}, not {shown}")


def known_names(given: Iterable[object], known: Collection[str], other: str = "generate()") -> None:
    """`other` is the call that takes the options that this one does not."""
    for name in given:
        if name not in known:
            raise InputError(f"unknown option {name!r:.80}; {_hint(str(name)[:80], known, other)}")


def _hint(name: str, known: Collection[str], other: str) -> str:
    from treadle.options import peers  # only mistakes need it

    row = peers.row_for(name) or peers.Row(name, " ".join(peers.misspelled(name, known)))
    ours = row.ours.split()
    options = [each for each in ours if not each.startswith("-")]
    if meant := [each for each in options if each in known]:
        return f"did you mean {' or '.join(meant)}? {row.note}".rstrip()
    if ours:
        place = f"{other} takes {options[0]}" if options else f"the commands take {ours[0]}"
        return f"{place}. {row.note}" if row.note else place
    return row.note[0].lower() + row.note[1:] if row.note else "docs/python.md lists them"


def text(name: str, value: object) -> str:
    if isinstance(value, str):
        return value
    raise refuse(name, "a string", value)


def path(name: str, value: object) -> Path:
    spelled = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if isinstance(spelled, str) and spelled and "\0" not in spelled:
        return Path(os.path.expanduser(spelled))  # noqa: PTH111 (Path's own raises for "~nobody")
    raise refuse(name, "a path", value)


def function(name: str, value: object) -> object:
    if callable(value):
        return value
    raise refuse(name, "a function", value)


def integer(name: str, value: object, low: int, high: float = math.inf) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        whole = int(value)
        if low <= whole <= high:
            return whole
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise refuse(name, f"an integer {bounds}", value)


def number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """With `above`, the value may not equal `low`."""
    is_number = (
        isinstance(value, int | float | np.floating | np.integer) and type(value) is not bool
    )
    real = cast(float, value)
    if is_number and (low < real if above else low <= real) and real <= high:
        return float(real)
    bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
    raise refuse(name, f"a number {bounds}", value)


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise refuse(name, "True or False", value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise refuse(name, " or ".join(map(repr, choices)), value)


def device(name: str, value: object) -> str:
    spelled = str(value) if type(value).__module__ == "torch" else value  # a torch.device
    if isinstance(spelled, str) and re.fullmatch(r"cpu|mps|auto|cuda(:[0-9]{1,3})?", spelled):
        return spelled
    raise refuse(name, "'cpu', 'cuda', 'cuda:N', 'mps' or 'auto'", value)


def kv_types(value: object) -> KvTypes:
    """One type, or the keys' and the values' as a pair or with a comma."""
    names = value.split(",") if isinstance(value, str) else value
    if (
        isinstance(names, list | tuple)
        and len(names) in (1, 2)
        and all(n in KV_TYPES for n in names)
    ):
        return KvTypes(names[0], names[-1])
    raise refuse("kv_type", f"one of {', '.join(KV_TYPES)}, or one each for keys and values", value)


def items(name: str, value: object, wanted: str = "a list") -> list[object]:
    """An ordered collection. Text, bytes, mappings and sets are iterable only by accident."""
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set):
        return list(value)
    raise refuse(name, wanted, value)


def token_ids(name: str, value: object, vocab_size: int) -> list[int]:
    ids = items(name, value, "a list of token ids")
    return [
        token
        if type(token) is int and 0 <= token < vocab_size
        else integer(f"the token id at index {index} of {name}", token, 0, vocab_size - 1)
        for index, token in enumerate(ids)
    ]
