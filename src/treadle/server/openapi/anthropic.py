"""The replies of Anthropic's messages."""

from typing import Literal

from treadle.server.openapi.shapes import AnyObject, Named, ReplyShape

ERROR = Named("AnthropicError", {"type": "error", "error": {"type": str, "message": str}})
_BLOCK = Named(
    "AnthropicBlock",
    (
        {"type": "text", "text": str},
        {"type": "thinking", "thinking": str, "signature": str},
        {"type": "tool_use", "id": str, "name": str, "input": AnyObject},
    ),
)
_STOP = {
    "stop_reason": Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None,
    "stop_sequence": str | None,
}
_USAGE = Named(
    "AnthropicUsage",
    {
        "input_tokens": int,
        "cache_read_input_tokens?": int,
        "cache_creation_input_tokens?": int,
        "output_tokens": int,
    },
    "In the final counts, `input_tokens` leaves out those read from the cache.",
)
_HEAD = {"id": str, "type": "message", "role": "assistant", "model": str}
_MESSAGE = Named("AnthropicReply", _HEAD | {"content": [_BLOCK], **_STOP, "usage": _USAGE})
_DELTA = (
    {"type": "text_delta", "text": str},
    {"type": "thinking_delta", "thinking": str},
    {"type": "signature_delta", "signature": str},
    {"type": "input_json_delta", "partial_json": str},
)
_EVENT = Named(
    "AnthropicEvent",
    (
        {"type": "message_start", "message": _MESSAGE},
        {"type": "content_block_start", "index": int, "content_block": _BLOCK},
        {"type": "content_block_delta", "index": int, "delta": _DELTA},
        {"type": "content_block_stop", "index": int},
        {"type": "message_delta", "delta": _STOP, "usage": _USAGE},
        {"type": Literal["message_stop", "ping"]},
        ERROR,
    ),
)

REPLIES = {
    "POST /v1/messages": ReplyShape(_MESSAGE, event=_EVENT),
    "POST /v1/messages/count_tokens": ReplyShape({"input_tokens": int}),
}
