"""The replies of OpenAI's completions, chat completions and embeddings, and of reranking."""

from typing import Literal

from treadle.server.openapi.shapes import Named, ReplyShape

ERROR = Named(
    "OpenAIError",
    {"error": {"message": str, "type": str, "param": str | None, "code": str | None}},
)
_SCORE = {"token": str, "logprob": float, "bytes": [int]}
LOGPROB = Named("TextLogprob", _SCORE | {"top_logprobs": [_SCORE]})
_REASON = Literal["stop", "length", "tool_calls"]
_USAGE = Named(
    "CompletionUsage",
    {
        "prompt_tokens": int,
        "completion_tokens": int,
        "total_tokens": int,
        "prompt_tokens_details": {"cached_tokens": int},
        "completion_tokens_details": {"reasoning_tokens": int},
    },
)


def _choices(name: str, kinds: tuple[str, str], whole: object, part: object) -> ReplyShape:
    """The envelope of a reply, and that of its chunks. `kinds` has the `object` of each."""
    head = {"id": str, "created": int, "model": str}
    reply = head | {"object": kinds[0], "choices": [whole], "usage": _USAGE}
    chunk = head | {"object": kinds[1], "choices": [part], "usage?": (_USAGE, None)}
    ending = "After the last comes an event whose data is [DONE], which is not JSON."
    return ReplyShape(Named(name, reply), event=(Named(f"{name}Chunk", chunk, ending), ERROR))


_CALL = {"id": str, "type": "function", "function": {"name": str, "arguments": str}}
_CALL_DELTA = {
    "index": int,
    "id?": str,
    "type?": "function",
    "function": {"name?": str, "arguments": str},
}
_CHAT_CHOICE = {"index": int, "logprobs": ({"content": [LOGPROB], "refusal": None}, None)}
_MESSAGE = {
    "role": "assistant",
    "content": str | None,
    "refusal": None,
    "reasoning_content?": str,
    "tool_calls?": [_CALL],
}
_DELTA = {
    "role?": "assistant",
    "content?": str,
    "reasoning_content?": str,
    "tool_calls?": [_CALL_DELTA],
}
_TEXT_LOGPROBS = Named(
    "CompletionLogprobs",
    {
        "tokens": [str],
        "token_logprobs": [float | None],
        "top_logprobs": [dict[str, float] | None],
        "text_offset": [int],
    },
    "The first token of an echoed prompt has no scores.",
)
_TEXT_CHOICE = {"index": int, "text": str, "logprobs": (_TEXT_LOGPROBS, None)}
_VECTOR = {"object": "embedding", "index": int, "embedding": ([float], str), "truncated?": True}
_EMBEDDINGS = Named(
    "EmbeddingList",
    {
        "object": "list",
        "model": str,
        "data": [_VECTOR],
        "usage": {"prompt_tokens": int, "total_tokens": int},
    },
    "A vector that is a string is float32 values in base64.",
)
_RANKED = {"index": int, "relevance_score": float, "document?": {"text": str}, "truncated?": True}
_RANKING = Named(
    "Ranking", {"id": str, "model": str, "results": [_RANKED], "usage": {"total_tokens": int}}
)

REPLIES = {
    "POST /v1/chat/completions": _choices(
        "ChatCompletion",
        ("chat.completion", "chat.completion.chunk"),
        _CHAT_CHOICE | {"message": _MESSAGE, "finish_reason": _REASON},
        _CHAT_CHOICE | {"delta": _DELTA, "finish_reason": (_REASON, None)},
    ),
    "POST /v1/completions": _choices(
        "Completion",
        ("text_completion", "text_completion"),
        _TEXT_CHOICE | {"finish_reason": _REASON},
        _TEXT_CHOICE | {"finish_reason": (_REASON, None)},
    ),
    "POST /v1/embeddings": ReplyShape(_EMBEDDINGS),
    "POST /v1/rerank": ReplyShape(_RANKING),
    "POST /v2/rerank": ReplyShape(_RANKING),
}
