"""`/generate`, `/tokenize`, `/detokenize` and `/tokenizer_info`."""

from collections import Counter
from typing import Any, ClassVar

from fastapi import APIRouter, Response

import treadle
from treadle.server.api import json_response, sized_response
from treadle.server.asks import Ask, text_bytes
from treadle.server.bodies import Body, Ids
from treadle.server.errors import ApiError
from treadle.server.lanes import on_thread, unless_small
from treadle.server.protocols.common import MaxTokens, Sampled, Stops
from treadle.server.replying import Answer
from treadle.server.service import Service
from treadle.server.settings import MAX_DETOKENIZED_BYTES, MAX_TOKENIZED_BYTES
from treadle.server.writer import Writer


class GenerateBody(Sampled):
    prompt: str | Ids
    max_tokens: MaxTokens | None = None
    stop: Stops | None = None

    def ask(self) -> Ask:
        options = self.options(max_new_tokens=self.max_tokens, stop=self.stop)
        return Ask(model=self.model, prompts=[self.prompt], options=options, size=self.size)


class TokenizeBody(Body):
    aliases: ClassVar = {"text": "prompt", "content": "prompt", "add_special": "add_special_tokens"}

    prompt: str
    add_special_tokens: bool = True
    parse_special: bool = True


class DetokenizeBody(Body):
    tokens: Ids
    skip_special_tokens: bool = False


class _TextWriter(Writer):
    def whole(self, results: list[treadle.Generation]) -> dict[str, Any]:
        return {"text": results[0].text}


async def generate(service: Service, body: GenerateBody) -> Answer:
    """Continues the prompt without the chat template, and gives `{text}`."""
    return Answer(service, await unless_small(body.size, body.ask), _TextWriter())


async def tokenize(service: Service, body: TokenizeBody) -> Response:
    """Gives `{tokens, count, max_model_len}`."""
    if (size := text_bytes(body.prompt)) > MAX_TOKENIZED_BYTES:
        message = f"the text has {size:,} bytes, and the limit is {MAX_TOKENIZED_BYTES:,}"
        raise ApiError(message, param="prompt")
    model = service.host.find(body.model).current.model
    encode, context = model.tokenizer.encode, model.config.context
    ids = await on_thread(
        body.size, encode, body.prompt, body.add_special_tokens, body.parse_special
    )
    answer = {"tokens": ids, "count": len(ids), "max_model_len": context}
    return await sized_response(body.size, lambda: answer)


async def detokenize(service: Service, body: DetokenizeBody) -> Response:
    """Gives `{text}`, and the same as `prompt`, where evaluation harnesses look."""
    tokenizer = service.host.find(body.model).current.model.tokenizer
    text = await on_thread(body.size, _decoded, tokenizer, body)
    return await sized_response(len(text), lambda: {"text": text, "prompt": text})


def _decoded(tokenizer: treadle.Tokenizer, body: DetokenizeBody) -> str:
    """A token may be hundreds of bytes."""
    counts = Counter(each for each in body.tokens if 0 <= each < tokenizer.vocab_size)
    size = sum(len(tokenizer.token_bytes(each)) * count for each, count in counts.items())
    if size > MAX_DETOKENIZED_BYTES:
        message = f"the text would have {size:,} bytes, and the limit is {MAX_DETOKENIZED_BYTES:,}"
        raise ApiError(message, param="tokens")
    return tokenizer.decode(body.tokens, body.skip_special_tokens)


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        """The special tokens and the chat template, as in `tokenizer_config.json`."""
        found = service.host.find(model).current.model
        return json_response(
            dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"))
            | found.tokenizer.special_tokens
            | {"chat_template": found.chat_template, "model_max_length": found.config.context}
        )

    return router
