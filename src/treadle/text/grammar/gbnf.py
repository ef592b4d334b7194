"""Takes in a caller's own grammar: translates llama.cpp's GBNF, and embeds Lark."""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from treadle.errors import InputError
from treadle.text.grammar.rules import Rules, quoted

_GBNF_START = re.compile(r"(?:\s|#.*)*+[\w-]++\s*+::=")
_GBNF_TOKEN = re.compile(
    r"""(?P<gap>\s+|\#[^\r\n]*)
    | (?P<head>[\w-]++)\s*+::= | (?P<name>[\w-]+)
    | "(?P<text>(?:\\.|[^"\\])*+)" | \[(?P<set>(?:\\.|[^\]\\])*+)\]
    | (?P<repeat>[?*+]|\{\s*+\d++\s*+(?:,\s*+\d*+\s*+)?\})
    | (?P<sign>[()|.]) | (?P<other>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_SURROGATES = range(0xD800, 0xE000)

_LARK_RULE = re.compile(r"^[ \t]*+[?!]?([a-z_][\w-]*+)[ \t]*+[:\[]", re.MULTILINE)
# Comments, strings and regexes, in which a single quote is only a character.
_LARK_TOKEN = re.compile(
    r"""(?://|\#).* | "(?:\\.|[^"\\\n])*+"? | /(?:\\.|[^/\\\n])*+/?
    | '(?P<text>(?:\\.|[^'\\\n])*+)(?P<end>')?""",
    re.VERBOSE,
)


def add_grammar(rules: Rules, grammar: str) -> str:
    """Adds a GBNF or Lark grammar to `rules`, and returns the name of its start."""
    return _add_gbnf(rules, grammar) if _GBNF_START.match(grammar) else _add_lark(rules, grammar)


def _add_lark(rules: Rules, grammar: str) -> str:
    """Embeds Lark. As in vLLM, single quotes work, and the first rule stands in for `start`."""
    names = _LARK_RULE.findall(grammar)
    if not names:
        raise InputError('a grammar needs a rule, like root ::= "a" (GBNF) or start: "a" (Lark)')
    start = "" if "start" in names else f"start: {names[0]}\n"
    return rules.define(f"%lark {{\n{start}{_LARK_TOKEN.sub(_double_quoted, grammar)}\n}}")


def _double_quoted(token: re.Match[str]) -> str:
    if not token["end"]:
        return token[0]
    swaps = {'"': r"\"", r"\'": "'"}
    return '"' + re.sub(r'\\.|"', lambda m: swaps.get(m[0], m[0]), token["text"]) + '"'


def _add_gbnf(rules: Rules, grammar: str) -> str:
    """Translates GBNF, as one terminal or, if it recurses, with a terminal for each character.

    GBNF has no lexer, and llguidance's own converter lets a greedy one change the language.
    """
    bodies = _gbnf_rules(grammar)
    uses = {name: {t["name"] for t in body if t["name"]} for name, body in bodies.items()}
    if missing := {"root"}.union(*uses.values()) - bodies.keys():
        raise InputError(f"the grammar has no rule named {min(missing)!r:.60}")
    try:
        TopologicalSorter(uses).prepare()
        kind = "GBNF"
    except CycleError:
        kind = "gbnf"
    names = {name: rules.name(kind) for name in bodies}
    for name, body in bodies.items():
        rules.add(names[name], _gbnf_body(rules, body, names, kind))
    return names["root"]


def _gbnf_rules(grammar: str) -> dict[str, list[re.Match[str]]]:
    bodies: dict[str, list[re.Match[str]]] = {}
    body: list[re.Match[str]] = []
    for token in _GBNF_TOKEN.finditer(grammar):
        if token["head"]:
            body = bodies[token["head"]] = []
        elif token["other"]:
            is_token = token[0] in "<!"
            raise _fault(token, "a token: write its text in quotes" if is_token else "bad syntax")
        elif not token["gap"]:
            body.append(token)
    return bodies


def _gbnf_body(rules: Rules, body: list[re.Match[str]], names: dict[str, str], kind: str) -> str:
    """Translates one rule's body. Each group becomes a rule, since Lark's cannot nest as deep."""
    groups: list[list[list[str]]] = [[[]]]  # those that are open; their choices; their items

    def close() -> str:
        return " | ".join(" ".join(items) or '""' for items in groups.pop())

    for token in body:
        items = groups[-1][-1]
        if token[0] == "(":
            groups.append([[]])
        elif token[0] == "|":
            groups[-1].append([])
        elif token[0] == ")":
            if len(groups) == 1:
                raise _fault(token, "a ) without its (")
            group = rules.define(close(), kind)
            groups[-1][-1].append(group)
        elif token["repeat"]:
            if not items:
                raise _fault(token, "nothing to repeat")
            repeat = "".join(token[0].split())
            items[-1] = (
                '""' if repeat in ("{0}", "{0,0}") else rules.define(items[-1] + repeat, kind)
            )
        elif token["name"]:
            items.append(names[token["name"]])
        elif token["text"] is not None:
            spellings = re.findall(_CHARACTER, token["text"], re.DOTALL)
            text = "".join(chr(_code_point(token, spelling)) for spelling in spellings)
            if any(ord(character) in _SURROGATES for character in text):
                raise _fault(token, "a lone surrogate")
            is_whole = kind.isupper() or len(text) < 2
            items.append(quoted(text) if is_whole else f"({' '.join(map(quoted, text))})")
        else:
            items.append(_character_set(token))
    if len(groups) > 1:
        raise _fault(body[-1], "a ( without its )")
    return close()


def _character_set(token: re.Match[str]) -> str:
    listed = "^" if token[0] == "." else token["set"]
    ranges = "".join(rf"\x{{{a:x}}}-\x{{{b:x}}}" for a, b in _ranges(token, listed))
    if listed.startswith("^"):
        return f"/[^{ranges}]/" if ranges else "/(?s:.)/"
    if not ranges:
        raise _fault(token, "an empty set of characters")
    return f"/[{ranges}]/"


def _ranges(token: re.Match[str], listed: str) -> Iterator[tuple[int, int]]:
    for first, last in _RANGE.findall(listed.removeprefix("^")):
        low, high = _code_point(token, first), _code_point(token, last or first)
        low = _SURROGATES.stop if low in _SURROGATES else low
        high = _SURROGATES.start - 1 if high in _SURROGATES else high
        if low <= high:
            yield low, high


def _code_point(token: re.Match[str], spelling: str) -> int:
    if len(spelling) > 2:
        return min(int(spelling[2:], 16), 0x10FFFF)
    if len(spelling) == 1:
        return ord(spelling)
    if spelling[1].isalnum() and spelling[1] not in _ESCAPES:
        raise _fault(token, f"the unknown escape {spelling}")
    return ord(_ESCAPES.get(spelling[1], spelling[1]))


def _fault(token: re.Match[str], what: str) -> InputError:
    line = token.string.count("\n", 0, token.start()) + 1
    near = token.string[token.start() : token.start() + 20]
    return InputError(f"line {line} of the grammar, at {near!r}, has {what}")
