"""The envelope that OpenAI's two kinds of completion share."""

import time
from typing import Any

import treadle
from treadle.server.asks import Ask
from treadle.server.json_text import to_json, to_json_in_pieces
from treadle.server.protocols.common import StreamOptions, new_id, openai_usage
from treadle.server.writer import Writer


class ChunkWriter(Writer):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, stream_options: StreamOptions | None) -> None:
        self._sends_usage = bool(stream_options and stream_options.include_usage)

    async def prepare(self, name: str, model: treadle.Model, ask: Ask) -> None:
        await super().prepare(name, model, ask)
        self.samples = ask.samples
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_kind,
            "created": int(time.time()),
            "model": name,
        }
        head = self._head | {"usage": None} if self._sends_usage else self._head
        self._opening = f'data: {to_json(head)[:-1]},"choices":[{{"index":'

    def chunk(self, index: int, field: str, logprobs: object, reason: str | None) -> str:
        """`field` is JSON already: a name, a colon and a value. An encoder is far slower."""
        scores = "null" if logprobs is None else to_json_in_pieces(logprobs)
        end = f'"{reason}"' if reason else "null"
        return f'{self._opening}{index},{field},"logprobs":{scores},"finish_reason":{end}}}]}}\n\n'

    def usage(self, results: list[treadle.Generation]) -> dict[str, Any]:
        return openai_usage(results, self.samples)

    def envelope(
        self, choices: list[dict[str, Any]], results: list[treadle.Generation]
    ) -> dict[str, Any]:
        numbered = [{"index": index, **choice} for index, choice in enumerate(choices)]
        body = {"object": self.whole_kind, "choices": numbered, "usage": self.usage(results)}
        return self._head | body

    def end(self, results: list[treadle.Generation]) -> str:
        if not self._sends_usage:
            return super().end(results)
        last = self._head | {"choices": [], "usage": self.usage(results)}
        return f"data: {to_json(last)}\n\n{super().end(results)}"
