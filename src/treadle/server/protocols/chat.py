"""`/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Any

import treadle
from treadle.server.asks import assistant_message
from treadle.server.json_text import to_json
from treadle.server.lanes import unless_small
from treadle.server.protocols.chat_request import ChatBody
from treadle.server.protocols.chunks import ChunkWriter
from treadle.server.protocols.common import logprob_entries
from treadle.server.replying import Answer
from treadle.server.service import Service


async def create_chat_completion(service: Service, body: ChatBody) -> Answer:
    """OpenAI's chat completions."""
    return Answer(service, await unless_small(body.size, body.ask), ChatWriter(body.stream_options))


class ChatWriter(ChunkWriter):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def whole(self, results: list[treadle.Generation]) -> dict[str, Any]:
        return self.envelope([self._choice(out) for out in results], results)

    def begin(self) -> str:
        role = '"delta":{"role":"assistant","content":""}'
        return "".join(self.chunk(index, role, None, None) for index in range(self.samples))

    def write(self, index: int, delta: treadle.Delta) -> str:
        fields = [f'"content":{to_json(delta.text)}'] if delta.text else []
        if delta.reasoning:
            fields.append(f'"reasoning_content":{to_json(delta.reasoning)}')
        if delta.tool_calls:
            fields.append(f'"tool_calls":{to_json([_call(call) for call in delta.tool_calls])}')
        events = ""
        is_scored = delta.text_tokens and any(token.data for token in delta.text_tokens)
        if fields or is_scored:
            logprobs = self._logprobs(delta.text_tokens) if is_scored else None
            events = self.chunk(index, f'"delta":{{{",".join(fields)}}}', logprobs, None)
        if delta.result:
            events += self.chunk(index, '"delta":{}', None, delta.result.finish_reason)
        return events

    def _choice(self, out: treadle.Generation) -> dict[str, Any]:
        content = None if out.tool_calls and not out.text else out.text
        return {
            "message": assistant_message(out) | {"content": content, "refusal": None},
            "logprobs": None if out.logprobs is None else self._logprobs(out.text_tokens or ()),
            "finish_reason": out.finish_reason,
        }

    def _logprobs(self, tokens: Sequence[treadle.TextToken]) -> dict[str, Any]:
        return {"content": logprob_entries(self.tokenizer, tokens), "refusal": None}


def _call(call: treadle.ToolCallDelta) -> dict[str, Any]:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
