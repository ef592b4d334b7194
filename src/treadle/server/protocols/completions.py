"""`/v1/completions`: raw prompts, and their own logprobs for evaluation harnesses."""

import asyncio
import codecs
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

import treadle
from treadle.server.asks import Ask
from treadle.server.errors import ApiError
from treadle.server.protocols import common
from treadle.server.protocols.chunks import ChunkWriter
from treadle.server.protocols.common import Samples, Stops, TopLogprobs
from treadle.server.replying import Answer
from treadle.server.service import Service
from treadle.server.writer import to_json

_DEFAULT_TOKENS = 16  # OpenAI's
Ids = Annotated[list[int], Field(fail_fast=True)]


class CompletionBody(common.Sampled):
    notes = common.OPENAI_NOTES
    aliases: ClassVar = common.Sampled.aliases | {"max_completion_tokens": "max_tokens"}
    refused: ClassVar = {"suffix": ("put it in the prompt, in the model's own form", "")}

    prompt: (
        str
        | Ids
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Ids], Field(fail_fast=True)]
    )
    max_tokens: Annotated[int, Field(ge=0)] = _DEFAULT_TOKENS
    n: Samples = 1
    best_of: int | None = None
    stop: Stops | None = None
    stream: bool = False
    stream_options: common.StreamOptions | None = None
    logprobs: TopLogprobs | None = None
    echo: bool = False
    response_format: dict[str, Any] | None = None
    add_special_tokens: bool = True

    def ask(self) -> Ask:
        if self.best_of not in (None, self.n):
            raise ApiError("best_of is not supported, unless it equals n", param="best_of")
        if self.max_tokens == 0 and not self.echo:
            raise ApiError("max_tokens must be at least 1, unless echo is set", param="max_tokens")
        given: Any = self.prompt
        is_several = given and isinstance(given, list) and not isinstance(given[0], int)
        return Ask(
            model=self.model,
            prompts=given if is_several else [given],
            stream=self.stream,
            generates=self.max_tokens > 0,
            options=self.options(
                max_new_tokens=self.max_tokens or None,
                n=self.n,
                stop=self.stop,
                logprobs=self.logprobs,
                response_format=self.response_format,
                add_special_tokens=self.add_special_tokens,
            ),
        )


async def create_completion(service: Service, body: CompletionBody) -> Answer:
    """OpenAI's completions, of text or token ids, or a list of either."""
    return Answer(service, body.ask(), CompletionWriter(body))


class Echo(NamedTuple):
    text: str = ""
    token_ids: Sequence[int] = ()
    scores: Sequence[treadle.TokenLogprob] = ()  # of every token but the first


class CompletionWriter(ChunkWriter):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody) -> None:
        super().__init__(body.stream_options)
        self._body = body
        self._echoes: list[Echo] = []  # one for each reply
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    async def prepare(self, name: str, model: treadle.Model, ask: Ask) -> None:
        await super().prepare(name, model, ask)
        if self._body.echo:
            for prompt in ask.prompts:  # in turn, so that they cannot flood the queue
                self._echoes += [await self._echo(model, prompt)] * ask.samples

    def whole(self, results: list[treadle.Generation]) -> dict[str, Any]:
        choices = []
        for index, out in enumerate(results or self._unanswered()):
            echo = self._echoes[index] if self._echoes else Echo()
            logprobs = self._logprobs(index, echo, out.logprobs or ())
            text = echo.text + out.text
            choices.append({"text": text, "logprobs": logprobs, "finish_reason": out.finish_reason})
        return self.envelope(choices, results)

    def begin(self) -> str:
        reason = None if self._body.max_tokens else "length"
        return "".join(
            self.chunk(index, f'"text":{to_json(echo.text)}', self._logprobs(index, echo), reason)
            for index, echo in enumerate(self._echoes)
        )

    def write(self, index: int, delta: treadle.Delta) -> str:
        if not (delta.text or delta.logprob or delta.result):
            return ""
        logprobs = self._logprobs(index, Echo(), [delta.logprob]) if delta.logprob else None
        return self.chunk(index, f'"text":{to_json(delta.text)}', logprobs, delta.finish_reason)

    def usage(self, results: list[treadle.Generation]) -> dict[str, Any]:
        return super().usage(results or self._unanswered())

    def _unanswered(self) -> list[treadle.Generation]:
        """What `max_tokens=0` gives."""
        return [
            treadle.Generation(finish_reason="length", prompt_tokens=len(echo.token_ids))
            for echo in self._echoes
        ]

    async def _echo(self, model: treadle.Model, prompt: str | list[int]) -> Echo:
        body, context = self._body, model.config.context
        if isinstance(prompt, str):
            text = prompt
            ids = await asyncio.to_thread(self.tokenizer.encode, prompt, body.add_special_tokens)
        else:
            text, ids = await asyncio.to_thread(self.tokenizer.decode, prompt), prompt
        if not prompt:
            raise treadle.InputError("the prompt is empty")
        if len(ids) > context:
            raise treadle.InputError(
                f"the prompt has {len(ids)} tokens, but the context is {context}"
            )
        if body.logprobs is None:
            return Echo(text, ids)
        scores = await model.atoken_logprobs(ids, body.logprobs, cache_salt=body.cache_salt)
        return Echo(text, ids, scores)

    def _logprobs(
        self, index: int, echo: Echo, drawn: Sequence[treadle.TokenLogprob] = ()
    ) -> dict[str, Any] | None:
        if self._body.logprobs is None:
            return None
        scores, first = [*echo.scores, *drawn], [None] if echo.token_ids else []
        ids = [*echo.token_ids, *(score.token_id for score in drawn)]
        spelled = [self.tokenizer.token_bytes(token_id) for token_id in ids]
        offsets = self._offsets[index]
        in_prompt = len(echo.token_ids)
        starts = offsets.align(spelled[:in_prompt], echo.text) if in_prompt else []
        return {
            "tokens": [_name(data) for data in spelled],
            "token_logprobs": [*first, *(common.finite(score.logprob) for score in scores)],
            "top_logprobs": [*first, *map(self._rivals, scores)],
            "text_offset": starts + [offsets.advance(data) for data in spelled[in_prompt:]],
        }

    def _rivals(self, score: treadle.TokenLogprob) -> dict[str, float]:
        """With the token itself. Of two that are spelled alike, the likelier stays."""
        rivals: dict[str, float] = {}
        for token_id, logprob in [*score.top, (score.token_id, score.logprob)]:
            rivals.setdefault(_name(self.tokenizer.token_bytes(token_id)), common.finite(logprob))
        return rivals


class _Offsets:
    """Where each token starts in a choice's text, in characters."""

    def __init__(self) -> None:
        self._position = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes) -> int:
        start = self._position
        self._position += len(self._decoder.decode(data))
        return start

    def align(self, spelled: list[bytes], text: str) -> list[int]:
        """The tokenizer may have put a BOS or a space before the text."""
        starts = [self.advance(data) for data in spelled]
        extra, self._position = max(self._position - len(text), 0), len(text)
        return [max(start - extra, 0) for start in starts]


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:  # a part of a character, as OpenAI spells it
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
