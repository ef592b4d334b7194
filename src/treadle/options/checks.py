"""Checks of what callers pass. Each gives the value in its plain form, or names the fault."""

import math
import numbers
import os
import re
import reprlib
import sys
from collections.abc import Collection, Iterable, Mapping, Set
from pathlib import Path

from treadle.errors import InputError

_LARGEST_FLOAT = sys.float_info.max


def refuse(name: str, wanted: str, value: object) -> InputError:
    """The error for a value that is not what is `wanted`. A long value is shortened."""
    try:
        shown = " ".join(reprlib.repr(value).split())
    except ValueError:  # Python will not print thousands of digits
        shown = "so large a number"
    return InputError(f"{name} must be {wanted}, not {shown}")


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


def integer(name: str, value: object, low: float, high: float = math.inf) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        whole = int(value)
        if low <= whole <= high:
            return whole
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise refuse(name, "an integer" if low == -math.inf else f"an integer {bounds}", value)


def number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """A finite number in a range. With `above`, it may not equal `low`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        real = int(value) if isinstance(value, numbers.Integral) else float(value)
        if (low < real if above else low <= real) and real <= high and abs(real) <= _LARGEST_FLOAT:
            return float(real)
    if high == math.inf:
        bounds = f"above {low:g}" if above else f"of at least {low:g}"
    else:
        bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
    raise refuse(name, f"a number {bounds}", value)


def flag(name: str, value: object) -> bool:
    # NumPy's is known by name, since the scheduler imports this module and must not import NumPy.
    if type(value).__name__ == "bool" and type(value).__module__ in ("builtins", "numpy"):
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


def items(name: str, value: object, wanted: str = "a list") -> list[object]:
    """An ordered collection, as a list. Text, bytes, mappings and sets are refused."""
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
