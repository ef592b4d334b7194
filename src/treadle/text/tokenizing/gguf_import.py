"""A tokenizer from a GGUF file's metadata."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import tokenizers

from treadle.errors import ModelError
from treadle.text.tokenizing.codec import Frame
from treadle.text.tokenizing.library_codec import LibraryCodec
from treadle.text.tokenizing.splitting import SPLITTINGS, Splitting
from treadle.text.tokenizing.tokenizer import UNMISTAKABLE_END_NAMES, Tokenizer
from treadle.text.tokenizing.vocabulary import (
    TokenType,
    add_typed_tokens,
    byte_level_backend,
    padding_token,
    sentencepiece_backend,
    sentencepiece_bpe,
)

T = TypeVar("T")

# Transformers' name for each token's role, and its key after "tokenizer.ggml.".
ROLE_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # GGUF's own spelling
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
TEMPLATE_KEY = "tokenizer.chat_template"
# GGUF has no key for tokens that swallow the whitespace beside them, so conversion adds these.
STRIP_KEYS = {side: f"tokenizer.treadle.{side}_token_ids" for side in ("lstrip", "rstrip")}


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    keys = _Keys(metadata)
    kind = keys.scalar("model", "")
    if kind not in ("gpt2", "llama"):
        found = f"has a tokenizer of the kind {kind!r:.80}" if kind else "holds no tokenizer"
        raise ModelError(
            f"the file {found}; Treadle reads 'gpt2' (byte-level BPE) and 'llama' (SentencePiece), "
            "or takes another through tokenizer="
        )
    tokens = keys.strings("tokens")
    named_ids = {"unk_token": 0, "bos_token": 1, "eos_token": 2} if kind == "llama" else {}
    named_ids = {role: i for role, i in named_ids.items() if i < len(tokens)}
    for role, key in ROLE_KEYS.items():
        if (token_id := keys.token_id(key, len(tokens))) is not None:
            named_ids[role] = token_id
    end_ids = [keys.token_id(key, len(tokens)) for key in ("eot_token_id", "eom_token_id")]
    types = _token_types(keys, tokens, named_ids.get("unk_token"))

    if kind == "llama":
        backend, adds_bos = _sentencepiece(keys, tokens, types), True
    else:
        splitting = _splitting(keys)
        backend, adds_bos = _byte_level(keys, tokens, splitting), splitting.adds_bos
    add_typed_tokens(backend, tokens, types, **_stripping_ids(metadata, tokens))

    def framing(role: str, default: bool) -> tuple[int, ...]:
        wanted = keys.scalar(f"add_{role}", default)
        return (named_ids[role],) if wanted and role in named_ids else ()

    frame = Frame(framing("bos_token", adds_bos), framing("eos_token", False))
    padding = np.flatnonzero(np.array(types) == TokenType.UNUSED).tolist()
    return Tokenizer(
        LibraryCodec(backend, frame, padding),
        {role: tokens[i] for role, i in named_ids.items()},
        _templates(metadata),
        [i for i in end_ids if i is not None],
    )


class _Keys:
    """The `tokenizer.ggml.*` values, each checked for its type and length."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata

    def get(self, key: str, default: Any = None) -> Any:
        value = self._metadata.get(f"tokenizer.ggml.{key}", default)
        return value.item() if isinstance(value, np.generic) else value

    def scalar(self, key: str, default: T) -> T:
        value = self.get(key, default)
        if not isinstance(value, type(default)):
            expected, found = type(default).__name__, type(value).__name__
            raise ModelError(f"tokenizer.ggml.{key} must be of type {expected}, not {found}")
        return value

    def token_id(self, key: str, count: int) -> int | None:
        token_id = self.scalar(key, -1)
        if token_id in (-1, 2**32 - 1):  # how converters have written "none"
            return None
        if not 0 <= token_id < count:
            raise ModelError(f"tokenizer.ggml.{key} is {token_id}, but there are {count} tokens")
        return token_id

    def strings(self, key: str, may_be_empty: bool = False) -> list[str]:
        values = self.get(key)
        if isinstance(values, list) and (isinstance(values[0], str) if values else may_be_empty):
            return values
        raise ModelError(f"tokenizer.ggml.{key} is missing or is not a list of strings")

    def numbers(self, key: str, count: int, default: float) -> np.ndarray:
        values = np.asarray(self.get(key, np.full(count, default)))
        if values.shape != (count,) or values.dtype.kind not in "iuf":
            raise ModelError(
                f"tokenizer.ggml.{key} must have a number for each of the {count} tokens, "
                f"but has {values.size} values of type {values.dtype.name}"
            )
        return values


def _token_types(keys: _Keys, tokens: list[str], unknown_id: int | None) -> list[int]:
    """The file's types, corrected where older converters got them wrong."""
    stored = keys.numbers("token_type", len(tokens), TokenType.NORMAL)
    types: list[int] = stored.tolist()
    for i in np.flatnonzero(stored != TokenType.NORMAL).tolist():
        if tokens[i] == padding_token(i):
            types[i] = TokenType.UNUSED
    for name in UNMISTAKABLE_END_NAMES.intersection(tokens):
        types[tokens.index(name)] = TokenType.CONTROL
    if unknown_id is not None and types[unknown_id] == TokenType.CONTROL:
        types[unknown_id] = TokenType.UNKNOWN
    return types


def _splitting(keys: _Keys) -> Splitting:
    name = keys.scalar("pre", "") or "default"
    if name not in SPLITTINGS:
        raise ModelError(
            f"the tokenizer's splitting rule {name!r:.80} (tokenizer.ggml.pre) is not supported; "
            "pass the model's tokenizer.json through tokenizer="
        )
    return replace(SPLITTINGS[name], nfc=keys.scalar("normalizer.nfc", SPLITTINGS[name].nfc))


def _byte_level(keys: _Keys, tokens: list[str], splitting: Splitting) -> tokenizers.Tokenizer:
    merges = keys.strings("merges", may_be_empty=True)
    _check_long_merges(merges, tokens)
    return byte_level_backend(tokens, [tuple(merge.split(" ")) for merge in merges], splitting)


def _check_long_merges(merges: list[str], tokens: list[str]) -> None:
    """The library checks the others, but panics on one with more bytes than any token."""
    room = len(max(tokens, key=len).encode()) + 1  # with the space between a merge's halves
    short = room // 4  # characters, of four bytes at most
    made = {m.replace(" ", "") for m in merges if len(m) > short and len(m.encode()) > room}
    if made and (missing := made.difference(tokens)):
        raise ModelError(f"the merges do not fit the vocabulary, which lacks {min(missing)!r:.80}")


def _sentencepiece(keys: _Keys, tokens: list[str], types: list[int]) -> tokenizers.Tokenizer:
    scheme = keys.scalar("metaspace.prepend_scheme", "")
    if scheme not in ("", "first", "always", "never"):
        raise ModelError(f"tokenizer.ggml.metaspace.prepend_scheme has no variant {scheme!r:.80}")
    model = sentencepiece_bpe(tokens, keys.numbers("scores", len(tokens), 0).tolist(), types)
    return sentencepiece_backend(model, keys.scalar("add_space_prefix", True), scheme)


def _stripping_ids(metadata: Mapping[str, Any], tokens: list[str]) -> dict[str, set[int]]:
    stored = {side: metadata[key] for side, key in STRIP_KEYS.items() if key in metadata}
    name = str(metadata.get("general.name", "")).lower()
    if not stored and ("phi-3" in name or "phi3" in name):  # as llama.cpp recognises it
        plain = ("<unk>", "<s>", "<|endoftext|>")
        return {"rstrip": {i for i, token in enumerate(tokens) if token not in plain}}
    return {side: set(np.ravel(ids).tolist()) for side, ids in stored.items()}


def _templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    templates = {}
    for key, text in metadata.items():
        if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}."):
            if not isinstance(text, str):
                raise ModelError(f"{key} must be a string, not {type(text).__name__}")
            templates[key[len(TEMPLATE_KEY) + 1 :] or "default"] = text
    return templates
