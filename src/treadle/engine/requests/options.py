"""Generation options: their names, ranges and defaults."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.backends import Sampling
from treadle.config import ModelConfig
from treadle.engine import checks
from treadle.text.constraining.constraints import (
    EFFORTS,
    ResponseFormat,
    ToolChoice,
    read_response_format,
    read_tool_choice,
)

_LARGEST = 1e6  # of a temperature, penalty or bias: beyond any use, and safe in float32
_MAX_SAMPLES = 4096
# The most tokens of thinking that each `reasoning_effort` allows.
_EFFORT_BUDGETS = dict(zip(EFFORTS, (0, 256, 1024, 4096, 16384, 32768, None), strict=True))

Tools = Sequence[Mapping[str, Any]]
# Given the tokens so far and a row of logits, it changes the row or returns another.
LogitsProcessor = Callable[[list[int], NDArray[np.float32]], ArrayLike | None]


class ReplyOptions(TypedDict, total=False):
    """None means the default."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    eos_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    n: int | None
    images: Sequence[object] | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_special_tokens: bool | None
    parse_special: bool | None
    skip_special_tokens: bool | None
    logits_processor: LogitsProcessor | None
    record_timestamps: bool | None
    cache_salt: str | None
    response_format: Mapping[str, Any] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    thinking_budget: int | None
    continue_final_message: bool | None


class GenerationOptions(ReplyOptions, total=False):
    """What `generate`, `stream` and `generate_batch` take."""

    tools: Tools | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checked options, with the defaults filled in."""

    sampling: Sampling
    eos_token_ids: Sequence[int]
    max_new_tokens: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None
    n: int = 1
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = True
    parse_special: bool | None = None  # None: in a raw prompt, but not inside a message
    skip_special_tokens: bool = True
    images: Sequence[object] = ()
    tools: Tools | None = None
    logits_processor: LogitsProcessor | None = None
    record_timestamps: bool = False
    cache_salt: str | None = None
    response_format: ResponseFormat | None = None  # None is free text
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    continue_final_message: bool = False


class OptionReader:
    """Checks options against one model, whose own generation config supplies the defaults."""

    def __init__(self, config: ModelConfig, model_defaults: Mapping[str, Any]) -> None:
        self._config = config
        vocab = config.vocab_size
        self._checks: dict[str, Callable[[str, Any], object]] = {
            "max_new_tokens": lambda name, v: checks.integer(name, v, 1),
            "temperature": lambda name, v: checks.number(name, v, 0, _LARGEST),
            "top_k": lambda name, v: min(checks.integer(name, v, 0), vocab),
            "top_p": lambda name, v: checks.number(name, v, 0, 1, above=True),
            "min_p": lambda name, v: checks.number(name, v, 0, 1),
            "repetition_penalty": lambda name, v: checks.number(name, v, 1 / _LARGEST, _LARGEST),
            "presence_penalty": lambda name, v: checks.number(name, v, -_LARGEST, _LARGEST),
            "frequency_penalty": lambda name, v: checks.number(name, v, -_LARGEST, _LARGEST),
            "logit_bias": self._logit_bias,
            "seed": lambda name, v: checks.integer(name, v, -(2**63), 2**64 - 1) % 2**64,
            "stop": _stop_strings,
            "eos_token_ids": self._end_ids,
            "ignore_eos": checks.flag,
            "logprobs": self._logprobs,
            "n": lambda name, v: checks.integer(name, v, 1, _MAX_SAMPLES),
            "images": checks.items,
            "tools": lambda name, v: checks.items(name, v) or None,
            "logits_processor": checks.function,
            "record_timestamps": checks.flag,
            "cache_salt": checks.text,
            "chat_template_kwargs": _template_args,
            "add_special_tokens": checks.flag,
            "parse_special": checks.flag,
            "skip_special_tokens": checks.flag,
            "response_format": lambda name, v: read_response_format(v),
            "tool_choice": lambda name, v: read_tool_choice(v),
            "parallel_tool_calls": checks.flag,
            "reasoning_effort": lambda name, v: checks.choice(name, v, EFFORTS),
            "thinking_budget": lambda name, v: checks.integer(name, v, 0),
            "continue_final_message": checks.flag,
        }
        self._defaults = self._checked(model_defaults)

    def read(self, given: Mapping[str, Any], overrides: object = None) -> Options:
        if not isinstance(overrides, Mapping | None):
            raise checks.refuse("a prompt's options", "a mapping", overrides)
        values: dict[str, Any] = {
            "seed": secrets.randbits(64),
            "eos_token_ids": self._config.eos_token_ids,
            **self._defaults,
            **self._checked({**given, **(overrides or {})}),
        }
        if values.pop("ignore_eos", False):
            values["eos_token_ids"] = ()
        if "reasoning_effort" in values:
            values.setdefault("thinking_budget", _EFFORT_BUDGETS[values["reasoning_effort"]])
        sampling = {f.name: values.pop(f.name) for f in fields(Sampling) if f.name in values}
        return Options(sampling=Sampling(**sampling), **values)

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        checks.known_names(given, self._checks)
        values = {k: self._checks[k](k, v) for k, v in given.items() if v is not None}
        return {name: value for name, value in values.items() if value is not None}

    def _end_ids(self, name: str, value: object) -> list[int]:
        ids = (
            [value] if isinstance(value, int) else list(value) if isinstance(value, Set) else value
        )
        return checks.token_ids(name, ids, self._config.vocab_size)

    def _logprobs(self, name: str, value: object) -> int | None:
        if isinstance(value, bool):
            return 0 if value else None
        return checks.integer(name, value, 0, self._config.vocab_size)

    def _logit_bias(self, name: str, value: object) -> list[tuple[int, float]]:
        if not isinstance(value, Mapping):
            raise checks.refuse(name, "a mapping from token ids to numbers", value)
        pairs = []
        for key, bias in value.items():
            token = (
                int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
            )  # JSON's keys
            token = checks.integer(f"a token id in {name}", token, 0, self._config.vocab_size - 1)
            if not (
                isinstance(bias, float | np.floating) and bias == -math.inf
            ):  # which bans the token
                checks.number(f"{name}[{token}]", bias, -_LARGEST, _LARGEST)
            pairs.append((token, float(bias)))
        return pairs


def _stop_strings(name: str, value: object) -> list[object]:
    wanted = "a string or a list of strings, none of them empty"
    strings: list[object] = [value] if isinstance(value, str) else checks.items(name, value, wanted)
    if not all(isinstance(string, str) and string for string in strings):
        raise checks.refuse(name, wanted, value)
    return strings


def _template_args(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return dict(value)
    raise checks.refuse(name, "a mapping from names to values", value)
