"""OpenAI's `/v1/completions`: raw prompts, and their own logprobs for evaluation harnesses."""

import codecs
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any, ClassVar, NamedTuple

from fastapi import Response
from pydantic import Field

import treadle
from treadle.server.api import JsonApi
from treadle.server.api_error import ApiError
from treadle.server.handler import GenerationHandler
from treadle.server.json_text import to_json, to_json_in_pieces
from treadle.server.protocols import common
from treadle.server.protocols.common import new_id
from treadle.server.protocols.interface import LOGPROB_BYTES, GenerationRequest, ResponseFormatter
from treadle.server.protocols.parameters import (
    OPENAI_IGNORED,
    SampleCount,
    SamplingBody,
    StopStrings,
    TopLogprobs,
)
from treadle.server.settings import MAX_ECHOED
from treadle.server.thread_pools import offload, offload_if_large
from treadle.server.validation import BoundedList, ProtocolModel, TokenIds

_DEFAULT_TOKENS = 16  # OpenAI's


class StreamOptions(ProtocolModel):
    include_usage: bool = False


class CompletionRequest(SamplingBody):
    ignored = OPENAI_IGNORED
    aliases: ClassVar = SamplingBody.aliases | {
        "max_completion_tokens": "max_tokens",
        "n_cmpl": "n",
        "n_probs": "logprobs",
    }

    prompt: str | TokenIds | BoundedList[str] | BoundedList[TokenIds]
    suffix: str | None = None
    max_tokens: Annotated[int, Field(ge=-1)] = _DEFAULT_TOKENS
    n: SampleCount = 1
    best_of: int | None = None
    stop: StopStrings | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    logprobs: TopLogprobs | None = None
    echo: bool = False
    response_format: dict[str, Any] | None = None
    add_special_tokens: bool = True

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("n_probs") == 0:  # none at all, where `logprobs` would give the token's own
            del given["n_probs"]
        return super().normalize(given)

    def to_request(self) -> GenerationRequest:
        if self.best_of not in (None, self.n):
            raise ApiError("best_of is not supported, unless it equals n", param="best_of")
        if self.max_tokens == 0 and not self.echo:
            raise ApiError("max_tokens must be at least 1, unless echo is set", param="max_tokens")
        if self.suffix and self.echo:
            raise ApiError("echo cannot go with a suffix", param="echo")
        given: Any = self.prompt
        is_several = given and isinstance(given, list) and not isinstance(given[0], int)
        request = GenerationRequest(
            model=self.model,
            prompts=given if is_several else [given],
            stream=self.stream,
            generates=self.max_tokens != 0,
            size=self.size,
            keep_alive=self.keep_alive,
            options=self.options(
                max_new_tokens=self.max_tokens or None,
                n=self.n,
                stop=self.stop,
                logprobs=self.logprobs,
                response_format=self.response_format,
                add_special_tokens=self.add_special_tokens,
                suffix=self.suffix or None,
            ),
        )
        if self.suffix != "" or self.echo or not isinstance(given, str):
            return request
        # An editor sends "" at the end of a file, and other clients send it for no suffix.
        at_end = replace(request, options=request.options | {"suffix": ""})
        return replace(request, for_model=lambda model: at_end if model.can_infill else request)


def add_routes(app: JsonApi, handler: GenerationHandler) -> None:
    @app.post_json("/v1/completions")
    async def create_completion(body: CompletionRequest) -> Response:
        """OpenAI's completions, of text or token ids, or a list of either."""
        request = await offload_if_large(body.size, body.to_request)
        return handler.respond(request, CompletionFormatter(body))


class ChoiceFormatter(ResponseFormatter):
    """The envelope of `choices` and `usage` that completions and chat completions share."""

    id_prefix: str
    response_kind: str
    chunk_kind: str

    def __init__(self, stream_options: StreamOptions | None) -> None:
        self._sends_usage = bool(stream_options and stream_options.include_usage)

    async def prepare(self, name: str, model: treadle.Model, request: GenerationRequest) -> None:
        await super().prepare(name, model, request)
        self.samples = request.samples
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_kind,
            "created": int(time.time()),
            "model": name,
        }
        head = self._head | {"usage": None} if self._sends_usage else self._head
        self._opening = f'data: {to_json(head)[:-1]},"choices":[{{"index":'

    def chunk(self, index: int, field: str, logprobs: object, reason: str | None) -> str:
        """One event. `field` is a `"name":value` pair in JSON, since an encoder is far slower."""
        scores = "null" if logprobs is None else to_json_in_pieces(logprobs)
        end = f'"{reason}"' if reason else "null"
        return f'{self._opening}{index},{field},"logprobs":{scores},"finish_reason":{end}}}]}}\n\n'

    def usage(self, results: list[treadle.Generation]) -> dict[str, Any]:
        return _usage(results, self.samples)

    def envelope(
        self, choices: list[dict[str, Any]], results: list[treadle.Generation]
    ) -> dict[str, Any]:
        numbered = [{"index": index, **choice} for index, choice in enumerate(choices)]
        body = {"object": self.response_kind, "choices": numbered, "usage": self.usage(results)}
        return self._head | body

    def stream_end(self, results: list[treadle.Generation]) -> str:
        if not self._sends_usage:
            return super().stream_end(results)
        last = self._head | {"choices": [], "usage": self.usage(results)}
        return f"data: {to_json(last)}\n\n{super().stream_end(results)}"


class EchoedPrompt(NamedTuple):
    """A prompt that `echo` puts before its reply."""

    text: str = ""
    token_ids: Sequence[int] = ()
    scores: Sequence[treadle.TokenLogprob] = ()  # of every token but the first


class CompletionFormatter(ChoiceFormatter):
    id_prefix, response_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest) -> None:
        super().__init__(body.stream_options)
        self._body = body
        self._echoes: list[EchoedPrompt] = []  # one for each reply
        self._echoed = 0  # tokens and their alternatives, in all the choices

    async def prepare(self, name: str, model: treadle.Model, request: GenerationRequest) -> None:
        await super().prepare(name, model, request)
        body, echoes = self._body, []
        for prompt in request.prompts if body.echo else ():
            echoes.append(await offload(request.size, self._echo, prompt, model.config.context))
            self._echoed += len(echoes[-1].token_ids) * request.samples * (1 + (body.logprobs or 0))
            if self._echoed > MAX_ECHOED:
                message = f"echo would give over {MAX_ECHOED:,} tokens and logprobs, its limit"
                raise ApiError(message, param="echo")
        for echo in echoes:  # in turn, so that they cannot flood the queue
            if body.logprobs is not None:
                ids, salt = echo.token_ids, request.options.get("cache_salt")
                adapter = request.options.get("adapter")
                scores = await model.atoken_logprobs(
                    ids, body.logprobs, cache_salt=salt, adapter=adapter
                )
                echo = echo._replace(scores=scores)
            self._echoes += [echo] * request.samples

    def estimated_bytes(self, results: list[treadle.Generation]) -> int:
        return super().estimated_bytes(results) + LOGPROB_BYTES * self._echoed

    def response(self, results: list[treadle.Generation]) -> dict[str, Any]:
        choices = []
        for index, out in enumerate(results or self._unanswered()):
            echo = self._echoes[index] if self._echoes else EchoedPrompt()
            logprobs = self._logprobs(echo, out.text_tokens or (), len(echo.text))
            text = echo.text + out.text
            choices.append({"text": text, "logprobs": logprobs, "finish_reason": out.finish_reason})
        return self.envelope(choices, results)

    def stream_start(self) -> str:
        reason = None if self._body.max_tokens else "length"
        return "".join(
            self.chunk(index, f'"text":{to_json(echo.text)}', self._logprobs(echo), reason)
            for index, echo in enumerate(self._echoes)
        )

    def stream_delta(self, index: int, delta: treadle.Delta) -> str:
        if not (delta.text or delta.text_tokens or delta.result):
            return ""
        logprobs = None
        if delta.text_tokens:
            start = len(self._echoes[index].text) if self._echoes else 0
            logprobs = self._logprobs(EchoedPrompt(), delta.text_tokens, start)
        return self.chunk(index, f'"text":{to_json(delta.text)}', logprobs, delta.finish_reason)

    def usage(self, results: list[treadle.Generation]) -> dict[str, Any]:
        return super().usage(results or self._unanswered())

    def _unanswered(self) -> list[treadle.Generation]:
        """The empty replies that `max_tokens=0` gives."""
        return [
            treadle.Generation(finish_reason="length", prompt_tokens=len(echo.token_ids))
            for echo in self._echoes
        ]

    def _echo(self, prompt: str | list[int], context: int) -> EchoedPrompt:
        if not prompt:
            raise treadle.InputError("the prompt is empty")
        is_text, adds = isinstance(prompt, str), self._body.add_special_tokens
        ids = self.tokenizer.encode(prompt, adds) if isinstance(prompt, str) else prompt
        if len(ids) > context:
            raise treadle.InputError(
                f"the prompt has {len(ids)} tokens, but the context is {context}"
            )
        return EchoedPrompt(str(prompt) if is_text else self.tokenizer.decode(ids), ids)

    def _logprobs(
        self, echo: EchoedPrompt, drawn: Sequence[treadle.TextToken] = (), start: int = 0
    ) -> dict[str, Any] | None:
        """The logprobs of an echo and of `drawn` tokens, whose text begins at offset `start`."""
        if self._body.logprobs is None:
            return None
        scores = [*echo.scores, *(token.logprob for token in drawn)]
        first = [None] if echo.token_ids else []
        ids = [*echo.token_ids, *(token.logprob.token_id for token in drawn)]
        spelled = [self.tokenizer.token_bytes(token_id) for token_id in ids]
        offsets = _offsets(spelled[: len(echo.token_ids)], echo.text)
        return {
            "tokens": [_token_text(data) for data in spelled],
            "token_logprobs": [*first, *(common.finite(score.logprob) for score in scores)],
            "top_logprobs": [*first, *map(self._alternatives, scores)],
            "text_offset": offsets + [start + token.offset for token in drawn],
        }

    def _alternatives(self, score: treadle.TokenLogprob) -> dict[str, float]:
        """The top tokens and the chosen one. Of two that are spelled alike, the likelier stays."""
        alternatives: dict[str, float] = {}
        for token_id, logprob in [*score.top, (score.token_id, score.logprob)]:
            alternatives.setdefault(
                _token_text(self.tokenizer.token_bytes(token_id)), common.finite(logprob)
            )
        return alternatives


def _offsets(spelled: list[bytes], text: str) -> list[int]:
    """Where each token starts, in characters. A BOS or a space may come before the text."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    *starts, end = accumulate((len(decoder.decode(data)) for data in spelled), initial=0)
    extra = max(end - len(text), 0)
    return [max(start - extra, 0) for start in starts]


def _token_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:  # a part of a character, as OpenAI spells it
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _usage(results: list[treadle.Generation], samples: int) -> dict[str, Any]:
    """A prompt counts once, however many samples answer it."""
    prompt = sum(out.prompt_tokens for out in results[::samples])
    output = sum(len(out.token_ids) for out in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {
            "cached_tokens": sum(r.cached_tokens for r in results[::samples])
        },
        "completion_tokens_details": {"reasoning_tokens": sum(r.reasoning_tokens for r in results)},
    }
