"""Reads text that people have edited, whichever editor and system they saved it from."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any, cast

from treadle.errors import InputError, TreadleError

# A lone surrogate stands for bytes that cannot be decoded, since no valid text holds one.
codecs.register_error("treadle.mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def read_text(path: str | os.PathLike[str], *, error: type[TreadleError] = InputError) -> str:
    """The text of a file, as `decode_text` gives it."""
    return decode_text(read_bytes(path, error=error), path, error=error)


def read_bytes(path: str | os.PathLike[str], *, error: type[TreadleError] = InputError) -> bytes:
    """A file's bytes. A failure is raised as `error`, with the path and the system's reason."""
    try:
        return Path(path).read_bytes()
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from cause


def decode_text(
    data: bytes,
    name: str | os.PathLike[str],
    *,
    error: type[TreadleError] = InputError,
    keep_damaged: bool = False,
) -> str:
    """UTF-8, UTF-16 or UTF-32 as text, with plain newlines and no byte-order mark.

    With `keep_damaged`, undecodable bytes are no error, and `is_damaged` finds where they were.
    """
    encoding = json.detect_encoding(data)  # the call by which `json.loads` takes bytes
    try:
        text = data.decode(encoding, "treadle.mark" if keep_damaged else "strict")
    except UnicodeDecodeError as cause:
        kind = encoding.upper().removesuffix("-SIG")
        raise error(
            f"{name} is not valid {kind} text at byte {cause.start}: save it as UTF-8"
        ) from cause
    if "\0" in text:
        raise error(f"{name} is not a text file: it holds a NUL character. Save text as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def is_damaged(text: str) -> bool:
    """Whether the text was decoded from bytes that were not all valid."""
    return bool(re.search(r"[\ud800-\udfff]", text))


def read_json(
    path: str | os.PathLike[str], *, error: type[TreadleError] = InputError
) -> dict[str, Any]:
    """The JSON object in a file."""
    text = read_text(path, error=error)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as cause:
        raise error(
            f"{path} is not valid JSON at line {cause.lineno}, column {cause.colno}: {cause.msg}"
        ) from cause
    except (RecursionError, ValueError) as cause:
        raise error(f"{path} holds JSON that is nested too deeply or a number too long") from cause
    if not isinstance(value, dict):
        raise error(f"{path} must hold a JSON object, not {type(value).__name__}")
    return value
