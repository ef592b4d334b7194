"""Knows published vocabularies by their tokens, for GGUF files that leave their rules unsaid."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treadle.text.tokenizing.vocabulary import TokenType, padding_token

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


def recognise(tokens: Sequence[str]) -> str | None:
    """The `pre` name of a byte-level vocabulary."""
    for (end, digest), name in _KNOWN.items():
        if end <= len(tokens):
            learned = "\n".join(tokens[_FIRST_COMPARED:end]).encode()
            if hashlib.sha256(learned).hexdigest().startswith(digest):
                return name
    return None


def is_phi3(metadata: Mapping[str, Any], tokens: Sequence[str]) -> bool:
    """Of a SentencePiece vocabulary. Phi-3 also comes as a Llama, and with tokens renamed."""
    return {"<|endoftext|>", "<|end|>"}.issubset(tokens) and (
        str(metadata.get("general.architecture")) in ("phi3", "phimoe")
        or any(token.startswith("<|placeholder") for token in tokens)
        or is_named_phi3(str(metadata.get("general.name")))
    )


def is_named_phi3(name: str) -> bool:
    """This is all that llama.cpp goes by."""
    return "phi-3" in name.lower() or "phi3" in name.lower()


def phi3_stripping(tokens: Sequence[str], types: Iterable[int]) -> set[int]:
    """The ids that swallow the whitespace after them in Phi-3."""
    added = (i for i, kind in enumerate(types) if kind in _MATCHED_WHOLE)
    return {i for i in added if tokens[i] not in (*_PHI3_PLAIN, padding_token(i))}


def phi4_flags(tokens: Sequence[str], types: Iterable[int]) -> dict[str, set[int]]:
    """The ids that swallow whitespace in Phi-4 and Phi-4-mini, by side. No other has any."""
    added = {tokens[i]: i for i, kind in enumerate(types) if kind in _MATCHED_WHOLE}
    if {"<|im_sep|>", "<|dummy_0|>"} <= added.keys():
        ids = {i for token, i in added.items() if token.startswith("<|")}
        return {"lstrip": ids, "rstrip": ids}
    if {"<|endofprompt|>", "<|/tool|>", "<|tag|>"} <= added.keys():
        return {"rstrip": {i for t, i in added.items() if _PHI4_MINI_STRIPPING.fullmatch(t)}}
    return {}
