"""The input items of `/v1/responses`, and the messages that they make."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from treadle.server.asks import Message
from treadle.server.bodies import Part
from treadle.server.protocols import common
from treadle.server.protocols.chat_request import RefusalPart
from treadle.server.protocols.responses_tools import flat_name


class InputText(Part):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def rebuilt(self) -> dict[str, Any]:
        return common.text_part(self.text)


class InputImage(Part):
    type: Literal["input_image"]
    image_url: str

    def rebuilt(self) -> dict[str, Any]:
        return common.image_part(self.image_url)


Content = str | list[Annotated[InputText | InputImage | RefusalPart, Field(discriminator="type")]]


class MessageItem(Part):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: list[InputText] = Field(default_factory=list)
    summary: list[InputText] = Field(default_factory=list)


class CallItem(Part):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""

    def rebuilt(self) -> dict[str, Any]:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        return common.function_call(self.call_id, flat_name(self.namespace, self.name), arguments)


class OutputItem(Part):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message", **item} if isinstance(item, dict) else item),
]


def messages_of(items: Sequence[Item]) -> list[Message]:
    """An assistant's reasoning, text and calls are items of their own, but make one message."""
    messages: list[Message] = []

    def assistant(*, joins: bool) -> Message:
        if not (joins and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem():
                if text := "".join(part.text for part in item.content or item.summary):
                    assistant(joins=False)["reasoning_content"] = text
            case CallItem():
                assistant(joins=True).setdefault("tool_calls", []).append(item.rebuilt())
            case OutputItem():
                parts = _parts(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": parts})
            case MessageItem(role="assistant"):
                assistant(joins=True)["content"] += _parts(item.content)
            case MessageItem():
                messages.append({"role": item.role, "content": _parts(item.content)})
    return messages


def _parts(content: Content) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [common.text_part(content)]
    return [part.rebuilt() for part in content]
