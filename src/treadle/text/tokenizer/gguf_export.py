"""The `tokenizer.*` keys of a GGUF file, from a Hugging Face folder's tokenizer."""

import json
import random
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import tokenizers
from tokenizers import pre_tokenizers

from treadle.checkpoints import ModelFiles
from treadle.checkpoints.contents import FAMILY_KEY
from treadle.errors import ModelError
from treadle.text.detokenizer import BYTE_PIECE, SPACE_MARK
from treadle.text.tokenizer import read_tokenizer
from treadle.text.tokenizer.base import END_OF_MESSAGE, END_OF_TURN, Tokenizer
from treadle.text.tokenizer.encoder_vocabularies import unigram_keys, wordpiece_keys
from treadle.text.tokenizer.folder import read_optional
from treadle.text.tokenizer.gguf import (
    FLAG_KEYS,
    JSON_KEY,
    KIND_KEY,
    NAMED_KEY,
    ROLE_KEYS,
    TEMPLATE_KEY,
    tokenizer_from_gguf,
)
from treadle.text.tokenizer.library import LibraryCodec, steps_of
from treadle.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from treadle.text.tokenizer.vocabulary import Merges, TokenType, padding_token

_NEVER_MERGED = -1e9  # the score of a piece that no merge makes
_SPLIT_AT_SPACES = {"type": "Split", "pattern": {"String": " "}}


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


def gguf_vocabulary(files: ModelFiles, vocab_size: int) -> dict[str, Any]:
    """The keys for a folder's tokenizer, padded to the `vocab_size` rows of the embedding.

    Values are str, bool, int (uint32 in the file), list[str], or int32 or float32 arrays.
    """
    tokenizer = read_tokenizer(files)
    codec = tokenizer.codec
    assert isinstance(codec, LibraryCodec)
    # A text model may share a tokenizer whose last control token stands for an image.
    spare = {i for name, i in codec.controls.items() if "image" in name}
    if not spare.issuperset(range(vocab_size, codec.size)):
        raise ModelError(
            f"the tokenizer has {codec.size} tokens, but the model's embedding only {vocab_size}"
        )
    model = json.loads(codec.backend.to_str())["model"]
    tokens = [codec.id_to_token(i) or padding_token(i) for i in range(vocab_size)]
    is_byte_level = any(s["type"] == "ByteLevel" for s in steps_of(codec.backend.pre_tokenizer))
    types = _token_types(codec, tokens, has_byte_pieces=not is_byte_level)
    keys: dict[str, Any] = {"tokens": tokens, "token_type": types}
    keys |= _special_keys(tokenizer, codec) | _end_keys(tokenizer, files)
    if model["type"] == "WordPiece":
        if not all(codec.affixes):
            raise _unsupported("it is WordPiece, yet adds no token on one side of a text")
        keys |= wordpiece_keys(codec.backend, tokens, types)
        keys[ROLE_KEYS["unk_token"]] = codec.token_to_id(model["unk_token"])
        keys[ROLE_KEYS["sep_token"]] = codec.affixes.suffix[0]
    elif model["type"] == "Unigram":
        keys |= unigram_keys(codec.backend, model, types)
    elif model["type"] != "BPE":
        raise _unsupported(f"its model is {model['type']}, not BPE, WordPiece or Unigram")
    elif model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _unsupported("it marks the parts of a word with a prefix or a suffix")
    elif is_byte_level:
        merges = [tuple(merge) for merge in model["merges"]]
        keys |= _byte_level_keys(codec.backend, merges, model["ignore_merges"])
    else:
        keys |= _sentencepiece_keys(codec.backend, tokens, [*map(tuple, model["merges"])])
        if not model["byte_fallback"] or np.count_nonzero(types == TokenType.BYTE) < 256:
            raise _unsupported("it lacks the 256 byte tokens that GGUF's SentencePiece needs")
        unknown = model["unk_token"] or tokenizer.special_tokens.get("unk_token")
        if unknown in tokens:
            types[tokens.index(unknown)] = TokenType.UNKNOWN
    # llama.cpp sizes an encoder's table of token types by this key.
    if count := read_optional(files.folder / "config.json").get("type_vocab_size"):
        keys["token_type_count"] = count
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    for flag, key in FLAG_KEYS.items():
        if ids := [
            i for i, token in codec.added.items() if getattr(token, flag) and i < vocab_size
        ]:
            keys[key] = np.array(sorted(ids), np.int32)
    keys |= _template_keys(tokenizer)
    return keys | _whatever_is_lost(tokenizer, codec, keys)


def _whatever_is_lost(
    source: Tokenizer, codec: LibraryCodec, keys: dict[str, Any]
) -> dict[str, str]:
    """Reads a tokenizer back from the keys, and returns Treadle's own keys for what differs."""
    copy = tokenizer_from_gguf(keys | {FAMILY_KEY: ""})
    roles = source.special_tokens.items() - copy.special_tokens.items()
    lost = {f"{NAMED_KEY}.{role}": text for role, text in roles}
    # Merges are copied as they are, but scores only imply them.
    every_piece = keys[KIND_KEY] == "llama"
    for text in _sample_texts(codec, copy.vocab_size, every_piece):
        ids = codec.encode(text)
        if copy.codec.encode(text) != ids or copy.codec.decode(ids) != codec.decode(ids):
            return lost | {JSON_KEY: codec.backend.to_str()}
    return lost


def _unsupported(reason: str) -> ModelError:
    return ModelError(f"GGUF cannot describe this tokenizer: {reason}")


def _token_types(codec: LibraryCodec, tokens: list[str], has_byte_pieces: bool) -> np.ndarray:
    def type_of(token_id: int, token: str) -> TokenType:
        if token == padding_token(token_id):
            return TokenType.UNUSED
        if token_id in codec.added:
            return TokenType.CONTROL if token in codec.controls else TokenType.USER_DEFINED
        is_byte = has_byte_pieces and BYTE_PIECE.fullmatch(token)
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    return np.array([type_of(i, token) for i, token in enumerate(tokens)], np.int32)


def _byte_level_keys(
    backend: tokenizers.Tokenizer, merges: Merges, whole_words: bool
) -> dict[str, Any]:
    normalizers = [step["type"] for step in steps_of(backend.normalizer)]
    if normalizers not in ([], ["NFC"]):
        raise _unsupported(f"it normalises text with {', '.join(normalizers)}")
    nfc = bool(normalizers)
    name = _pre_tokenizer_name(backend.pre_tokenizer, merges, whole_words, nfc)
    keys = {"model": "gpt2", "pre": name, "merges": [" ".join(merge) for merge in merges]}
    return keys | ({"normalizer.nfc": nfc} if nfc != PRE_TOKENIZERS[name].nfc else {})


def _pre_tokenizer_name(source: Any, merges: Merges, whole_words: bool, nfc: bool) -> str:
    """The `pre` that cuts a sample text where the source does, however the rule is written.

    A cut that no merge could cross changes no id, so the two may differ in those. The original
    Falcon and DeepSeek rules differ from GGUF's in that way.
    """
    sample = _mixed_text()

    def cut(pre_tokenizer: pre_tokenizers.PreTokenizer) -> tuple[str, set[int]]:
        words = [word for word, _ in pre_tokenizer.pre_tokenize_str(sample)]
        return "".join(words), set(accumulate(map(len, words)))

    text, cuts = cut(source)
    joints = {left[-1:] + right[:1] for left, right in merges}
    first_names = {rule: name for name, rule in reversed(PRE_TOKENIZERS.items())}
    fits = {}
    for rule in dict.fromkeys(PRE_TOKENIZERS.values()):  # of equal fits, the first wins
        if rule.spelling != "bytes" or rule.cleaning() or rule.whole_words != whole_words:
            continue
        rule_text, rule_cuts = cut(rule.pre_tokenizer())
        differences = cuts ^ rule_cuts
        harmless = joints.isdisjoint(text[i - 1 : i + 1] for i in differences)
        if rule_text == text and harmless:
            if not differences and rule.nfc == nfc:
                return first_names[rule]
            fits[first_names[rule]] = (len(differences), rule.nfc != nfc)
    if not fits:
        steps = ", ".join(step["type"] for step in steps_of(source))
        raise _unsupported(f"its way of splitting words ({steps}) has no known `pre` name")
    return min(fits, key=fits.__getitem__)


def _sentencepiece_keys(
    backend: tokenizers.Tokenizer, tokens: list[str], merges: Merges
) -> dict[str, Any]:
    keys = {"model": "llama", "pre": "default", "add_space_prefix": False}
    marks_spaces = has_own_merges = False
    for step in steps_of(backend.normalizer) + steps_of(backend.pre_tokenizer):
        if step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}:
            marks_spaces = True
        elif step == {"type": "Prepend", "prepend": SPACE_MARK}:
            keys["add_space_prefix"] = True
        elif marks_spaces and _SPLIT_AT_SPACES.items() <= step.items() and not step["invert"]:
            has_own_merges = True  # as in Gemma's, where the step finds no space left to split at
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE_MARK:
            if step["split"] and any(b[0] == SPACE_MARK for _, b in merges):
                raise _unsupported("it splits at spaces, yet has tokens that span them")
            marks_spaces = True
            if step["prepend_scheme"] != "never":
                keys["add_space_prefix"] = True
                keys["metaspace.prepend_scheme"] = step["prepend_scheme"]
        else:
            raise _unsupported(f"it is not byte-level, and has a {step['type']} step")
    if not marks_spaces:
        raise _unsupported("it is neither byte-level BPE nor SentencePiece")
    # The one kind that keeps such merges cuts the text wherever line breaks begin or end.
    spans_lines = any((left[-1] == "\n") != (right[0] == "\n") for left, right in merges)
    if has_own_merges and not (keys["add_space_prefix"] or spans_lines):
        keys |= {"model": "gemma4", "pre": "gemma4", "merges": list(map(" ".join, merges))}
    return keys | {"scores": _scores(tokens, merges)}


def _scores(tokens: list[str], merges: Merges) -> np.ndarray:
    """Scores that rank pieces as the merges do. Pieces whose merges interleave were tied."""
    pieces = ["".join(merge) for merge in merges]
    last_rank = {piece: rank for rank, piece in enumerate(pieces)}
    scores: dict[str, float] = {}
    tie_start, tie_end = 0, -1
    for rank, piece in enumerate(pieces):
        if rank > tie_end:
            tie_start = rank
        tie_end = max(tie_end, last_rank[piece])
        scores.setdefault(piece, -tie_start)
    return np.array([scores.get(token, _NEVER_MERGED) for token in tokens], np.float32)


def _special_keys(tokenizer: Tokenizer, codec: LibraryCodec) -> dict[str, Any]:
    named = tokenizer.special_tokens
    keys = {key: codec.token_to_id(named[role]) for role, key in ROLE_KEYS.items() if role in named}
    for role, ids in zip(("bos_token", "eos_token"), codec.affixes, strict=True):
        if len(ids) > 1:
            raise _unsupported(f"it adds {len(ids)} tokens on one side of a text")
        keys[f"add_{role}"] = bool(ids)
        if ids:
            keys[ROLE_KEYS[role]] = ids[0]
    return keys


def _end_keys(tokenizer: Tokenizer, files: ModelFiles) -> dict[str, int]:
    """Fills the two spare keys, first with the end ids that no reader would know by name."""
    declared = read_optional(files.folder / "generation_config.json").get("eos_token_id")
    ids = [
        i
        for i in (declared if isinstance(declared, list) else [declared])
        if isinstance(i, int) and 0 <= i < tokenizer.vocab_size
    ]
    spellings = {i: tokenizer.id_to_token(i) for i in (*tokenizer.eos_token_ids, *ids)}
    unknown = [i for i in spellings if i not in tokenizer.eos_token_ids]
    keys = {}
    for key, names in (("eot_token_id", END_OF_TURN), ("eom_token_id", END_OF_MESSAGE)):
        known = [i for i, spelling in spellings.items() if spelling in names]
        if unknown or known:
            keys[key] = (unknown or known).pop(0)
    return keys


def _template_keys(tokenizer: Tokenizer) -> dict[str, Any]:
    others = {name: text for name, text in tokenizer.chat_templates.items() if name != "default"}
    keys: dict[str, Any] = {f"{TEMPLATE_KEY}.{name}": text for name, text in others.items()}
    if others:
        keys["tokenizer.chat_templates"] = list(others)
    if tokenizer.chat_template is not None:
        keys[TEMPLATE_KEY] = tokenizer.chat_template
    return keys


def _mixed_text() -> str:
    return "First" + "".join(random.Random(0).choices(_FRAGMENTS, k=_LENGTH))


def _sample_texts(codec: LibraryCodec, size: int, every_piece: bool) -> Iterator[str]:
    """Texts on which tokenizers differ: a mixture, added tokens, and if wanted every token's.

    Only the first `size` tokens count.
    """
    size = min(size, codec.size)
    yield from (_mixed_text(), " a", "  a", "\na")
    for i in sorted(i for i in codec.added if i < size)[:_MOST_ADDED]:
        token = codec.added[i].content
        yield f"{token}a{token} a {token}  {token}\n{token}{token}.\t{token}\u0338"
    for start in range(0, size if every_piece else 0, _PIECES_PER_TEXT):
        ids = range(start, min(start + _PIECES_PER_TEXT, size))
        yield b"\n".join(map(codec.token_bytes, ids)).decode(errors="ignore")
