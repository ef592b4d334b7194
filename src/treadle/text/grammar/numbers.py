"""Numbers that llguidance would round or refuse, since it reads a schema's as doubles."""

import math
from fractions import Fraction
from typing import Any

from treadle.text.json_schema import Schema, is_number

BOUNDS = (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
_LARGEST, _SMALLEST = 2**53 - 1, 1e-18  # the magnitudes that llguidance takes as bounds
_EXACT_DIGITS = 40  # a regex nests once for each. A longer bound is rounded inwards
_EXPONENTS = range(-323, 308)  # with which any mantissa is a double
_POWERS = {e: float(f"1e{e}") for e in range(_EXPONENTS.start, _EXPONENTS.stop + 1)}


def has_long_integer(value: Any) -> bool:
    """Whether a JSON value holds an integer that a double cannot."""
    if isinstance(value, dict | list | tuple):
        return any(map(has_long_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _LARGEST


def is_wide(schema: Schema) -> bool:
    """Whether a schema has a bound too large or too small for llguidance."""
    return any(_is_wide(schema.get(key)) for keys in BOUNDS for key in keys)


def is_within(value: int, schema: Schema) -> bool:
    """Whether an integer fits a schema's bounds and `multipleOf`."""
    low, high = _integer_bounds(schema)
    step = schema.get("multipleOf")
    is_multiple = not (_is_finite(step) and step) or value % Fraction(str(step)) == 0
    return low <= value <= high and is_multiple


def narrowed(schema: Schema) -> Schema | None:
    """The schema for those of its numbers that llguidance can bound, if it has any."""
    result = dict(schema)
    for sign, keys in zip((-1, 1), BOUNDS, strict=True):
        for key in filter(lambda key: _is_wide(schema.get(key)), keys):
            outward = sign * schema[key]
            if outward < -1:
                return None
            result[key] = sign * (_LARGEST if outward > 1 else 0 if outward > 0 else -_SMALLEST)
    low, high = _bounds(result)
    return result if low < high else None


def other_numbers(schema: Schema, *, are_whole: bool) -> list[str]:
    """Regexes for what `narrowed` leaves out: long integers and, unless `are_whole`, exponents."""
    if "multipleOf" in schema:
        return []
    regexes = _integers(*_integer_bounds(schema))
    low, high = _bounds(schema)
    for sign, least, most in () if are_whole else (("", low, high), ("-", -high, -low)):
        fit = [e for e in _EXPONENTS if least < _POWERS[e] and _POWERS[e + 1] < most]
        if fit:
            exponents = [r if r[0] == "-" else rf"\+?{r}" for r in _integers(fit[0], fit[-1], "0?")]
            regexes.append(rf"{sign}[1-9](\.[0-9]+)?[eE]({'|'.join(exponents)})")
    return regexes


def _is_finite(value: Any) -> bool:
    return is_number(value) and -math.inf < value < math.inf


def _is_wide(bound: Any) -> bool:
    return _is_finite(bound) and bound != 0 and not _SMALLEST <= abs(bound) <= _LARGEST


def _bounds(schema: Schema) -> tuple[float, float]:
    lows, highs = ([schema[k] for k in keys if _is_finite(schema.get(k))] for keys in BOUNDS)
    return max(lows, default=-math.inf), min(highs, default=math.inf)


def _integer_bounds(schema: Schema) -> tuple[Any, Any]:
    """The least and greatest integers that fit, or infinities."""
    low, high = _bounds(schema)
    if _is_finite(low):
        low = math.floor(low) + 1 if low == schema.get("exclusiveMinimum") else math.ceil(low)
    if _is_finite(high):
        high = math.ceil(high) - 1 if high == schema.get("exclusiveMaximum") else math.floor(high)
    return low, high


def _integers(low: Any, high: Any, padding: str = "") -> list[str]:
    sides = ("-", max(-high, 1), -low), ("", max(low, 0), high)
    return [f"{sign}{padding}({_naturals(a, b)})" for sign, a, b in sides if a <= b]


def _naturals(low: int, high: Any) -> str:
    first = str(low)
    if high == math.inf:
        return f"{_between(first, '9' * len(first))}|[1-9][0-9]{{{len(first)},}}"
    last = str(high)
    if len(first) == len(last):
        return _between(first, last)
    parts = [_between(first, "9" * len(first)), _between("1".ljust(len(last), "0"), last)]
    if len(last) - len(first) > 1:
        parts.append(f"[1-9][0-9]{{{len(first)},{len(last) - 2}}}")
    return "|".join(parts)


def _between(low: str, high: str, depth: int = 0) -> str:
    """A regex for the numbers from `low` to `high`, which have equally many digits."""
    same = next((i for i, (a, b) in enumerate(zip(low, high, strict=True)) if a != b), len(low))
    if same == len(low):
        return low
    head, rest = low[:same], len(low) - same - 1
    least, most, parts = int(low[same]), int(high[same]), []
    if low[same + 1 :].strip("0"):
        if depth < _EXACT_DIGITS:
            parts.append(f"{least}{_between(low[same + 1 :], '9' * rest, depth + 1)}")
        least += 1
    if high[same + 1 :].strip("9"):
        if depth < _EXACT_DIGITS:
            parts.append(f"{most}{_between('0' * rest, high[same + 1 :], depth + 1)}")
        most -= 1
    if least <= most:
        parts.append(f"[{least}-{most}]" + (f"[0-9]{{{rest}}}" if rest else ""))
    return f"{head}({'|'.join(parts)})"
