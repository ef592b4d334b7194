"""Checks made before an operation whose result, or work, can be far larger than its operands."""

import re
from collections.abc import Callable, Set
from typing import Any

from jinja2.exceptions import SecurityError

from treadle.text.prompts.sandbox.metering import LONGEST_INTEGER, meter

_WIDEST = 999  # of padding and precision, and of a text to search for or to strip
_WIDE_FIELD = {
    "%": re.compile(
        r"%(\(.{0,99}\))?[-#0 +.\d]{0,99}?(\*|\d{4})|%\([^)]{99}|%\([^)]*\(", re.DOTALL
    ),
    "{": re.compile(r"\{[^{}:]*:[^{}]*(\{|\d{4})"),
}
_LOOKUP_FIELD = re.compile(r"\{[^{}:]*[.\[]")


def operation(operator: str, left: Any, right: Any) -> None:
    if operator == "*":
        for repeated, times in ((left, right), (right, left)):
            if isinstance(times, int):
                meter().allow(meter().size(repeated) * times)
    elif operator == "**" and isinstance(left, int) and isinstance(right, int):
        if (left.bit_length() - 1) * right > LONGEST_INTEGER:
            raise SecurityError(f"it makes a number of more than {LONGEST_INTEGER} bits")
    elif operator == "-" and (isinstance(left, Set) or isinstance(right, Set)):
        raise SecurityError("a difference of sets is unsafe")  # they can take quadratic time
    elif operator == "%" and isinstance(left, str):
        _formatting("%", left, right)


def small(subject: Any, *arguments: Any, **named: Any) -> None:
    for value in (*arguments, *named.values()):
        if (abs(value) if isinstance(value, int) else meter().size(value)) > _WIDEST:
            raise SecurityError(f"it passes a width or a pattern beyond {_WIDEST}")


def _formatting(opener: str, pattern: str, values: Any) -> None:
    if len(pattern) > 16 * _WIDEST or _WIDE_FIELD[opener].search(pattern):
        raise SecurityError(f"it formats with a width beyond {_WIDEST}, or too long a pattern")
    meter().allow(pattern.count(opener) * (meter().size(values) + _WIDEST))


def _replace(text: Any, old: Any = "", new: Any = "", count: Any = None) -> None:
    meter().allow(str(text).count(str(old)) * len(str(new)))


def _indent(text: Any, width: Any = 4, first: Any = False, blank: Any = False) -> None:
    small(text, width)
    meter().allow(len(str(text).splitlines()) * (width if isinstance(width, int) else len(width)))


def _join(items: Any, d: Any = "", attribute: Any = None) -> None:
    meter().allow(len(items) * len(str(d)))


def _percent(pattern: Any, *values: Any, **named: Any) -> None:
    _formatting("%", str(pattern), (values, named))


def _braces(pattern: str, *values: Any, **named: Any) -> None:
    _formatting("{", pattern, (values, named))
    if _LOOKUP_FIELD.search(pattern.replace("{{", "")):
        raise SecurityError("a field that looks into its value is unsafe")


def _plain(*arguments: Any, **named: Any) -> None:
    """Its work and its result grow only as its operands do."""


def _table(
    plain: str, narrow: str, **others: Callable[..., None]
) -> dict[str, Callable[..., None]]:
    return dict.fromkeys(plain.split(), _plain) | dict.fromkeys(narrow.split(), small) | others


# Each is called with the operation's own arguments. What is not listed cannot be used.
FILTERS = _table(
    "abs attr capitalize count d default dictsort e escape first float forceescape int "
    "items last length list lower map max min random reject rejectattr reverse safe select "
    "selectattr sort string sum title tojson truncate unique upper urlencode wordcount",
    "batch center groupby round slice trim",
    format=_percent,
    indent=_indent,
    join=_join,
    replace=_replace,
)
STRING_METHODS = _table(
    "capitalize casefold count endswith find index isalnum isalpha isascii isdecimal isdigit "
    "isidentifier islower isnumeric isprintable isspace istitle isupper lower partition "
    "removeprefix removesuffix split splitlines startswith swapcase title upper",
    "center ljust lstrip rfind rindex rjust rpartition rsplit rstrip strip zfill",
    format=_braces,
    format_map=_braces,
    join=lambda separator, items: _join(items, separator),
    replace=_replace,
)
OTHER_METHODS = frozenset(("copy", "count", "get", "index", "items", "keys", "values"))
