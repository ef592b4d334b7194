"""What Ollama's request bodies share: `options`, `format`, `think`, images, and being empty."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

import treadle
from treadle.server.api_error import unsupported
from treadle.server.protocols import common
from treadle.server.protocols.interface import GenerationRequest
from treadle.server.protocols.parameters import (
    BEYOND_ANY_CONTEXT,
    StopStrings,
    TopLogprobs,
    TopP,
    schema_format,
)
from treadle.server.registry import ModelRegistry
from treadle.server.settings import MAX_IMAGES, MAX_NAME_LENGTH
from treadle.server.validation import ProtocolModel, RequestBody, at_most

_PENALTY_WINDOW = 64  # tokens, as in Ollama
ModelName = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
# Sliders send 40.0 for 40.
_Integer = Annotated[int, BeforeValidator(lambda v: int(v) if isinstance(v, float) else v)]
Images = Annotated[list[str], Field(fail_fast=True), at_most(MAX_IMAGES)]


class OllamaBody(RequestBody, extra="ignore"):
    """Ollama drops the fields that it does not know, so its apps send many that mean nothing."""

    model: ModelName | None = None

    async def load_or_unload(self, models: ModelRegistry) -> Literal["load", "unload"]:
        """Does what a request with no input asks for, and says which that was."""
        if self.keep_alive == 0:
            await models.unload(self.model)
            return "unload"
        async with models.use(self.model, self.keep_alive):
            return "load"


class NamingBody(OllamaBody):
    """A body about one model, which Ollama's command line gives as `name`."""

    aliases: ClassVar = {"name": "model"}

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        return super().normalize({name: value for name, value in given.items() if value != ""})


class OllamaOptions(ProtocolModel):
    """The options of a reply. Those of loading, such as `num_ctx`, are the server's to choose."""

    num_predict: _Integer | None = None
    temperature: float | None = None
    top_k: _Integer | None = None
    top_p: TopP | None = None
    min_p: float | None = None
    seed: _Integer | None = None
    stop: StopStrings | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: Annotated[_Integer, Field(ge=-1)] | None = None

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = super().normalize(given)
        # Apps also send `mirostat` and `tfs_z`, which Ollama no longer has and so drops.
        if given.get("typical_p", 1) != 1:
            raise unsupported("options.typical_p", "there is no such sampler", " unless it is 1")
        return given

    def convert(self) -> dict[str, Any]:
        """The engine's options. What is left out comes from the model."""
        options = self.model_dump(exclude_none=True)
        if (count := options.pop("num_predict", None)) is not None:
            options["max_new_tokens"] = count if count > 0 else BEYOND_ANY_CONTEXT
        if "top_k" in options:
            options["top_k"] = max(options["top_k"], 0)
        if (penalty := options.pop("repeat_penalty", None)) is not None:
            options["repetition_penalty"] = penalty or 1
        if "repeat_last_n" in options:
            options["penalty_window"] = options.pop("repeat_last_n")
        return options


class OllamaGenerationBody(OllamaBody):
    """The base of the bodies of `/api/chat` and `/api/generate`."""

    stream: bool = True
    options: OllamaOptions = Field(default_factory=OllamaOptions)
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] = True
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def request(self, options: dict[str, Any], **prompt: Any) -> GenerationRequest:
        """A request with the shared options, and more of the route's own."""
        shared = self.options.convert() | {"truncate_history": self.truncate}
        if isinstance(self.think, str):
            shared["reasoning_effort"] = self.think
        else:
            shared["thinking_budget"] = BEYOND_ANY_CONTEXT if self.think else 0
        if self.format == "json":
            shared["response_format"] = {"type": "json_object"}
        elif self.format:
            shared["response_format"] = schema_format(self.format)
        if self.logprobs:
            shared["logprobs"] = self.top_logprobs
        return GenerationRequest(
            model=self.model,
            stream=self.stream,
            keep_alive=self.keep_alive,
            size=self.size,
            options=options | shared,
            **prompt,
        )


def with_penalty_window(request: GenerationRequest, model: treadle.Model) -> GenerationRequest:
    """Gives a request Ollama's usual window, unless it or the model's manifest sets one."""
    window = model.default_options.get("penalty_window", _PENALTY_WINDOW)
    return replace(request, options={"penalty_window": window} | request.options)


def image_parts(images: list[str]) -> list[dict[str, Any]]:
    """Decodes images, which come as bare base64."""
    urls = (each if each.startswith("data:") else f"data:;base64,{each}" for each in images)
    return [*map(common.image_part, urls)]


def content_of(text: str, images: list[str]) -> str | list[dict[str, Any]]:
    """A message's content, in which its images come first."""
    return [*image_parts(images), common.text_part(text)] if images else text
