"""A loaded model, as callers see it."""

import hashlib
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray

from treadle.backends import TokenLogprob
from treadle.config import ModelConfig
from treadle.engine import many_prompts
from treadle.engine.core import Core, deltas_of
from treadle.engine.request import Request
from treadle.engine.requests.builder import Messages, Prompt, TokenIds
from treadle.engine.requests.reply import Reply, gather
from treadle.engine.results import Delta, Generation, Stats
from treadle.errors import InputError
from treadle.options import checks
from treadle.options.generation import GenerationOptions, ReplyOptions, Tools
from treadle.text import ChatFormat, Tokenizer

if TYPE_CHECKING:  # a plain run needs none of these, so each waits for its method
    from treadle.engine.managing.manager import Manager
    from treadle.engine.session import Session
    from treadle.engine.view import EngineView

_Built = TypeVar("_Built")


class Model:
    """Made by `treadle.load`. Any thread may call it, and concurrent calls share each step."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        chat: ChatFormat,
        core: Core,
        facts: Mapping[str, Any],
    ) -> None:
        self.config, self.tokenizer = config, tokenizer
        self._chat, self._core, self._facts = chat, core, facts

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation:
        """Continues text or token ids as they are. Only messages get the chat template."""
        return self._core.answer(self._replies(prompt, options))

    def chat(
        self, messages: Messages, tools: Tools | None = None, **options: Unpack[ReplyOptions]
    ) -> Generation:
        """Answers OpenAI-style messages."""
        return self._core.answer(self._chat_replies(messages, tools, options))

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generator[Delta]:
        """A reply to text, token ids or messages, token by token. Closing the iterator cancels."""
        return self._core.deltas(self._replies(prompt, options, streaming=True))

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
        async with aclosing(self._core.engine.run_async(replies)) as events:
            async for event in events:
                for delta in deltas_of(event):
                    yield delta

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        per_prompt: Sequence[GenerationOptions | None] | None = None,
        *,
        on_result: many_prompts.OnResult | None = None,
        progress_bar: bool = False,
        **options: Unpack[GenerationOptions],
    ) -> list[Generation]:
        """Answers many prompts together, in their order. A bad prompt fails only its own row.

        `per_prompt` overrides the shared options. `on_result` gets each index and result as soon as
        it is ready, on the caller's thread.
        """
        return many_prompts.generate_batch(
            self._core, prompts, per_prompt, options, on_result, progress_bar
        )

    def logits(
        self, token_ids: TokenIds, images: Sequence[object] | None = None
    ) -> NDArray[np.float32]:
        """[positions, vocabulary]: row i predicts the token after token_ids[i]."""
        request = self._core.build.reading(token_ids, images)
        self._core.wait([request])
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
            self._core.build.scoring(a, b, salt) for a, b in zip(firsts, seconds, strict=True)
        ]
        self._core.wait(requests)
        return [request.values for request in requests]

    def token_logprobs(
        self, token_ids: TokenIds, top: int = 0, *, cache_salt: str | None = None
    ) -> list[TokenLogprob]:
        """For each token after the first, its logprob and the `top` likeliest in its place."""
        request = self._core.build.echo(token_ids, top, self._salt(cache_salt))
        if request:
            self._core.wait([request])
        return request.logprobs if request else []

    async def atoken_logprobs(
        self, token_ids: TokenIds, top: int = 0, *, cache_salt: str | None = None
    ) -> list[TokenLogprob]:
        request = await _in_thread(self._core.build.echo, token_ids, top, self._salt(cache_salt))
        if request:
            await self._wait_async([request])
        return request.logprobs if request else []

    def count_tokens(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> int:
        """The `prompt_tokens` that the same request would have, even beyond the context."""
        return self._core.build.count(prompt, self._core.options.read(options))

    def render_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: Tools | None = None,
        **template_args: Any,
    ) -> str:
        """The text that the model's chat template makes of the messages."""
        return self._chat.render(messages, add_generation_prompt, tools, **template_args)

    def session(self, *, cache_salt: str | None = None) -> "Session":
        """A history that can be continued, forked and saved."""
        from treadle.engine.session import Session

        return Session(self._core, self.tokenizer, self.config.vocab_size, cache_salt)

    def load_session(
        self, path: str | os.PathLike[str], *, cache_salt: str | None = None
    ) -> "Session":
        session = self.session(cache_salt=cache_salt)
        session._load(checks.path("the session's path", path))
        return session

    def manager(self, *, max_queue_size: int | None = None) -> "Manager":
        """A running manager, for requests by id. It shares the engine with this model's methods."""
        from treadle.engine.managing.manager import Manager

        if max_queue_size is None:
            return Manager(self._core, self._core.traced.setup.max_queue_size)
        return Manager(self._core, checks.integer("max_queue_size", max_queue_size, 1))

    def update_weights(self, weights: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replaces weights by their names in the checkpoint, as if the model were loaded afresh.

        Running requests keep their tokens and are computed again. Nothing cached is used again.
        """
        self._core.update_weights(weights)

    @property
    def chat_template(self) -> str | None:
        """The text of the template that chats use: the tokenizer's, unless `load` was given one."""
        return self._chat.template

    @property
    def fingerprint(self) -> str:
        """Changes with the files, `quantize`, the KV type, RoPE and the tokenizer."""
        return self._hash_with_tokenizer(self._core.traced.fingerprint)

    def digest(self) -> str:
        """Like `fingerprint`, but by the contents of the loaded files, which it reads once."""
        traced, vision = self._core.traced, self._core.build.vision
        self._core.engine.check_open()
        facts: list[object] = [traced.digest(), vision and vision.digests()]
        if traced.setup.tokenizer is not None:  # so the files do not describe it
            facts += map(self.tokenizer.token_bytes, range(self.tokenizer.vocab_size))
        return self._hash_with_tokenizer(facts)

    def stats(self) -> Stats:
        stepper = self._core.engine.stepper
        scheduler, speculation = stepper.scheduler, stepper.speculation
        limits, need = scheduler.limits, self._core.footprint
        pool = limits.pool_tokens * need.per_cached_token + limits.state_slots * need.per_state
        return Stats(
            **self._facts,
            **scheduler.stats(),
            **self._core.gauges(),
            pool_mib=pool / 2**20,
            pool_pages=limits.pages,
            page_size=limits.page_size,
            state_slots=limits.state_slots,
            drafted_tokens=speculation.drafted if speculation else 0,
            accepted_tokens=speculation.accepted if speculation else 0,
        )

    def warmup(self) -> None:
        """Prepares any GPU and runs a full step now, so that the first request need not."""
        self._core.warmup()

    def view(self) -> "EngineView":
        """Who holds each page, and what the latest steps computed."""
        from treadle.engine.view import view_of

        return view_of(self._core.engine)

    def close(self) -> None:
        """Frees the weights and the cache. Requests that are still running fail."""
        self._core.engine.close()
        self._core.build.vision = None
        self._core.promise.release()

    def __repr__(self) -> str:
        name, device = self._core.traced.source.name, self._facts.get("device", "cpu")
        return f"<treadle.Model {name!r}, context {self.config.context}, on {device}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _replies(
        self, prompt: Prompt, options: Mapping[str, Any], streaming: bool = False
    ) -> list[Reply]:
        return self._core.build.replies(
            prompt, self._core.options.read(options), streaming=streaming
        )

    def _chat_replies(
        self, messages: Messages, tools: Tools | None, options: Mapping[str, Any]
    ) -> list[Reply]:
        return self._core.build.chat_replies(
            messages, self._core.options.read(options, {"tools": tools})
        )

    def _hash_with_tokenizer(self, facts: object) -> str:
        probe = self.tokenizer.vocab_size, self.tokenizer.encode("A probe: 12345, naïve\n\n  text.")
        return hashlib.sha256(ascii((facts, probe)).encode()).hexdigest()[:32]

    def _salt(self, cache_salt: object) -> str | None:
        return self._core.options.read({"cache_salt": cache_salt}).cache_salt

    async def _wait_async(self, requests: Sequence[Request]) -> None:
        async with aclosing(self._core.engine.run_async(requests)) as events:
            async for event in events:
                deltas_of(event)  # raises a failure

    async def _answer_async(self, replies: list[Reply]) -> Generation:
        await self._wait_async(replies)
        return gather([reply.outcome() for reply in replies])


async def _in_thread(build: Callable[..., _Built], *arguments: object) -> _Built:
    """Tokenising a long prompt or decoding an image would hold up the event loop."""
    import asyncio  # slow to import, and the caller has it already

    return await asyncio.to_thread(build, *arguments)
