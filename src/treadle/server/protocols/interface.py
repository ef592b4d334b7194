"""The two ends of a protocol: the request that it makes, and the formatter of its replies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import treadle
from treadle.server.api_error import ApiError
from treadle.server.json_text import refuse_crowded, to_json
from treadle.server.settings import MAX_IMAGES, MAX_REPLIES

Message = dict[str, Any]
BlockKind = Literal["reasoning", "text", "call"]
LOGPROB_BYTES = 64  # about, in JSON
_ALWAYS_TOKENIZED = 2**20  # bytes
_LONGEST_MEAN_TOKEN = 32  # bytes: real text has about four


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """What every protocol's body is translated into. It has raw `prompts`, or `messages`.

    Messages are built anew from validated fields, so no unknown field reaches the engine.
    """

    model: str | None = None
    prompts: Sequence[str | list[int]] = ()
    messages: Sequence[Message] = ()
    instructions: str | None = None  # a system message, which no conversation keeps
    conversation: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # `treadle.GenerationOptions`
    stream: bool = False
    generates: bool = True  # False when `ResponseFormatter.prepare` does all the work
    size: int = 0  # about its bytes, which choose the threads that work on it
    keep_alive: float | None = None  # seconds for which its model stays loaded afterwards
    # Gives the request to run in this one's place, for a protocol that must see the model first.
    for_model: "Callable[[treadle.Model], GenerationRequest] | None" = None

    @property
    def samples(self) -> int:
        return int(self.options.get("n") or 1)

    @property
    def reply_count(self) -> int:
        """Replies are numbered by prompt, and then by sample."""
        return max(len(self.prompts), 1) * self.samples

    def check_reply_count(self) -> None:
        if self.reply_count > MAX_REPLIES:
            raise ApiError(
                f"the prompts times n make {self.reply_count} replies, "
                f"and the limit is {MAX_REPLIES}"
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

    def check_size(self, context: int) -> None:
        """Refuses a prompt far beyond the context, which would take seconds to tokenise."""
        suffix = self.options.get("suffix")
        texts = [[prompt, suffix] for prompt in self.prompts if isinstance(prompt, str)]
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

    def with_reply(self, out: treadle.Generation) -> list[Message]:
        """The request's messages followed by its reply, as a history keeps them."""
        reply = assistant_message(out)
        if not (self.messages and self.options.get("continue_final_message")):
            return [*self.messages, reply]
        *earlier, last = self.messages
        begun = last["content"]
        parts = [{"type": "text", "text": begun}] if isinstance(begun, str) else begun
        return [*earlier, last | reply | {"content": [*parts, {"type": "text", "text": out.text}]}]


class ResponseFormatter:
    """Puts one request's replies into a protocol's words. The `stream_` methods give events."""

    stream_media_type = b"text/event-stream; charset=utf-8"
    model: str
    tokenizer: treadle.Tokenizer
    load_seconds = 0.0  # for which the request waited for its model

    async def prepare(self, name: str, model: treadle.Model, request: GenerationRequest) -> None:
        """Runs before the request, with its history, is queued. It must not keep the model."""
        self.model, self.tokenizer = name, model.tokenizer

    def estimated_bytes(self, results: list[treadle.Generation]) -> int:
        """The size of the response, or with no results that of the stream's start."""
        scores = [out.logprobs for out in results if out.logprobs]
        return LOGPROB_BYTES * sum(len(each) * (1 + len(each[0].top)) for each in scores)

    def response(self, results: list[treadle.Generation]) -> dict[str, Any]:
        """The body of a response that is not streamed."""
        raise NotImplementedError

    def stream_start(self) -> str:
        return ""

    def stream_delta(self, index: int, delta: treadle.Delta) -> str:
        """Called for every token, so it must be quick."""
        raise NotImplementedError

    def stream_end(self, results: list[treadle.Generation]) -> str:
        return "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        """An event that fills a silence. It may come before `prepare`."""
        return ": keep-alive\n\n"

    def stream_error(self, error: ApiError) -> str:
        return f"data: {to_json(error.for_openai())}\n\n"


@dataclass
class ContentBlock:
    """A run of reasoning or of text in a reply, or one tool call."""

    kind: BlockKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of its text, or a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def blocks_of(out: treadle.Generation) -> Iterator[ContentBlock]:
    if out.reasoning:
        yield ContentBlock("reasoning", pieces=[out.reasoning])
    if out.text:
        yield ContentBlock("text", pieces=[out.text])
    for call in out.tool_calls:
        yield ContentBlock(
            "call", call["id"], call["function"]["name"], [call["function"]["arguments"]]
        )


class BlockFormatter(ResponseFormatter):
    """Streams one reply as blocks, each with a start and an end. The last of `blocks` is open."""

    def __init__(self) -> None:
        self.blocks: list[ContentBlock] = []

    def block_start(self, block: ContentBlock) -> str:
        raise NotImplementedError

    def block_delta(self, block: ContentBlock, piece: str) -> str:
        raise NotImplementedError

    def block_end(self, block: ContentBlock, is_cut_short: bool) -> str:
        raise NotImplementedError

    def stream_delta(self, index: int, delta: treadle.Delta) -> str:
        events = self._add("reasoning", delta.reasoning) + self._add("text", delta.text)
        for call in delta.tool_calls:
            if call.id:
                events += self._open(ContentBlock("call", call.id, call.name or ""))
            events += self._add("call", call.arguments)
        if delta.result and self.blocks:
            events += self.block_end(self.blocks[-1], delta.result.finish_reason == "length")
        return events

    def _add(self, kind: BlockKind, piece: str) -> str:
        if not piece:
            return ""
        events = (
            "" if self.blocks and self.blocks[-1].kind == kind else self._open(ContentBlock(kind))
        )
        self.blocks[-1].pieces.append(piece)
        return events + self.block_delta(self.blocks[-1], piece)

    def _open(self, block: ContentBlock) -> str:
        events = self.block_end(self.blocks[-1], False) if self.blocks else ""
        self.blocks.append(block)
        return events + self.block_start(block)


def assistant_message(out: treadle.Generation) -> Message:
    extras = {"reasoning_content": out.reasoning, "tool_calls": out.tool_calls}
    return {"role": "assistant", "content": out.text, **{k: v for k, v in extras.items() if v}}


def text_bytes(value: object) -> int:
    """The UTF-8 length of all the text in plain data, which decides the cost of tokenising it."""
    if isinstance(value, str):
        return len(value if value.isascii() else value.encode(errors="replace"))
    if isinstance(value, dict):
        return sum(map(text_bytes, chain(value, value.values())))
    if isinstance(value, list):
        return sum(map(text_bytes, value))
    return len(str(value)) if isinstance(value, int | float) else 0
