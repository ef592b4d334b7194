"""A loaded model, as callers see it."""

import hashlib
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray

from treadle.backends import TokenLogprob
from treadle.config import ModelConfig
from treadle.engine import batches, checks
from treadle.engine.manager import Manager
from treadle.engine.options import GenerationOptions, ReplyOptions, Tools
from treadle.engine.parts import Parts, deltas_of
from treadle.engine.prompts import Messages, Prompt, TokenIds
from treadle.engine.replies import Reply, gather
from treadle.engine.requests import Request
from treadle.engine.results import Delta, Generation, Stats
from treadle.engine.session import Session
from treadle.engine.view import EngineView, view_of
from treadle.errors import InputError
from treadle.text import ChatFormat, Tokenizer

_Built = TypeVar("_Built")


class Model:
    """Made by `treadle.load`. Any thread may call it, and concurrent calls share each step."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        chat: ChatFormat,
        parts: Parts,
        facts: Mapping[str, Any],
    ) -> None:
        self.config, self.tokenizer = config, tokenizer
        self._chat, self._parts, self._facts = chat, parts, facts

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation:
        """Continues text or token ids as they are, without the chat template."""
        return self._parts.answer(self._replies(prompt, options))

    def chat(
        self, messages: Messages, tools: Tools | None = None, **options: Unpack[ReplyOptions]
    ) -> Generation:
        """Answers OpenAI-style messages."""
        return self._parts.answer(self._chat_replies(messages, tools, options))

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generator[Delta]:
        """A reply to text, token ids or messages, token by token. Closing the iterator cancels."""
        return self._parts.deltas(self._replies(prompt, options, streaming=True))

    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        return await self._answer_async(await _in_thread(self._replies, prompt, options))

    async def achat(
        self, messages: Messages, tools: Tools | None = None, **options: Unpack[ReplyOptions]
    ) -> Generation:
        return await self._answer_async(
            await _in_thread(self._chat_replies, messages, tools, options)
        )

    async def astream(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> AsyncGenerator[Delta]:
        replies = await _in_thread(self._replies, prompt, options, True)
        async with aclosing(self._parts.engine.run_async(replies)) as events:
            async for event in events:
                for delta in deltas_of(event):
                    yield delta

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        per_prompt: Sequence[GenerationOptions | None] | None = None,
        *,
        on_result: batches.OnResult | None = None,
        progress_bar: bool = False,
        **options: Unpack[GenerationOptions],
    ) -> list[Generation]:
        """Answers many prompts together, in their order. A bad prompt fails only its own row.

        `per_prompt` overrides the shared options. `on_result` gets each index and result as soon as
        it is ready, on the caller's thread.
        """
        return batches.generate_batch(
            self._parts, prompts, per_prompt, options, on_result, progress_bar
        )

    def logits(
        self, token_ids: TokenIds, images: Sequence[object] | None = None
    ) -> NDArray[np.float32]:
        """[positions, vocabulary]: row i predicts the token after token_ids[i]."""
        request = self._parts.build.reading(token_ids, images)
        self._parts.wait([request])
        return request.values

    def score(
        self,
        prompts: Sequence[str | TokenIds],
        continuations: Sequence[str | TokenIds],
        *,
        cache_salt: str | None = None,
    ) -> list[NDArray[np.float32]]:
        """For each pair, the logprob of every token of the continuation, given the prompt."""
        salt = self._salt(cache_salt)
        firsts = checks.items("prompts", prompts)
        seconds = checks.items("continuations", continuations)
        if len(firsts) != len(seconds):
            raise InputError(f"there are {len(firsts)} prompts, but {len(seconds)} continuations")
        requests = [
            self._parts.build.scoring(a, b, salt) for a, b in zip(firsts, seconds, strict=True)
        ]
        self._parts.wait(requests)
        return [request.values for request in requests]

    def token_logprobs(
        self, token_ids: TokenIds, top: int = 0, *, cache_salt: str | None = None
    ) -> list[TokenLogprob]:
        """For each token after the first, its logprob and the `top` likeliest in its place."""
        request = self._parts.build.echo(token_ids, top, self._salt(cache_salt))
        if request:
            self._parts.wait([request])
        return request.logprobs if request else []

    async def atoken_logprobs(
        self, token_ids: TokenIds, top: int = 0, *, cache_salt: str | None = None
    ) -> list[TokenLogprob]:
        request = await _in_thread(self._parts.build.echo, token_ids, top, self._salt(cache_salt))
        if request:
            await self._wait_async([request])
        return request.logprobs if request else []

    def count_tokens(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> int:
        """The `prompt_tokens` that the same request would have, even beyond the context."""
        return self._parts.build.count(prompt, self._parts.options.read(options))

    def render_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: Tools | None = None,
        **template_args: Any,
    ) -> str:
        """The text that the model's chat template makes of the messages."""
        return self._chat.render(messages, add_generation_prompt, tools, **template_args)

    def session(self, *, cache_salt: str | None = None) -> Session:
        """A history that can be continued, forked and saved."""
        return Session(self._parts, self.config.vocab_size, cache_salt)

    def load_session(
        self, path: str | os.PathLike[str], *, cache_salt: str | None = None
    ) -> Session:
        session = self.session(cache_salt=cache_salt)
        session._load(checks.path("the session's path", path))
        return session

    def manager(self, *, max_queue_size: int | None = None) -> Manager:
        """A running manager, for requests by id. It shares the engine with this model's methods."""
        if max_queue_size is None:
            return Manager(self._parts, self._parts.blueprint.setup.max_queue_size)
        return Manager(self._parts, checks.integer("max_queue_size", max_queue_size, 1))

    def update_weights(self, weights: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replaces weights by their names in the checkpoint, as if the model were loaded afresh.

        Running requests keep their tokens and are computed again. Nothing cached is used again.
        """
        self._parts.update_weights(weights)

    @property
    def fingerprint(self) -> str:
        """Changes with the files, `quantize`, the KV type, RoPE and the tokenizer."""
        probe = self.tokenizer.vocab_size, self.tokenizer.encode("A probe: 12345, naïve\n\n  text.")
        return hashlib.sha256(
            ascii((self._parts.blueprint.fingerprint, probe)).encode()
        ).hexdigest()[:32]

    def stats(self) -> Stats:
        scheduler, speculation = (
            self._parts.engine.stepper.scheduler,
            self._parts.engine.stepper.speculation,
        )
        return Stats(
            **self._facts,
            **scheduler.stats(),
            **self._parts.gauges(),
            pool_pages=scheduler.limits.pages,
            page_size=scheduler.limits.page_size,
            state_slots=scheduler.limits.state_slots,
            drafted_tokens=speculation.drafted if speculation else 0,
            accepted_tokens=speculation.accepted if speculation else 0,
        )

    def warmup(self) -> None:
        """Compiles kernels and captures CUDA graphs now, so that no request waits for it."""
        self._parts.warmup()

    def view(self) -> EngineView:
        """Who holds each page, and what the latest steps computed."""
        return view_of(self._parts.engine)

    def close(self) -> None:
        """Frees the weights and the cache. Requests that are still running fail."""
        self._parts.engine.close()
        self._parts.build.vision = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _replies(
        self, prompt: Prompt, options: Mapping[str, Any], streaming: bool = False
    ) -> list[Reply]:
        return self._parts.build.replies(
            prompt, self._parts.options.read(options), streaming=streaming
        )

    def _chat_replies(
        self, messages: Messages, tools: Tools | None, options: Mapping[str, Any]
    ) -> list[Reply]:
        return self._parts.build.chat_replies(
            messages, self._parts.options.read(options, {"tools": tools})
        )

    def _salt(self, cache_salt: object) -> str | None:
        return self._parts.options.read({"cache_salt": cache_salt}).cache_salt

    async def _wait_async(self, requests: Sequence[Request]) -> None:
        async with aclosing(self._parts.engine.run_async(requests)) as events:
            async for event in events:
                deltas_of(event)  # raises a failure

    async def _answer_async(self, replies: list[Reply]) -> Generation:
        await self._wait_async(replies)
        return gather([reply.outcome() for reply in replies])


async def _in_thread(build: Callable[..., _Built], *arguments: object) -> _Built:
    """Tokenising a long prompt or decoding an image would hold up the event loop."""
    import asyncio  # slow to import, and the caller has it already

    return await asyncio.to_thread(build, *arguments)
