"""`/generate`, `/tokenize` and `/detokenize`."""

import asyncio
from typing import Any, ClassVar

import treadle
from treadle.server.asks import Ask
from treadle.server.bodies import Body
from treadle.server.errors import ApiError
from treadle.server.protocols.common import Count, Sampled, Stops
from treadle.server.protocols.completions import Ids
from treadle.server.replying import Answer
from treadle.server.service import Service
from treadle.server.settings import MAX_TOKENIZED_CHARACTERS
from treadle.server.writer import Writer


class GenerateBody(Sampled):
    prompt: str | Ids
    max_tokens: Count | None = None
    stop: Stops | None = None


class TokenizeBody(Body):
    aliases: ClassVar = {"text": "prompt", "content": "prompt"}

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
    options = body.options(max_new_tokens=body.max_tokens, stop=body.stop)
    ask = Ask(model=body.model, prompts=[body.prompt], options=options)
    return Answer(service, ask, _TextWriter())


async def tokenize(service: Service, body: TokenizeBody) -> dict[str, Any]:
    """Gives `{tokens, count, max_model_len}`."""
    if len(body.prompt) > MAX_TOKENIZED_CHARACTERS:
        message = f"the limit is {MAX_TOKENIZED_CHARACTERS:,} characters, not {len(body.prompt):,}"
        raise ApiError(message, param="prompt")
    model = service.host.find(body.model).current.model
    tokens = await asyncio.to_thread(
        model.tokenizer.encode, body.prompt, body.add_special_tokens, body.parse_special
    )
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.config.context}


async def detokenize(service: Service, body: DetokenizeBody) -> dict[str, Any]:
    """Gives `{text}`, and the same as `prompt`, where evaluation harnesses look."""
    tokenizer = service.host.find(body.model).current.model.tokenizer
    text = await asyncio.to_thread(tokenizer.decode, body.tokens, body.skip_special_tokens)
    return {"text": text, "prompt": text}
