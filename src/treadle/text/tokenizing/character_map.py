"""Checks SentencePiece's character map, whose offsets the `tokenizers` library follows on trust.

The map is a trie's size in bytes, the trie as a double array of 32-bit units, and the UTF-8 texts
that replace its keys. Unchecked, a damaged one loads, and then panics on certain characters.
"""

import numpy as np

from treadle.errors import ModelError

_BLOCK = 256  # units. A node's children are at its base XOR their byte, and so in one block
_IS_VALUE, _IS_SCALED, _HAS_VALUE = 1 << 31, 1 << 9, 1 << 8


def check_character_map(data: bytes) -> None:
    size = int.from_bytes(data[:4], "little")
    if not 0 < size <= len(data) - 4 or size % (4 * _BLOCK):
        raise ModelError(f"its character map of {len(data):,} bytes claims a trie of {size:,}")
    units = np.frombuffer(data, "<u4", size // 4, 4)
    is_node = units < _IS_VALUE
    is_node[0] = True  # the root is followed whatever it holds
    places = np.flatnonzero(is_node)
    nodes = units[places]
    bases = places ^ np.where(nodes & _IS_SCALED, nodes >> 10 << 8, nodes >> 10)
    if bases.max() >= len(units):
        raise ModelError("its character map points outside its trie")
    starts = units[bases[nodes & _HAS_VALUE > 0]] & _IS_VALUE - 1
    texts = np.frombuffer(data, np.uint8, offset=4 + size)
    if (starts >= len(texts)).any() or (texts[starts] >> 6 == 0b10).any():
        raise ModelError("its character map points outside its texts, or into a character")
