"""WordPiece and Unigram, the vocabularies of text encoders, to and from GGUF's spelling."""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from treadle.errors import ModelError
from treadle.text.checks import library_errors
from treadle.text.detokenizer import SPACE_MARK
from treadle.text.tokenizer.library import steps_of
from treadle.text.tokenizer.tokenizer_model import check_character_map
from treadle.text.tokenizer.vocabulary import TokenType, sentencepiece_unigram

_INSIDE = "##"  # WordPiece marks the pieces that go on with a word, and GGUF those that begin one
_BRACKETED = re.compile(r"\[\w+\]")  # older converters left these unmarked, whatever their type
_UNUSED_SCORE = -1e4


def wordpiece_tokens(stored: Sequence[str], types: Sequence[int]) -> list[str]:
    """GGUF's tokens as WordPiece spells them."""

    def spelling(token: str, kind: int) -> str:
        if len(token) > 1 and token[0] == SPACE_MARK:
            return token[1:]
        is_whole = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or _BRACKETED.fullmatch(token)
        return token if is_whole else _INSIDE + token

    return list(map(spelling, stored, types))


def wordpiece_backend(
    tokens: Sequence[str], unknown_id: int | None, lowercase: bool, strip_accents: bool
) -> Tokenizer:
    """BERT's tokenizer."""
    if unknown_id is None:
        raise ModelError("a WordPiece vocabulary needs tokenizer.ggml.unknown_token_id")
    ids = {token: i for i, token in enumerate(tokens)}
    backend = Tokenizer(models.WordPiece(ids, unk_token=tokens[unknown_id]))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def wordpiece_keys(backend: Tokenizer, tokens: list[str], types: np.ndarray) -> dict[str, Any]:
    """The "tokenizer.ggml." keys of a WordPiece backend."""

    def spelling(token: str, kind: int) -> str:
        if kind == TokenType.CONTROL:
            return token
        return token.removeprefix(_INSIDE) if token.startswith(_INSIDE) else SPACE_MARK + token

    cleaning = next(iter(steps_of(backend.normalizer)), {})
    lowercase, strip_accents = bool(cleaning.get("lowercase")), cleaning.get("strip_accents")
    return {
        "model": "bert",
        "pre": "default",
        "tokens": list(map(spelling, tokens, types.tolist())),
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
    }


def unigram_backend(
    tokens: Sequence[str],
    scores: Sequence[float],
    types: Sequence[int],
    character_map: object,
    space_prefix: bool,
    squeezes_spaces: bool,
) -> Tokenizer:
    """SentencePiece's unigram tokenizer, as XLM-RoBERTa has it."""
    if TokenType.UNKNOWN not in types:
        raise ModelError("a Unigram vocabulary needs a token for unknown text")
    with library_errors(ModelError, "the Unigram vocabulary is not valid"):
        backend = Tokenizer(sentencepiece_unigram(tokens, scores, types))
    if character_map is not None:
        if not (isinstance(character_map, np.ndarray) and character_map.itemsize == 1):
            raise ModelError("tokenizer.ggml.precompiled_charsmap must be an array of bytes")
        check_character_map(character_map.tobytes())
        with library_errors(ModelError, "the tokenizer's character map is corrupt"):
            backend.normalizer = normalizers.Precompiled(character_map.tobytes())
    scheme = "always" if space_prefix else "never"
    steps: list[Any] = [pre_tokenizers.WhitespaceSplit()] * (squeezes_spaces and space_prefix)
    steps.append(pre_tokenizers.Metaspace(SPACE_MARK, scheme))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.Metaspace(SPACE_MARK, scheme)
    return backend


def unigram_keys(backend: Tokenizer, model: Mapping[str, Any], types: np.ndarray) -> dict[str, Any]:
    """The "tokenizer.ggml." keys of a Unigram backend, whose `model` is as in tokenizer.json."""
    steps = {s["type"]: s for s in steps_of(backend.normalizer) + steps_of(backend.pre_tokenizer)}
    scores = np.full(len(types), _UNUSED_SCORE, np.float32)
    scores[: len(model["vocab"])] = [score for _, score in model["vocab"]]
    types = types.copy()
    if model["unk_id"] is not None:
        types[model["unk_id"]] = TokenType.UNKNOWN
    keys = {
        "model": "t5",
        "pre": "default",
        "scores": scores,
        "token_type": types,
        "add_space_prefix": steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never",
        "remove_extra_whitespaces": "WhitespaceSplit" in steps or "Replace" in steps,
    }
    if "Precompiled" in steps:
        character_map = base64.b64decode(steps["Precompiled"]["precompiled_charsmap"])
        keys["precompiled_charsmap"] = np.frombuffer(character_map, np.uint8)
    return keys
