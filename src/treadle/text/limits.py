"""How much a caller can put in a chat, or demand of its reply. docs/tools.md lists these."""

import re
from dataclasses import dataclass

from treadle.errors import InputError

MOST_MESSAGES = 20_000
MOST_TOOLS = 2_048
# Of a response format, or of all the tools together.
MOST_VALUES = 200_000  # JSON values
MOST_TEXT = 2**22  # characters in strings and keys
MOST_DEFINITIONS = 4_096  # of one schema

LONGEST_GRAMMAR = 2**18  # characters, of a regex too
MOST_OPERATORS = 4_096  # groups and repeats in a regex or rule
MOST_OPTIONAL = 256  # parts in a row that can be empty, whose cost grows as their square

_OPERATOR = re.compile(r"\\.|(\(\??|[?*+{])", re.DOTALL)
_SIGNS = r"(?P<optional>[?*]|\{\s*+(?:0++|(?=,))[\s\d,]*+\})|(?P<repeat>\+|\{[\s\d,]++\})"
_SET = r"\[(?:\\.|[^\]\\])*+\]?"
_REGEX_TOKEN = re.compile(
    rf"{_SIGNS}|\(\?(?:P?<\w*+>|[\w-]*+:?)|{_SET}|\\[pPxu]\{{\w*+\}}|\\.|\w+(?=\w)|.", re.DOTALL
)
_GRAMMAR_TOKEN = re.compile(
    rf"""{_SIGNS}|{_SET}|"(?:\\.|[^"\\])*+"?|/(?P<regex>(?:\\.|[^/\\\n])*+)/?|\w+|\S""", re.DOTALL
)


def check_count(what: str, count: int, most: int) -> None:
    """Refuses more than `most` of something."""
    if count > most:
        raise InputError(f"there are {count:,} {what}, and the limit is {most:,}")


def check_size(value: object, what: str) -> None:
    """Refuses JSON data beyond the limits. It stops there, so huge or cyclic data costs little."""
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
    """Refuses a regex that would take too long to compile."""
    check_count("characters in a regex", len(pattern), LONGEST_GRAMMAR)
    _check_operators(pattern, "a regex")
    _check_optional(pattern, _REGEX_TOKEN)


def check_grammar(grammar: str) -> None:
    """Refuses a GBNF or Lark grammar that would take too long to compile."""
    check_count("characters in the grammar", len(grammar), LONGEST_GRAMMAR)
    for line in grammar.split("\n"):
        _check_operators(line, "a line of the grammar")
    _check_optional(grammar, _GRAMMAR_TOKEN)


def _check_operators(text: str, what: str) -> None:
    if len(text) > MOST_OPERATORS:
        count = sum(map(bool, _OPERATOR.findall(text)))
        check_count(f"groups and repeats in {what}", count, MOST_OPERATORS)


@dataclass(slots=True)
class _OpenGroup:
    """Counts the optional parts in a row within one pair of parentheses."""

    run: int = 0  # optional parts in a row, before the last part
    last: int = 0  # optional parts in the last part, or 0 if it cannot be empty
    has_required: bool = False  # in this choice, before the last part
    has_part: bool = False
    widest: int = 0  # the most optional parts in a choice that can be empty

    def add(self, optional: int) -> None:
        self.has_required |= self.has_part and not self.last
        self.run, self.last, self.has_part = self.last and self.run + self.last, optional, True
        check_count("optional parts in a row", self.run, MOST_OPTIONAL)

    def end_choice(self) -> int:
        self.add(0)
        self.widest = max(self.widest, 0 if self.has_required else self.run or 1)
        self.run, self.has_required, self.has_part = 0, False, False
        return self.widest


def _check_optional(text: str, tokens: re.Pattern[str]) -> None:
    if sum(map(text.count, "?*{|")) <= MOST_OPTIONAL:
        return
    groups = [_OpenGroup()]  # those that are open
    for token in tokens.finditer(text):
        group = groups[-1]
        if token.lastgroup == "optional":
            group.last = group.last or 1
        elif token.lastgroup == "regex":
            _check_optional(token["regex"], _REGEX_TOKEN)
            group.add(0)
        elif token[0] == "|":
            group.end_choice()
        elif token[0].startswith("("):
            groups.append(_OpenGroup())
        elif token[0] == ")" and len(groups) > 1:
            optional = groups.pop().end_choice()
            groups[-1].add(optional)
        elif token.lastgroup != "repeat":
            group.add(0)
    groups[-1].end_choice()
