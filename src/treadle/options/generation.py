"""Generation options: their names, ranges and defaults."""

import math
import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypedDict, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.backends import Sampling
from treadle.config import ModelConfig
from treadle.errors import InputError
from treadle.images.prompt import SharedImage
from treadle.options import checks
from treadle.text.constraining.constraints import (
    EFFORTS,
    ResponseFormat,
    ToolChoice,
    read_response_format,
    read_tool_choice,
)
from treadle.text.constraining.masks import Mask, mask_of
from treadle.text.prompts.messages import checked_tools

_LARGEST = 1e6  # of a temperature, penalty or bias: beyond any use, and safe in float32
_MAX_SAMPLES = 4096
_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp reports its -1 unsigned, and clients send that back
# A prompt with only these of its own can share all that was built from the other options.
_LIGHT = {"max_new_tokens", "seed", "temperature", "top_k", "top_p", "min_p", "stop", "n", "images"}
# The most tokens of thinking that each `reasoning_effort` allows.
_EFFORT_BUDGETS = dict(zip(EFFORTS, (0, 256, 1024, 4096, 16384, 32768, None), strict=True))

_Built = TypeVar("_Built")
Tools = Sequence[Mapping[str, Any] | type]
# Given the tokens so far and a row of logits, it changes the row or returns another.
LogitsProcessor = Callable[[list[int], NDArray[np.float32]], ArrayLike | None]


class ReplyOptions(TypedDict, total=False):
    """None means the default."""

    max_new_tokens: int | None
    min_tokens: int | None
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
    stop_token_ids: Sequence[int] | None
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
    response_format: Mapping[str, Any] | type | None  # or a Pydantic class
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
    eos_token_ids: frozenset[int]  # all that end the reply, with `stop_token_ids`
    max_new_tokens: int | None = None
    min_tokens: int = 0
    not_ending: Mask | None = None  # the tokens that may be among the first `min_tokens`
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
    built: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, build: Callable[[], _Built]) -> _Built:
        """Builds a thing from these options, for all the prompts of a call that share them.

        `key` holds whatever else it depends on. It must not depend on the `_LIGHT` options.
        """
        if key not in self.built:
            self.built[key] = build()
        return cast(_Built, self.built[key])


class OptionReader:
    """Checks options against one model, whose own generation config supplies the defaults."""

    def __init__(self, config: ModelConfig, model_defaults: Mapping[str, Any]) -> None:
        self._config = config
        vocab = config.vocab_size
        self._checks: dict[str, Callable[[str, Any], object]] = {
            "max_new_tokens": lambda name, v: checks.integer(name, v, 1),
            "min_tokens": lambda name, v: checks.integer(name, v, 0),
            "temperature": lambda name, v: checks.number(name, v, 0, _LARGEST),
            "top_k": lambda name, v: min(checks.integer(name, v, 0), vocab),
            "top_p": lambda name, v: checks.number(name, v, 0, 1, above=True),
            "min_p": lambda name, v: checks.number(name, v, 0, 1),
            "repetition_penalty": lambda name, v: checks.number(name, v, 1 / _LARGEST, _LARGEST),
            "presence_penalty": lambda name, v: checks.number(name, v, -_LARGEST, _LARGEST),
            "frequency_penalty": lambda name, v: checks.number(name, v, -_LARGEST, _LARGEST),
            "logit_bias": self._logit_bias,
            "seed": _seed,
            "stop": _stop_strings,
            "stop_token_ids": self._end_ids,
            "eos_token_ids": self._end_ids,
            "ignore_eos": checks.flag,
            "logprobs": self._logprobs,
            "n": lambda name, v: checks.integer(name, v, 1, _MAX_SAMPLES),
            "images": checks.items,
            "tools": lambda name, v: checked_tools(checks.items(name, v)) or None,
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

    def read(self, given: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Options:
        return self._options(self._checked({**given, **(overrides or {})}), {})

    def share(self, given: Mapping[str, Any]) -> Callable[[object], Options]:
        """Checks the options of many prompts. The result gives one prompt's, from its overrides."""
        shared = self._checked(given)
        shared["images"] = [SharedImage(image) for image in shared.get("images", ())]
        built = self._options(shared, {}).built

        def read(overrides: object) -> Options:
            own = {} if overrides is None else overrides
            if not isinstance(own, Mapping):
                raise checks.refuse("a prompt's options", "a mapping", overrides)
            kept = {name: value for name, value in shared.items() if name not in own}
            return self._options(kept | self._checked(own), built if set(own) <= _LIGHT else {})

        return read

    def _options(self, checked: Mapping[str, Any], built: dict[Hashable, Any]) -> Options:
        values: dict[str, Any] = {"seed": secrets.randbits(64), **self._defaults, **checked}
        ends = values.pop("eos_token_ids", self._config.eos_token_ids)
        if values.pop("ignore_eos", False):
            ends = ()
        more = values.pop("stop_token_ids", frozenset())
        if "reasoning_effort" in values:
            values.setdefault("thinking_budget", _EFFORT_BUDGETS[values["reasoning_effort"]])
        sampling = {f.name: values.pop(f.name) for f in fields(Sampling) if f.name in values}
        if "ends" not in built:
            built["ends"] = more.union(ends)
        options = Options(
            sampling=Sampling(**sampling), eos_token_ids=built["ends"], built=built, **values
        )
        return self._with_minimum(options) if options.min_tokens else options

    def _with_minimum(self, options: Options) -> Options:
        least, most, size = options.min_tokens, options.max_new_tokens, self._config.vocab_size
        if most is not None and least > most:
            raise InputError(f"min_tokens is {least}, but the reply may have at most {most} tokens")

        def not_ending() -> Mask:
            return mask_of(slice(size), size) & ~mask_of(list(options.eos_token_ids), size)

        return replace(options, not_ending=options.once("not ending", not_ending))

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        checks.known_names(given, self._checks, "load()")
        values = {k: self._checks[k](k, v) for k, v in given.items() if v is not None}
        return {name: value for name, value in values.items() if value is not None}

    def _end_ids(self, name: str, value: object) -> frozenset[int]:
        ids = (
            [value] if isinstance(value, int) else list(value) if isinstance(value, Set) else value
        )
        return frozenset(checks.token_ids(name, ids, self._config.vocab_size))

    def _logprobs(self, name: str, value: object) -> int | None:
        if isinstance(value, bool):
            return 0 if value else None
        return checks.integer(name, value, 0, self._config.vocab_size)

    def _logit_bias(self, name: str, value: object) -> list[tuple[int, float]]:
        if not isinstance(value, Mapping):
            raise checks.refuse(name, "a mapping from token ids to numbers", value)
        pairs, vocab_size = [], self._config.vocab_size
        for key, bias in value.items():
            token = (
                int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
            )  # JSON's keys
            if not (type(token) is int and 0 <= token < vocab_size):
                token = checks.integer(f"a token id in {name}", token, 0, vocab_size - 1)
            is_plain = type(bias) in (int, float) and -_LARGEST <= bias <= _LARGEST
            is_ban = not is_plain and isinstance(bias, float | np.floating) and bias == -math.inf
            if not (is_plain or is_ban):
                checks.number(f"{name}[{token}]", bias, -_LARGEST, _LARGEST)
            pairs.append((token, float(bias)))
        return pairs


def _seed(name: str, value: object) -> int | None:
    seed = checks.integer(name, value, -(2**63), 2**64 - 1)
    return None if seed in _RANDOM_SEEDS else seed % 2**64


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
