"""The tools and input items of OpenAI's responses, as the engine's functions and messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from treadle.server.api_error import ApiError, unsupported
from treadle.server.protocols import common
from treadle.server.protocols.common import RefusalPart
from treadle.server.protocols.interface import Message
from treadle.server.stores import ResponseStoreView
from treadle.server.validation import BoundedList, ProtocolModel, ToolList

_MOST_REFERRED_BYTES = 2**26  # a few bytes of a request can name the same item again and again
_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class FunctionTool(ProtocolModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def convert(self, name: str) -> dict[str, Any]:
        return common.function_tool(name, self.description, self.parameters, self.strict)


class CustomFormat(ProtocolModel):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class CustomTool(ProtocolModel):
    """A tool that takes free text. The model is shown a function of one string."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: CustomFormat = Field(default_factory=CustomFormat)

    def convert(self, name: str) -> dict[str, Any]:
        description, form = self.description, self.format
        if form.definition:
            description += f"\n\nThe input follows this {form.syntax} grammar:\n{form.definition}"
        return common.function_tool(name, description, _ONE_TEXT)


class NamespaceTool(ProtocolModel):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: ToolList[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class HostedTool(ProtocolModel):
    """A tool that OpenAI would run. Codex always offers some, and the model is not shown them."""

    type: Literal["web_search", "web_search_preview", "image_generation", "tool_search"]


ResponsesTool = Annotated[
    FunctionTool | CustomTool | NamespaceTool | HostedTool, Field(discriminator="type")
]


class OfferedTool(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: str | None = None


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def offered_tools(tools: Sequence[ResponsesTool]) -> dict[str, OfferedTool]:
    """The client's own tools, by the flat names that the model sees."""
    found: list[OfferedTool] = []
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            found += [OfferedTool(inner, tool.name) for inner in tool.tools]
        elif not isinstance(tool, HostedTool):
            found.append(OfferedTool(tool))
    if tools and not found:
        raise unsupported("tools", f"the server runs no tool of its own, such as {tools[0].type}")
    return {flat_name(each.namespace, each.tool.name): each for each in found}


class InputText(ProtocolModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def convert(self) -> dict[str, Any]:
        return common.text_part(self.text)


class InputImage(ProtocolModel):
    type: Literal["input_image"]
    image_url: str

    def convert(self) -> dict[str, Any]:
        return common.image_part(self.image_url)


Content = (
    str | BoundedList[Annotated[InputText | InputImage | RefusalPart, Field(discriminator="type")]]
)


class MessageItem(ProtocolModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(ProtocolModel):
    type: Literal["reasoning"]
    content: BoundedList[InputText] = Field(default_factory=list)
    summary: BoundedList[InputText] = Field(default_factory=list)


class CallItem(ProtocolModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""

    def convert(self) -> dict[str, Any]:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        return common.function_call(self.call_id, flat_name(self.namespace, self.name), arguments)


class CallOutputItem(ProtocolModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ItemReference(ProtocolModel):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    """Messages and references may leave their type out."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


def _resolved(item: InputItem, store: ResponseStoreView) -> InputItem:
    if not isinstance(item, ItemReference):
        return item
    stored = store.item(item.id)
    if store.bytes_read > _MOST_REFERRED_BYTES:
        raise ApiError(f"the references stand for over {_MOST_REFERRED_BYTES:,} bytes, their limit")
    if stored["type"] == "message":
        return MessageItem.model_validate(stored)
    return (ReasoningItem if stored["type"] == "reasoning" else CallItem).model_validate(stored)


def messages_of(items: Sequence[InputItem], store: ResponseStoreView) -> list[Message]:
    """Converts items to messages. An assistant's reasoning, text and calls join into one."""
    messages: list[Message] = []

    def assistant(*, joins: bool) -> Message:
        if not (joins and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for given in items:
        match item := _resolved(given, store):
            case ReasoningItem():
                if text := "".join(part.text for part in item.content or item.summary):
                    assistant(joins=False)["reasoning_content"] = text
            case CallItem():
                assistant(joins=True).setdefault("tool_calls", []).append(item.convert())
            case CallOutputItem():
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
    return [part.convert() for part in content]
