"""Reads text that people have edited, whichever editor and system they saved it from."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any, cast

from treadle.errors import InputError, TreadleError

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}

# A lone surrogate stands for bytes that cannot be decoded, since no valid text holds one.
codecs.register_error("treadle.mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def read_text(path: str | os.PathLike[str], *, error: type[TreadleError] = InputError) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with plain newlines and no byte-order mark."""
    return decode_text(read_bytes(path, error=error), path, error=error)


def read_bytes(path: str | os.PathLike[str], *, error: type[TreadleError] = InputError) -> bytes:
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
    """With `keep_damaged`, undecodable bytes are no error, and `is_damaged` finds their place."""
    encoding = _detect_encoding(data)
    try:
        text = data.decode(encoding, "treadle.mark" if keep_damaged else "strict")
    except UnicodeDecodeError as cause:
        raise error(
            f"{name} is not valid {encoding.upper()} text at byte {cause.start}: save it as UTF-8"
        ) from cause
    if "\0" in text:
        raise error(f"{name} is not a text file: it holds a NUL character")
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


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Text in UTF-8 has no zero bytes. In the wider encodings, their places give the byte order.
    if b"\0" not in data or len(data) % 2:
        return "utf-8"
    if len(data) % 4 == 0:
        if not any(data[3::4]) and max(data[2::4]) <= 0x10:
            return "utf-32-le"
        if not any(data[0::4]) and max(data[1::4]) <= 0x10:
            return "utf-32-be"
    return "utf-16-le" if data[1::2].count(0) >= data[0::2].count(0) else "utf-16-be"
