"""A request's options, checked against one model and with every default filled in."""

import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar, cast

from treadle.backends import Sampling
from treadle.config import ModelConfig
from treadle.errors import InputError
from treadle.options import check_given, checks, declared
from treadle.options.generation import EFFORT_BUDGETS, GenerationOptions, LogitsProcessor, Tools
from treadle.text.grammar.masks import Mask, mask_of
from treadle.text.grammar.response_format import ResponseFormat, read_response_format
from treadle.text.tools import ToolChoice, checked_tools, read_tool_choice

_Built = TypeVar("_Built")
_DEFAULTS = {name: option.default for name, option in declared(GenerationOptions).items()}
_SAMPLING = [each.name for each in fields(Sampling) if each.name in _DEFAULTS]
# A prompt with only these of its own can share all that was built from the other options.
_LIGHT = {*_SAMPLING, "max_new_tokens", "stop", "n", "images"} - {"logit_bias"}
# The options whose structure only `text` understands.
_PARSERS: dict[str, Callable[[Any], object]] = {
    "tools": lambda tools: checked_tools(tools) or None,
    "response_format": read_response_format,
    "tool_choice": read_tool_choice,
}


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    """`GenerationOptions` as the engine reads them. Meanings and defaults are declared there."""

    sampling: Sampling
    eos_token_ids: frozenset[int]  # all that end the reply, with `stop_token_ids`
    not_ending: Mask | None = None  # the tokens that may be among the first `min_tokens`
    built: dict[Hashable, Any]  # see `once`

    max_new_tokens: int | None
    min_tokens: int
    stop: Sequence[str]
    logprobs: int | None
    n: int
    chat_template_kwargs: Mapping[str, Any]
    add_special_tokens: bool
    parse_special: bool | None
    skip_special_tokens: bool
    images: Sequence[object]
    tools: Tools | None
    logits_processor: LogitsProcessor | None
    record_timestamps: bool
    cache_salt: str | None
    response_format: ResponseFormat | None  # None is free text
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    reasoning_effort: str | None
    thinking_budget: int | None
    continue_final_message: bool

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
        self._vocab_size = config.vocab_size
        own = {"eos_token_ids": config.eos_token_ids, "tool_choice": ToolChoice()}
        self._defaults = _DEFAULTS | own | self._checked(model_defaults)

    def read(
        self, given: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
    ) -> RequestOptions:
        """The options of one prompt."""
        return self._options(self._checked({**given, **(overrides or {})}), {})

    def share(self, given: Mapping[str, Any]) -> Callable[[object], RequestOptions]:
        """Checks the options of many prompts. The result gives one prompt's, from its overrides."""
        shared = self._checked(given)
        if shared.get("images"):
            from treadle.images.prompt import SharedImage

            shared["images"] = [SharedImage(image) for image in shared["images"]]
        built = self._options(shared, {}).built

        def read(overrides: object) -> RequestOptions:
            own = {} if overrides is None else overrides
            if not isinstance(own, Mapping):
                raise checks.refuse("a prompt's options", "a mapping", overrides)
            kept = {name: value for name, value in shared.items() if name not in own}
            return self._options(kept | self._checked(own), built if set(own) <= _LIGHT else {})

        return read

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = check_given(GenerationOptions, given, "load()", self._vocab_size)
        values |= {name: parse(values[name]) for name, parse in _PARSERS.items() if name in values}
        return {name: value for name, value in values.items() if value is not None}

    def _options(self, checked: Mapping[str, Any], built: dict[Hashable, Any]) -> RequestOptions:
        values: dict[str, Any] = {**self._defaults, **checked}
        if values["seed"] is None:
            values["seed"] = secrets.randbits(64)
        if values["reasoning_effort"] and values["thinking_budget"] is None:
            values["thinking_budget"] = EFFORT_BUDGETS[values["reasoning_effort"]]
        values["top_k"] = min(values["top_k"], self._vocab_size)
        sampling = Sampling(**{name: values.pop(name) for name in _SAMPLING})

        ends, more_ends = values.pop("eos_token_ids"), values.pop("stop_token_ids")
        if values.pop("ignore_eos"):
            ends = ()
        if "ends" not in built:
            built["ends"] = frozenset(more_ends).union(ends)
        options = RequestOptions(
            sampling=sampling, eos_token_ids=built["ends"], built=built, **values
        )
        return self._with_minimum(options) if options.min_tokens else options

    def _with_minimum(self, options: RequestOptions) -> RequestOptions:
        least, most, size = options.min_tokens, options.max_new_tokens, self._vocab_size
        if most is not None and least > most:
            raise InputError(f"min_tokens is {least}, but the reply may have at most {most} tokens")

        def not_ending() -> Mask:
            return mask_of(slice(size), size) & ~mask_of(list(options.eos_token_ids), size)

        return replace(options, not_ending=options.once("not ending", not_ending))
