"""Sees that llama.cpp either runs a converted file as its source runs, or refuses to load it."""

from collections.abc import Mapping
from typing import Any

from treadle.architectures.loading import Checkpoint
from treadle.conversion.metadata import unstated_ends
from treadle.text.detokenizer import SPACE_MARK
from treadle.text.tokenizer.gguf import (
    JSON_KEY,
    KIND_KEY,
    NAMED_KEY,
    PRE_KEY,
    TEMPLATE_KEY,
    TREADLE_ONLY,
    flagged_ids,
    is_named_phi3,
)
from treadle.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from treadle.text.tokenizer.vocabulary import TokenType, merges_by_score

_OPTION = "allow_differences=True (--allow-differences)"
_SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"


def make_portable(
    keys: dict[str, Any], checkpoint: Checkpoint, own_tokenizer: bool
) -> tuple[dict[str, Any], str]:
    """The keys to write, and a notice for the user if they make llama.cpp refuse the file.

    Without `own_tokenizer`, the tokenizer is copied from a file that llama.cpp reads alike.
    """
    if KIND_KEY not in keys:
        return keys, ""  # llama.cpp loads no such file
    config, marked = checkpoint.config, {**keys, KIND_KEY: keys[KIND_KEY] + TREADLE_ONLY}
    if checkpoint.family.registration:  # llama.cpp may have another model of that name
        return marked, ""
    departures = [name for name, is_ignored in config.llama_cpp_ignores().items() if is_ignored]
    adapted = keys
    if unstated_ends(config.eos_token_ids, keys):
        departures.append("end tokens beyond the third")
    if own_tokenizer and "tokenizer.ggml.tokens" in keys:
        departures += _tokenizer_departures(keys)
        if departures == ["rule for leading spaces"] and (merging := _as_merges(keys)):
            departures, adapted = [], merging
    # A shorter `context_length` would be no cure: llama.cpp's library runs past it when asked to.
    window = min(filter(None, config.windows), default=config.trained_context)
    remedy = f"{_OPTION} writes one that it loads and runs differently"
    if window < config.trained_context and not config.llama_cpp_slides:
        if not departures:
            remedy = f"context={window} (--context) writes one that it runs rightly, and {remedy}"
        departures.append(f"sliding window of {window:,} tokens")
    if not departures:
        return adapted, ""
    return (
        marked,
        f"llama.cpp ignores this model's {' and '.join(departures)}, so the file is for Treadle "
        f"only, and llama.cpp will refuse it; {remedy}",
    )


def _tokenizer_departures(keys: Mapping[str, Any]) -> list[str]:
    """What llama.cpp would silently get wrong in the tokenizer, whatever keys the file had."""
    flagged, tokens = flagged_ids(keys), keys["tokenizer.ggml.tokens"]
    templates = "".join(str(text) for key, text in keys.items() if key.startswith(TEMPLATE_KEY))
    roles = [key.removeprefix(f"{NAMED_KEY}.") for key in keys if key.startswith(NAMED_KEY)]
    strips_right = flagged.get("rstrip") and not is_named_phi3(str(keys.get("general.name")))
    found: dict[str, object] = {
        "tokens that swallow whitespace": flagged.get("lstrip") or strips_right,
        "tokens that match only whole words": flagged.get("single_word"),
        "template's named tokens": any(role in templates for role in roles),
        "tokenizer's own rules": JSON_KEY in keys,
    }
    if keys[KIND_KEY] == "llama":
        # The space that goes before a text is also put before a normalised token's spelling.
        prepends = keys.get("tokenizer.ggml.add_space_prefix", True)
        normalized = flagged.get("normalized", ())
        spellings = "".join(token for i, token in enumerate(tokens) if i in normalized)
        found["rule for leading spaces"] = prepends and _SCHEME_KEY in keys
        found["tokens that are matched after normalising"] = spellings and (
            (prepends and _SCHEME_KEY not in keys) or " " in spellings or SPACE_MARK in spellings
        )
    elif keys[KIND_KEY] == "t5":
        # It splits words only at spaces, and leaves other whitespace to the character map.
        found["rule for tabs and line breaks"] = (
            keys.get("tokenizer.ggml.remove_extra_whitespaces")
            and "tokenizer.ggml.precompiled_charsmap" not in keys
        )
    elif rule := PRE_TOKENIZERS.get(keys.get(PRE_KEY, "")):
        found["NFC normaliser"] = keys.get("tokenizer.ggml.normalizer.nfc", rule.nfc)
        found["rule for splitting words"] = rule.approximated
    return [setting for setting, is_ignored in found.items() if is_ignored]


def _as_merges(keys: Mapping[str, Any]) -> dict[str, Any] | None:
    """A SentencePiece vocabulary as BPE, for which llama.cpp can put a space before the text alone.

    Its BPE cuts text at line breaks, and so cannot stand in where a piece spans one.
    """
    names = ("tokens", "scores", "token_type")
    entries = zip(*(keys.get(f"tokenizer.ggml.{name}", ()) for name in names), strict=False)
    pieces = {token: float(score) for token, score, kind in entries if kind == TokenType.NORMAL}
    if keys[_SCHEME_KEY] != "first" or any(len(p) > 1 and ("\n" in p or " " in p) for p in pieces):
        return None
    merging = {KIND_KEY: "gpt2", PRE_KEY: "domyn-small", "tokenizer.ggml.add_space_prefix": False}
    merges = [" ".join(merge) for merge in merges_by_score(pieces)]
    return {**keys, **merging, "tokenizer.ggml.merges": merges} if merges else None
