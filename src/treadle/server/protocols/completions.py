"""`/v1/completions`: raw prompts, and their own logprobs for evaluation harnesses."""

import codecs
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

import treadle
from treadle.server.asks import Ask
from treadle.server.bodies import Ids, Many
from treadle.server.errors import ApiError
from treadle.server.json_text import to_json
from treadle.server.lanes import on_thread, unless_small
from treadle.server.protocols import common
from treadle.server.protocols.chunks import ChunkWriter
from treadle.server.protocols.common import Samples, Stops, TopLogprobs
from treadle.server.replying import Answer
from treadle.server.service import Service
from treadle.server.settings import MAX_ECHOED
from treadle.server.writer import LOGPROB_BYTES

_DEFAULT_TOKENS = 16  # OpenAI's


class CompletionBody(common.Sampled):
    notes = common.OPENAI_NOTES
    aliases: ClassVar = common.Sampled.aliases | {
        "max_completion_tokens": "max_tokens",
        "n_cmpl": "n",
        "n_probs": "logprobs",
    }
    refused: ClassVar = common.Sampled.refused | {
        "suffix": ("put it in the prompt, in the model's own form", "")
    }

    prompt: str | Ids | Many[str] | Many[Ids]
    max_tokens: Annotated[int, Field(ge=-1)] = _DEFAULT_TOKENS
    n: Samples = 1
    best_of: int | None = None
    stop: Stops | None = None
    stream: bool = False
    stream_options: common.StreamOptions | None = None
    logprobs: TopLogprobs | None = None
    echo: bool = False
    response_format: dict[str, Any] | None = None
    add_special_tokens: bool = True

    @classmethod
    def wanted(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("n_probs") == 0:  # none at all, where `logprobs` would give the token's own
            del given["n_probs"]
        return super().wanted(given)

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
            generates=self.max_tokens != 0,
            size=self.size,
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
    return Answer(service, await unless_small(body.size, body.ask), CompletionWriter(body))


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
        self._echoed = 0  # tokens and their rivals, in all the choices

    async def prepare(self, name: str, model: treadle.Model, ask: Ask) -> None:
        await super().prepare(name, model, ask)
        body, echoes = self._body, []
        for prompt in ask.prompts if body.echo else ():
            echoes.append(await on_thread(ask.size, self._echo, prompt, model.config.context))
            self._echoed += len(echoes[-1].token_ids) * ask.samples * (1 + (body.logprobs or 0))
            if self._echoed > MAX_ECHOED:
                message = f"echo would give over {MAX_ECHOED:,} tokens and logprobs, its limit"
                raise ApiError(message, param="echo")
        for echo in echoes:  # in turn, so that they cannot flood the queue
            if body.logprobs is not None:
                ids, salt = echo.token_ids, body.cache_salt
                scores = await model.atoken_logprobs(ids, body.logprobs, cache_salt=salt)
                echo = echo._replace(scores=scores)
            self._echoes += [echo] * ask.samples

    def size(self, results: list[treadle.Generation]) -> int:
        return super().size(results) + LOGPROB_BYTES * self._echoed

    def whole(self, results: list[treadle.Generation]) -> dict[str, Any]:
        choices = []
        for index, out in enumerate(results or self._unanswered()):
            echo = self._echoes[index] if self._echoes else Echo()
            logprobs = self._logprobs(echo, out.text_tokens or (), len(echo.text))
            text = echo.text + out.text
            choices.append({"text": text, "logprobs": logprobs, "finish_reason": out.finish_reason})
        return self.envelope(choices, results)

    def begin(self) -> str:
        reason = None if self._body.max_tokens else "length"
        return "".join(
            self.chunk(index, f'"text":{to_json(echo.text)}', self._logprobs(echo), reason)
            for index, echo in enumerate(self._echoes)
        )

    def write(self, index: int, delta: treadle.Delta) -> str:
        if not (delta.text or delta.text_tokens or delta.result):
            return ""
        logprobs = None
        if delta.text_tokens:
            start = len(self._echoes[index].text) if self._echoes else 0
            logprobs = self._logprobs(Echo(), delta.text_tokens, start)
        return self.chunk(index, f'"text":{to_json(delta.text)}', logprobs, delta.finish_reason)

    def usage(self, results: list[treadle.Generation]) -> dict[str, Any]:
        return super().usage(results or self._unanswered())

    def _unanswered(self) -> list[treadle.Generation]:
        """What `max_tokens=0` gives."""
        return [
            treadle.Generation(finish_reason="length", prompt_tokens=len(echo.token_ids))
            for echo in self._echoes
        ]

    def _echo(self, prompt: str | list[int], context: int) -> Echo:
        if not prompt:
            raise treadle.InputError("the prompt is empty")
        is_text, adds = isinstance(prompt, str), self._body.add_special_tokens
        ids = self.tokenizer.encode(prompt, adds) if isinstance(prompt, str) else prompt
        if len(ids) > context:
            raise treadle.InputError(
                f"the prompt has {len(ids)} tokens, but the context is {context}"
            )
        return Echo(str(prompt) if is_text else self.tokenizer.decode(ids), ids)

    def _logprobs(
        self, echo: Echo, drawn: Sequence[treadle.TextToken] = (), start: int = 0
    ) -> dict[str, Any] | None:
        """The reply's text begins at `start` in the choice's."""
        if self._body.logprobs is None:
            return None
        scores = [*echo.scores, *(token.logprob for token in drawn)]
        first = [None] if echo.token_ids else []
        ids = [*echo.token_ids, *(token.logprob.token_id for token in drawn)]
        spelled = [self.tokenizer.token_bytes(token_id) for token_id in ids]
        offsets = _offsets(spelled[: len(echo.token_ids)], echo.text)
        return {
            "tokens": [_name(data) for data in spelled],
            "token_logprobs": [*first, *(common.finite(score.logprob) for score in scores)],
            "top_logprobs": [*first, *map(self._rivals, scores)],
            "text_offset": offsets + [start + token.offset for token in drawn],
        }

    def _rivals(self, score: treadle.TokenLogprob) -> dict[str, float]:
        """With the token itself. Of two that are spelled alike, the likelier stays."""
        rivals: dict[str, float] = {}
        for token_id, logprob in [*score.top, (score.token_id, score.logprob)]:
            rivals.setdefault(_name(self.tokenizer.token_bytes(token_id)), common.finite(logprob))
        return rivals


def _offsets(spelled: list[bytes], text: str) -> list[int]:
    """Where each token starts, in characters. A BOS or a space may come before the text."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    *starts, end = accumulate((len(decoder.decode(data)) for data in spelled), initial=0)
    extra = max(end - len(text), 0)
    return [max(start - extra, 0) for start in starts]


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:  # a part of a character, as OpenAI spells it
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
