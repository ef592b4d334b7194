"""The generation parameters that every protocol takes, with vLLM's and llama.cpp's spellings."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, create_model

from treadle.options import declared
from treadle.options.generation import GenerationOptions
from treadle.server.api_error import ApiError
from treadle.server.json_text import parse_json
from treadle.server.settings import MAX_SAMPLES, MAX_STOP_LENGTH, MAX_STOP_STRINGS, MAX_TOP_LOGPROBS
from treadle.server.validation import BoundedList, ProtocolModel, RequestBody

_ONLY_THE_BEST = 1e-9  # for a top_p of 0, which the protocols allow
BEYOND_ANY_CONTEXT = 2**31 - 1
_NO_SAMPLER = "there is no such sampler"
_AS_IS = "the answer has only its protocol's fields"
# Other servers' parameters: why we cannot honour each, and then the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), (_NO_SAMPLER, 1)),
    "mirostat": (_NO_SAMPLER, 0),
    **dict.fromkeys(
        ("mirostat_mode", "dry_multiplier", "dynatemp_range", "top_a"), (_NO_SAMPLER, 0)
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
    "lora": ("give an adapter's name as the model", []),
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
# Other servers' parameters that change no result.
_IGNORED = frozenset(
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
OPENAI_IGNORED = _IGNORED | frozenset(
    {
        "cache_control",
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "promptCacheKey",
        "safety_identifier",
        "service_tier",
        "store",
        "usage",
        "user",
    }
)


def _check_stops(stops: list[str]) -> list[str]:
    if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise ValueError(
            f"the limit is {MAX_STOP_STRINGS} stop strings of {MAX_STOP_LENGTH} characters"
        )
    return [stop for stop in stops if stop]


def _check_max_tokens(count: int) -> int:
    if count == 0:
        raise ValueError("it must be at least 1, or -1 for the rest of the context")
    return count


def _read_logit_bias(given: object) -> dict[str | int, float]:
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


StopStrings = Annotated[
    BoundedList[str],
    BeforeValidator(lambda v: v if isinstance(v, list) else [v], str | list[str]),
    AfterValidator(_check_stops),
]
MaxTokens = Annotated[int, Field(ge=-1), AfterValidator(_check_max_tokens)]
LogitBias = Annotated[
    dict[Any, float],
    PlainValidator(_read_logit_bias, dict[str, float | bool] | list[tuple[int, float | bool]]),
]
SampleCount = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TopP = Annotated[float, AfterValidator(lambda p: p or _ONLY_THE_BEST)]
# The options that the protocols write differently from Python. The engine checks all the ranges.
_JSON_TYPES: dict[str, Any] = {
    "top_p": TopP,
    "top_k": Annotated[int, Field(ge=-1), AfterValidator(lambda k: max(k, 0))],
    "logit_bias": LogitBias,
}


def _option_fields() -> dict[str, Any]:
    """A Pydantic field for each generation option that every route takes by its own name."""
    fields = {}
    for name, option in declared(GenerationOptions).items():
        if option.http:
            [python_type] = option.types
            plain = BoundedList[int] if python_type == Sequence[int] else python_type
            fields[name] = _JSON_TYPES.get(name, plain) | None, Field(None, description=option.help)
    return fields


_OPTION_FIELDS = _option_fields()
if TYPE_CHECKING:
    _OptionsBody = RequestBody
else:
    _OptionsBody = create_model("OptionsBody", __base__=RequestBody, **_OPTION_FIELDS)


class StructuredOutputsParams(ProtocolModel, extra="forbid"):
    """vLLM's `structured_outputs` parameter."""

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: BoundedList[str] | None = None
    grammar: str | None = None
    json_object: bool = False
    disable_fallback: bool = False
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False


class GuidedDecoding(ProtocolModel):
    """The ways to ask for a `response_format` that are not OpenAI's."""

    structured_outputs: StructuredOutputsParams | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: BoundedList[str] | None = None
    guided_grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None

    def reply_format(self, own: dict[str, Any] | None) -> dict[str, Any] | None:
        """The request's one `response_format`: the protocol's `own`, or one of these fields."""
        if self.model_fields_set.isdisjoint(_FORMAT_FIELDS):
            return own
        inner = self.structured_outputs or StructuredOutputsParams()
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


_FORMAT_FIELDS = frozenset(GuidedDecoding.model_fields)


class SamplingBody(_OptionsBody, GuidedDecoding):
    """The base of every body that generates."""

    ignored = _IGNORED
    unsupported: ClassVar = _UNSUPPORTED
    aliases: ClassVar[dict[str, str]] = {
        "max_new_tokens": "max_tokens",  # in many tasks of lm-evaluation-harness
        "n_predict": "max_tokens",
        "random_seed": "seed",
        "repeat_last_n": "penalty_window",
        "repeat_penalty": "repetition_penalty",
    }

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("n_predict") == -1 and given.get(cls.aliases["n_predict"]) is not None:
            del given["n_predict"]  # llama.cpp's default, beside a limit
        return super().normalize(given)

    def options(self, **more: Any) -> dict[str, Any]:
        """The engine's options: the shared fields, and `more` from the protocol's own."""
        fields = vars(self)
        given = {name: fields[name] for name in _OPTION_FIELDS} | more
        given["response_format"] = self.reply_format(more.get("response_format"))
        if given.get("max_new_tokens") == -1:
            given["max_new_tokens"] = BEYOND_ANY_CONTEXT
        if given.get("thinking_budget") == -1:
            del given["thinking_budget"]
        return {name: value for name, value in given.items() if value is not None}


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
