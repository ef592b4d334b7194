"""What the protocols share: sampling parameters, images, logprobs and usage."""

import base64
import secrets
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

import treadle
from treadle.server.bodies import Body, Part
from treadle.server.errors import ApiError
from treadle.server.settings import (
    MAX_SAMPLES,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
    MAX_TOP_LOGPROBS,
)

_ONLY_THE_BEST = 1e-9  # for a top_p of 0, which the protocols allow
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_VERBOSITY = {"low": "Keep your replies brief.", "medium": "", "high": "Reply in full detail."}
Verbosity = Literal["low", "medium", "high"]


def _check_stops(stops: list[str]) -> list[str]:
    if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise ValueError(
            f"the limit is {MAX_STOP_STRINGS} stop strings of {MAX_STOP_LENGTH} characters"
        )
    return [stop for stop in stops if stop]


Stops = Annotated[
    list[str],
    BeforeValidator(lambda v: v if isinstance(v, list) else [v], str | list[str]),
    AfterValidator(_check_stops),
]
Count = Annotated[int, Field(ge=1)]
Samples = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
OPENAI_NOTES = frozenset(
    {
        "cache_control",
        "cache_prompt",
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


class Sampled(Body):
    """These are generation options, under the same names."""

    aliases: ClassVar[dict[str, str]] = {
        "max_new_tokens": "max_tokens",  # in many tasks of lm-evaluation-harness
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
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: str | None = None

    def options(self, **more: Any) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in Sampled.model_fields if name != "model"}
        return {name: value for name, value in (own | more).items() if value is not None}


class StreamOptions(Part):
    include_usage: bool = False


class Thinking(Part):
    type: Literal["enabled", "disabled", "adaptive"] = "disabled"
    budget_tokens: Count | None = None

    def options(self, effort: str | None) -> dict[str, Any]:
        if self.type == "disabled":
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
        return {"type": "image", "image": base64.b64decode("".join(data.split()), validate=True)}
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
    if tools:
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice not in (None, "none", "auto"):
        raise ApiError("tool_choice asks for a call, but there are no tools", param="tool_choice")
    return {}


def schema_format(schema: object) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def with_verbosity(instructions: str | None, verbosity: Verbosity) -> str | None:
    """A model that was not trained on the setting has to be told."""
    return "\n\n".join(filter(None, [instructions, _VERBOSITY[verbosity]])) or None


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def logprob_entries(
    tokenizer: treadle.Tokenizer, scores: Iterable[treadle.TokenLogprob]
) -> list[dict[str, Any]]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        data = tokenizer.token_bytes(token_id)
        return {
            "token": data.decode(errors="replace"),
            "logprob": finite(logprob),
            "bytes": [*data],
        }

    return [
        entry(score.token_id, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}
        for score in scores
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
