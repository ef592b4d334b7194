"""Makes the jobs of a model that embeds or reranks, and reduces each text's rows to its result."""

from collections.abc import Callable
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np

from treadle.architectures import pooling
from treadle.architectures.pooling import SEGMENT, TOKEN_STATES, PoolingConfig
from treadle.backends import Backend, Function, RowInput
from treadle.engine.engine import EngineThread
from treadle.engine.input_processor import InputProcessor
from treadle.engine.loading.model_loader import ModelLoader
from treadle.engine.pooling.inputs import Encode, PoolingInput, PoolingInputProcessor
from treadle.engine.pooling.job import Floats, PoolingJob, PoolingRequest, Reduce
from treadle.engine.request import TokenizedPrompt
from treadle.errors import ModelError
from treadle.graph import LOGITS, Graph, Trace
from treadle.options import checks
from treadle.options.scheduling import SchedulingOptions
from treadle.weights import Weights

# Each goes through the rows in their order, so a text's bits do not depend on where they lie.
_POOLINGS: dict[str, Callable[[Floats], Floats]] = {
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.max(0),
    "cls": lambda rows: rows[0].copy(),
    "last": lambda rows: rows[-1].copy(),
}
_LEAST_NORM = 1e-12


class Pooler:
    """Any thread may make jobs. Their errors call row i `name_of(i)`."""

    def __init__(self, inputs: InputProcessor, thread: EngineThread, loader: ModelLoader) -> None:
        self._config = config = cast(PoolingConfig, inputs.config)
        self._thread, self._loader = thread, loader
        trace, limit = loader.traced.trace, inputs.max_length
        self._inputs = PoolingInputProcessor(config, inputs.tokenizer, limit)
        self._is_causal, self._has_segments = trace.is_causal, SEGMENT in trace.inputs

        self._step_tokens = thread.engine.scheduler.limits.max_batch_tokens
        if self._step_tokens == limit and loader.traced.options.device == "cpu":
            # Steps have room for the longest text, and filling that would make others wait.
            self._step_tokens = min(limit, SchedulingOptions.max_batch_tokens)

        self._heads: WeakKeyDictionary[Backend, Function | None] = WeakKeyDictionary()
        self._answers: list[int] = []  # of a reranker that has logits
        if LOGITS not in trace.outputs:
            self._width = self._head_trace().result.width
            self._head(thread.engine.runner.backend)
        elif config.pair_prompt:
            for word in config.pair_prompt.answers:
                if (token := inputs.tokenizer.token_to_id(word)) is None:
                    raise ModelError(f"the reranker's vocabulary has no token {word!r}")
                self._answers.append(token)

    def embedding_job(
        self,
        texts: object,
        *,
        dimensions: object = None,
        normalize: object = None,
        prompt_name: object = None,
        prompt: object = None,
        truncate: object = False,
        name_of: Callable[[int], str] = "texts[{}]".format,
    ) -> PoolingJob:
        width, is_unit = self._width, self._config.normalizes
        if dimensions is not None:
            width = checks.integer("dimensions", dimensions, 1, width)
        if normalize is not None:
            is_unit = checks.flag("normalize", normalize)
        may_cut = checks.flag("truncate", truncate)
        encode = self._inputs.for_texts(prompt_name, prompt, may_cut)

        def reduce(backend: Backend, rows: Floats) -> Floats:
            vector = self._pool(backend, rows)[:width]
            if not is_unit:
                return vector
            norm = np.sqrt(np.square(vector, dtype=np.float64).sum())
            return vector / np.float32(max(norm, _LEAST_NORM))

        rows = checks.items("texts", texts, "a list of strings")
        return self._job(rows, encode, name_of, reduce, (width,), may_cut)

    def reranking_job(
        self,
        query: object,
        documents: object,
        *,
        instruction: object = None,
        truncate: object = False,
        document_tokens: int | None = None,
    ) -> PoolingJob:
        may_cut = checks.flag("truncate", truncate)
        encode = self._inputs.for_documents(query, instruction, may_cut, document_tokens)
        rows = checks.items("documents", documents, "a list of strings")
        reduce = self._compare_answers if self._answers else self._pool
        return self._job(rows, encode, "documents[{}]".format, reduce, (), may_cut)

    def close(self) -> None:
        self._heads.clear()

    def _job(
        self,
        texts: list[object],
        encode: Encode,
        name_of: Callable[[int], str],
        reduce: Reduce,
        shape: tuple[int, ...],
        may_cut: bool,
    ) -> PoolingJob:
        """Tokenises every text first, so that a bad one is refused before any work is lost."""
        inputs = [encode(name_of(row), text) for row, text in enumerate(texts)]
        make_request = partial(self._request, reduce)
        return PoolingJob(self._thread, inputs, make_request, shape, self._step_tokens, may_cut)

    def _request(self, reduce: Reduce, given: PoolingInput) -> PoolingRequest:
        ids = given.token_ids.tolist()
        # A reranker's documents all follow one query, which a causal model computes only once.
        is_cached = self._is_causal and self._config.reranks
        prompt = TokenizedPrompt(ids, cache=None if is_cached else False)
        first = len(ids) - 1 if self._config.pooling == "last" else given.pooled_from
        request = PoolingRequest(prompt, first, LOGITS if self._answers else TOKEN_STATES, reduce)
        request.is_whole = not self._is_causal
        if self._has_segments and (count := given.second_segment):
            request.inputs = {SEGMENT: RowInput({len(ids) - count: np.ones((count, 1))})}
        return request

    # These run on the engine's thread.

    def _pool(self, backend: Backend, rows: Floats) -> Floats:
        vector = _POOLINGS[self._config.pooling](rows)
        if (head := self._head(backend)) is None:
            return vector
        return next(out for out in head.slices([vector[None]]) if out is not None).ravel()

    def _compare_answers(self, backend: Backend, rows: Floats) -> Floats:
        yes, no = self._answers
        return rows[-1:, yes] - rows[-1:, no]

    def _head(self, backend: Backend) -> Function | None:
        """The layers after pooling, if there are any. New weights come with a new back end."""
        if backend not in self._heads:
            with self._loader.traced.reading():
                trace = self._head_trace()
                self._heads[backend] = backend.function(trace, 1) if any(trace.matrices()) else None
        return self._heads[backend]

    def _head_trace(self) -> Trace:
        g, weights = Graph(), Weights(self._loader.traced.checkpoint.tensors)
        pooled = g.input(self._config.hidden_size)
        return g.finish({"result": pooling.head(g, pooled, weights, self._config)})
