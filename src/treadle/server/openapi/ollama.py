"""The replies of Ollama's API."""

from typing import Any, Literal

from treadle.server.openapi.shapes import AnyObject, Named, ReplyShape

ERROR = Named("OllamaError", {"error": str})
_SCORE = {"token": str, "logprob": float, "bytes": [int]}
_COUNTS = {"total_duration?": int, "load_duration?": int, "prompt_eval_count?": int}


def _generation(name: str, content: dict[str, Any]) -> ReplyShape:
    part = Named(
        name,
        {
            "model": str,
            "created_at": str,
            **content,
            "logprobs?": [_SCORE | {"top_logprobs?": [_SCORE]}],
            "done": bool,
            "done_reason?": Literal["stop", "length", "load", "unload"],
            **_COUNTS,
            "prompt_eval_duration?": int,
            "eval_count?": int,
            "eval_duration?": int,
        },
        "A reply, or a part of one. The last part has the counts. Durations are in nanoseconds.",
    )
    return ReplyShape(part, line=(part, ERROR))


_CALL = {"id": str, "function": {"index": int, "name": str, "arguments": AnyObject}}
_MESSAGE = {"role": "assistant", "content": str, "thinking?": str, "tool_calls?": [_CALL]}
_PROGRESS = Named(
    "OllamaProgress",
    {"status": str, "digest?": str, "total?": int, "completed?": int},
    "The counts are in bytes. The last status is `success`.",
)
_DETAILS = Named(
    "OllamaDetails",
    {
        "parent_model": str,
        "format": str,
        "family": str,
        "families": [str],
        "parameter_size": str,
        "quantization_level": str,
    },
)
_ENTRY = {"name": str, "model": str, "size": int, "digest": str, "details": _DETAILS}
_LOADED = _ENTRY | {"size_vram": int, "expires_at": str, "context_length": int}
_SHOWN = {
    "modelfile": str,
    **dict.fromkeys(("parameters?", "template?", "system?", "license?"), str),
    "details": _DETAILS,
    "model_info": AnyObject,
    "capabilities": [str],
    "modified_at": str,
}

REPLIES = {
    "GET /api/version": ReplyShape({"version": str}),
    "GET /api/tags": ReplyShape({"models": [_ENTRY | {"modified_at": str}]}),
    "GET /api/ps": ReplyShape({"models": [_LOADED]}),
    "POST /api/show": ReplyShape(_SHOWN),
    "POST /api/chat": _generation("OllamaChatReply", {"message": _MESSAGE}),
    "POST /api/generate": _generation(
        "OllamaGenerateReply", {"response": str, "thinking?": str, "context?": [int]}
    ),
    "POST /api/embed": ReplyShape({"model": str, "embeddings": [[float]], **_COUNTS}),
    "POST /api/embeddings": ReplyShape({"embedding": [float]}),
    "POST /api/pull": ReplyShape(_PROGRESS, line=(_PROGRESS, ERROR)),
}
