"""Ollama's `/api/embed`, and the older `/api/embeddings`."""

import time
from typing import Annotated, Any

import numpy as np
from fastapi import Response
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr

import treadle
from treadle.server.api import JsonApi, json_response
from treadle.server.pooling_handler import PoolingBody, PoolingHandler
from treadle.server.protocols.ollama.bodies import OllamaBody
from treadle.server.protocols.ollama.replies import durations
from treadle.server.protocols.retrieval import MOST_TEXTS
from treadle.server.registry import ModelRegistry
from treadle.server.validation import at_most


class OllamaEmbedRequest(PoolingBody, OllamaBody, extra="ignore"):
    input: Annotated[list[str], Field(fail_fast=True), at_most(MOST_TEXTS)] | str = ""
    truncate: bool = True
    dimensions: Annotated[int, Field(ge=0)] = 0
    _arrived: float = PrivateAttr(default_factory=time.monotonic)

    def job(self, model: treadle.Model) -> Any:
        return model.pooler("embed").embedding_job(
            [self.input] if isinstance(self.input, str) else self.input,
            dimensions=self.dimensions or None,
            normalize=True,
            truncate=self.truncate,
            name_of="input[{}]".format,
        )

    def reply(
        self, model: str, values: NDArray[np.float32], tokens: int, truncated: set[int]
    ) -> dict[str, Any]:
        return {
            "model": self.model or model,
            "embeddings": [row.tolist() for row in values],
            **durations(self._arrived, self.load_seconds),
            "prompt_eval_count": tokens,
        }


class OllamaEmbeddingsRequest(PoolingBody, OllamaBody, extra="ignore"):
    prompt: str = ""

    def job(self, model: treadle.Model) -> Any:
        pooler = model.pooler("embed")
        return pooler.embedding_job([self.prompt], name_of=lambda _: "prompt")

    def reply(
        self, model: str, values: NDArray[np.float32], tokens: int, truncated: set[int]
    ) -> dict[str, Any]:
        return {"embedding": values[0].tolist()}


def add_routes(app: JsonApi, models: ModelRegistry, handler: PoolingHandler) -> None:
    @app.post_json("/api/embed")
    async def ollama_embed(body: OllamaEmbedRequest) -> Response:
        """Gives a vector of unit length for each text. With none it loads or unloads the model."""
        if body.input:
            return handler.respond(body)
        await body.load_or_unload(models)
        return json_response({"model": body.model or "", "embeddings": []})

    @app.post_json("/api/embeddings")
    async def ollama_embeddings(body: OllamaEmbeddingsRequest) -> Response:
        """Gives one text's vector. With none it loads or unloads the model."""
        if body.prompt:
            return handler.respond(body)
        await body.load_or_unload(models)
        return json_response({"embedding": []})
