"""Ollama's replies: one object, or a line of JSON for each part and a last one with the counts."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import treadle
from treadle.server.api_error import ApiError
from treadle.server.json_text import to_json, to_json_in_pieces
from treadle.server.protocols.common import finite
from treadle.server.protocols.interface import GenerationRequest, ResponseFormatter

NDJSON = "application/x-ndjson"


class OllamaFormatter(ResponseFormatter):
    """A route supplies `content`, the fields that hold its text."""

    stream_media_type = NDJSON.encode()

    def __init__(self, model: str | None) -> None:
        self._asked, self._arrived = model or "", time.monotonic()

    def content(self, text: str = "", thinking: str = "") -> dict[str, Any]:
        raise NotImplementedError

    async def prepare(self, name: str, model: treadle.Model, request: GenerationRequest) -> None:
        await super().prepare(name, model, request)
        self._asked = self._asked or name  # apps know a reply by their own spelling of the name

    def response(self, results: list[treadle.Generation]) -> dict[str, Any]:
        [out] = results
        scores = (out.logprobs or [])[: -1 if out.stopped_on_eos else None]
        content = self.content(out.text, out.reasoning or "")
        return self.part(content | self._logprobs(scores)) | self.ending(out)

    def empty_response(self, reason: str) -> dict[str, Any]:
        """The answer to a request that only loads or unloads."""
        return self.part(self.content()) | {"done": True, "done_reason": reason}

    def stream_delta(self, index: int, delta: treadle.Delta) -> str:
        is_end_token = delta.result and delta.result.stopped_on_eos
        scores = [delta.logprob] if delta.logprob and not is_end_token else []
        if not (delta.text or delta.reasoning or scores):
            return ""
        content = self.content(delta.text, delta.reasoning)
        return line(self.part(content | self._logprobs(scores)))

    def stream_end(self, results: list[treadle.Generation]) -> str:
        return f"{to_json_in_pieces(self.part(self.content()) | self.ending(results[0]))}\n"

    def keep_alive(self) -> str:
        """An empty part, since clients parse every line."""
        return line(self.part(self.content()))

    def stream_error(self, error: ApiError) -> str:
        return line(error.for_ollama())

    def part(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"model": self._asked, "created_at": timestamp(time.time()), **fields, "done": False}

    def ending(self, out: treadle.Generation) -> dict[str, Any]:
        timings = out.timings
        return {
            "done": True,
            "done_reason": "length" if out.finish_reason == "length" else "stop",
            **durations(self._arrived, self.load_seconds),
            "prompt_eval_count": out.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(timings.time_to_first_token),
            "eval_count": len(out.token_ids),
            "eval_duration": _nanoseconds(timings.total - timings.time_to_first_token),
        }

    def _logprobs(self, scores: Sequence[treadle.TokenLogprob]) -> dict[str, Any]:
        def entry(token_id: int, logprob: float) -> dict[str, Any]:
            data = self.tokenizer.token_bytes(token_id)
            text = data.decode(errors="replace")
            return {"token": text, "logprob": finite(logprob), "bytes": [*data]}

        entries = [
            entry(score.token_id, score.logprob)
            | without_empty(top_logprobs=[entry(*each) for each in score.top])
            for score in scores
        ]
        return without_empty(logprobs=entries)


def line(value: object) -> str:
    return f"{to_json(value)}\n"


def without_empty(**fields: Any) -> dict[str, Any]:
    """Ollama leaves out an optional field that is empty, and apps test for its presence."""
    return {name: value for name, value in fields.items() if value}


def timestamp(seconds: float) -> str:
    """A POSIX time in RFC 3339."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"


def durations(arrived: float, load_seconds: float) -> dict[str, int]:
    """The times of a whole request, which `arrived` by the monotonic clock, and of its load."""
    total = time.monotonic() - arrived
    return {"total_duration": _nanoseconds(total), "load_duration": _nanoseconds(load_seconds)}


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # apps divide by it
