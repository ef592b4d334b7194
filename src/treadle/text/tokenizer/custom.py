"""Wraps a tokenizer object that the caller brings, by the methods that it has."""

import inspect
import operator
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from treadle.errors import InputError
from treadle.text.checks import library_errors, one_line
from treadle.text.detokenizer import BYTE_PIECE, TokenBytes, sentencepiece_bytes
from treadle.text.tokenizer.base import Affixes, Codec, Tokenizer, bytes_by_trial
from treadle.text.tokenizer.folder import templates_by_name
from treadle.text.tokenizer.library import LibraryCodec

_ANY_ID = 2**31 - 1  # the size of a vocabulary whose size nobody tells


def wrap_tokenizer(wrapped: Any, vocab_size: int | None) -> Tokenizer:
    """Makes a Tokenizer of a Transformers or `tokenizers` object, or any with encode and decode."""
    backend = getattr(wrapped, "backend_tokenizer", wrapped)
    codec: Codec
    if isinstance(backend, tokenizers.Tokenizer):
        codec = LibraryCodec(_copy(backend))
    elif all(callable(getattr(wrapped, method, None)) for method in ("encode", "decode")):
        codec = _CustomCodec(wrapped, vocab_size)
    else:
        raise InputError(
            "a tokenizer must be a path, a hub id, or an object with encode and decode methods, "
            f"not {type(wrapped).__name__}"
        )
    roles = getattr(wrapped, "special_tokens_map", {})
    named_tokens = {role: token for role, token in roles.items() if isinstance(token, str)}
    bos_id = _number(wrapped, "bos_token_id", "bos_id")
    eos_id = _number(wrapped, "eos_token_id", "eos_id")
    for role, token_id in (("bos_token", bos_id), ("eos_token", eos_id)):
        if token_id is not None and role not in named_tokens:
            named_tokens[role] = codec.id_to_token(token_id)
    templates = templates_by_name(getattr(wrapped, "chat_template", None))
    return Tokenizer(codec, named_tokens, templates, () if eos_id is None else (eos_id,))


class _CustomCodec:
    """A codec on any object with `encode` and `decode`. It uses Transformers' extras if present."""

    exact_bytes: TokenBytes | None = None
    strips_space = False

    def __init__(self, wrapped: Any, vocab_size: int | None) -> None:
        self._wrapped = wrapped
        self._lock = threading.Lock()  # nothing says that the object is safe for threads
        self._is_transformers = hasattr(wrapped, "added_tokens_decoder")
        self._can_omit_affixes = _accepts(wrapped.encode, "add_special_tokens")
        self._spelled: dict[str, int] = {}  # tokens that `id_to_token` has named
        self.size = _number(wrapped, "__len__", "vocab_size", "n_vocab") or vocab_size or _ANY_ID
        added = getattr(wrapped, "added_tokens_decoder", {})
        named = getattr(wrapped, "all_special_tokens", ())
        self.controls = {t.content: i for i, t in added.items() if t.special or t.content in named}
        self.affixes = Affixes()
        if self._can_omit_affixes:
            self.affixes = Affixes.between(
                self.encode("a"), self._encode("a", add_special_tokens=True)
            )

    def encode(self, text: str) -> list[int]:
        return self._encode(text)

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        options = {"split_special_tokens": True} if self._is_transformers else {}
        ids: list[int] = []
        for part in parts:
            ids += self._encode(part, **options) if isinstance(part, str) else [part]
        return ids

    def decode(self, token_ids: list[int]) -> str:
        options = {"clean_up_tokenization_spaces": False} if self._is_transformers else {}
        text = self._call("decode", list(token_ids), **options)
        if not isinstance(text, str):
            raise InputError(f"the tokenizer's decode gave {type(text).__name__}, not a string")
        return text

    def token_bytes(self, token_id: int) -> bytes:
        try:
            if hasattr(self._wrapped, "decode_single_token_bytes"):  # tiktoken
                return bytes(self._call("decode_single_token_bytes", token_id))
            if data := bytes_by_trial(self.decode, self._anchor, token_id):
                return data
            token = self.id_to_token(token_id)
        except InputError:  # a gap in the ids
            return b""
        return sentencepiece_bytes(token) if BYTE_PIECE.fullmatch(token) else b""

    def id_to_token(self, token_id: int) -> str:
        methods = ("convert_ids_to_tokens", "id_to_token", "id_to_piece")
        method = next((name for name in methods if hasattr(self._wrapped, name)), None)
        token = str(self._call(method, token_id)) if method else self.decode([token_id])
        self._spelled[token] = token_id
        return token

    def token_to_id(self, token: str) -> int | None:
        methods = ("convert_tokens_to_ids", "token_to_id", "piece_to_id")
        method = next((name for name in methods if hasattr(self._wrapped, name)), None)
        ids = [self._call(method, token)] if method else self.encode(token)
        # A token that is not in the vocabulary comes back as several, or as the unknown one.
        if len(ids) == 1 and ids[0] is not None and self.id_to_token(ids[0]) == token:
            return int(ids[0])
        return self._spelled.get(token)

    @cached_property
    def _anchor(self) -> list[int]:
        return self.encode("a")

    def _encode(self, text: str, **options: bool) -> list[int]:
        if self._can_omit_affixes:
            options.setdefault("add_special_tokens", False)
        result = self._call("encode", text, **options)
        try:
            return [operator.index(i) for i in getattr(result, "ids", result)]
        except TypeError as error:
            raise InputError(f"the tokenizer's encode must give integer ids: {error}") from error

    def _call(self, method: str, argument: Any, **options: bool) -> Any:
        try:
            with self._lock:
                return getattr(self._wrapped, method)(argument, **options)
        except Exception as error:
            raise InputError(f"the tokenizer's {method} failed: {one_line(error)}") from error


def _copy(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Copies a backend, since its owner may go on changing it, as Transformers does to truncate."""
    with library_errors(InputError, "the tokenizer cannot be copied"):
        copy: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(backend.to_str())
    if copy.get_vocab_size(False) == 0:
        raise InputError("the tokenizer has an empty vocabulary")
    return copy


def _number(wrapped: Any, *names: str) -> int | None:
    """The first of these attributes or methods that gives a size or an id."""
    for name in names:
        value = getattr(wrapped, name, None)
        value = value() if callable(value) else value
        if isinstance(value, int) and value >= 0:
            return value
    return None


def _accepts(function: Callable[..., Any], keyword: str) -> bool:
    try:
        return keyword in inspect.signature(function).parameters
    except ValueError:  # native functions have no signature
        return False
