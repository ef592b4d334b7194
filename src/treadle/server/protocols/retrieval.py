"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as the clients of Cohere and Jina call it."""

import base64
import uuid
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from fastapi import Response
from numpy.typing import NDArray
from pydantic import Field

import treadle
from treadle.server.api import JsonApi
from treadle.server.api_error import ApiError
from treadle.server.pooling_handler import PoolingBody, PoolingHandler
from treadle.server.validation import ProtocolModel, at_most

MOST_TEXTS = 2048  # as at OpenAI. It bounds a reply, at 20 bytes for each number
MOST_DOCUMENTS = 10_000
_Count = Annotated[int, Field(ge=1)]


class EmbeddingsRequest(PoolingBody):
    ignored: ClassVar = frozenset({"user"})

    input: Annotated[list[str], Field(fail_fast=True, min_length=1), at_most(MOST_TEXTS)] | str
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None
    prompt_name: str | None = None
    prompt: str | None = None
    unit_length: bool | None = Field(None, alias="normalize")
    truncate: bool = False

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        first = given.get("input")
        for _ in range(2):
            first = first[0] if isinstance(first, list) and first else first
        if type(first) is int and isinstance(given["input"], list):
            raise ApiError(
                "input must be text: token ids may be another tokenizer's, and would give wrong "
                "vectors. LangChain's OpenAIEmbeddings sends text with "
                "check_embedding_ctx_length=False",
                param="input",
            )
        return super().normalize(given)

    def job(self, model: treadle.Model) -> Any:
        return model.pooler("embed").embedding_job(
            [self.input] if isinstance(self.input, str) else self.input,
            dimensions=self.dimensions,
            normalize=self.unit_length,
            prompt_name=self.prompt_name,
            prompt=self.prompt,
            truncate=self.truncate,
            name_of="input[{}]".format,
        )

    def reply(
        self, model: str, values: NDArray[np.float32], tokens: int, truncated: set[int]
    ) -> dict[str, Any]:
        is_packed = self.encoding_format == "base64"
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(row.data).decode() if is_packed else row.tolist(),
                **_mark(index, truncated),
            }
            for index, row in enumerate(values)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": model, "data": data, "usage": usage}


class RerankDocument(ProtocolModel):
    text: str


class RerankRequest(PoolingBody):
    ignored: ClassVar = frozenset({"user", "priority"})
    aliases: ClassVar = {"top_k": "top_n", "truncation": "truncate"}
    unsupported: ClassVar = {
        "rank_fields": ("only a document's text is read", ["text"]),
        "max_chunks_per_doc": ("a document is scored as one chunk", 1),
    }

    query: str
    documents: Annotated[list[str | RerankDocument], Field(fail_fast=True), at_most(MOST_DOCUMENTS)]
    top_n: _Count | None = None
    return_documents: bool = True
    max_tokens_per_doc: _Count | None = None
    instruction: str | None = None
    truncate: bool = True  # as both services do

    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def job(self, model: treadle.Model) -> Any:
        return model.pooler("rerank").reranking_job(
            self.query,
            self.texts(),
            instruction=self.instruction,
            truncate=self.truncate,
            document_tokens=self.max_tokens_per_doc,
        )

    def reply(
        self, model: str, values: NDArray[np.float32], tokens: int, truncated: set[int]
    ) -> dict[str, Any]:
        texts, sigmoids = self.texts(), np.exp(-np.logaddexp(0, -values.astype(np.float64)))
        results = [
            {
                "index": index,
                "relevance_score": float(sigmoids[index]),
                **({"document": {"text": texts[index]}} if self.return_documents else {}),
                **_mark(index, truncated),
            }
            for index in np.argsort(-values, kind="stable")[: self.top_n].tolist()
        ]
        usage = {"total_tokens": tokens}
        return {"id": uuid.uuid4().hex, "model": model, "results": results, "usage": usage}


def _mark(index: int, truncated: set[int]) -> dict[str, bool]:
    return {"truncated": True} if index in truncated else {}


def add_routes(app: JsonApi, handler: PoolingHandler) -> None:
    @app.post_json("/v1/embeddings")
    async def embeddings(body: EmbeddingsRequest) -> Response:
        """Gives a vector for each text, as OpenAI does."""
        return handler.respond(body)

    async def rerank(body: RerankRequest) -> Response:
        """Gives the documents by their relevance to the query, from 1 down to 0."""
        return handler.respond(body)

    for path in ("/v1/rerank", "/v2/rerank"):  # Cohere's two clients
        app.post_json(path)(rerank)
