"""Ollama's `/api/generate`: one question, or raw text, or the middle of a file."""

from dataclasses import replace
from typing import Any

from fastapi import Response
from pydantic import Field

import treadle
from treadle.server.api import JsonApi, json_response
from treadle.server.api_error import ApiError
from treadle.server.handler import GenerationHandler
from treadle.server.protocols.interface import GenerationRequest
from treadle.server.protocols.ollama.bodies import (
    Images,
    OllamaGenerationBody,
    content_of,
    image_parts,
    with_penalty_window,
)
from treadle.server.protocols.ollama.context import GenerateContext
from treadle.server.protocols.ollama.replies import OllamaFormatter, without_empty
from treadle.server.protocols.parameters import BEYOND_ANY_CONTEXT
from treadle.server.registry import ModelRegistry
from treadle.server.validation import TokenIds

_CONTEXT_BYTES = 8  # about, of a token in JSON


class OllamaGenerateRequest(OllamaGenerationBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: TokenIds = Field(default_factory=list)
    raw: bool = False
    images: Images = Field(default_factory=list)

    def to_request(self, model: treadle.Model, context: GenerateContext) -> GenerationRequest:
        if self.raw:
            return self._plain(model, self.prompt)
        if self.template:
            from treadle.text.chat.go_template import render_go_template  # Jinja is slow to import

            values = self.model_dump(include={"system", "prompt", "suffix"})
            think = self.think if "think" in self.model_fields_set else None
            text = render_go_template(self.template, **values, think=think)
            return self._plain(model, context.text(text))
        if self.suffix:
            return self._plain(model, context.text(self.prompt), suffix=self.suffix)
        if _is_base_model(model):
            lead = f"{self.system}\n\n" if self.system and not self.context else ""
            return self._plain(model, context.text(lead + self.prompt))
        earlier, question = context.chat(self.system, self.prompt)
        asked = {"role": "user", "content": content_of(question, self.images)}
        return self.request({}, messages=[*earlier, asked])

    def _plain(self, model: treadle.Model, text: str, **options: Any) -> GenerationRequest:
        images = [part["image"] for part in image_parts(self.images)]
        limit = model.default_options.get("max_new_tokens", BEYOND_ANY_CONTEXT)
        return self.request(options | {"max_new_tokens": limit, "images": images}, prompts=[text])


def add_routes(app: JsonApi, models: ModelRegistry, handler: GenerationHandler) -> None:
    @app.post_json("/api/generate")
    async def ollama_generate(body: OllamaGenerateRequest) -> Response:
        """Ollama's completion. With no prompt it loads the model, or unloads it."""
        if body.raw and (body.template or body.system or body.context):
            raise ApiError("raw text takes no template, system or context", param="raw")
        formatter = OllamaGenerateFormatter(body)
        if not body.prompt:
            return json_response(formatter.empty_response(await body.load_or_unload(models)))
        # Until the model is known, this stands for the request, and has all its text.
        texts = [body.prompt, body.suffix, body.system, body.template]
        request = body.request({}, prompts=["".join(texts)])
        return handler.respond(replace(request, for_model=formatter.request_for), formatter)


class OllamaGenerateFormatter(OllamaFormatter):
    def __init__(self, body: OllamaGenerateRequest) -> None:
        super().__init__(body.model)
        self._body = body

    def request_for(self, model: treadle.Model) -> GenerationRequest:
        self._context = GenerateContext(self._body.context, model)
        return with_penalty_window(self._body.to_request(model, self._context), model)

    def content(self, text: str = "", thinking: str = "") -> dict[str, Any]:
        return {"response": text, **without_empty(thinking=thinking)}

    def estimated_bytes(self, results: list[treadle.Generation]) -> int:
        tokens = sum(out.prompt_tokens + len(out.token_ids) for out in results)
        return super().estimated_bytes(results) + _CONTEXT_BYTES * tokens

    def ending(self, out: treadle.Generation) -> dict[str, Any]:
        context = {} if self._body.raw else {"context": self._context.after(out.text)}
        return super().ending(out) | context


def _is_base_model(model: treadle.Model) -> bool:
    """Whether it has no chat template at all. One that cannot be used must give its error."""
    tokenizer = model.tokenizer
    return not (model.chat_template or tokenizer.chat_templates or tokenizer.template_refusal)
