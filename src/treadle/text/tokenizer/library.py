"""The codec behind every tokenizer that is read from a file: the `tokenizers` library."""

import json
import os
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from treadle.errors import InputError
from treadle.text.checks import library_errors
from treadle.text.detokenizer import (
    BYTE_PIECE,
    SPACE_MARK,
    TokenBytes,
    byte_level_bytes,
    sentencepiece_bytes,
)
from treadle.text.tokenizer.base import Affixes, bytes_by_trial

_RESTORE_BYTES = [
    {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_LONG_TEXT = 2**11  # characters, or a few milliseconds. A longer text is encoded without the GIL
_STRIP_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def steps_of(component: Any) -> list[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer or decoder, as `tokenizer.json` writes them."""

    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        (children,) = (value for key, value in step.items() if key != "type")
        return [leaf for child in children for leaf in flatten(child)]

    return [] if component is None else flatten(json.loads(component.__getstate__()))


def own_affixes(backend: tokenizers.Tokenizer) -> Affixes:
    """What the backend's post-processor adds. This switches its truncation and padding off."""
    backend.no_truncation()
    backend.no_padding()
    return Affixes.between(_encode(backend, "a").ids, _encode(backend, "a", framed=True).ids)


class LibraryCodec:
    """A codec on a `tokenizers` backend, which it never changes again, so threads can share it."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        affixes: Affixes | None = None,
        padding: Collection[int] = (),
    ) -> None:
        """`affixes` default to the backend's own. `padding` holds ids that stand for no text."""
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        # Cached words would outlive the tokenizer, in every thread that encoded them. A model read
        # from JSON has no public switch, and building it a second time would slow the start.
        if resize_cache := getattr(backend.model, "_resize_cache", None):
            resize_cache(0)
        self.backend = backend
        self.added = backend.get_added_tokens_decoder()
        self.controls = {token.content: i for i, token in self.added.items() if token.special}
        self.size = max(backend.get_vocab_size(False), max(self.added, default=-1) + 1)
        if backend.id_to_token(self.size) or not backend.id_to_token(self.size - 1):
            self.size = max(backend.get_vocab().values()) + 1  # the ids have gaps
        self.affixes = affixes or own_affixes(backend)

        steps = steps_of(backend.decoder)
        self.strips_space = steps == [*_RESTORE_BYTES, _STRIP_SPACE]
        self.exact_bytes: TokenBytes | None = None
        self._padding = frozenset(padding)
        if [step["type"] for step in steps] == ["ByteLevel"]:
            self.exact_bytes = TokenBytes(backend.id_to_token, byte_level_bytes)
            self.exact_bytes.update(dict.fromkeys(padding, b""))
            self.exact_bytes.update({i: token.content.encode() for i, token in self.added.items()})
        elif self.strips_space or steps == _RESTORE_BYTES:
            self.exact_bytes = TokenBytes(backend.id_to_token, sentencepiece_bytes)
            self.exact_bytes.update(dict.fromkeys(padding, b""))

    def encode(self, text: str) -> list[int]:
        return _ids(self.backend, text)

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        return self._literal.encode(parts)

    def decode(self, token_ids: list[int]) -> str:
        if self.exact_bytes is None:
            with library_errors(InputError, "the tokenizer cannot decode these ids"):
                return str(self.backend.decode(token_ids, skip_special_tokens=False))
        text = b"".join(map(self.exact_bytes.__getitem__, token_ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_space else text

    def token_bytes(self, token_id: int) -> bytes:
        if self.exact_bytes is not None:
            return self.exact_bytes[token_id]
        if token_id in self._padding:
            return b""
        token = self.id_to_token(token_id)
        if BYTE_PIECE.fullmatch(token):
            return sentencepiece_bytes(token)
        return bytes_by_trial(self.decode, self._anchor, token_id)

    def id_to_token(self, token_id: int) -> str:
        return self.backend.id_to_token(token_id) or ""

    def token_to_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    @cached_property
    def _anchor(self) -> list[int]:
        return self.encode("a")

    @cached_property
    def _literal(self) -> "_LiteralEncoder":
        return _LiteralEncoder(self)


class _LiteralEncoder:
    """A twin of the backend, sharing its model, whose control tokens have unguessable spellings.

    Encoding each text apart would lose the rules that look at a text's neighbours: whether it gets
    a leading space, and whether a control token swallows whitespace.
    """

    def __init__(self, codec: LibraryCodec) -> None:
        self._twin = tokenizers.Tokenizer(codec.backend.model)
        self._twin.normalizer = codec.backend.normalizer
        self._twin.pre_tokenizer = codec.backend.pre_tokenizer
        self._controls = {i: spelling for spelling, i in codec.controls.items()}
        secret = os.urandom(16).hex()
        self._aliases = {i: f"<{secret}:{i}>" for i in self._controls}
        tokens = dict(codec.added)
        for i, alias in self._aliases.items():
            lstrip, rstrip = tokens[i].lstrip, tokens[i].rstrip
            tokens[i] = tokenizers.AddedToken(alias, lstrip=lstrip, rstrip=rstrip, normalized=False)
        fillers = [f"<{secret}/{i}>" for i in _ids_to_skip(self._twin, len(tokens))]
        self._twin.add_tokens([*fillers, *tokens.values()])
        self._true_ids = {self._twin.token_to_id(token.content): i for i, token in tokens.items()}
        self._as_words = self._controls.keys() - self._true_ids.keys()

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        text = "".join(part if isinstance(part, str) else self._aliases[part] for part in parts)
        found = _ids(self._twin, text)
        if self._as_words.isdisjoint(found):
            return [self._true_ids.get(i, i) for i in found]
        encoding = _encode(self._twin, text)
        ids = []
        for i, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if i in self._true_ids:
                ids.append(self._true_ids[i])
            elif i in self._controls and self._controls[i] in text[start:end]:
                # The model itself found the control token, as a word of its vocabulary.
                for letter in self._controls[i]:
                    ids += [token.id for token in self._twin.model.tokenize(letter)]
            else:
                ids.append(i)
        return ids


def _ids_to_skip(bare: tokenizers.Tokenizer, count: int) -> range:
    """The ids to fill before adding `count` tokens, as a vocabulary with gaps has some of them."""
    first = free = unseen = bare.get_vocab_size(False)
    while unseen < free + count:
        if bare.id_to_token(unseen) is not None:
            free = unseen + 1
        unseen += 1
    return range(first, free)


def _ids(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    if len(text) <= _LONG_TEXT:
        return list(_encode(backend, text).ids)
    with library_errors(InputError, "the tokenizer cannot encode this text"):
        # Only batches release the GIL. This kind also keeps no offsets or spellings.
        ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids


def _encode(backend: tokenizers.Tokenizer, text: str, framed: bool = False) -> tokenizers.Encoding:
    with library_errors(InputError, "the tokenizer cannot encode this text"):
        return backend.encode(text, add_special_tokens=framed)
