"""The replies of Treadle's own routes, and of those about models."""

import treadle
from treadle.server.openapi.shapes import Named, ReplyShape

UNHEALTHY = {"status": "error", "error": str}
_MODEL = Named(
    "ModelCard",
    {
        "id": str,
        "parent?": str,
        "object": "model",
        "created": int,
        "owned_by": "treadle",
        "max_model_len": int | None,
        "version": int,
        "state": str,
        "tasks": [str],
        "type": "model",
        "display_name": str,
        "created_at": str,
        "lifecycle": "active",
        "max_input_tokens": int | None,
    },
    "A model or its adapter, in OpenAI's fields and then Anthropic's.",
)
_PAGING = {"has_more": False, "first_id": str | None, "last_id": str | None}
_TOKENS = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), str | None)

REPLIES = {
    "POST /generate": ReplyShape({"text": str}),
    "POST /tokenize": ReplyShape({"tokens": [int], "count": int, "max_model_len": int}),
    "POST /detokenize": ReplyShape({"text": str, "prompt": str}),
    "GET /tokenizer_info": ReplyShape(
        _TOKENS | {"chat_template": str | None, "model_max_length": int}
    ),
    "GET /v1/models": ReplyShape({"object": "list", "data": [_MODEL], **_PAGING}),
    "GET /v1/models/{name}": ReplyShape(_MODEL),
    "GET /health": ReplyShape({"status": "ok"}),
    "GET /engine/view": ReplyShape(treadle.EngineView),
    "POST /admin/reload": ReplyShape(_MODEL),
    "POST /admin/adapters/add": ReplyShape(_MODEL),
    "POST /admin/adapters/remove": ReplyShape({"id": str, "object": "model", "deleted": True}),
}
