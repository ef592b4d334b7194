"""What each protocol implements to put replies into its own words."""

import json
from typing import Any

import treadle
from treadle.server.asks import Ask
from treadle.server.errors import ApiError

to_json = json.JSONEncoder(separators=(",", ":")).encode


class Writer:
    """How a protocol spells one request's replies. The methods of a stream give its events."""

    model: str
    tokenizer: treadle.Tokenizer

    async def prepare(self, name: str, model: treadle.Model, ask: Ask) -> None:
        """It must not keep the model, which a swap frees."""
        self.model, self.tokenizer = name, model.tokenizer

    def whole(self, results: list[treadle.Generation]) -> dict[str, Any]:
        raise NotImplementedError

    def begin(self) -> str:
        return ""

    def write(self, index: int, delta: treadle.Delta) -> str:
        """Called for every token, so it must be quick."""
        raise NotImplementedError

    def end(self, results: list[treadle.Generation]) -> str:
        return "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        """It may come before `prepare`."""
        return ": keep-alive\n\n"

    def fail(self, error: ApiError) -> str:
        return f"data: {to_json(error.for_openai())}\n\n"
