"""Reads and writes JSON without holding the GIL for long, as one call of `json` would."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from treadle.server.api_error import ApiError
from treadle.server.settings import (
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_JSON_KEYS,
    MAX_JSON_VALUES,
    MAX_KEYS_IN_A_ROW,
)

to_json = json.JSONEncoder(separators=(",", ":")).encode

_SCANNED = 2**16  # characters at a time
_WRITTEN = 1024  # items of a list at a time
# Other threads get their turn whenever the parser calls a Python function.
_TURNS: dict[str, Any] = {"parse_int": lambda digits: int(digits), "object_hook": lambda made: made}
_NESTED = frozenset({dict, list})
_BRACE, _KEY_OF_NUMBER = re.compile("[{}]"), re.compile(r":\s*[-0-9]")
# What is counted, the marks that count it outside strings, and the limit.
_COUNTED = (
    ("objects and arrays", "{[", MAX_JSON_CONTAINERS),
    ("keys", ":", MAX_JSON_KEYS),
    ("values", ",", MAX_JSON_VALUES - 1),
)


def parse_json(given: str | bytes | bytearray, name: str) -> Any:
    """Parses a client's JSON within the limits. `name` says what it is, in errors."""
    too_deep = ApiError(f"{name} is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        text = given if isinstance(given, str) else given.decode("utf-8-sig", "surrogatepass")
        refuse_crowded([text], name)
        hooks = _TURNS if len(text) > _SCANNED else {}
        value = json.loads(text, parse_float=_finite, parse_constant=_finite, **hooks)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"{name} is not valid JSON: {error}") from None
    level = [value] if type(value) in _NESTED else []
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) in _NESTED
        ]
        if not level:
            return value
    raise too_deep


def refuse_crowded(texts: list[str], name: str) -> None:
    """Counts what the JSON texts hold before any of it is built: `{}` takes 30 times its bytes."""
    if sum(map(len, texts)) <= MAX_JSON_CONTAINERS:
        return
    counts = [0] * len(_COUNTED)
    for piece in (piece for text in texts for piece in _outside_strings(text)):
        for index, (what, marks, most) in enumerate(_COUNTED):
            counts[index] += sum(map(piece.count, marks))
            if counts[index] > most:
                limit = most + (marks == ",")
                raise ApiError(f"there are too many {what} in {name}: the limit is {limit:,}")
    if counts[1] > MAX_KEYS_IN_A_ROW:
        for text in texts:
            _refuse_wide(text, name)


def _refuse_wide(text: str, name: str) -> None:
    """Refuses a long run of keys: the parser holds the GIL until the next brace or number."""
    depth = keys = 0

    def count(run: str) -> int:
        return run.count(":") - (len(_KEY_OF_NUMBER.findall(run)) if depth > 1 else 0)

    for piece in _outside_strings(text):  # a run that lies within one piece is short enough
        first = _BRACE.search(piece)
        keys += count(piece[: first.start()] if first else piece)
        if keys > MAX_KEYS_IN_A_ROW:
            raise ApiError(
                f"there are too many keys in a row in {name}: the limit is {MAX_KEYS_IN_A_ROW:,}"
            )
        if first:
            depth += piece.count("{") - piece.count("}")
            keys = count(piece[max(map(piece.rfind, "{}")) :])


def to_json_in_pieces(value: object) -> str:
    """Gives the text that `to_json` would, in many short calls, so that other threads can run."""
    return "".join(_pieces(value))


def _pieces(value: object) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(key)}:"
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, list) and len(value) > _WRITTEN:
        slices = (value[start : start + _WRITTEN] for start in range(0, len(value), _WRITTEN))
        yield _array(to_json(each)[1:-1] for each in slices)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield _array(map(to_json_in_pieces, value))
    else:
        yield to_json(value)


def _array(items: Iterable[str]) -> str:
    return f"[{','.join(items)}]"


def _outside_strings(text: str) -> Iterator[str]:
    is_inside, start = False, 0
    while piece := text[start : start + _SCANNED]:
        piece, start = piece.replace("\\\\", ""), start + _SCANNED
        start += piece.endswith("\\")  # it escapes the next piece's first character
        runs = piece.replace('\\"', "").split('"')
        yield "".join(runs[is_inside::2])
        is_inside ^= len(runs) % 2 == 0


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number
