"""What the clients of vLLM's and llama.cpp's servers send, in our terms."""

import math
from typing import Any, Literal

from pydantic import Field

from treadle.server.bodies import Many, Part
from treadle.server.errors import ApiError, unsupported
from treadle.server.json_text import parse_json

_NO_SAMPLER = "there is no such sampler"
_AS_IS = "the answer has only its protocol's fields"
# Why we cannot honour each, and then the values that ask for nothing.
REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), (_NO_SAMPLER, 1)),
    **dict.fromkeys(
        ("mirostat", "mirostat_mode", "dry_multiplier", "dynatemp_range", "top_a"), (_NO_SAMPLER, 0)
    ),
    "xtc_probability": (_NO_SAMPLER, 0),
    "top_n_sigma": (_NO_SAMPLER, -1, 0),
    "adaptive_target": (_NO_SAMPLER, -1),
    "min_keep": ("a filter keeps at least one token", 0, 1),
    "samplers": ("the order of the filters is fixed",),
    "penalize_nl": ("penalties treat all tokens alike", True),
    **dict.fromkeys(("use_beam_search", "early_stopping"), ("there is no beam search", False)),
    "length_penalty": ("there is no beam search", 1),
    "bad_words": ("ban tokens with logit_bias", []),
    "allowed_token_ids": ("use guided_choice, or logit_bias",),
    "logits_processors": ("the server runs no code of a client's", []),
    "include_stop_str_in_output": ("a reply ends before its stop string", False),
    "truncate_prompt_tokens": ("the server never cuts a prompt",),
    "priority": ("requests share the engine evenly", 0),
    "lora": ("there are no adapters", []),
    "n_indent": ("use stop", 0),
    "t_max_predict_ms": ("use max_tokens, or close the connection", 0, -1),
    "grammar_lazy": ("a grammar holds from the first token", False),
    "grammar_triggers": ("a grammar holds from the first token", []),
    "preserved_tokens": ("use skip_special_tokens", []),
    "guided_whitespace_pattern": ("use guided_grammar",),
    "watermarking": ("there is none", False),
    "prompt_logprobs": ("use echo and logprobs, in /v1/completions",),
    "response_fields": (_AS_IS, []),
    **dict.fromkeys(
        (
            "post_sampling_probs",
            "return_progress",
            "return_prompt_text",
            "return_token_ids",
            "return_token_offsets",
            "return_tokens",
            "return_tokens_as_token_ids",
            "timings_per_token",
            "verbose",
        ),
        (_AS_IS, False),
    ),
    **dict.fromkeys(
        ("kv_transfer_params", "media_io_kwargs", "mm_processor_kwargs", "vllm_xargs"),
        ("it sets a part of vLLM", {}),
    ),
}
NOTES = frozenset(
    {
        # They tune a sampler that must be off.
        *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        # They say how to cut a prompt, which is never done.
        *("n_keep", "n_discard", "truncation_side"),
        # They say how to compute the same reply.
        *("id_slot", "cache_prompt", "n_cache_reuse", "backend_sampling", "request_id"),
        *("guided_decoding_backend", "session_id", "sse_ping_interval", "stream_interval"),
        "spaces_between_special_tokens",  # for Transformers' slow tokenizers alone
    }
)


class StructuredOutputs(Part, extra="forbid"):
    """vLLM's."""

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None
    json_object: bool = False
    disable_fallback: bool = False
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False


class Constrained(Part):
    """The ways to ask for a `response_format` that are not OpenAI's."""

    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None

    def reply_format(self, own: dict[str, Any] | None) -> dict[str, Any] | None:
        """`own` is the protocol's. A request may have only one."""
        if self.model_fields_set.isdisjoint(_FORMAT_FIELDS):
            return own
        inner = self.structured_outputs or StructuredOutputs()
        given = [
            ("guided_json", _schema, self.guided_json),
            ("json_schema", _schema, self.json_schema),
            ("structured_outputs.json", _schema, inner.json_schema),
            ("guided_regex", _regex, self.guided_regex),
            ("structured_outputs.regex", _regex, inner.regex),
            ("guided_choice", _choice, self.guided_choice),
            ("structured_outputs.choice", _choice, inner.choice),
            ("grammar", _grammar, self.grammar or None),
            ("guided_grammar", _grammar, self.guided_grammar or None),
            ("structured_outputs.grammar", _grammar, inner.grammar),
        ]
        formats = {name: make(value) for name, make, value in given if value is not None}
        if inner.json_object:
            formats["structured_outputs.json_object"] = {"type": "json_object"}
        if not formats:
            return own
        names = [*formats, *(["response_format"] if own and own.get("type") != "text" else [])]
        if len(names) > 1:
            raise ApiError(f"{' and '.join(names)} each give a format: send one", param=names[0])
        return formats[names[0]]


_FORMAT_FIELDS = frozenset(Constrained.model_fields)


def schema_format(schema: object) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def _schema(given: Any) -> dict[str, Any]:
    return schema_format(parse_json(given, "the schema") if isinstance(given, str) else given)


def _regex(given: Any) -> dict[str, Any]:
    return {"type": "regex", "pattern": given}


def _choice(given: Any) -> dict[str, Any]:
    return {"type": "choice", "choices": given}


def _grammar(given: Any) -> dict[str, Any]:
    return {"type": "grammar", "grammar": given}


def read_logit_bias(given: object) -> dict[str | int, float]:
    """llama.cpp also takes pairs, and false for a ban. The engine checks the ids and the range."""
    pairs: Any = given.items() if isinstance(given, dict) else given
    wrong = ValueError("it must map token ids to numbers, or to false for a ban")
    if not isinstance(given, dict | list):
        raise wrong
    biases = {}
    for pair in pairs:
        match pair:
            case (str() | int() as token, int() | float() as bias) if bias is not True:
                biases[token] = -math.inf if bias is False else bias
            case _:
                raise wrong
    return biases


def penalties(last_n: int, options: dict[str, Any]) -> dict[str, Any]:
    """The options that `repeat_last_n` changes. Ours look at all the tokens, which is its -1."""
    neutral = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    if last_n > 0 and any(options.get(name, off) != off for name, off in neutral.items()):
        raise unsupported("repeat_last_n", "penalties look at all the tokens, as with -1")
    return neutral if last_n == 0 else {}
