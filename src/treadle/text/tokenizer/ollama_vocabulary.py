"""A vocabulary as Ollama's converter writes it, with what only Ollama's engine knows put in."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.contents import FAMILY_KEY
from treadle.checkpoints.ollama_gguf import is_converted
from treadle.text.detokenizer import SPACE_MARK
from treadle.text.tokenizer.vocabulary import TokenType

_PREFIX = "tokenizer.ggml."
# That engine has each model's splitting rule in its code. Control tokens tell which it is.
_RULES = {
    "gpt-4o": ("<|constrain|>", "<|channel|>", "<|return|>"),
    "tekken": ("[INST]", "[/INST]", "[AVAILABLE_TOOLS]"),
    "dbrx": ("|||PHONE_NUMBER|||", "<|endofprompt|>"),
    "lfm2": ("<|startoftext|>", "<|tool_list_start|>", "<|tool_call_start|>"),
}
_QWEN2_END = 151_643  # the id of <|endoftext|>, which Qwen3.5's own vocabulary has elsewhere


def usual_vocabulary(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """A file's keys, with the vocabulary's as llama.cpp's converter would have written them."""
    keys = {key.removeprefix(_PREFIX): metadata[key] for key in metadata if key.startswith(_PREFIX)}
    if FAMILY_KEY in metadata or not isinstance(tokens := keys.get("tokens"), list):
        return metadata
    changes = _corrections(keys, tokens, is_converted(metadata))
    if isinstance(characters := keys.get("precompiled_charsmap"), list):
        with suppress(ValueError):  # a list is refused later
            decoded = base64.b64decode("".join(characters))
            changes["precompiled_charsmap"] = np.frombuffer(decoded, np.uint8)
    types, scores = (np.array(keys.get(key, ())) for key in ("token_type", "scores"))
    are_numbers = types.dtype.kind in "iu" and scores.dtype.kind == "f"
    if is_converted(metadata) and are_numbers and types.shape == scores.shape == (len(tokens),):
        is_sentencepiece = str((keys | changes).get("model")) == "llama"
        changes["token_type"] = _types(tokens, types, scores, is_sentencepiece)
    return {**metadata, **{_PREFIX + key: value for key, value in changes.items()}}


def _corrections(keys: Mapping[str, Any], tokens: list[str], converted: bool) -> dict[str, Any]:
    """The keys that the converter leaves out or gets wrong, for this kind of vocabulary."""
    kind, rule = str(keys.get("model")), str(keys.get("pre", "default"))
    if (kind, rule) == ("gpt2", "default"):
        present = set(tokens)
        return {"pre": next((n for n, own in _RULES.items() if present.issuperset(own)), rule)}
    has_qwen2_tokens = tokens[_QWEN2_END : _QWEN2_END + 1] == ["<|endoftext|>"]
    if converted and rule == "qwen35" and has_qwen2_tokens:
        return {"pre": "qwen2"}  # the converter gives Qwen3-Next its successor's rule
    if (kind, rule) == ("llama", "gemma4"):  # it has merges, and its scores are only ids
        return {"model": rule, "add_bos_token": True}
    if kind == "llama" and "add_space_prefix" not in keys and "<start_of_turn>" in tokens[:256]:
        return {"add_space_prefix": False}
    if kind == "bert" and "cls_token_id" in keys and "bos_token_id" not in keys:
        return {"bos_token_id": keys["cls_token_id"]}
    return {}


def _types(
    tokens: list[str], types: NDArray[Any], scores: NDArray[Any], is_sentencepiece: bool
) -> NDArray[Any]:
    """The converter types padding as user-defined, and SentencePiece's user-defined as normal."""
    padding = np.flatnonzero((types == TokenType.USER_DEFINED) & (scores == -1)).tolist()
    types[[i for i in padding if re.fullmatch(r"\[PAD[0-9]+\]", tokens[i])]] = TokenType.UNUSED
    if is_sentencepiece and np.any(scores < 0):
        # Learned pieces score from -0.0 down. A run of space marks is found by merging.
        unscored = np.flatnonzero((types == TokenType.NORMAL) & (scores == 0) & ~np.signbit(scores))
        types[[i for i in unscored.tolist() if SPACE_MARK not in tokens[i]]] = (
            TokenType.USER_DEFINED
        )
    return types
