"""The one form of request that every protocol is translated into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from sys import getsizeof
from typing import Any

import treadle
from treadle.server.errors import ApiError
from treadle.server.json_text import refuse_crowded
from treadle.server.settings import MAX_IMAGES, MAX_REPLIES

Message = dict[str, Any]
_ALWAYS_TOKENIZED = 2**20  # bytes
_LONGEST_MEAN_TOKEN = 32  # bytes: real text has about four


@dataclass(frozen=True, kw_only=True)
class Ask:
    """Either raw `prompts` or `messages`, all rebuilt from known fields."""

    model: str | None = None
    prompts: Sequence[str | list[int]] = ()
    messages: Sequence[Message] = ()
    instructions: str | None = None  # a system message, which no conversation keeps
    conversation: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # `treadle.GenerationOptions`
    stream: bool = False
    generates: bool = True  # or else it is only prepared
    size: int = 0  # about its bytes, which choose its lane

    @property
    def samples(self) -> int:
        return int(self.options.get("n") or 1)

    @property
    def replies(self) -> int:
        return max(len(self.prompts), 1) * self.samples

    def check_replies(self) -> None:
        if self.replies > MAX_REPLIES:
            raise ApiError(
                f"the prompts times n make {self.replies} replies, and the limit is {MAX_REPLIES}"
            )

    def engine_prompts(self) -> list[Any]:
        if self.prompts:
            return list(self.prompts)
        if not self.messages:
            raise ApiError("there are no messages: a chat needs at least one")
        parts = [p for m in self.messages if isinstance(m["content"], list) for p in m["content"]]
        if (images := sum(part["type"] == "image" for part in parts)) > MAX_IMAGES:
            raise ApiError(f"there are {images} images, and the limit is {MAX_IMAGES}")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [[*system, *self.messages]]

    def refuse_huge(self, context: int) -> None:
        """Tokenising megabytes would take seconds, only to say the same."""
        texts = [[prompt] for prompt in self.prompts if isinstance(prompt, str)]
        shown = [self.options.get(name) for name in ("tools", "chat_template_kwargs")]
        chat = [self.instructions, self.messages, *shown]
        size = max(map(text_bytes, [*texts, chat]))
        if size > max(_ALWAYS_TOKENIZED, _LONGEST_MEAN_TOKEN * context):
            raise treadle.InputError(
                f"the prompt's {size:,} bytes are too many: the context is {context} tokens"
            )
        calls = [call["function"] for each in self.messages for call in each.get("tool_calls", ())]
        arguments = [call["arguments"] for call in calls if isinstance(call["arguments"], str)]
        refuse_crowded(arguments, "the arguments of the tool calls")

    def answered(self, out: treadle.Generation) -> list[Message]:
        """Its messages, and then the reply."""
        reply = assistant_message(out)
        if not (self.messages and self.options.get("continue_final_message")):
            return [*self.messages, reply]
        *earlier, last = self.messages
        begun = last["content"]
        parts = [{"type": "text", "text": begun}] if isinstance(begun, str) else begun
        return [*earlier, last | reply | {"content": [*parts, {"type": "text", "text": out.text}]}]


def assistant_message(out: treadle.Generation) -> Message:
    extras = {"reasoning_content": out.reasoning, "tool_calls": out.tool_calls}
    return {"role": "assistant", "content": out.text, **{k: v for k, v in extras.items() if v}}


def footprint(value: object) -> int:
    """About the bytes that plain data takes in memory."""
    if isinstance(value, dict):
        return getsizeof(value) + sum(map(footprint, chain(value, value.values())))
    inside = sum(map(footprint, value)) if isinstance(value, list | tuple) else 0
    return getsizeof(value) + inside


def text_bytes(value: object) -> int:
    """Of all the text in plain data, in UTF-8. They decide the cost of tokenising it."""
    if isinstance(value, str):
        return len(value if value.isascii() else value.encode(errors="replace"))
    if isinstance(value, dict):
        return sum(map(text_bytes, chain(value, value.values())))
    if isinstance(value, list):
        return sum(map(text_bytes, value))
    return len(str(value)) if isinstance(value, int | float) else 0
