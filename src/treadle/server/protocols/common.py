"""What the protocols share: sampling parameters, images, logprobs and usage."""

import base64
import secrets
import string
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

import treadle
from treadle.server.bodies import Body, Many, Part
from treadle.server.errors import ApiError
from treadle.server.protocols import peers
from treadle.server.settings import (
    MAX_SAMPLES,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
)

_ONLY_THE_BEST = 1e-9  # for a top_p of 0, which the protocols allow
_BEYOND_ANY_CONTEXT = 2**31 - 1
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_VERBOSITY = {"low": "Keep your replies brief.", "medium": "", "high": "Reply in full detail."}
Verbosity = Literal["low", "medium", "high"]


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


Stops = Annotated[
    Many[str],
    BeforeValidator(lambda v: v if isinstance(v, list) else [v], str | list[str]),
    AfterValidator(_check_stops),
]
Count = Annotated[int, Field(ge=1)]
MaxTokens = Annotated[int, Field(ge=-1), AfterValidator(_check_max_tokens)]
LogitBias = Annotated[
    dict[Any, float],
    PlainValidator(peers.read_logit_bias, dict[str, float | bool] | list[tuple[int, float | bool]]),
]
Samples = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
OPENAI_NOTES = peers.NOTES | frozenset(
    {
        "cache_control",
        "keep_alive",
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


class Sampled(Body, peers.Constrained):
    """The parameters of every route that generates."""

    notes = peers.NOTES
    refused: ClassVar = peers.REFUSED
    aliases: ClassVar[dict[str, str]] = {
        "max_new_tokens": "max_tokens",  # in many tasks of lm-evaluation-harness
        "n_predict": "max_tokens",
        "random_seed": "seed",
        "repeat_penalty": "repetition_penalty",
    }

    temperature: float | None = None
    top_p: Annotated[float, AfterValidator(lambda p: p or _ONLY_THE_BEST)] | None = None
    top_k: Annotated[int, Field(ge=-1), AfterValidator(lambda k: max(k, 0))] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: LogitBias | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Many[int] | None = None
    min_tokens: int | None = None
    skip_special_tokens: bool | None = None
    cache_salt: str | None = None
    repeat_last_n: Annotated[int, Field(ge=-1)] = -1

    @classmethod
    def wanted(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("n_predict") == -1 and given.get(cls.aliases["n_predict"]) is not None:
            del given["n_predict"]  # llama.cpp's default, beside a limit
        return super().wanted(given)

    def options(self, **more: Any) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in _OPTIONS} | more
        given["response_format"] = self.reply_format(more.get("response_format"))
        if given.get("max_new_tokens") == -1:
            given["max_new_tokens"] = _BEYOND_ANY_CONTEXT
        if given.get("thinking_budget") == -1:
            del given["thinking_budget"]
        options = {name: value for name, value in given.items() if value is not None}
        return options | peers.penalties(self.repeat_last_n, options)


# The fields that are generation options, under the same names.
_OPTIONS = Sampled.model_fields.keys() - {"model", "repeat_last_n", *peers.Constrained.model_fields}


class StreamOptions(Part):
    include_usage: bool = False


class Thinking(Part):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: Count | None = None

    def options(self, effort: str | None) -> dict[str, Any]:
        if self.type in ("disabled", "between_tools"):  # the second is Anthropic's least thinking
            return {"thinking_budget": 0}
        if self.budget_tokens:
            return {"thinking_budget": self.budget_tokens}
        return {"reasoning_effort": effort or "high"}


class Reference(Part):
    id: str


def conversation_id(given: str | Reference | None) -> str | None:
    return given.id if isinstance(given, Reference) else given


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, Any]:
    """The engine gets only bytes, since it would take a string for a path."""
    header, _, data = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ApiError(
            "an image must be a data URL, like data:image/png;base64,...: "
            "the server fetches no URL and reads no path"
        )
    try:
        unwrapped = data.encode("ascii").translate(None, string.whitespace.encode())
        return {"type": "image", "image": base64.b64decode(unwrapped, validate=True)}
    except ValueError as error:
        raise ApiError(f"an image is not valid base64: {error}") from None


def function_tool(
    name: str, description: str | None, schema: object, strict: bool | None = None
) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def function_call(call_id: str | None, name: str, arguments: object) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"id": call_id or new_id("call_"), "type": "function", "function": function}


def named_choice(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def tool_options(
    tools: list[dict[str, Any]], choice: object, parallel: bool | None
) -> dict[str, Any]:
    """Agents send their usual choice even when they offer no tools."""
    if len(tools) > MAX_TOOLS:  # in several namespaces
        raise ApiError(f"there are {len(tools):,} tools, and the limit is {MAX_TOOLS:,}")
    if tools:
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice not in (None, "none", "auto"):
        raise ApiError("tool_choice asks for a call, but there are no tools", param="tool_choice")
    return {}


def with_verbosity(instructions: str | None, verbosity: Verbosity) -> str | None:
    """A model that was not trained on the setting has to be told."""
    return "\n\n".join(filter(None, [instructions, _VERBOSITY[verbosity]])) or None


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def logprob_entries(
    tokenizer: treadle.Tokenizer, tokens: Iterable[treadle.TextToken]
) -> list[dict[str, Any]]:
    """For the tokens that wrote a reply's text, so that their bytes add up to it."""

    def entry(data: bytes, logprob: float) -> dict[str, Any]:
        return {
            "token": data.decode(errors="replace"),
            "logprob": finite(logprob),
            "bytes": [*data],
        }

    def rivals(score: treadle.TokenLogprob) -> list[dict[str, Any]]:
        return [entry(tokenizer.token_bytes(token_id), logprob) for token_id, logprob in score.top]

    return [
        entry(token.data, token.logprob.logprob) | {"top_logprobs": rivals(token.logprob)}
        for token in tokens
        if token.data
    ]


def openai_usage(results: list[treadle.Generation], samples: int) -> dict[str, Any]:
    """A prompt counts once, however many samples answer it."""
    prompt = sum(out.prompt_tokens for out in results[::samples])
    output = sum(len(out.token_ids) for out in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {
            "cached_tokens": sum(r.cached_tokens for r in results[::samples])
        },
        "completion_tokens_details": {"reasoning_tokens": sum(r.reasoning_tokens for r in results)},
    }
