"""What each protocol implements to put replies into its own words."""

from typing import Any

import treadle
from treadle.server.asks import Ask
from treadle.server.errors import ApiError
from treadle.server.json_text import to_json

LOGPROB_BYTES = 64  # about, in JSON


class Writer:
    """How a protocol spells one request's replies. The methods of a stream give its events."""

    model: str
    tokenizer: treadle.Tokenizer

    async def prepare(self, name: str, model: treadle.Model, ask: Ask) -> None:
        """It must not keep the model, which a swap frees."""
        self.model, self.tokenizer = name, model.tokenizer

    def size(self, results: list[treadle.Generation]) -> int:
        """About the bytes of the whole answer, or with no results of its beginning."""
        scores = [out.logprobs for out in results if out.logprobs]
        return LOGPROB_BYTES * sum(len(each) * (1 + len(each[0].top)) for each in scores)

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
