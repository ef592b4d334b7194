"""What the chat protocols share: the engine's form of messages and tools, and logprobs."""

import base64
import secrets
import string
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

import treadle
from treadle.server.api_error import ApiError
from treadle.server.protocols.interface import GenerationRequest, Message
from treadle.server.protocols.parameters import SamplingBody
from treadle.server.validation import ProtocolModel
from treadle.text.limits import MOST_TOOLS

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_VERBOSITY = {"low": "Keep your replies brief.", "medium": "", "high": "Reply in full detail."}
Verbosity = Literal["low", "medium", "high"]


class ConversationReference(ProtocolModel):
    id: str


class ChatBody(SamplingBody):
    """The base of every body that has messages."""

    stream: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    conversation: str | ConversationReference | None = None

    def chat_request(
        self, instructions: str | None, messages: Sequence[Message], **options: Any
    ) -> GenerationRequest:
        named = self.conversation
        return GenerationRequest(
            model=self.model,
            size=self.size,
            keep_alive=self.keep_alive,
            instructions=instructions,
            messages=messages,
            conversation=named.id if isinstance(named, ConversationReference) else named,
            stream=self.stream,
            options=self.options(**{"chat_template_kwargs": self.chat_template_kwargs} | options),
        )


class ThinkingConfig(ProtocolModel):
    """Anthropic's `thinking`, which some clients also send to chat completions."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: Annotated[int, Field(ge=1)] | None = None

    def options(self, effort: str | None) -> dict[str, Any]:
        if self.type in ("disabled", "between_tools"):  # the second is Anthropic's least thinking
            return {"thinking_budget": 0}
        if self.budget_tokens:
            return {"thinking_budget": self.budget_tokens}
        return {"reasoning_effort": effort or "high"}


class TextPart(ProtocolModel):
    type: Literal["text"]
    text: str

    def convert(self) -> dict[str, Any]:
        return text_part(self.text)


class RefusalPart(ProtocolModel):
    type: Literal["refusal"]
    refusal: str

    def convert(self) -> dict[str, Any]:
        return text_part(self.refusal)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, Any]:
    """Decodes a data URL. The engine gets only bytes, since it would take a string for a path."""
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
    """The engine's options for tools. Agents send their usual choice even when they offer none."""
    if len(tools) > MOST_TOOLS:  # in several namespaces
        raise ApiError(f"there are {len(tools):,} tools, and the limit is {MOST_TOOLS:,}")
    if tools:
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice not in (None, "none", "auto"):
        raise ApiError("tool_choice asks for a call, but there are no tools", param="tool_choice")
    return {}


def with_verbosity(instructions: str | None, verbosity: Verbosity) -> str | None:
    """Adds `verbosity` to the system message, since no model here was trained on the setting."""
    return "\n\n".join(filter(None, [instructions, _VERBOSITY[verbosity]])) or None


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def logprob_entries(
    tokenizer: treadle.Tokenizer, tokens: Iterable[treadle.TextToken]
) -> list[dict[str, Any]]:
    """OpenAI's logprobs for the tokens that wrote a reply's text. Their bytes add up to it."""

    def entry(data: bytes, logprob: float) -> dict[str, Any]:
        return {
            "token": data.decode(errors="replace"),
            "logprob": finite(logprob),
            "bytes": [*data],
        }

    def alternatives(score: treadle.TokenLogprob) -> list[dict[str, Any]]:
        return [entry(tokenizer.token_bytes(token_id), logprob) for token_id, logprob in score.top]

    return [
        entry(token.data, token.logprob.logprob) | {"top_logprobs": alternatives(token.logprob)}
        for token in tokens
        if token.data
    ]
