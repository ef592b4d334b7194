"""Reads `keep_alive`: how long a model stays in memory after its last request."""

import math
import re

DURATION_RULE = "it must be seconds, a duration such as 5m or 1h30m, or -1 for ever"
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3}
_UNIT_SECONDS |= {"s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"[-+]?(?:{_NUMBER}|(?:{_PART.pattern})+)")
_LONGEST_TEXT = 64
_FOR_EVER = 100 * 365 * 86400  # seconds. Any more would be no date


def keep_alive_seconds(given: object) -> float:
    """Seconds, or a duration as Go writes it, such as `1h30m`. A negative one is for ever."""
    if isinstance(given, int | float) and not isinstance(given, bool) and given == given:
        seconds = given
    elif isinstance(given, str) and len(given) <= _LONGEST_TEXT and _DURATION.fullmatch(given):
        parts = _PART.findall(given) or [(given.lstrip("-+"), "s")]
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
        seconds = -seconds if given.startswith("-") else seconds
    else:
        raise ValueError(DURATION_RULE)
    return float(seconds) if 0 <= seconds < _FOR_EVER else math.inf


def requested_keep_alive(given: object) -> float | None:
    """A request's value. NaN if it is unreadable, which matters only to a model on demand."""
    if isinstance(given, bool):  # it speaks of the connection
        return None
    try:
        return keep_alive_seconds(given)
    except ValueError:
        return math.nan
