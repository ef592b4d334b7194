"""Treadle's own routes: `/generate`, and those of the tokenizer."""

from collections import Counter
from typing import Any, ClassVar

from fastapi import Response

import treadle
from treadle.server.api import JsonApi, json_response, large_json_response
from treadle.server.api_error import ApiError
from treadle.server.handler import GenerationHandler
from treadle.server.protocols.interface import GenerationRequest, ResponseFormatter, text_bytes
from treadle.server.protocols.parameters import MaxTokens, SamplingBody, StopStrings
from treadle.server.registry import ModelRegistry
from treadle.server.settings import MAX_DETOKENIZED_BYTES, MAX_TOKENIZED_BYTES
from treadle.server.thread_pools import offload, offload_if_large
from treadle.server.validation import RequestBody, TokenIds


class NativeGenerateRequest(SamplingBody):
    prompt: str | TokenIds
    max_tokens: MaxTokens | None = None
    stop: StopStrings | None = None

    def to_request(self) -> GenerationRequest:
        options = self.options(max_new_tokens=self.max_tokens, stop=self.stop)
        return GenerationRequest(
            model=self.model,
            keep_alive=self.keep_alive,
            prompts=[self.prompt],
            options=options,
            size=self.size,
        )


class TokenizeRequest(RequestBody):
    aliases: ClassVar = {"text": "prompt", "content": "prompt", "add_special": "add_special_tokens"}

    prompt: str
    add_special_tokens: bool = True
    parse_special: bool = True


class DetokenizeRequest(RequestBody):
    tokens: TokenIds
    skip_special_tokens: bool = False


def add_routes(app: JsonApi, handler: GenerationHandler, models: ModelRegistry) -> None:
    @app.post_json("/generate")
    async def generate(body: NativeGenerateRequest) -> Response:
        """Continues the prompt without the chat template, and gives `{text}`."""
        request = await offload_if_large(body.size, body.to_request)
        return handler.respond(request, _TextFormatter())

    @app.post_json("/tokenize")
    async def tokenize(body: TokenizeRequest) -> Response:
        """Gives `{tokens, count, max_model_len}`."""
        if (size := text_bytes(body.prompt)) > MAX_TOKENIZED_BYTES:
            message = f"the text has {size:,} bytes, and the limit is {MAX_TOKENIZED_BYTES:,}"
            raise ApiError(message, param="prompt")
        async with models.use(body.model, body.keep_alive) as lease:
            encode, context = lease.model.tokenizer.encode, lease.model.config.context
        ids = await offload(
            body.size, encode, body.prompt, body.add_special_tokens, body.parse_special
        )
        answer = {"tokens": ids, "count": len(ids), "max_model_len": context}
        return await large_json_response(body.size, lambda: answer)

    @app.post_json("/detokenize")
    async def detokenize(body: DetokenizeRequest) -> Response:
        """Gives `{text}`, and the same as `prompt`, where evaluation harnesses look."""
        async with models.use(body.model, body.keep_alive) as lease:
            tokenizer = lease.model.tokenizer
        text = await offload(body.size, _decode, tokenizer, body)
        return await large_json_response(len(text), lambda: {"text": text, "prompt": text})

    @app.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        """The special tokens and the chat template, as in `tokenizer_config.json`."""
        async with models.use(model) as lease:
            found = lease.model
        return json_response(
            dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"))
            | found.tokenizer.special_tokens
            | {"chat_template": found.chat_template, "model_max_length": found.config.context}
        )


class _TextFormatter(ResponseFormatter):
    def response(self, results: list[treadle.Generation]) -> dict[str, Any]:
        return {"text": results[0].text}


def _decode(tokenizer: treadle.Tokenizer, body: DetokenizeRequest) -> str:
    """Measures the text before it is built, since a token may be hundreds of bytes."""
    counts = Counter(each for each in body.tokens if 0 <= each < tokenizer.vocab_size)
    size = sum(len(tokenizer.token_bytes(each)) * count for each, count in counts.items())
    if size > MAX_DETOKENIZED_BYTES:
        message = f"the text would have {size:,} bytes, and the limit is {MAX_DETOKENIZED_BYTES:,}"
        raise ApiError(message, param="tokens")
    return tokenizer.decode(body.tokens, body.skip_special_tokens)
