"""Sees that llama.cpp either runs a converted file as its source runs, or refuses to load it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.checkpoints.families import is_built_in
from treadle.config import ModelConfig
from treadle.conversion.departures import SCHEME_KEY, model_departures, tokenizer_departures
from treadle.conversion.metadata import unstated_ends
from treadle.text.tokenizing.gguf_import import KIND_KEY, PRE_KEY, TREADLE_ONLY
from treadle.text.tokenizing.vocabulary import TokenType, merges_by_score

_OPTION = "allow_differences=True (--allow-differences)"


class Portable(NamedTuple):
    keys: dict[str, Any]
    notice: str = ""  # for the user, if llama.cpp will refuse the file


def make_portable(keys: dict[str, Any], config: ModelConfig, own_tokenizer: bool) -> Portable:
    """Without `own_tokenizer`, that is copied from a file which llama.cpp read in the same way."""
    if KIND_KEY not in keys or not is_built_in(config.architecture):
        return Portable(keys)  # llama.cpp loads no such file
    departures, adapted = model_departures(config), dict(keys)
    if unstated_ends(config.eos_token_ids, keys):
        departures.append("end tokens beyond the third")
    if own_tokenizer and "tokenizer.ggml.tokens" in keys:
        departures += tokenizer_departures(keys)
        if departures == ["rule for leading spaces"] and (merging := _as_merges(keys)):
            departures, adapted = [], merging
    # A shorter `context_length` would be no cure: llama.cpp's library runs past it when asked to.
    window = min(filter(None, config.windows), default=config.trained_context)
    remedy = f"{_OPTION} writes one that it loads and runs differently"
    if window < config.trained_context:
        if not departures:
            remedy = f"context={window} (--context) writes one that it runs rightly, and {remedy}"
        departures.append(f"sliding window of {window:,} tokens")
    if not departures:
        return Portable(adapted)
    return Portable(
        {**keys, KIND_KEY: keys[KIND_KEY] + TREADLE_ONLY},
        f"llama.cpp ignores this model's {' and '.join(departures)}, so the file is for Treadle "
        f"only, and llama.cpp will refuse it; {remedy}",
    )


def _as_merges(keys: Mapping[str, Any]) -> dict[str, Any] | None:
    """A SentencePiece vocabulary as BPE, for which llama.cpp can put a space before the text alone.

    Its BPE cuts text at line breaks, and so cannot stand in where a piece spans one.
    """
    names = ("tokens", "scores", "token_type")
    entries = zip(*(keys.get(f"tokenizer.ggml.{name}", ()) for name in names), strict=False)
    pieces = {token: float(score) for token, score, kind in entries if kind == TokenType.NORMAL}
    if keys[SCHEME_KEY] != "first" or any(len(p) > 1 and ("\n" in p or " " in p) for p in pieces):
        return None
    merging = {KIND_KEY: "gpt2", PRE_KEY: "domyn-small", "tokenizer.ggml.add_space_prefix": False}
    merges = [" ".join(merge) for merge in merges_by_score(pieces)]
    return {**keys, **merging, "tokenizer.ggml.merges": merges} if merges else None
