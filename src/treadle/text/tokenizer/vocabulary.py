"""Builds a `tokenizers` backend from a bare list of tokens, as GGUF and `tokenizer.model` hold."""

from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from itertools import repeat
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from treadle.errors import ModelError
from treadle.text.checks import library_errors
from treadle.text.detokenizer import SPACE_MARK
from treadle.text.tokenizer.pre_tokenizers import Cleaning, PreTokenizerRule

Merges = Sequence[Any]  # pairs of tokens, the first to be applied first
TOKEN_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")  # how an added token is matched
_LONGEST_PIECE = 4096  # characters. The library frees a unigram piece by recursion over them
_MOST_SQUARES = 2**28  # a piece's merges take time and memory as the square of its length


class TokenType(IntEnum):
    """The kind of a vocabulary's entry, numbered alike in SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class SpacedMerges(Sequence[Any]):
    """Merges that are written "left right", each split only while the library reads it.

    A list of all the pairs would take as long as the rest of a tokenizer, mostly in Python's
    garbage collector.
    """

    def __init__(self, written: Sequence[str]) -> None:
        self._written = written

    def __len__(self) -> int:
        return len(self._written)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self._written[index].split(" "))

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        return map(tuple, map(str.split, self._written, repeat(" ")))


def padding_token(token_id: int) -> str:
    """The name of an entry that only fills a row of the embedding."""
    return f"[PAD{token_id}]"


def merging_backend(
    tokens: Sequence[str],
    merges: Merges,
    rule: PreTokenizerRule,
    unknown: str | None = None,
    marks_start: bool = False,
) -> Tokenizer:
    """A BPE backend from a list of merges.

    Unless tokens are made of bytes, a character without one gets byte tokens, or `unknown`.
    """
    is_bytes, has_marks = rule.spelling == "bytes", rule.spelling == "marks"
    marks_start = marks_start and has_marks
    fallback = {} if is_bytes else {"byte_fallback": True, "unk_token": unknown}
    backend = Tokenizer(_bpe(tokens, merges, ignore_merges=rule.whole_words, **fallback))
    steps: Cleaning = [normalizers.NFC()] if rule.nfc else []
    if has_marks:
        steps.append(normalizers.Replace(" ", SPACE_MARK))
    if steps := steps + rule.cleaning():
        backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = rule.pre_tokenizer(marks_start)
    backend.decoder = decoders.ByteLevel() if is_bytes else _piece_decoder(marks_start)
    return backend


def sentencepiece_bpe(
    tokens: Sequence[str], scores: Sequence[float], types: Sequence[int]
) -> models.Model:
    """A BPE model whose merges follow from SentencePiece's scores."""
    entries = zip(tokens, scores, types, strict=True)
    # An added token is looked for before spaces are marked, so only merges can make a run of them.
    pieces = {
        token: score
        for token, score, kind in entries
        if kind == TokenType.NORMAL or (kind == TokenType.USER_DEFINED and SPACE_MARK in token)
    }
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    merges = merges_by_score(pieces)
    return _bpe(tokens, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)


def sentencepiece_unigram(
    tokens: Sequence[str], scores: Sequence[float], types: Sequence[int]
) -> models.Model:
    """A unigram model from SentencePiece's scores."""
    check_lengths(_ids(tokens))
    lowest = min(scores)  # the file gives pieces that are not words the best score, 0
    entries = zip(tokens, scores, types, strict=True)
    pieces = [(token, s if kind == TokenType.NORMAL else lowest) for token, s, kind in entries]
    return models.Unigram(pieces, types.index(TokenType.UNKNOWN), TokenType.BYTE in types)


def merges_by_score(scores: dict[str, float]) -> Merges:
    """Every way to make a piece from two others, the best-scored piece first.

    Of equal scores SentencePiece merges the leftmost. Putting long left halves first does the same
    where ties occur: in runs of spaces.
    """
    check_lengths(scores)
    ranked = sorted(
        (-score, -cut, -len(piece), piece[:cut], piece[cut:])
        for piece, score in scores.items()
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    )
    return [merge[-2:] for merge in ranked]


def sentencepiece_backend(
    model: models.Model,
    space_prefix: bool,
    prepend_scheme: str | None = None,
    cleaning: Sequence[normalizers.Normalizer] = (),
) -> Tokenizer:
    """A backend that marks spaces as SentencePiece does.

    With `space_prefix`, each stretch of text between added tokens gets a space in front.
    Transformers' schemes, named by `prepend_scheme`, skip a stretch that has one already
    ("always"), and also all but the first ("first").
    """
    backend = Tokenizer(model)
    steps = [*cleaning, normalizers.Replace(" ", SPACE_MARK)]
    if space_prefix and prepend_scheme:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme, split=False)
    elif space_prefix:
        steps.append(normalizers.Prepend(SPACE_MARK))
    backend.normalizer = normalizers.Sequence(steps)
    backend.decoder = _piece_decoder(space_prefix)
    return backend


def _piece_decoder(strips_space: bool) -> decoders.Decoder:
    restore = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(restore + ([decoders.Strip(" ", left=1)] if strips_space else []))


def add_typed_tokens(
    backend: Tokenizer, tokens: Sequence[str], types: Sequence[int], **flagged: Collection[int]
) -> None:
    """Marks the tokens that are matched whole. `flagged` has the ids for any of `TOKEN_FLAGS`."""
    is_special = {TokenType.UNKNOWN: True, TokenType.CONTROL: True, TokenType.USER_DEFINED: False}
    backend.add_tokens(
        [
            AddedToken(
                tokens[i],
                special=is_special[TokenType(kind)],
                **{flag: i in flagged.get(flag, ()) for flag in TOKEN_FLAGS},
            )
            for i, kind in enumerate(types)
            if kind in is_special
        ]
    )


def check_lengths(pieces: Collection[str]) -> None:
    """Refuses tokens so long that building the model would overflow the stack or take minutes."""
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    if (longest := lengths.max(initial=0)) > _LONGEST_PIECE:
        raise ModelError(f"a token has {longest:,} characters; the limit is {_LONGEST_PIECE:,}")
    if lengths @ lengths > _MOST_SQUARES:
        raise ModelError(
            f"the vocabulary has too many long tokens, of up to {longest:,} characters"
        )


def _ids(tokens: Sequence[str]) -> dict[str, int]:
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):
        first = next(i for i, token in enumerate(tokens) if ids[token] != i)
        token = tokens[first]
        raise ModelError(f"the vocabulary has {token!r:.80} twice, as ids {first} and {ids[token]}")
    return ids


def _bpe(tokens: Sequence[str], merges: Merges, **options: Any) -> models.Model:
    ids = _ids(tokens)
    with library_errors(ModelError, "the merges do not fit the vocabulary"):
        return models.BPE(ids, merges, **{k: v for k, v in options.items() if v is not None})
