"""Incremental decoding: exact from each token's bytes where those are known, by trial elsewhere."""

import codecs
import re
from collections.abc import Callable, Sequence

SPACE_MARK = "▁"  # how SentencePiece writes a space
BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\ufffd"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens

# Byte-level BPE writes each byte as one visible character: itself, or the next free from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(256)).difference(_VISIBLE))
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_INVISIBLE)}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}


def byte_level_token(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF)


def byte_level_bytes(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF[character] for character in token)
    except KeyError:  # added to the vocabulary as plain text
        return token.encode()


def sentencepiece_bytes(token: str) -> bytes:
    byte = BYTE_PIECE.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace(SPACE_MARK, " ").encode()


def bytes_by_trial(decode: Callable[[list[int]], str], anchor: list[int], token_id: int) -> bytes:
    """What a token adds to the text of others. Empty if that is no whole character."""
    before, text = decode(anchor), decode([*anchor, token_id])
    is_whole = text.startswith(before) and _REPLACEMENT not in text
    return text[len(before) :].encode() if is_whole else b""


class ByteDecoder:
    """Joins the tokens' bytes, keeping back those of an unfinished character."""

    def __init__(self, bytes_of: Callable[[int], bytes], strip_space: bool) -> None:
        self._bytes_of = bytes_of
        self._strip_space = strip_space
        self._unfinished = b""

    def push(self, token_id: int) -> str:
        data = self._unfinished + self._bytes_of(token_id)
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def finish(self) -> str:
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")


class WindowDecoder:
    """Works with any `decode`: a token's text is what it adds to the text of a few before it."""

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int]) -> None:
        self._decode = decode
        tails = (list(context[-n:]) for n in range(1, _LONGEST_CHARACTER + 1)) if context else ()
        self._window = next((tail for tail in tails if _REPLACEMENT not in decode(tail)), [])
        self._settled = len(self._window)  # tokens of the window that end on a whole character
        self._sent = len(decode(self._window)) if self._window else 0  # characters of its text

    def push(self, token_id: int) -> str:
        self._window.append(token_id)
        text = self._decode(self._window)
        whole = text.rstrip(_REPLACEMENT)
        new = whole[self._sent :]
        self._sent += len(new)
        if new and whole == text:
            del self._window[: self._settled]
            self._settled = len(self._window)
            self._sent = len(self._decode(self._window))
        return new

    def finish(self) -> str:
        rest = self._decode(self._window)[self._sent :] if self._window else ""
        self._sent += len(rest)
        return rest
