"""A tokenizer from a GGUF file's metadata, with the rules that older files leave unsaid."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import tokenizers

from treadle.checkpoints.contents import FAMILY_KEY
from treadle.errors import ModelError
from treadle.text.tokenizer.base import UNMISTAKABLE_END_NAMES, Affixes, Tokenizer
from treadle.text.tokenizer.encoder_vocabularies import (
    unigram_backend,
    wordpiece_backend,
    wordpiece_tokens,
)
from treadle.text.tokenizer.folder import parse_tokenizer_json
from treadle.text.tokenizer.library import LibraryCodec
from treadle.text.tokenizer.ollama_vocabulary import usual_vocabulary
from treadle.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizerRule
from treadle.text.tokenizer.vocabulary import (
    TOKEN_FLAGS,
    SpacedMerges,
    TokenType,
    add_typed_tokens,
    merging_backend,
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
# GGUF has no keys for these, so conversion adds its own: the ids of the tokens with each flag,
# the tokens that templates know by a role, and all of a tokenizer that nothing else can state.
FLAG_KEYS = {flag: f"tokenizer.treadle.{flag}_token_ids" for flag in TOKEN_FLAGS}
NAMED_KEY = "tokenizer.treadle.named"
JSON_KEY = "tokenizer.treadle.json"
# This ends the kind of tokenizer in a file that llama.cpp would get wrong. It refuses a kind that
# it does not know, and quotes it.
KIND_KEY, TREADLE_ONLY = "tokenizer.ggml.model", ", for Treadle only"
PRE_KEY = "tokenizer.ggml.pre"
_MASK_STRIPPERS = ("jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert")  # by `pre`
# The kinds of encoders' vocabularies, with the ids that a file need not state.
_ENCODER_IDS = {
    "bert": {"unk_token": 100, "bos_token": 101, "sep_token": 102},
    "t5": {"eos_token": 1, "unk_token": 2},
}
_INFILL_KEYS = ("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")  # new and old
_PHI4_RULES = ("dbrx", "gpt-4o")


# A vocabulary is known by its learned tokens. Control tokens lie before or after those, and
# fine-tunes rename and add to them.
_FIRST_COMPARED = 1000
_KNOWN = {  # the id after the last compared, and the tokens' digest: the `pre` name
    (50_256, "e89094fabb3b248c"): "gpt-2",  # GPT-2
    (50_254, "20061951ac986d3a"): "olmo",  # GPT-NeoX, Pythia, MPT
    (128_000, "73372d54e42f72ce"): "llama-bpe",  # Llama 3
    (151_643, "020d5575ee888ff0"): "qwen2",  # Qwen2
    (65_023, "a1e4dfde01b35ccf"): "falcon",  # Falcon
    (49_152, "49418efaaa268b6c"): "starcoder",  # StarCoder2
    (49_152, "9e9248a76c1fa57e"): "refact",  # Refact
    (32_000, "2e211f67fbb1c2c4"): "deepseek-coder",  # DeepSeek-Coder
    (100_000, "7922ec67454fc000"): "deepseek-llm",  # DeepSeek-LLM
    (255_000, "9dfed546e24cf286"): "command-r",  # Command R
    (49_152, "74a193512dfb9a03"): "smollm",  # SmolLM2
}
_PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")
_PHI4_MINI_STRIPPING = re.compile(r"<\|(assistant|end|user|system|tag|/?tool(_call|_response)?)\|>")
_MATCHED_WHOLE = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    """Builds the tokenizer that a file's `tokenizer.*` keys describe."""
    metadata = usual_vocabulary(metadata)
    keys = _TokenizerKeys(metadata)
    kind, rule = _kind_and_rule(metadata)
    tokens = keys.strings("tokens")
    named_ids = {"unk_token": 0, "bos_token": 1, "eos_token": 2} if kind == "llama" else {}
    named_ids |= _ENCODER_IDS.get(kind, {})
    named_ids = {role: i for role, i in named_ids.items() if i < len(tokens)}
    for role, key in ROLE_KEYS.items():
        if (token_id := keys.token_id(key, len(tokens))) is not None:
            named_ids[role] = token_id
    end_ids = [keys.token_id(key, len(tokens)) for key in ("eot_token_id", "eom_token_id")]
    kinds = _token_types(keys, tokens, named_ids.get("unk_token"))
    types: list[int] = kinds.tolist()

    if kind == "bert":
        tokens = wordpiece_tokens(tokens, types)
    if JSON_KEY in metadata:
        backend = parse_tokenizer_json(str(metadata[JSON_KEY]), JSON_KEY)
    else:
        if rule:
            backend = _merging(keys, tokens, kinds, rule)
        elif kind == "bert":
            backend = _wordpiece(keys, tokens, named_ids.get("unk_token"))
        else:
            backend = (_unigram if kind == "t5" else _sentencepiece)(keys, tokens, types)
        add_typed_tokens(backend, tokens, types, **flagged_ids(metadata))
    adds_bos = rule is None or rule.adds_bos

    def affix(role: str, default: bool) -> tuple[int, ...]:
        wanted = keys.scalar(f"add_{role}", default)
        return (named_ids[role],) if wanted and role in named_ids else ()

    affixes = Affixes(affix("bos_token", adds_bos), affix("eos_token", kind == "t5"))
    if kind == "bert":  # its texts always lie between these two
        first, last = ([named_ids[r]] if r in named_ids else [] for r in ("bos_token", "sep_token"))
        affixes = Affixes(tuple(first), tuple(last))
    padding = np.flatnonzero(kinds == TokenType.UNUSED).tolist()
    return Tokenizer(
        LibraryCodec(backend, affixes, padding),
        {role: tokens[i] for role, i in named_ids.items()} | _texts(metadata, NAMED_KEY),
        _texts(metadata, TEMPLATE_KEY),
        [i for i in end_ids if i is not None],
        _infill_ids(keys, tokens),
    )


def check_supported(metadata: Mapping[str, Any]) -> None:
    """Refuses a kind of tokenizer or a splitting rule that is not supported. Nothing is built."""
    _kind_and_rule(usual_vocabulary(metadata))


def _kind_and_rule(metadata: Mapping[str, Any]) -> tuple[str, PreTokenizerRule | None]:
    keys = _TokenizerKeys(metadata)
    kind = keys.scalar("model", "").removesuffix(TREADLE_ONLY)
    if kind not in ("gpt2", "gemma4", "whitespace", "llama", *_ENCODER_IDS):
        found = f"has a tokenizer of the kind {kind!r:.80}" if kind else "holds no tokenizer"
        raise ModelError(
            f"the file {found}; Treadle reads 'gpt2', 'gemma4' and 'whitespace' (BPE), "
            "'llama' (SentencePiece), 'bert' (WordPiece) and 't5' (Unigram), "
            "or takes another through tokenizer="
        )
    has_rule = kind != "llama" and kind not in _ENCODER_IDS
    return kind, _pre_tokenizer_rule(keys, pre_tokenizer_name(metadata)) if has_rule else None


class _TokenizerKeys:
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


def _infill_ids(keys: _TokenizerKeys, tokens: list[str]) -> list[int]:
    """Old converters gave a code model's ids to its whole family, which may not have the tokens."""
    for names in _INFILL_KEYS:
        ids = [keys.get(f"{name}_token_id") for name in names]
        if all(type(i) is int and 0 <= i < len(tokens) and "unused" not in tokens[i] for i in ids):
            return ids
    return []


def _token_types(keys: _TokenizerKeys, tokens: list[str], unknown_id: int | None) -> np.ndarray:
    """The file's types, corrected where older converters got them wrong."""
    types = keys.numbers("token_type", len(tokens), TokenType.NORMAL).copy()
    for i in np.flatnonzero(types != TokenType.NORMAL).tolist():
        if tokens[i] == padding_token(i):
            types[i] = TokenType.UNUSED
    for name in UNMISTAKABLE_END_NAMES.intersection(tokens):
        types[tokens.index(name)] = TokenType.CONTROL
    if unknown_id is not None and types[unknown_id] == TokenType.CONTROL:
        types[unknown_id] = TokenType.UNKNOWN
    return types


def pre_tokenizer_name(metadata: Mapping[str, Any]) -> str:
    """The `pre` name of a BPE vocabulary.

    Older converters wrote none, and some write "default" for "unknown".
    """
    keys = _TokenizerKeys(metadata)
    if keys.scalar("model", "").startswith("gemma4"):
        return "gemma4"
    name = keys.scalar("pre", "") or "default"
    if name != "default" or FAMILY_KEY in metadata:  # in our own files it names a rule
        return name
    if found := _recognise(keys.strings("tokens")):
        return found
    if not keys.strings("merges", may_be_empty=True):
        return name  # every rule gives the same tokens
    raise ModelError(
        f"the file does not say how its tokenizer splits text ({PRE_KEY} is missing or 'default'), "
        "its vocabulary is none that Treadle knows, and a guess would give wrong tokens; "
        "pass the model's tokenizer.json through tokenizer= (--tokenizer), "
        "or convert the original model again"
    )


def _pre_tokenizer_rule(keys: _TokenizerKeys, name: str) -> PreTokenizerRule:
    if name not in PRE_TOKENIZERS:
        raise ModelError(
            f"the tokenizer's splitting rule {name!r:.80} ({PRE_KEY}) is not supported; "
            "pass the model's tokenizer.json through tokenizer="
        )
    rule = PRE_TOKENIZERS[name]
    if rule.drops_spaces and keys.scalar("normalizer.lowercase", False):
        rule = replace(rule, cleaning=lambda: [tokenizers.normalizers.Lowercase()])
    return replace(rule, nfc=keys.scalar("normalizer.nfc", rule.nfc))


def _merging(
    keys: _TokenizerKeys, tokens: list[str], types: np.ndarray, rule: PreTokenizerRule
) -> tokenizers.Tokenizer:
    merges = keys.strings("merges", may_be_empty=True)
    _check_long_merges(merges, tokens)
    unknown = next((tokens[i] for i in np.flatnonzero(types == TokenType.UNKNOWN)), None)
    marks_start = keys.scalar("metaspace.prepend_scheme", "") == "first"
    return merging_backend(tokens, SpacedMerges(merges), rule, unknown, marks_start)


def _check_long_merges(merges: list[str], tokens: list[str]) -> None:
    """Refuses a merge with more bytes than any token, on which the library would panic."""
    room = len(max(tokens, key=len).encode()) + 1  # with the space between a merge's halves
    short = room // 4  # characters, of four bytes at most
    long = np.flatnonzero(np.fromiter(map(len, merges), np.int64, len(merges)) > short).tolist()
    made = {merges[i].replace(" ", "") for i in long if len(merges[i].encode()) > room}
    if made and (missing := made.difference(tokens)):
        raise ModelError(f"the merges do not fit the vocabulary, which lacks {min(missing)!r:.80}")


def _sentencepiece(
    keys: _TokenizerKeys, tokens: list[str], types: list[int]
) -> tokenizers.Tokenizer:
    scheme = keys.scalar("metaspace.prepend_scheme", "")
    if scheme not in ("", "first", "always", "never"):
        raise ModelError(f"tokenizer.ggml.metaspace.prepend_scheme has no variant {scheme!r:.80}")
    model = sentencepiece_bpe(tokens, keys.numbers("scores", len(tokens), 0).tolist(), types)
    return sentencepiece_backend(model, keys.scalar("add_space_prefix", True), scheme)


def _wordpiece(
    keys: _TokenizerKeys, tokens: list[str], unknown_id: int | None
) -> tokenizers.Tokenizer:
    lowercase = keys.scalar("normalizer.lowercase", True)
    strip_accents = keys.scalar("normalizer.strip_accents", lowercase)
    return wordpiece_backend(tokens, unknown_id, lowercase, strip_accents)


def _unigram(keys: _TokenizerKeys, tokens: list[str], types: list[int]) -> tokenizers.Tokenizer:
    scores = keys.numbers("scores", len(tokens), 0).tolist()
    spaces = keys.scalar("add_space_prefix", True), keys.scalar("remove_extra_whitespaces", False)
    return unigram_backend(tokens, scores, types, keys.get("precompiled_charsmap"), *spaces)


def flagged_ids(metadata: Mapping[str, Any]) -> dict[str, set[int]]:
    """The ids with each flag, as the file lists them or as its vocabulary is known to have them."""
    keys = _TokenizerKeys(metadata)
    stored = {flag: metadata[key] for flag, key in FLAG_KEYS.items() if key in metadata}
    if stored:
        return {flag: set(np.ravel(ids).tolist()) for flag, ids in stored.items()}
    tokens = keys.strings("tokens")
    if keys.scalar("pre", "") in _MASK_STRIPPERS and "<mask>" in tokens:
        return {"lstrip": {tokens.index("<mask>")}}
    if FAMILY_KEY in metadata:  # ours list the ids, except early copies of llama.cpp's files
        strips = is_named_phi3(str(metadata.get("general.name")))
    elif keys.scalar("pre", "") in _PHI4_RULES:
        return _phi4_flags(tokens, _token_types(keys, tokens, None).tolist())
    else:
        strips = keys.scalar("model", "") == "llama" and _is_phi3(metadata, tokens)
    if not strips:
        return {}
    return {"rstrip": phi3_stripping(tokens, _token_types(keys, tokens, None).tolist())}


def _texts(metadata: Mapping[str, Any], prefix: str) -> dict[str, str]:
    """The keys that are `prefix` or lie under it, by the rest of their names."""
    texts = {}
    for key, text in metadata.items():
        if key == prefix or key.startswith(f"{prefix}."):
            if not isinstance(text, str):
                raise ModelError(f"{key} must be a string, not {type(text).__name__}")
            texts[key[len(prefix) + 1 :] or "default"] = text
    return texts


def _recognise(tokens: Sequence[str]) -> str | None:
    """The `pre` name of a published byte-level vocabulary, found by a hash of its tokens."""
    for (end, digest), name in _KNOWN.items():
        if end <= len(tokens):
            learned = "\n".join(tokens[_FIRST_COMPARED:end]).encode()
            if hashlib.sha256(learned).hexdigest().startswith(digest):
                return name
    return None


def _is_phi3(metadata: Mapping[str, Any], tokens: Sequence[str]) -> bool:
    """Whether a SentencePiece vocabulary is Phi-3's, which also comes as a Llama, or renamed."""
    return {"<|endoftext|>", "<|end|>"}.issubset(tokens) and (
        str(metadata.get("general.architecture")) in ("phi3", "phimoe")
        or any(token.startswith("<|placeholder") for token in tokens)
        or is_named_phi3(str(metadata.get("general.name")))
    )


def is_named_phi3(name: str) -> bool:
    """Whether a model's name says Phi-3, which is all that llama.cpp goes by."""
    return "phi-3" in name.lower() or "phi3" in name.lower()


def phi3_stripping(tokens: Sequence[str], types: Iterable[int]) -> set[int]:
    """The ids that swallow the whitespace after them in Phi-3."""
    added = (i for i, kind in enumerate(types) if kind in _MATCHED_WHOLE)
    return {i for i in added if tokens[i] not in (*_PHI3_PLAIN, padding_token(i))}


def _phi4_flags(tokens: Sequence[str], types: Iterable[int]) -> dict[str, set[int]]:
    """The ids that swallow whitespace in Phi-4 and Phi-4-mini, by side. No other has any."""
    added = {tokens[i]: i for i, kind in enumerate(types) if kind in _MATCHED_WHOLE}
    if {"<|im_sep|>", "<|dummy_0|>"} <= added.keys():
        ids = {i for token, i in added.items() if token.startswith("<|")}
        return {"lstrip": ids, "rstrip": ids}
    if {"<|endofprompt|>", "<|/tool|>", "<|tag|>"} <= added.keys():
        return {"rstrip": {i for t, i in added.items() if _PHI4_MINI_STRIPPING.fullmatch(t)}}
    return {}
