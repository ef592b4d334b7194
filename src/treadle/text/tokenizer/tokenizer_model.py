"""Reads `tokenizer.model`, which is either a SentencePiece model or Meta's Llama 3 ranks."""

import base64
import re
import struct
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

from treadle.errors import ModelError
from treadle.text.checks import library_errors, one_line
from treadle.text.detokenizer import byte_level_token
from treadle.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from treadle.text.tokenizer.vocabulary import (
    TokenType,
    add_typed_tokens,
    merges_by_score,
    merging_backend,
    sentencepiece_backend,
    sentencepiece_bpe,
    sentencepiece_unigram,
)

# The ranks file leaves out the 256 control tokens that follow it. These are Llama 3.1's names.
_LLAMA3_CONTROLS = (
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
    *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
    *("eom_id", "eot_id", "python_tag", *(f"reserved_special_token_{i}" for i in range(3, 248))),
)

# Field numbers in sentencepiece_model.proto: of the model, a piece, the trainer, the normalizer.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _UNK_ID, _BOS_ID, _EOS_ID = 3, 24, 40, 41, 42
_CHARACTER_MAP, _SPACE_PREFIX, _SQUEEZE_SPACES = 2, 3, 4
_UNIGRAM, _BPE = 1, 2


_BLOCK = 256  # units. A node's children are at its base XOR their byte, and so in one block
_IS_VALUE, _IS_SCALED, _HAS_VALUE = 1 << 31, 1 << 9, 1 << 8


class BareTokenizer(NamedTuple):
    """A backend and its special tokens by role, before a folder's settings are applied."""

    backend: Tokenizer
    named_tokens: dict[str, str]


def read_tokenizer_model(data: bytes, config: Mapping[str, Any]) -> BareTokenizer:
    """Parses either kind of file. `config` is the `tokenizer_config.json` beside it, or empty."""
    try:
        if re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", data):
            return _read_ranks(data, config)
        return _read_sentencepiece(data, config)
    except (ValueError, IndexError, TypeError, AttributeError, struct.error) as error:
        raise ModelError(
            f"it is neither a whole SentencePiece model nor a ranks file ({one_line(error)})"
        ) from error


def _read_ranks(data: bytes, config: Mapping[str, Any]) -> BareTokenizer:
    """Parses lines that each have a token's bytes in base 64 and its rank, which is its id."""
    fields = data.split()
    tokens = [byte_level_token(base64.b64decode(token, validate=True)) for token in fields[::2]]
    if len(tokens) < 256 or list(map(int, fields[1::2])) != list(range(len(tokens))):
        raise ValueError(f"its {len(tokens)} ranks must count up from 0, to 255 at least")
    merges = merges_by_score({token: -rank for rank, token in enumerate(tokens)})
    types = [TokenType.NORMAL] * len(tokens)
    if not config.get("added_tokens_decoder"):
        tokens += [f"<|{name}|>" for name in _LLAMA3_CONTROLS]
        types += [TokenType.CONTROL] * len(_LLAMA3_CONTROLS)
    backend = merging_backend(tokens, merges, PRE_TOKENIZERS["llama-bpe"])
    add_typed_tokens(backend, tokens, types)
    named_tokens = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    return BareTokenizer(backend, named_tokens)


def _read_sentencepiece(data: bytes, config: Mapping[str, Any]) -> BareTokenizer:
    fields = _protobuf_fields(data)
    if not (fields[_PIECES] and fields[_TRAINER] and fields[_NORMALIZER]):
        raise ValueError("its pieces or its settings are missing")
    pieces = [_message(piece) for piece in fields[_PIECES]]
    trainer, normalizer = _message(fields[_TRAINER][-1]), _message(fields[_NORMALIZER][-1])
    tokens = [piece.get(_TEXT, b"").decode() for piece in pieces]
    scores = [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces]
    types = [TokenType(piece.get(_TYPE, TokenType.NORMAL)) for piece in pieces]

    algorithm = trainer.get(_ALGORITHM, _UNIGRAM)
    if algorithm not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_AS_SUFFIX):
        raise ModelError("only BPE and unigram models whose spaces begin words are supported")
    build = sentencepiece_bpe if algorithm == _BPE else sentencepiece_unigram
    model = build(tokens, scores, types)

    space_prefix = bool(normalizer.get(_SPACE_PREFIX, True))
    scheme = None
    if str(config.get("tokenizer_class")).startswith("Llama"):  # Transformers' own spacing
        space_prefix = config.get("add_prefix_space") is not False
        scheme = "always" if config.get("legacy") else "first"
    backend = sentencepiece_backend(model, space_prefix, scheme, _cleaning(normalizer))
    add_typed_tokens(backend, tokens, types)
    ids = {
        "unk_token": trainer.get(_UNK_ID, 0),
        "bos_token": trainer.get(_BOS_ID, 1),
        "eos_token": trainer.get(_EOS_ID, 2),
    }  # "none" is -1, which reads as 2**64 - 1
    return BareTokenizer(backend, {role: tokens[i] for role, i in ids.items() if i < len(tokens)})


def _cleaning(normalizer: dict[int, Any]) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = []
    if character_map := normalizer.get(_CHARACTER_MAP):
        check_character_map(character_map)
        with library_errors(ModelError, "its character map is corrupt"):
            steps.append(normalizers.Precompiled(character_map))
    if normalizer.get(_SQUEEZE_SPACES, True):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    return steps


def _message(data: bytes) -> dict[int, Any]:
    return {number: values[-1] for number, values in _protobuf_fields(data).items()}


def _protobuf_fields(data: bytes) -> dict[int, list[Any]]:
    """A message's values by field number: integers for varints, bytes for the rest."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte = data[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number has more than 64 bits")

    fields: dict[int, list[Any]] = defaultdict(list)
    while position < len(data):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            fields[number].append(varint())
            continue
        size = varint() if wire_type == 2 else {1: 8, 5: 4}.get(wire_type)
        if size is None or position + size > len(data):
            raise ValueError(f"the field at byte {position} is cut off or of an unknown type")
        fields[number].append(data[position : position + size])
        position += size
    return fields


def check_character_map(data: bytes) -> None:
    """Checks SentencePiece's character map, whose offsets the library follows on trust.

    The map is a trie's size in bytes, the trie as a double array of 32-bit units, and the UTF-8
    texts that replace its keys. Unchecked, a damaged one loads, and then panics on certain
    characters.
    """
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
