"""Texts on which two tokenizers differ, if they differ at all in a way that is known."""

import random
from collections.abc import Iterator

from treadle.text.tokenizing.library_codec import LibraryCodec

# Joined at random, these make a text on which any two splitting rules in use differ.
_FRAGMENTS = (
    *"a the Word HTTP camelCase 's 'T 'll 'VE 1 23 456 7890 ٣ ½ é Ж жук ß e\u0301 ก\u0e31".split(),  # noqa: SIM905
    *'中文 かな カ 한글 א 🙂 © € “ 。 … ` ~ ^ $ + = < | _ - / \\ . , ! ? ( ) " # @'.split(),  # noqa: SIM905
    *(" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000"),
    *("\u200c", "\u3105", "<sentinel:1>", "1234567", " " * 7),
)
_LENGTH = 4000  # fragments
_MOST_ADDED = 2000  # tokens that are tried; the rest of a longer list are reserved ones
_PIECES_PER_TEXT = 500


def mixed_text() -> str:
    return "First" + "".join(random.Random(0).choices(_FRAGMENTS, k=_LENGTH))


def probe_texts(codec: LibraryCodec, every_piece: bool) -> Iterator[str]:
    """Mixed text, added tokens among all kinds of neighbour, and if wanted every token's text."""
    yield from (mixed_text(), " a", "  a", "\na")
    for _, added in sorted(codec.added.items())[:_MOST_ADDED]:
        token = added.content
        yield f"{token}a{token} a {token}  {token}\n{token}{token}.\t{token}\u0338"
    for start in range(0, codec.size if every_piece else 0, _PIECES_PER_TEXT):
        ids = range(start, min(start + _PIECES_PER_TEXT, codec.size))
        yield b"\n".join(map(codec.token_bytes, ids)).decode(errors="ignore")
