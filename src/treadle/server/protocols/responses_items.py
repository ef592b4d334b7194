"""The input items of `/v1/responses`, and the messages that they make."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from treadle.server.asks import Message
from treadle.server.bodies import Many, Part
from treadle.server.errors import ApiError
from treadle.server.protocols import common
from treadle.server.protocols.chat_request import RefusalPart
from treadle.server.protocols.responses_tools import flat_name
from treadle.server.response_store import Shelf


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


Content = str | Many[Annotated[InputText | InputImage | RefusalPart, Field(discriminator="type")]]


class MessageItem(Part):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: Many[InputText] = Field(default_factory=list)
    summary: Many[InputText] = Field(default_factory=list)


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


class ItemReference(Part):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    """Messages and references may leave their type out."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]
_MOST_REFERRED_BYTES = 2**26  # a few bytes of a request can name the same item again and again


def _resolved(item: Item, shelf: Shelf) -> Item:
    if not isinstance(item, ItemReference):
        return item
    stored = shelf.item(item.id)
    if shelf.taken > _MOST_REFERRED_BYTES:
        raise ApiError(f"the references stand for over {_MOST_REFERRED_BYTES:,} bytes, their limit")
    if stored["type"] == "message":
        return MessageItem.model_validate(stored)
    return (ReasoningItem if stored["type"] == "reasoning" else CallItem).model_validate(stored)


def messages_of(items: Sequence[Item], shelf: Shelf) -> list[Message]:
    """An assistant's reasoning, text and calls are items of their own, but make one message."""
    messages: Many[Message] = []

    def assistant(*, joins: bool) -> Message:
        if not (joins and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for given in items:
        match item := _resolved(given, shelf):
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
