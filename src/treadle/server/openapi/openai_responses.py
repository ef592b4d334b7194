"""The replies of OpenAI's responses and conversations."""

from typing import Any, Literal

from treadle.server.openapi.openai import LOGPROB
from treadle.server.openapi.shapes import AnyObject, Named, ReplyShape

_TEXT = {"type": "output_text", "text": str, "annotations": [AnyObject], "logprobs": [LOGPROB]}
_THOUGHT = {"type": "reasoning_text", "text": str}
_HEAD = {"id": str, "status": Literal["in_progress", "completed", "incomplete"]}
_CALL = _HEAD | {"call_id": str, "name": str, "namespace?": str}
_ITEM = Named(
    "OutputItem",
    (
        _HEAD | {"type": "message", "role": "assistant", "content": [_TEXT]},
        _HEAD | {"type": "reasoning", "summary": [AnyObject], "content": [_THOUGHT]},
        _CALL | {"type": "function_call", "arguments": str},
        _CALL | {"type": "custom_tool_call", "input": str},
    ),
)
_USAGE = {
    "input_tokens": int,
    "input_tokens_details": {"cached_tokens": int, "cache_write_tokens": int},
    "output_tokens": int,
    "output_tokens_details": {"reasoning_tokens": int},
    "total_tokens": int,
}
_RESPONSE = Named(
    "Response",
    {
        "id": str,
        "object": "response",
        "created_at": int,
        "model": str,
        "status": Literal["in_progress", "completed", "incomplete", "failed"],
        "error": ({"code": str, "message": str}, None),
        "incomplete_details": ({"reason": "max_output_tokens"}, None),
        "output": [_ITEM],
        "usage": (_USAGE, None),
        "instructions": str | None,
        "max_output_tokens": int | None,
        "metadata": AnyObject,
        "parallel_tool_calls": bool,
        "previous_response_id": str | None,
        "reasoning": AnyObject,
        "store": bool,
        "temperature": float | None,
        "text": AnyObject,
        "tool_choice": str | AnyObject,
        "tools": [AnyObject],
        "top_p": float | None,
    },
    "The fields from `instructions` on repeat the request's.",
)


def _event(names: str, **fields: Any) -> dict[str, Any]:
    kinds = tuple(f"response.{name}" for name in names.split())
    return {"type": kinds if len(kinds) > 1 else kinds[0], "sequence_number": int, **fields}


_IN_ITEM = {"item_id": str, "output_index": int}
_IN_PART = _IN_ITEM | {"content_index": int}
_EVENT = Named(
    "ResponseEvent",
    (
        _event("created in_progress completed incomplete failed", response=_RESPONSE),
        _event("output_item.added output_item.done", output_index=int, item=_ITEM),
        _event("content_part.added content_part.done", **_IN_PART, part=(_TEXT, _THOUGHT)),
        _event("output_text.delta", **_IN_PART, delta=str, logprobs=[LOGPROB]),
        _event("output_text.done", **_IN_PART, text=str, logprobs=[LOGPROB]),
        _event("reasoning_text.delta", **_IN_PART, delta=str),
        _event("reasoning_text.done", **_IN_PART, text=str),
        _event("function_call_arguments.delta custom_tool_call_input.delta", **_IN_ITEM, delta=str),
        _event("function_call_arguments.done", **_IN_ITEM, name=str, arguments=str),
        _event("custom_tool_call_input.done", **_IN_ITEM, name=str, input=str),
    ),
)
_CONVERSATION = Named(
    "Conversation",
    {"id": str, "object": "conversation", "created_at": int, "metadata": dict[str, str]},
)
_DELETED = {"id": str, "deleted": True}

REPLIES = {
    "POST /v1/responses": ReplyShape(_RESPONSE, event=_EVENT),
    "GET /v1/responses/{response_id}": ReplyShape(_RESPONSE),
    "DELETE /v1/responses/{response_id}": ReplyShape(_DELETED | {"object": "response"}),
    "POST /v1/conversations": ReplyShape(_CONVERSATION),
    "GET /v1/conversations/{conversation_id}": ReplyShape(_CONVERSATION),
    "DELETE /v1/conversations/{conversation_id}": ReplyShape(
        _DELETED | {"object": "conversation.deleted"}
    ),
}
