"""The options of a request: what `generate`, `chat`, `stream` and the manager take."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import Annotated, Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.options import Option, checks

_LARGEST = 1e6  # of a temperature, penalty or bias: beyond any use, and safe in float32
_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp reports its -1 unsigned, and clients send that back
# The most tokens of thinking that each `reasoning_effort` allows.
EFFORT_BUDGETS = {
    "none": 0,
    "minimal": 256,
    "low": 1024,
    "medium": 4096,
    "high": 16384,
    "xhigh": 32768,
    "max": None,
}

Tools = Sequence[Mapping[str, Any] | type]
# Given the tokens so far and a row of logits, it changes the row or returns another.
LogitsProcessor = Callable[[list[int], NDArray[np.float32]], ArrayLike | None]


def _seed(name: str, value: object) -> int | None:
    seed = checks.integer(name, value, -(2**63), 2**64 - 1)
    return None if seed in _RANDOM_SEEDS else seed % 2**64


def _stop_strings(name: str, value: object) -> list[object]:
    wanted = "a string or a list of strings, none of them empty"
    strings: list[object] = [value] if isinstance(value, str) else checks.items(name, value, wanted)
    if not all(isinstance(string, str) and string for string in strings):
        raise checks.refuse(name, wanted, value)
    return strings


def _template_kwargs(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return dict(value)
    raise checks.refuse(name, "a mapping from names to values", value)


def _end_ids(name: str, value: object, vocab_size: int) -> frozenset[int]:
    ids = [value] if isinstance(value, int) else list(value) if isinstance(value, Set) else value
    return frozenset(checks.token_ids(name, ids, vocab_size))


def _logprobs(name: str, value: object, vocab_size: int) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return checks.integer(name, value, 0, vocab_size)


def _logit_bias(name: str, value: object, vocab_size: int) -> list[tuple[int, float]]:
    if not isinstance(value, Mapping):
        raise checks.refuse(name, "a mapping from token ids to numbers", value)
    pairs = []
    for key, bias in value.items():  # there may be one for every token, so plain ones go quickly
        is_json_key = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = int(key) if is_json_key else key
        if not (type(token) is int and 0 <= token < vocab_size):
            token = checks.integer(f"a token id in {name}", token, 0, vocab_size - 1)
        is_plain = type(bias) in (int, float) and -_LARGEST <= bias <= _LARGEST
        is_ban = not is_plain and isinstance(bias, float | np.floating) and bias == -math.inf
        if not (is_plain or is_ban):
            checks.number(f"{name}[{token}]", bias, -_LARGEST, _LARGEST)
        pairs.append((token, float(bias)))
    return pairs


_option = partial(Option, section="Replies")  # a keyword, a flag and a field of every HTTP route
_by_route = partial(_option, http=False)  # each HTTP protocol has its own spelling, or none
_no_flag = partial(Option, flags=(), http=False)
_penalty = partial(_option, default=0.0, low=-_LARGEST, high=_LARGEST)


class ReplyOptions(TypedDict, total=False):
    """The generation options other than `tools`, which `chat` also takes by position.

    What is left out or None comes from the model's generation config, or else from `default`.
    """

    max_new_tokens: Annotated[int | None, _by_route("The longest reply, in tokens.", low=1)]
    min_tokens: Annotated[int | None, _option("Tokens before it may stop.", default=0, low=0)]
    temperature: Annotated[float | None, _option("0 is greedy.", default=0.8, low=0, high=_LARGEST)]
    top_k: Annotated[int | None, _option("Keep this many tokens; 0 keeps all.", default=0, low=0)]
    top_p: Annotated[
        float | None,
        _option("Keep this share of the probability.", default=1.0, low=0, high=1, above=True),
    ]
    min_p: Annotated[
        float | None,
        _option("Keep tokens this likely, beside the best.", default=0.0, low=0, high=1),
    ]
    repetition_penalty: Annotated[
        float | None, _penalty("1 is none.", default=1.0, low=1 / _LARGEST)
    ]
    presence_penalty: Annotated[float | None, _penalty("0 is none.")]
    frequency_penalty: Annotated[float | None, _penalty("0 is none.")]
    penalty_window: Annotated[
        int | None,
        _option("The last tokens that penalties see; -1 is all.", default=-1, low=-1, high=2**30),
    ]
    logit_bias: Annotated[
        Mapping[int, float] | None,
        _option('JSON, such as {"42": -5}.', default=(), read_tokens=_logit_bias),
    ]
    seed: Annotated[int | None, _option("Makes sampling repeatable; -1 is random.", read=_seed)]
    stop: Annotated[
        str | Sequence[str] | None,
        _by_route("End before this text.", default=(), read=_stop_strings),
    ]
    stop_token_ids: Annotated[
        Sequence[int] | None, _option("End on this id too.", default=(), read_tokens=_end_ids)
    ]
    eos_token_ids: Annotated[
        Sequence[int] | None, _by_route("End on this id instead.", read_tokens=_end_ids)
    ]
    ignore_eos: Annotated[bool | None, _option("Go on after an end token.", default=False)]
    logprobs: Annotated[
        int | None, _by_route("In JSON: logprobs, and N likeliest tokens.", read_tokens=_logprobs)
    ]
    n: Annotated[int | None, _by_route("Replies to each prompt.", default=1, low=1, high=4096)]
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None,
        _by_route("JSON arguments for the template.", default={}, read=_template_kwargs),
    ]
    suffix: Annotated[str | None, _by_route("Fill in the text between the prompt and this.")]
    add_special_tokens: Annotated[
        bool | None, _by_route("Begin a raw prompt with BOS.", default=True)
    ]
    parse_special: Annotated[
        bool | None, _by_route("Let text spell control tokens. By default, only raw text may.")
    ]
    skip_special_tokens: Annotated[bool | None, _option("Hide control tokens.", default=True)]
    cache_salt: Annotated[str | None, _option("Shares no prefix with another salt.", flags=())]
    adapter: Annotated[
        str | None, _by_route("The adapter to answer with, of several.", flags=("--use-adapter",))
    ]
    images: Annotated[
        Sequence[object] | None, _no_flag("The prompt's images.", default=(), read=checks.items)
    ]
    logits_processor: Annotated[
        LogitsProcessor | None, _no_flag("Changes each row of logits.", read=checks.function)
    ]
    record_timestamps: Annotated[
        bool | None, _no_flag("Report when each token was drawn.", default=False)
    ]
    response_format: Annotated[
        Mapping[str, Any] | type | None, _no_flag("A format as OpenAI's, or a Pydantic class.")
    ]
    tool_choice: Annotated[
        str | Mapping[str, Any] | None, _no_flag("auto, none, required, or one tool.")
    ]
    parallel_tool_calls: Annotated[
        bool | None, _no_flag("Allow several calls in a reply.", default=True)
    ]
    reasoning_effort: Annotated[
        str | None, _no_flag("How long to think.", choices=tuple(EFFORT_BUDGETS))
    ]
    thinking_budget: Annotated[int | None, _no_flag("The most tokens of thinking.", low=0)]
    continue_final_message: Annotated[
        bool | None, _no_flag("Go on with the last message, and begin none.", default=False)
    ]
    truncate_history: Annotated[
        bool | None, _no_flag("Drop the oldest messages of a chat that is too long.", default=False)
    ]


class GenerationOptions(ReplyOptions, total=False):
    """What `generate`, `stream` and `generate_batch` take."""

    tools: Annotated[Tools | None, _no_flag("What the model may call.", read=checks.items)]
