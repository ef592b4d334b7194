"""`/v1/messages` and its token counting."""

from dataclasses import replace
from typing import Any

import treadle
from treadle.server.asks import Ask
from treadle.server.errors import ApiError
from treadle.server.json_text import parse_json, to_json
from treadle.server.lanes import on_thread, unless_small
from treadle.server.protocols.anthropic_request import MessagesBody
from treadle.server.protocols.blocks import Block, BlockWriter, blocks_of, named_event
from treadle.server.protocols.common import new_id
from treadle.server.replying import Answer
from treadle.server.service import Service
from treadle.server.writer import Writer

_SIGNATURE = "unsigned"  # some clients drop a thinking block that has none
_DELTAS = {
    "reasoning": '"thinking_delta","thinking"',
    "text": '"text_delta","text"',
    "call": '"input_json_delta","partial_json"',
}


async def create_message(service: Service, body: MessagesBody) -> Answer:
    """Anthropic's messages."""
    return Answer(service, await unless_small(body.size, body.ask), MessageWriter())


async def count_message_tokens(service: Service, body: MessagesBody) -> Answer:
    """The length of the prompt that the same message would have."""
    ask = await unless_small(body.size, body.ask)
    return Answer(service, replace(ask, stream=False, generates=False), _CountWriter())


async def _count(model: treadle.Model, ask: Ask) -> int:
    return await on_thread(
        ask.size, lambda: model.count_tokens(ask.engine_prompts()[0], **ask.options)
    )


class _CountWriter(Writer):
    async def prepare(self, name: str, model: treadle.Model, ask: Ask) -> None:
        self._count = await _count(model, ask)

    def whole(self, results: list[treadle.Generation]) -> dict[str, Any]:
        return {"input_tokens": self._count}


class MessageWriter(BlockWriter):
    async def prepare(self, name: str, model: treadle.Model, ask: Ask) -> None:
        await super().prepare(name, model, ask)
        self._prompt_tokens = await _count(model, ask) if ask.stream else 0

    def whole(self, results: list[treadle.Generation]) -> dict[str, Any]:
        [out] = results
        return self._message([_content(block) for block in blocks_of(out)], _stop(out), _usage(out))

    def begin(self) -> str:
        usage = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
        stop = {"stop_reason": None, "stop_sequence": None}
        return named_event("message_start", message=self._message([], stop, usage))

    def opened(self, block: Block) -> str:
        index = len(self.blocks) - 1
        self._opening = (
            'event: content_block_delta\ndata: {"type":"content_block_delta",'
            f'"index":{index},"delta":{{"type":{_DELTAS[block.kind]}:'
        )
        return named_event("content_block_start", index=index, content_block=_content(block))

    def extended(self, block: Block, piece: str) -> str:
        return f"{self._opening}{to_json(piece)}}}}}\n\n"

    def closed(self, block: Block, is_cut_short: bool) -> str:
        index, events = len(self.blocks) - 1, ""
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            events = named_event("content_block_delta", index=index, delta=delta)
        return events + named_event("content_block_stop", index=index)

    def end(self, results: list[treadle.Generation]) -> str:
        [out] = results
        last = named_event("message_delta", delta=_stop(out), usage=_usage(out))
        return last + named_event("message_stop")

    def keep_alive(self) -> str:
        return named_event("ping")

    def fail(self, error: ApiError) -> str:
        return named_event("error", error=error.for_anthropic()["error"])

    def _message(
        self, content: list[dict[str, Any]], stop: dict[str, Any], usage: dict[str, Any]
    ) -> dict[str, Any]:
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": content, **stop, "usage": usage}


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        signature = _SIGNATURE if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = parse_json(block.text, "a call")
    except ApiError:  # it has only begun, or was cut short
        arguments = {}
    arguments = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _stop(out: treadle.Generation) -> dict[str, Any]:
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(out.finish_reason)
    if not reason and out.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": out.stop_string}
    return {"stop_reason": reason or "end_turn", "stop_sequence": None}


def _usage(out: treadle.Generation) -> dict[str, Any]:
    """Here the cached tokens are not among the input tokens."""
    return {
        "input_tokens": out.prompt_tokens - out.cached_tokens,
        "cache_read_input_tokens": out.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(out.token_ids),
    }
