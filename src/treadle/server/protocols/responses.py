"""`/v1/responses`."""

import itertools
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import from_json

import treadle
from treadle.server.api import json_response, sized_response
from treadle.server.asks import Ask
from treadle.server.errors import ApiError, unsupported
from treadle.server.guards import owner_of
from treadle.server.json_text import to_json
from treadle.server.lanes import unless_small
from treadle.server.protocols.blocks import Block, BlockWriter, blocks_of, named_event
from treadle.server.protocols.common import logprob_entries, new_id
from treadle.server.protocols.responses_request import ResponsesBody
from treadle.server.protocols.responses_tools import offered
from treadle.server.replying import Answer
from treadle.server.response_store import Shelf
from treadle.server.service import Service

# By the type of an item: how the names of its events begin, and the field that grows.
_STREAMS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
}


async def create_response(service: Service, body: ResponsesBody) -> Answer:
    """OpenAI's responses."""
    shelf = Shelf(service.responses, body.owner)
    ask = await unless_small(body.size, body.ask, shelf)
    return Answer(service, ask, await unless_small(body.size, ResponseWriter, body, shelf))


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    def shelf_of(request: Request) -> Shelf:
        return Shelf(service.responses, owner_of(request.scope, service.settings))

    @router.get("/v1/responses/{response_id}")
    async def get_response(request: Request, response_id: str, stream: bool = False) -> Response:
        """A stored response, as it was when it ended."""
        if stream:
            raise unsupported("stream", "a stored response comes whole")
        shelf = shelf_of(request)
        stored = shelf.response(response_id)
        return await sized_response(shelf.taken, lambda: stored.response)

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Response:
        shelf_of(request).delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    return router


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, shelf: Shelf) -> None:
        super().__init__()
        self.model = body.model or ""
        self._shelf, self._tools = shelf, offered(body.tools)
        self._echoed = body.model_dump(include=_ECHOED)
        self._id, self._created = new_id(""), int(time.time())
        self._numbers = itertools.count()
        self._items: list[dict[str, Any]] = []  # that are done
        self._scores: list[dict[str, Any]] = []  # of the open block
        self._scores_sent = 0
        self._has_begun = False

    async def prepare(self, name: str, model: treadle.Model, ask: Ask) -> None:
        await super().prepare(name, model, ask)
        self._ask = ask

    def size(self, results: list[treadle.Generation]) -> int:
        return super().size(results) + self._ask.size

    def whole(self, results: list[treadle.Generation]) -> dict[str, Any]:
        [out] = results
        blocks = list(blocks_of(out))
        self._scores = logprob_entries(self.tokenizer, out.text_tokens or ())
        for block in blocks:
            is_cut_short = block is blocks[-1] and out.finish_reason == "length"
            self._items.append(self._item(block, "incomplete" if is_cut_short else "completed"))
        return self._finished(out)

    def begin(self) -> str:
        self._has_begun = True
        return self._event("response.created", response=self._response()) + self.keep_alive()

    def write(self, index: int, delta: treadle.Delta) -> str:
        if delta.text_tokens:
            self._scores += logprob_entries(self.tokenizer, delta.text_tokens)
        return super().write(index, delta)

    def opened(self, block: Block) -> str:
        item, index = self._item(block, "in_progress"), len(self._items)
        self._stream, self._field = _STREAMS[item["type"]]
        self._place = {"item_id": item["id"], "output_index": index}
        parts = item.get("content")
        if parts:
            item["content"], self._place["content_index"] = [], 0
        kind = f"{self._stream}.delta"
        self._opening = named_event(kind, **self._place).removesuffix("}\n\n")
        events = self._event("response.output_item.added", output_index=index, item=item)
        if parts:
            events += self._event("response.content_part.added", **self._place, part=parts[0])
        return events

    def extended(self, block: Block, piece: str) -> str:
        if self._field == "input":  # it is inside a JSON string, so it is sent when it is whole
            return ""
        logprobs = ',"logprobs":[]' if block.kind == "text" else ""
        if logprobs and self._scores:
            unsent, self._scores_sent = self._scores[self._scores_sent :], len(self._scores)
            logprobs = f',"logprobs":{to_json(unsent)}'
        number = next(self._numbers)
        return (
            f'{self._opening},"sequence_number":{number},"delta":{to_json(piece)}{logprobs}}}\n\n'
        )

    def closed(self, block: Block, is_cut_short: bool) -> str:
        item = self._item(block, "incomplete" if is_cut_short else "completed")
        whole = item.get("content", [item])[0]
        events = ""
        if self._field == "input":
            events = self._event(f"{self._stream}.delta", **self._place, delta=item["input"])
        done = {name: whole[name] for name in (self._field, "logprobs", "name") if name in whole}
        events += self._event(f"{self._stream}.done", **self._place, **done)
        if "content" in item:
            events += self._event("response.content_part.done", **self._place, part=whole)
        events += self._event("response.output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)
        if block.kind == "text":
            self._scores, self._scores_sent = [], 0
        return events

    def end(self, results: list[treadle.Generation]) -> str:
        response = self._finished(results[0])
        return self._event(f"response.{response['status']}", response=response)

    def keep_alive(self) -> str:
        """Codex counts only events as signs of life."""
        if not self._has_begun:
            return super().keep_alive()
        return self._event("response.in_progress", response=self._response())

    def fail(self, error: ApiError) -> str:
        problem = {"code": error.code or "server_error", "message": str(error)}
        failed = self._response() | {"status": "failed", "error": problem}
        return self._event("response.failed", response=failed)

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(kind, sequence_number=next(self._numbers), **fields)

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        def item(prefix: str, kind: str, **fields: Any) -> dict[str, Any]:
            item_id = f"{prefix}_{self._id}{len(self._items)}"
            return {"id": item_id, "type": kind, "status": status, **fields}

        if block.kind == "reasoning":
            thought = {"type": "reasoning_text", "text": block.text}
            return item("rs", "reasoning", summary=[], content=[thought])
        if block.kind == "text":
            logprobs = self._scores if block.pieces else []
            part = {
                "type": "output_text",
                "text": block.text,
                "annotations": [],
                "logprobs": logprobs,
            }
            return item("msg", "message", role="assistant", content=[part])
        call, known = {"call_id": block.call_id, "name": block.name}, self._tools.get(block.name)
        if known and known.namespace:
            call |= {"name": known.tool.name, "namespace": known.namespace}
        if known and known.tool.type == "custom":
            return item("ctc", "custom_tool_call", **call, input=_custom_input(block.text))
        return item("fc", "function_call", **call, arguments=block.text)

    def _response(self) -> dict[str, Any]:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            **self._echoed,
        }

    def _finished(self, out: treadle.Generation) -> dict[str, Any]:
        is_cut_short = out.finish_reason == "length"
        response = self._response() | {
            "status": "incomplete" if is_cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "usage": {
                "input_tokens": out.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": out.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": len(out.token_ids),
                "output_tokens_details": {"reasoning_tokens": out.reasoning_tokens},
                "total_tokens": out.prompt_tokens + len(out.token_ids),
            },
        }
        if response["store"]:
            response["store"] = self._shelf.keep(response, self._ask.answered(out))
        return response


def _custom_input(arguments: str) -> str:
    """The text inside a call's arguments, which may have been cut short."""
    try:
        text = from_json(arguments, allow_partial="trailing-strings").get("input", "")
    except (ValueError, AttributeError):
        return arguments
    return text if isinstance(text, str) else arguments
