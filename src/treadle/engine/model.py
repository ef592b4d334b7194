"""A loaded model, as callers see it. Its methods make requests, and wait for the engine."""

import hashlib
import os
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray

from treadle.backends import TokenLogprob
from treadle.backends.adapters import Adapter
from treadle.engine.engine import EngineThread
from treadle.engine.input_processor import InputProcessor, Messages, Prompt, TokenIds
from treadle.engine.loading.model_loader import ModelLoader
from treadle.engine.request import (
    GenerateRequest,
    Request,
    RequestOptions,
    TokenizedPrompt,
    merge_samples,
)
from treadle.engine.results import Delta, Generation, Stats
from treadle.engine.runner import ModelRunner
from treadle.engine.tasks import Task
from treadle.errors import InputError, TreadleError
from treadle.graph import Trace
from treadle.options import checks
from treadle.options.generation import GenerationOptions, ReplyOptions, Tools
from treadle.options.loading import LoadOptions
from treadle.options.pooling import EmbedOptions, RerankOptions, known_options

if TYPE_CHECKING:  # a plain run needs none of these, so each waits for its method
    from treadle.engine.async_stream import AsyncStream
    from treadle.engine.manager import Manager
    from treadle.engine.pooling.job import PoolingJob
    from treadle.engine.pooling.pooler import Pooler
    from treadle.engine.session import Session
    from treadle.engine.view import EngineView

_Built = TypeVar("_Built")


class Model:
    """Made by `treadle.load`. Any thread may call it, and concurrent calls share each step."""

    def __init__(self, inputs: InputProcessor, thread: EngineThread, loader: ModelLoader) -> None:
        self.config, self.tokenizer = inputs.config, inputs.tokenizer
        self._inputs, self._thread, self._loader = inputs, thread, loader
        self._adapters = loader.adapters
        self.tasks: tuple[Task, ...] = inputs.tasks  # of "generate", "embed" and "rerank"
        self._pooler: Pooler | None = None
        if self.config.pooled_task:
            from treadle.engine.pooling import pooler

            self._pooler = pooler.Pooler(inputs, thread, loader)

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation:
        """Continues text or token ids as they are. Only messages get the chat template."""
        requests = self._requests(prompt, options)
        self._thread.run(requests)
        return merge_samples(requests)

    def chat(
        self, messages: Messages, tools: Tools | None = None, **options: Unpack[ReplyOptions]
    ) -> Generation:
        """Answers OpenAI-style messages."""
        requests = self._chat_requests(messages, tools, options)
        self._thread.run(requests)
        return merge_samples(requests)

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generator[Delta]:
        """A reply to text, token ids or messages, token by token. Closing the iterator cancels."""
        return self._thread.stream(self._requests(prompt, options, streaming=True))

    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        requests = await _in_thread(self._requests, prompt, options)
        await self._run_async(requests)
        return merge_samples(requests)

    async def achat(
        self, messages: Messages, tools: Tools | None = None, **options: Unpack[ReplyOptions]
    ) -> Generation:
        """`chat` for asyncio. Cancelling the task cancels the request."""
        requests = await _in_thread(self._chat_requests, messages, tools, options)
        await self._run_async(requests)
        return merge_samples(requests)

    async def astream(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> AsyncGenerator[Delta]:
        """`stream` for asyncio. Closing the iterator or cancelling the task cancels the request."""
        with self._open_stream(await _in_thread(self._requests, prompt, options, True)) as stream:
            while deltas := await stream.read():
                for _, delta in deltas:
                    if stream.error and delta.finish_reason == "error":
                        raise stream.error
                    yield delta

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        per_prompt: Sequence[GenerationOptions | None] | None = None,
        *,
        on_result: Callable[[int, Generation], None] | None = None,
        progress_bar: bool = False,
        **options: Unpack[GenerationOptions],
    ) -> list[Generation]:
        """Answers many prompts together, in their order. A bad prompt fails only its own row.

        `per_prompt` overrides the shared options. `on_result` gets each index and result as soon as
        it is ready, on the caller's thread.
        """
        self._inputs.require("generate")
        read = self._inputs.options.share(options)  # a bad shared option is no single row's fault
        rows = checks.items("prompts", prompts)
        own = [None] * len(rows) if per_prompt is None else checks.items("per_prompt", per_prompt)
        if len(own) != len(rows):
            raise InputError(f"there are {len(rows)} prompts, but options for {len(own)}")
        results: dict[int, Generation] = {}
        with (
            _progress_bar(len(rows), progress_bar) as show,
            closing(self._as_completed(rows, own, read)) as completed,
        ):
            for index, result in completed:
                results[index] = result
                show(len(results))
                if on_result:
                    on_result(index, result)
        return [results[index] for index in range(len(rows))]

    def logits(
        self,
        token_ids: TokenIds,
        images: Sequence[object] | None = None,
        *,
        adapter: str | None = None,
    ) -> NDArray[np.float32]:
        """[positions, vocabulary]: row i predicts the token after token_ids[i]."""
        request = self._inputs.logits_request(token_ids, images, self._adapters.find(adapter))
        self._thread.run([request])
        return request.values

    def score(
        self,
        prompts: Sequence[str | TokenIds],
        continuations: Sequence[str | TokenIds],
        *,
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> list[NDArray[np.float32]]:
        """For each pair, the logprob of every token of the continuation, given the prompt."""
        scope = self._scope(cache_salt, adapter)
        firsts = checks.items("prompts", prompts)
        seconds = checks.items("continuations", continuations)
        if len(firsts) != len(seconds):
            raise InputError(f"there are {len(firsts)} prompts, but {len(seconds)} continuations")
        requests = [
            self._inputs.score_request(a, b, *scope) for a, b in zip(firsts, seconds, strict=True)
        ]
        self._thread.run(requests)
        return [request.values for request in requests]

    def token_logprobs(
        self,
        token_ids: TokenIds,
        top: int = 0,
        *,
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> list[TokenLogprob]:
        """For each token after the first, its logprob and the `top` likeliest in its place."""
        request = self._inputs.logprobs_request(token_ids, top, *self._scope(cache_salt, adapter))
        if request:
            self._thread.run([request])
        return request.logprobs if request else []

    async def atoken_logprobs(
        self,
        token_ids: TokenIds,
        top: int = 0,
        *,
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> list[TokenLogprob]:
        """`token_logprobs` for asyncio."""
        scope = self._scope(cache_salt, adapter)
        request = await _in_thread(self._inputs.logprobs_request, token_ids, top, *scope)
        if request:
            await self._run_async([request])
        return request.logprobs if request else []

    def embed(
        self, texts: Sequence[str], *, progress_bar: bool = False, **options: Unpack[EmbedOptions]
    ) -> NDArray[np.float32]:
        """[texts, width]. A text's vector does not depend on the others."""
        return _run_job(self._embedding_job(texts, options), progress_bar)

    async def aembed(
        self, texts: Sequence[str], **options: Unpack[EmbedOptions]
    ) -> NDArray[np.float32]:
        """`embed` for asyncio. Cancelling the task cancels what is left."""
        return await (await _in_thread(self._embedding_job, texts, options)).arun()

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        progress_bar: bool = False,
        **options: Unpack[RerankOptions],
    ) -> NDArray[np.float32]:
        """The raw score of each document, in their order. The higher, the more relevant."""
        return _run_job(self._reranking_job(query, documents, options), progress_bar)

    async def arerank(
        self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]
    ) -> NDArray[np.float32]:
        """`rerank` for asyncio. Cancelling the task cancels what is left."""
        return await (await _in_thread(self._reranking_job, query, documents, options)).arun()

    def pooler(self, task: Task) -> "Pooler":
        """What makes the jobs of `embed` or `rerank`, for a caller that needs their counts."""
        self._inputs.require(task)
        assert self._pooler
        return self._pooler

    def count_tokens(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> int:
        """The `prompt_tokens` that the same request would have, even beyond the context."""
        return self._inputs.count_tokens(prompt, self._inputs.options.read(options))

    def render_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: Tools | None = None,
        **template_args: Any,
    ) -> str:
        """The text that the model's chat template makes of the messages."""
        return self._inputs.chat.render(messages, add_generation_prompt, tools, **template_args)

    def session(self, *, cache_salt: str | None = None, adapter: str | None = None) -> "Session":
        """A history that can be continued, forked and saved."""
        from treadle.engine.session import Session

        self._inputs.require("generate")
        return Session(self._inputs, self._thread, self._loader, *self._scope(cache_salt, adapter))

    def load_session(
        self,
        path: str | os.PathLike[str],
        *,
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> "Session":
        """Opens a session that `Session.save` wrote."""
        from treadle.engine.session import Session

        self._inputs.require("generate")
        saved = checks.path("the session's path", path)
        return Session(
            self._inputs, self._thread, self._loader, *self._scope(cache_salt, adapter), saved
        )

    def manager(self, *, max_queue_size: int | None = None) -> "Manager":
        """A running manager, for requests by id. It shares the engine with this model's methods."""
        from treadle.engine.manager import Manager

        most = self._loader.traced.options.max_queue_size
        if max_queue_size is not None:
            most = checks.integer("max_queue_size", max_queue_size, 1)
        return Manager(self._inputs, self._thread, self.warmup, most)

    def update_weights(self, weights: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replaces weights by their names in the checkpoint, as if the model were loaded afresh.

        Running requests keep their tokens and are computed again. Nothing cached is used again.
        """
        with self._thread.exclusive() as engine:
            self._loader.update_weights(engine, weights)

    @property
    def default_options(self) -> dict[str, Any]:
        """The generation options that the model's own files set."""
        return dict(self._inputs.options.model_defaults)

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names that `adapter` takes."""
        return tuple(self._adapters.loaded)

    def add_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Loads a LoRA adapter, in place of any of the same name. Requests go on meanwhile."""
        LoadOptions.read({"adapters": {checks.text("name", name): source}})
        self._thread.check_may_wait()
        self._adapters.add(name, source, self._loader.traced, self._thread)

    def remove_adapter(self, name: str) -> None:
        """Forgets a name. The requests and sessions that already use its adapter keep it."""
        self._adapters.remove(name)

    @property
    def chat_template(self) -> str | None:
        """The text of the template that chats use: the tokenizer's, unless `load` was given one."""
        return self._inputs.chat.template

    @property
    def can_infill(self) -> bool:
        """Whether it takes a `suffix`: its vocabulary or template can fill in the middle."""
        return "generate" in self.tasks and self._inputs.options.infill is not None

    @property
    def runner(self) -> ModelRunner:
        """What runs its steps, for profilers."""
        return self._thread.engine.runner

    @property
    def trace(self) -> Trace:
        """The ops of its forward pass, for profilers."""
        return self._loader.traced.trace

    @property
    def fingerprint(self) -> str:
        """Changes with the files, `quantize`, the KV type, RoPE and the tokenizer."""
        return self._hash_with_tokenizer(self._loader.traced.fingerprint)

    def digest(self) -> str:
        """Like `fingerprint`, but by the contents of the loaded files, which it reads once."""
        traced, vision = self._loader.traced, self._inputs.vision
        self._thread.check_open()
        facts: list[object] = [traced.digest(), vision and vision.digests()]
        facts += sorted((name, each.digest) for name, each in self._adapters.loaded.items())
        if traced.options.tokenizer is not None:  # so the files do not describe it
            facts += map(self.tokenizer.token_bytes, range(self.tokenizer.vocab_size))
        return self._hash_with_tokenizer(facts)

    def stats(self) -> Stats:
        """The engine's state now, and its counts since the model was loaded."""
        scheduler, speculator = self._thread.engine.scheduler, self._thread.engine.speculator
        return Stats(
            **scheduler.stats(),
            **self._loader.stats(scheduler.limits),
            drafted_tokens=speculator.drafted if speculator else 0,
            accepted_tokens=speculator.accepted if speculator else 0,
            drafting_steps=speculator.drafting_steps if speculator else 0,
        )

    def warmup(self) -> None:
        """Prepares any GPU and runs a full step now, so that the first request need not."""
        with self._thread.exclusive() as engine:
            engine.runner.backend.warmup()
        if "generate" not in self.tasks:
            if "embed" in self.tasks:
                self.embed(["a"])
            else:
                self.rerank("a", ["a"])
            return
        length = min(engine.scheduler.limits.max_batch_tokens, self._inputs.max_length - 1)
        options = replace(self._inputs.options.read({"ignore_eos": True}), max_new_tokens=2)
        if length > 0:
            prompt = TokenizedPrompt([0] * length, cache=False)
            self._thread.run(self._inputs.requests_for(prompt, options, is_chat=False))

    def view(self) -> "EngineView":
        """Who holds each page, and what the latest steps computed."""
        from treadle.engine.view import view_of

        return view_of(self._thread)

    def close(self) -> None:
        """Frees the weights and the cache. Requests that are still running fail."""
        self._thread.close()
        self._inputs.vision = None
        if self._pooler:
            self._pooler.close()
        self._adapters.loaded = {}
        self._loader.release_memory()

    def __repr__(self) -> str:
        name, device = self._loader.traced.source.name, self._loader.traced.options.device
        return f"<treadle.Model {name!r}, context {self.config.context}, on {device}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _scope(self, cache_salt: object, adapter: object) -> tuple[str | None, Adapter | None]:
        return self._inputs.cache_salt(cache_salt), self._adapters.find(adapter)

    def _requests(
        self, prompt: Prompt, options: Mapping[str, Any], streaming: bool = False
    ) -> list[GenerateRequest]:
        read = self._inputs.options.read(options)
        return self._inputs.requests(prompt, read, streaming=streaming)

    def _chat_requests(
        self, messages: Messages, tools: Tools | None, options: Mapping[str, Any]
    ) -> list[GenerateRequest]:
        read = self._inputs.options.read(options, {"tools": tools})
        return self._inputs.chat_requests(messages, read)

    def _embedding_job(self, texts: object, options: Mapping[str, Any]) -> "PoolingJob":
        return self.pooler("embed").embedding_job(texts, **known_options(EmbedOptions, options))

    def _reranking_job(
        self, query: object, documents: object, options: Mapping[str, Any]
    ) -> "PoolingJob":
        pooler = self.pooler("rerank")
        return pooler.reranking_job(query, documents, **known_options(RerankOptions, options))

    def _as_completed(
        self, prompts: list[object], own: list[Any], read: Callable[[object], RequestOptions]
    ) -> Generator[tuple[int, Generation]]:
        """Yields each prompt's index and result, once all its samples have ended."""
        samples: dict[int, list[GenerateRequest]] = {}
        for index, (prompt, overrides) in enumerate(zip(prompts, own, strict=True)):
            try:
                samples[index] = self._inputs.requests(prompt, read(overrides))
            except TreadleError as error:
                yield index, Generation(finish_reason="error", error=str(error))
        index_of = {request: index for index, group in samples.items() for request in group}
        running = {index: len(group) for index, group in samples.items()}
        with closing(self._thread.events(list(index_of))) as events:
            for index in (index_of[e] for e in events if isinstance(e, GenerateRequest)):
                running[index] -= 1
                if not running[index]:
                    yield index, merge_samples(samples[index])

    @contextmanager
    def _open_stream(self, requests: Sequence[Request]) -> Iterator["AsyncStream"]:
        """Submits requests from an event loop. Leaving the block cancels those that still run."""
        from treadle.engine.async_stream import AsyncStream

        stream = AsyncStream(self._thread, requests)
        try:
            self._thread.submit(requests)
            yield stream
        finally:
            stream.cancel()

    async def _run_async(self, requests: Sequence[Request]) -> None:
        with self._open_stream(requests) as stream:
            await stream.results()
        if stream.error:
            raise stream.error

    def _hash_with_tokenizer(self, facts: object) -> str:
        probe = self.tokenizer.vocab_size, self.tokenizer.encode("A probe: 12345, naïve\n\n  text.")
        return hashlib.sha256(ascii((facts, probe)).encode()).hexdigest()[:32]


async def _in_thread(build: Callable[..., _Built], *arguments: object) -> _Built:
    """Builds requests off the event loop, which a long prompt or an image would hold up."""
    import asyncio  # slow to import, and the caller has it already

    return await asyncio.to_thread(build, *arguments)


def _run_job(job: "PoolingJob", has_bar: bool) -> NDArray[np.float32]:
    with _progress_bar(len(job), has_bar) as show:
        return job.run(show)


@contextmanager
def _progress_bar(total: int, is_shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives the function that tells it how many are done."""
    if not is_shown:
        yield lambda _: None
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, console=console.Console(stderr=True), redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)
