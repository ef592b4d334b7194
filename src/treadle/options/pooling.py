"""The options of `Model.embed` and `Model.rerank`."""

from collections.abc import Mapping
from typing import Any, TypedDict

from treadle.errors import InputError


class EmbedOptions(TypedDict, total=False):
    dimensions: int | None  # keeps only the first so many, before normalising
    normalize: bool | None  # to length 1. None is as the model does
    prompt_name: str | None  # one of the model's own prompts
    prompt: str | None  # or any text, to go before each
    truncate: bool  # cuts a text that is over the limit, which is otherwise an error


class RerankOptions(TypedDict, total=False):
    instruction: str | None  # for a reranker that is a language model
    truncate: bool


def known_options(kind: type, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options, if `kind` declares them all."""
    if unknown := sorted(given.keys() - kind.__annotations__.keys()):
        known = ", ".join(kind.__annotations__)
        raise InputError(f"there is no option {unknown[0]!r:.80}: the options are {known}")
    return given
