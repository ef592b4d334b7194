"""Parses a reply's Markdown into a tree from which the page builds its nodes.

A node is a string, or `[tag, attributes, *children]`. This file is a program, which
markdown_worker.py runs: it reads a JSON string from each line, and answers with a line of JSON.
"""

import json
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

_Node = str | list[Any]
_CPU_SECONDS = 1.5  # for a text with colours, and then again without
_MAX_DEPTH = 64  # below the 100 levels at which the parser drops text
_MAX_LINK_CHARACTERS = 2**20  # every use of a reference repeats its address
_OPEN_BLOCKS = 2  # the last may yet join the one before it, as "2" does on becoming "2. item"
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LATEX = (r"\(", r"\)", r"\[", r"\]")
_COLOURS = {
    kinds.Comment.Preproc: "keyword",
    kinds.Comment: "comment",
    kinds.Keyword: "keyword",
    kinds.Operator.Word: "keyword",
    kinds.Name.Tag: "keyword",
    kinds.Name.Function: "name",
    kinds.Name.Class: "name",
    kinds.Name.Attribute: "name",
    kinds.String: "string",
    kinds.Number: "number",
    kinds.Generic.Inserted: "string",
    kinds.Generic.Deleted: "keyword",
}


class _TooComplexError(BaseException):
    """Not an `Exception`, since the timer raises it inside libraries that may catch those."""


class _ReplyParser(MarkdownIt):
    """CommonMark without HTML, and with GitHub's tables, strikethrough and bare addresses."""

    def __init__(self) -> None:
        super().__init__("js-default", {"linkify": True})
        self.disable("text_join")  # which would forget the backslashes of escapes
        assert self.linkify
        self.linkify.set({"fuzzy_link": False})  # "setup.py" is no address

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(_SAFE_LINK.match(url))


_PARSER = _ReplyParser()


def parse(text: str, seconds: float = _CPU_SECONDS) -> dict[str, Any]:
    """Gives `blocks`, of which more text cannot change the first `settled`. They span `lines`.

    A text that takes too long loses its colours, and then its formatting, but never a character.
    """
    for has_colours in (True, False):
        # A fault in one of some 600 lexers, too, should cost no more than the colours.
        with suppress(_TooComplexError, Exception), _cpu_limit(seconds):
            tokens = _PARSER.parse(text)
            starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
            settled = max(len(starts) - _OPEN_BLOCKS, 0)
            lines = starts[settled] if settled else 0
            return {"blocks": _nodes(tokens, has_colours), "settled": settled, "lines": lines}
    return {"blocks": [["p", {"class": "plain"}, text]], "settled": 0, "lines": 0}


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _TooComplexError

    signal.signal(signal.SIGVTALRM, interrupt)
    # It repeats, since an exception that lands in a finalizer is dropped.
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _nodes(tokens: Sequence[Token], has_colours: bool) -> list[_Node]:
    flat = [each for token in tokens for each in _flattened(token)]
    if sum(len(_address(token)) for token in flat) > _MAX_LINK_CHARACTERS:
        raise _TooComplexError
    parents: list[list[Any]] = [[]]
    marks: list[list[_Node]] = []  # for each open element
    for index, token in enumerate(flat):
        if token.hidden:  # a paragraph in a tight list
            continue
        if token.nesting == 1:
            marks.append(_emphasis_mark(flat, index))
            element = [token.tag, _attributes(token)]
            parents[-1] += [*marks[-1], element]
            parents.append(element)
            if len(parents) > _MAX_DEPTH:
                raise _TooComplexError
        elif token.nesting == -1:
            parents.pop()
            parents[-1] += marks.pop()
        else:
            parents[-1] += _leaves(token, has_colours)
    return parents[0]


def _flattened(token: Token) -> Iterator[Token]:
    """An image becomes a link: fetching it would tell its host what the model wrote in the URL."""
    if token.type == "inline":
        for child in token.children or ():
            yield from _flattened(child)
    elif token.type == "image":
        yield Token("link_open", "a", 1, attrs={"href": token.attrs["src"]})
        yield Token("text", "", 0, content=token.content or str(token.attrs["src"]))
        yield Token("link_close", "a", -1)
    elif token.type != "text" or token.content:
        yield token


def _address(token: Token) -> str:
    return str(token.attrs.get("href", ""))


def _attributes(token: Token) -> dict[str, Any]:
    if style := token.attrs.get("style"):  # a cell's: the page's policy refuses inline styles
        return {"class": str(style).removeprefix("text-align:")}
    return {name: token.attrs[name] for name in ("href", "start") if name in token.attrs}


def _emphasis_mark(tokens: list[Token], index: int) -> list[_Node]:
    """What to keep on both sides of emphasis that may be no such thing: `__init__`, `w*h*d`."""
    token = tokens[index]
    if token.tag not in ("em", "strong"):
        return []
    before = tokens[index - 1].content[-1:]
    if token.markup == "*" and before.isdigit():  # 2*3*4 must not read as 234
        return [token.markup]
    return [_unseen(token.markup)] if "_" in token.markup or before.isalnum() else []


def _unseen(mark: str) -> _Node:
    """A character that CommonMark does not show, and that a copied selection should still have."""
    return ["span", {"class": "mark", "aria-hidden": "true"}, mark]


def _leaves(token: Token, has_colours: bool) -> list[_Node]:
    match token.type:
        case "fence" | "code_block":
            language = next(iter(token.info.split()), "")
            code = token.content.removesuffix("\n")
            pieces = _coloured(code, language) if has_colours else [code]
            return [["pre", {"data-language": language}, ["code", {}, *pieces]]]
        case "code_inline":
            return [["code", {}, token.content]]
        case "hr" | "hardbreak":
            return [[token.tag, {}]]
        case "softbreak":
            return ["\n"]
        case "text_special" if token.markup in _LATEX:
            return [token.markup]
        case "text_special" if token.markup == f"\\{token.content}":
            return [_unseen("\\"), token.content]
    return [token.content]


def _coloured(code: str, language: str) -> list[_Node]:
    if not (lexer := _lexer(language.lower())):
        return [code]
    *tokens, (last_kind, last) = lexer.get_tokens(code + "\n")  # lexers expect whole lines
    tokens.append((last_kind, last.removesuffix("\n")))
    if "".join(text for _, text in tokens) != code:  # some drop characters
        return [code]
    pieces: list[_Node] = []
    for colour, run in groupby(tokens, lambda token: _colour(token[0])):
        text = "".join(text for _, text in run)
        pieces.append(["span", {"class": colour}, text] if colour else text)
    return pieces


@lru_cache(64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


@lru_cache(256)
def _colour(kind: Any) -> str | None:
    return next((colour for family, colour in _COLOURS.items() if kind in family), None)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # ends quietly if the server has gone
    for line in sys.stdin:
        started = time.process_time()
        tree = parse(json.loads(line))
        tree["seconds"] = time.process_time() - started
        print(json.dumps(tree, separators=(",", ":")), flush=True)
