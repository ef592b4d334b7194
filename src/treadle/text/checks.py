"""Checks on what callers pass, and the wording of other people's errors."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from treadle.errors import InputError

_LONGEST_QUOTE = 300  # characters


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    # It may quote a stranger's file, whose control characters must not reach a terminal.
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_LONGEST_QUOTE])
    return shown if len(text) <= _LONGEST_QUOTE else shown + "..."


@contextmanager
def library_errors(kind: type[Exception], lead: str) -> Iterator[None]:
    """`tokenizers` raises a bare Exception or, when Rust panics, not even that."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise kind(f"{lead}: {one_line(error)}") from error


def checked_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{what} is not valid Unicode: it has the lone surrogate "
            f"U+{ord(text[error.start]):04X} at character {error.start}"
        ) from None
    return text


def checked_id(value: Any, vocab_size: int) -> int:
    try:
        token_id = operator.index(value)
    except TypeError:
        token_id = None
    if token_id is None or isinstance(value, bool):
        raise InputError(f"a token id must be an integer, not {type(value).__name__}")
    if not 0 <= token_id < vocab_size:
        raise InputError(f"token id {token_id} is outside the vocabulary (0 to {vocab_size - 1})")
    return token_id


def checked_ids(values: Iterable[int], vocab_size: int) -> list[int]:
    try:
        items = iter(values)
    except TypeError:
        items = None
    if items is None or isinstance(values, str | bytes):
        raise InputError(f"token ids must be a list of integers, not {type(values).__name__}")
    return [checked_id(value, vocab_size) for value in items]
