"""How much a caller can put in a chat, or demand of its reply. docs/tools.md lists these."""

import re
from collections.abc import Mapping

from treadle.errors import InputError

MOST_MESSAGES = 20_000
MOST_TOOLS = 2_048
# Of a response format, or of all the tools together.
MOST_VALUES = 200_000  # JSON values
MOST_TEXT = 2**22  # characters in strings and keys

LONGEST_GRAMMAR = 2**18  # characters, of a regex too
MOST_OPERATORS = 4_096  # groups and repeats in a regex, whose cost can grow as their square

_OPERATOR = re.compile(r"\\.|(\(\??|[?*+{])", re.DOTALL)


def check_count(what: str, count: int, most: int) -> None:
    if count > most:
        raise InputError(f"there are {count:,} {what}, and the limit is {most:,}")


def check_size(value: object, what: str) -> None:
    """Looks no further than the limit, so data that is huge or holds itself is refused at once."""
    count, length, pending = 1, 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            length += len(item)
        elif isinstance(item, list | tuple | Mapping):
            count += len(item)
            if count > MOST_VALUES:
                raise InputError(f"{what} is over the limit of {MOST_VALUES:,} JSON values")
            pending += item
            if isinstance(item, Mapping):
                pending += item.values()
    if length > MOST_TEXT:
        raise InputError(f"{what} is over the limit of {MOST_TEXT:,} characters")


def check_regex(pattern: str) -> None:
    check_count("characters in a regex", len(pattern), LONGEST_GRAMMAR)
    operators = sum(map(bool, _OPERATOR.findall(pattern)))
    check_count("groups and repeats in a regex", operators, MOST_OPERATORS)
