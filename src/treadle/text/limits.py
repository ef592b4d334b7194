"""How much a caller can put in a chat, or demand of its reply. docs/tools.md lists these."""

import re

from treadle.errors import InputError

MOST_MESSAGES = 20_000
MOST_TOOLS = 2_048
# Of a response format, or of all the tools together.
MOST_VALUES = 200_000  # JSON values
MOST_TEXT = 2**22  # characters in strings and keys
MOST_DEFINITIONS = 4_096  # of one schema

LONGEST_GRAMMAR = 2**18  # characters, of a regex too
MOST_OPERATORS = 4_096  # groups and repeats in a regex or rule, whose cost can grow as their square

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
        elif isinstance(item, list | tuple | dict):
            count += len(item)
            if count > MOST_VALUES:
                raise InputError(f"{what} is over the limit of {MOST_VALUES:,} JSON values")
            pending += item
            if isinstance(item, dict):
                pending += item.values()
                if isinstance(named := item.get("$defs") or item.get("definitions"), dict):
                    check_count(f"definitions in {what}", len(named), MOST_DEFINITIONS)
    if length > MOST_TEXT:
        raise InputError(f"{what} is over the limit of {MOST_TEXT:,} characters")


def check_regex(pattern: str) -> None:
    check_count("characters in a regex", len(pattern), LONGEST_GRAMMAR)
    _check_operators(pattern, "a regex")


def check_grammar(grammar: str) -> None:
    check_count("characters in the grammar", len(grammar), LONGEST_GRAMMAR)
    for line in grammar.split("\n"):
        _check_operators(line, "a line of the grammar")


def _check_operators(text: str, what: str) -> None:
    if len(text) > MOST_OPERATORS:
        count = sum(map(bool, _OPERATOR.findall(text)))
        check_count(f"groups and repeats in {what}", count, MOST_OPERATORS)
